"""The fifth generation of tensor cores, and their memory."""

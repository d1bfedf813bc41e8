"""The rules for the tensor cores' matrix multiplications."""

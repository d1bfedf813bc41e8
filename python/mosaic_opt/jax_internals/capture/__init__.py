"""Takes a kernel out of JAX, and hands one back to its lowering."""

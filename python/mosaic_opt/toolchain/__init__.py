"""From a lowered kernel to PTX and a cubin, with JAX's CUDA plugin and ptxas."""

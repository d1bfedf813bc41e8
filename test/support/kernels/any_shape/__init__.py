"""Kernels whose MMAs have any shape. TMEM is declared inside the traced function."""

from support.kernels.any_shape.clusters import collective, multicast
from support.kernels.any_shape.loop import k_loop
from support.kernels.any_shape.single import (
    block_scaled,
    in_registers,
    shared_operand,
    sparse_product,
)
from support.kernels.any_shape.specialized import specialized_tcgen05, specialized_wgmma

__all__ = [
    "block_scaled",
    "collective",
    "in_registers",
    "k_loop",
    "multicast",
    "shared_operand",
    "sparse_product",
    "specialized_tcgen05",
    "specialized_wgmma",
]

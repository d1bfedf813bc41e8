"""Finds the ops on arrays that JAX refuses, as they are or as its canonicalizer leaves them."""

from collections.abc import Callable, Iterable

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM, CUSTOM_PRIMITIVE
from mosaic_passes.ir.kernel import Kernel, kernels_of
from mosaic_passes.ir.ops import enclosing, native_errors
from mosaic_passes.ir.vectors import LOADS, STORES

_Find = Callable[[Kernel], Iterable[ir.Operation]]


def refused_ops(kernel: Kernel, refused: _Find, suspected: _Find) -> list[ir.Operation]:
    """Failing the `refused` ones: the `suspected`, if the canonicalizer does make such an op."""
    if found := on_whole_arrays(kernel, refused):
        return found
    suspects = on_whole_arrays(kernel, suspected)
    if not suspects or native_errors(kernel.module, ""):
        return []
    copy = kernel.module.clone(ip=False).operation
    PassManager.parse("builtin.module(canonicalize,cse)").run(copy)
    return suspects if any(on_whole_arrays(each, refused) for each in kernels_of(copy)) else []


def on_whole_arrays(kernel: Kernel, find: _Find) -> list[ir.Operation]:
    """In a Lane kernel and in a `custom_primitive`, a vector is one register."""
    if not kernel.ops(*LOADS, *STORES, ASYNC_STORE_SMEM, CUSTOM_PRIMITIVE):
        return []
    return [op for op in find(kernel) if not enclosing(op, CUSTOM_PRIMITIVE)]

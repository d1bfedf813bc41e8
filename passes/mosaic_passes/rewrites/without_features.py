"""Does without what GPUs before Hopper lack, where that changes no result.

Threads make each store at once, so nothing is left to commit or to wait for. With neither TMA nor
wgmma there is no async proxy to fence, and each thread keeps the registers that it started with.
"""

import dataclasses
import functools

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.analysis import tma
from mosaic_passes.ir.buffers import ASYNC_STORE
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.replacements import Replacement, replace_all
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rewrites.copies.rewrite import by_threads, mending
from mosaic_passes.rewrites.element_types.bits import disguised, like
from mosaic_passes.rules.launch import feature_not_on_target
from mosaic_passes.rules.launch.feature_not_on_target import EXTREMA, is_dispensable, ops_lacking


def _stores(kernel: Kernel) -> list[ir.Operation]:
    return [op for op in ops_lacking(kernel) if op.name == ASYNC_STORE and tma.uses_tma(op)]


def _others(kernel: Kernel) -> list[ir.Operation]:
    """The waits and fences must stay for as long as a TMA store does."""
    lacking = ops_lacking(kernel)
    if any(op.name == ASYNC_STORE for op in lacking):
        return []
    return [op for op in lacking if is_dispensable(op)]


def _do_without(first: ir.Operation, kernel: Kernel) -> Outcome:
    return replace_all(list(map(_replacement, dict.fromkeys((first, *_others(kernel))))))


def _replacement(op: ir.Operation) -> Replacement:
    if op.name in EXTREMA:
        return Replacement(op, functools.partial(_in_i32, op), "compared the i16 elements as i32")
    return Replacement(op, lambda: None, "left out an instruction that has nothing to do here")


def _in_i32(op: ir.Operation) -> ir.Value:
    extend = arith.extsi if op.name.endswith("si") else arith.extui
    first, second = (extend(like(value, emit.integer(32)), value) for value in op.operands)
    wide = emit.clone(op, {0: first, 1: disguised(second)}).result
    wide.set_type(first.type)
    return arith.trunci(op.result.type, wide)


_STORES, _OTHERS = (
    dataclasses.replace(feature_not_on_target.RULE, candidates=ops) for ops in (_stores, _others)
)
REWRITES = tuple(
    Rewrite("mosaic-retarget", rule, run, erases_others=True)
    for rule, run in ((_STORES, mending(_STORES, by_threads)), (_OTHERS, _do_without))
)

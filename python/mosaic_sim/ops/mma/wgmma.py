"""Hopper's `wgmma`: one product for the whole warpgroup, complete as soon as it is issued."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mosaic_sim.machine.masks import WARPGROUP, WARPS
from mosaic_sim.machine.state import Multiplied, Threads
from mosaic_sim.ops.decoding import Op, Step, instruction, without_effect
from mosaic_sim.ops.mma import chains
from mosaic_sim.ops.mma.accumulators import Accumulator
from mosaic_sim.ops.mma.exact_products import Multiplicand, Unit, multiply_exactly
from mosaic_sim.ops.mma.fragments import accumulator_fragments, require_whole
from mosaic_sim.ops.mma.multiplicands import (
    layout_reader,
    metadata_reader,
    register_reader,
    shared_reader,
    take_shape,
)
from mosaic_sim.ops.mma.products import accumulate, expand_sparse, multiply
from mosaic_sim.ops.operands import constant, reader, uniform
from mosaic_sim.ptx.elements import BITS
from mosaic_sim.ptx.syntax import Operand, Vector
from mosaic_sim.ptx.types import DTYPES, Array

_OPERANDS = ("tf32", "f16", "bf16", "e4m3", "e5m2", "s8", "u8")
_M = 64


class _Factor(NamedTuple):
    """How to get A, or B transposed."""

    # Gives what one instruction names: a layout in shared memory, or the values themselves.
    take: Callable[[Threads], Any]
    # From several of those, the values side by side.
    join: Callable[[Threads, tuple[Any, ...]], Array]


class Postponed(list[tuple[Any, Any, bool]]):
    """The A and B of a warpgroup's chain so far, and whether each adds to the accumulator."""


@instruction("wgmma.mma_async", converges=WARPGROUP)
def _warpgroup_mma(op: Op) -> Step:
    op.ignore("sync", "aligned")
    _, n, k = take_shape(op)
    result, saturates = op.choice("f16", "f32", "s32"), op.flag("satfinite")
    is_sparse = op.flag("sp")
    a_type, b_type = op.choice(*_OPERANDS), op.choice(*_OPERANDS)
    immediates = [constant(operand) for operand in op.operands[6 if is_sparse else 4 :]]
    is_negated = immediates[:2].count(-1) == 1
    # The last flag is always B's. Registers and all but 16-bit types have none.
    transposes_a, transposes_b = [0, 0, *immediates[2:]][-2:]
    lhs = _factor("A", op.operands[1], a_type, _M, k // 2 if is_sparse else k, transposes_a)
    rhs = _factor("B", op.operands[2], b_type, n, k, transposes_b)
    metadata = metadata_reader(op.operands[3], op.operands[4], BITS[a_type]) if is_sparse else None
    accumulator, dtype = Accumulator(op.operands[0]), DTYPES[result]
    accumulates = reader(op.operands[5 if is_sparse else 3], "pred")
    fragments = accumulator_fragments(_M // WARPS, n, 8 * dtype.itemsize)
    unit, is_integer = Unit(op.module.target, "wgmma", BITS[a_type], result), result == "s32"
    # Other accumulators round or saturate after each step.
    is_continued = result == "f32" and not is_sparse and chains.is_continued(op.module, op.pc)
    multiplied = Multiplied(_M, n, k)

    def step(t: Threads) -> None:
        require_whole(t, op.name, WARPGROUP)
        device, chain = t.block.device, t.warpgroup.unit(Postponed)
        device.events.emit(multiplied)
        adds = uniform(accumulates(t), "the scale-d operand of wgmma")
        if chain and not adds:
            compute(t, chain)
        chain.append((lhs.take(t), rhs.take(t), adds))
        if not is_continued or device.exact_mma:
            compute(t, chain)

    def compute(t: Threads, chain: Postponed) -> None:
        a_parts, b_parts, (adds, *_) = zip(*chain, strict=True)
        chain.clear()
        a, selected = lhs.join(t, a_parts), None
        a = -a if is_negated else a
        if metadata:
            a, selected = expand_sparse(a, metadata(t))
        b = rhs.join(t, b_parts)
        if t.block.device.exact_mma and not is_integer:
            c = np.zeros((_M, n), dtype)
            if adds:
                c = fragments.to_matrices(accumulator.read(t).view(dtype)).reshape(c.shape)
            factors = Multiplicand(a, a_type), Multiplicand(b, b_type)
            d = fragments.to_registers(multiply_exactly(unit, *factors, c, selected))
        else:
            d = fragments.to_registers(multiply(a, b, is_integer, selected))
            if adds:
                d = accumulate(accumulator.read(t).view(dtype), d, saturates)
        accumulator.write(t, d.astype(dtype, copy=False))

    return step


_ORDERING = ("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group")
without_effect(*_ORDERING, ignores=("sync", "aligned"), converges=WARPGROUP)


def _factor(name: str, operand: Operand, type_: str, rows: int, k: int, transposes: int) -> _Factor:
    if not isinstance(operand, Vector):
        return _Factor(layout_reader(operand), shared_reader(name, type_, rows, k, not transposes))
    by_warp = register_reader(operand, type_, rows // WARPS, k)
    return _Factor(lambda t: by_warp(t).reshape(rows, k), lambda t, parts: np.hstack(parts))

"""Hopper's `wgmma`: one product for the whole warpgroup, complete as soon as it is issued."""

from collections.abc import Callable

import numpy as np

from mosaic_sim.machine.masks import WARPGROUP, WARPS
from mosaic_sim.machine.state import Multiplied, Threads
from mosaic_sim.ops.decoding import Op, Step, instruction, without_effect
from mosaic_sim.ops.mma.accumulators import Accumulator
from mosaic_sim.ops.mma.exact_products import Multiplicand, Unit, multiply_exactly
from mosaic_sim.ops.mma.fragments import accumulator_fragments, require_whole
from mosaic_sim.ops.mma.multiplicands import (
    metadata_reader,
    register_reader,
    shared_reader,
    take_shape,
)
from mosaic_sim.ops.mma.products import accumulate, expand_sparse, multiply
from mosaic_sim.ops.operands import Reader, constant, reader, uniform
from mosaic_sim.ptx.elements import BITS
from mosaic_sim.ptx.syntax import Operand, Vector
from mosaic_sim.ptx.types import DTYPES, Array

_OPERANDS = ("tf32", "f16", "bf16", "e4m3", "e5m2", "s8", "u8")
_M = 64
# A with the sign of the product, B transposed, and which elements of a sparse A were stored.
_Factors = tuple[Array, Array, Array | None]


@instruction("wgmma.mma_async", converges=WARPGROUP)
def _warpgroup_mma(op: Op) -> Step:
    op.ignore("sync", "aligned")
    _, n, k = take_shape(op)
    result, saturates = op.choice("f16", "f32", "s32"), op.flag("satfinite")
    is_sparse = op.flag("sp")
    a_type, b_type = op.choice(*_OPERANDS), op.choice(*_OPERANDS)
    read_factors = _factors_reader(op, a_type, b_type, n, k, is_sparse)
    accumulator, dtype = Accumulator(op.operands[0]), DTYPES[result]
    accumulates = reader(op.operands[5 if is_sparse else 3], "pred")
    fragments = accumulator_fragments(_M // WARPS, n, 8 * dtype.itemsize)
    unit, is_integer = Unit(op.module.target, "wgmma", BITS[a_type], result), result == "s32"

    def step(t: Threads) -> None:
        require_whole(t, op.name, WARPGROUP)
        t.block.device.events.emit(Multiplied(_M, n, k))
        a, b, selected = read_factors(t)
        adds = uniform(accumulates(t), "the scale-d operand of wgmma")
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


def _factors_reader(
    op: Op, a_type: str, b_type: str, n: int, k: int, is_sparse: bool
) -> Callable[[Threads], _Factors]:
    a, b = op.operands[1:3]
    immediates = [constant(operand) for operand in op.operands[6 if is_sparse else 4 :]]
    is_negated = immediates[:2].count(-1) == 1
    # The last flag is always B's. Registers and all but 16-bit types have none.
    transposes_a, transposes_b = [0, 0, *immediates[2:]][-2:]
    read_a = _operand_reader("A", a, a_type, _M, k // 2 if is_sparse else k, transposes_a)
    read_b = _operand_reader("B", b, b_type, n, k, transposes_b)
    metadata = metadata_reader(op.operands[3], op.operands[4], BITS[a_type]) if is_sparse else None

    def read(t: Threads) -> _Factors:
        lhs, selected = -read_a(t) if is_negated else read_a(t), None
        if metadata:
            lhs, selected = expand_sparse(lhs, metadata(t))
        return lhs, read_b(t), selected

    return read


def _operand_reader(
    factor: str, operand: Operand, type_: str, rows: int, k: int, transposes: int
) -> Reader:
    if not isinstance(operand, Vector):
        return shared_reader(factor, operand, type_, rows, k, is_k_major=not transposes)
    by_warp = register_reader(operand, type_, rows // WARPS, k)
    return lambda t: by_warp(t).reshape(rows, k)

"""Hopper's `wgmma`: one product for the whole warpgroup, complete as soon as it is issued."""

import functools
from collections.abc import Callable

import numpy as np

from mosaic_sim.decoding import Op, Step, instruction, nothing
from mosaic_sim.elements import BITS, unpack, values_of
from mosaic_sim.errors import UndefinedBehavior
from mosaic_sim.machine import Threads
from mosaic_sim.masks import WARPGROUP
from mosaic_sim.operands import Reader, constant, reader, uniform
from mosaic_sim.ops.mma.accumulators import Accumulator
from mosaic_sim.ops.mma.fragments import QUAD, TILE_ROWS, WARPS, accumulator_fragments
from mosaic_sim.ops.mma.mma_sync import matrix_reader
from mosaic_sim.ops.mma.modifiers import ACCUMULATORS, take_shape
from mosaic_sim.products import accumulate, expand_sparse, multiply
from mosaic_sim.smem_matrix import NO_SWIZZLE, MatrixLayout, read_matrix
from mosaic_sim.syntax import Operand, Vector
from mosaic_sim.types import Array

_OPERANDS = ("tf32", "f16", "bf16", "e4m3", "e5m2", "s8", "u8")
_SWIZZLES = (NO_SWIZZLE, 128, 64, 32)
_M = 64
_NIBBLES_PER_REGISTER = 8


@instruction("wgmma.mma_async", converges=WARPGROUP)
def _warpgroup_mma(op: Op) -> Step:
    op.ignore("sync", "aligned")
    _, n, k = take_shape(op)
    result, saturates = op.choice("f16", "f32", "s32"), op.flag("satfinite")
    product_of = _product_reader(op, n, k, is_integer=result == "s32")
    accumulator, dtype = Accumulator(op.operands[0]), ACCUMULATORS[result]
    accumulates = reader(op.operands[5 if op.flag("sp") else 3], "pred")
    fragments = accumulator_fragments(_M // WARPS, n, 8 * dtype.itemsize)

    def step(t: Threads) -> None:
        if not t.mask.is_full:
            raise UndefinedBehavior(
                f"all {WARPGROUP} threads of a warpgroup must execute wgmma.mma_async, "
                f"but only {len(t.mask.lanes)} do"
            )
        product = fragments.to_registers(product_of(t))
        if uniform(accumulates(t), "the scale-d operand of wgmma"):
            product = accumulate(accumulator.read(t).view(dtype), product, saturates)
        accumulator.write(t, product.astype(dtype, copy=False))

    return step


@instruction("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group", converges=WARPGROUP)
def _ordering(op: Op) -> Step:
    op.ignore("sync", "aligned")
    return nothing


def _product_reader(op: Op, n: int, k: int, is_integer: bool) -> Reader:
    """Gives the 64 x `n` product, with its sign."""
    a_type, b_type, is_sparse = op.choice(*_OPERANDS), op.choice(*_OPERANDS), "sp" in op.modifiers
    a, b = op.operands[1:3]
    immediates = [constant(operand) for operand in op.operands[6 if is_sparse else 4 :]]
    is_negated = immediates[:2].count(-1) == 1
    # The last flag is always B's. Registers and all but 16-bit types have none.
    transposes_a, transposes_b = [0, 0, *immediates[2:]][-2:]
    read_a = _operand_reader(a, a_type, _M, k // 2 if is_sparse else k, transposes_a)
    read_b = _operand_reader(b, b_type, n, k, transposes_b)
    metadata = _metadata_reader(*op.operands[3:5], BITS[a_type]) if is_sparse else None

    def read(t: Threads) -> Array:
        lhs, selected = -read_a(t) if is_negated else read_a(t), None
        if metadata:
            lhs, selected = expand_sparse(lhs, metadata(t))
        return multiply(lhs, read_b(t), is_integer, selected)

    return read


def _operand_reader(operand: Operand, type_: str, rows: int, k: int, transposes: int) -> Reader:
    if isinstance(operand, Vector):
        by_warp = matrix_reader(operand, type_, rows // WARPS, k)
        return lambda t: by_warp(t).reshape(rows, k)
    descriptor, bits = reader(operand, "b64"), BITS[type_]

    def read(t: Threads) -> Array:
        layout = _decode_descriptor(uniform(descriptor(t), "a matrix descriptor"))
        return values_of(read_matrix(t.block.shared, layout, rows, k, bits, not transposes), type_)

    return read


@functools.lru_cache(maxsize=2048)
def _decode_descriptor(descriptor: int) -> MatrixLayout:
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    return MatrixLayout(start, leading, stride, _SWIZZLES[descriptor >> 62], descriptor >> 49 & 7)


def _metadata_reader(metadata: Operand, selector: Operand, bits: int) -> Callable[[Threads], Array]:
    """Gives the nibbles of each row of A. The ISA has only figures; this follows CuTe's traits."""
    pair, pairs = constant(selector), 1 if bits == 8 else 2
    if not 0 <= pair < pairs:
        raise UndefinedBehavior(
            f"the sparsity selector for {bits}-bit elements must be "
            f"{' or '.join(map(str, range(pairs)))}, but is {pair}"
        )
    warp, half, group, chunk = np.indices((WARPS, 2, TILE_ROWS, 16 // pairs))
    if bits == 8:  # A register has eight chunks of one row.
        member, nibble = half + 2 * (chunk // 8), chunk % 8
    else:  # A register has four chunks of a row, and then of the row that is eight below.
        member, nibble = 2 * pair + chunk // 4, 4 * half + chunk % 4
    thread = (warp * TILE_ROWS + group) * QUAD + member
    order, read = (thread * _NIBBLES_PER_REGISTER + nibble).reshape(_M, -1), reader(metadata, "b32")
    return lambda t: unpack(read(t).view(np.uint8), 4).take(order)

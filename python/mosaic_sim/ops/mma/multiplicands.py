"""The shape of a product, and where its A and B come from."""

import functools
from collections.abc import Callable

import numpy as np

from mosaic_sim.machine.masks import WARPS
from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.decoding import Op
from mosaic_sim.ops.mma.fragments import QUAD, TILE_ROWS, operand_fragments
from mosaic_sim.ops.mma.smem_matrix import NO_SWIZZLE, MatrixLayout, read_matrix
from mosaic_sim.ops.operands import Reader, constant, reader, uniform, vector_reader
from mosaic_sim.ptx.elements import BITS, from_containers, unpack, values_of
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Operand
from mosaic_sim.ptx.types import Array

# .kind::f8f6f4 gives each a byte.
_IN_CONTAINERS = ("e3m2", "e2m3", "e2m1")
_SWIZZLES = (NO_SWIZZLE, 128, 64, 32)
_NIBBLES_PER_REGISTER = 8


def take_shape(op: Op) -> tuple[int, int, int]:
    """M, N and K."""
    if not (shape := op.match(r"m(\d+)n(\d+)k(\d+)")):
        raise op.unsupported()
    return int(shape[1]), int(shape[2]), int(shape[3])


def bits_in_register(type_: str) -> int:
    return 64 if type_ == "f64" else 8 if type_ in _IN_CONTAINERS else BITS[type_]


def register_reader(operand: Operand, type_: str, rows: int, k: int) -> Reader:
    """Gives the values of A, or of B transposed, as warps x `rows` x `k`."""
    bits = bits_in_register(type_)
    fragments = operand_fragments(rows, k, bits)
    if type_ == "f64":
        doubles = vector_reader(operand, "f64")
        return lambda t: fragments.to_matrices(doubles(t))
    registers = vector_reader(operand, "b32")

    def read(t: Threads) -> Array:
        codes = fragments.to_matrices(unpack(registers(t).view(np.uint8), bits))
        if type_ in _IN_CONTAINERS:
            codes = from_containers(codes, BITS[type_])
        return values_of(codes, type_)

    return read


def layout_reader(operand: Operand) -> Callable[[Threads], MatrixLayout]:
    """For the descriptor of a `wgmma`."""
    descriptor = reader(operand, "b64")
    return lambda t: _decode_descriptor(uniform(descriptor(t), "a matrix descriptor"))


def shared_reader(
    factor: str, type_: str, rows: int, k: int, is_k_major: bool
) -> Callable[[Threads, tuple[MatrixLayout, ...]], Array]:
    """Gives the `rows` x `k` values of each layout, side by side."""
    bits = BITS[type_]

    def read(t: Threads, layouts: tuple[MatrixLayout, ...]) -> Array:
        t.block.device.factor = factor
        codes = read_matrix(t.block.shared, layouts, rows, k, bits, is_k_major)
        t.block.device.factor = None
        return values_of(codes, type_)

    return read


def metadata_reader(metadata: Operand, selector: Operand, bits: int) -> Reader:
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
    order = (thread * _NIBBLES_PER_REGISTER + nibble).reshape(-1, chunk.shape[-1])
    read = reader(metadata, "b32")
    return lambda t: unpack(read(t).view(np.uint8), 4).take(order)


@functools.lru_cache(maxsize=2048)
def _decode_descriptor(descriptor: int) -> MatrixLayout:
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    return MatrixLayout(start, leading, stride, _SWIZZLES[descriptor >> 62], descriptor >> 49 & 7)

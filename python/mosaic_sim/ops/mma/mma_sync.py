"""`mma.sync`: each warp multiplies matrices in its own registers."""

import numpy as np

from mosaic_sim.decoding import Op, Step, instruction
from mosaic_sim.elements import BITS, unpack, values_of
from mosaic_sim.machine import Threads
from mosaic_sim.masks import WARP
from mosaic_sim.operands import Reader, vector_reader, vector_writer
from mosaic_sim.ops.mma.fragments import (
    accumulator_fragments,
    operand_fragments,
    require_whole_warps,
)
from mosaic_sim.ops.mma.modifiers import ACCUMULATORS, take_shape
from mosaic_sim.products import accumulate, multiply
from mosaic_sim.syntax import Operand
from mosaic_sim.types import Array, container

_OPERANDS = ("f64", "tf32", "f16", "bf16", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
_INTEGER_OPERANDS = ("s8", "u8", "s4", "u4")
# Where .kind::f8f6f4 puts the narrow types in their byte.
_SHIFTS = {"e3m2": 0, "e2m3": 0, "e2m1": 2}


@instruction("mma", converges=WARP)
def _warp_mma(op: Op) -> Step:
    if len(op.operands) != 4:
        raise op.unsupported("sparse and block-scaled forms are missing")
    op.ignore("sync", "aligned", "kind::f8f6f4", "rn")
    m, n, k = take_shape(op)
    layouts = op.choice("row", "col"), op.choice("row", "col")
    result, saturates = op.choice(*ACCUMULATORS), op.flag("satfinite")
    is_integer = result == "s32"
    a_type, b_type = (op.choice(*(_INTEGER_OPERANDS if is_integer else _OPERANDS)) for _ in "ab")
    op.choice(result)
    if layouts != ("row", "col") or (a_type, m) == ("f16", 8):
        raise op.unsupported("the .m8n8k4 shape for .f16 is missing")
    d, a, b, c = op.operands
    read_a, read_b = matrix_reader(a, a_type, m, k), matrix_reader(b, b_type, n, k)
    dtype = ACCUMULATORS[result]
    fragments = accumulator_fragments(m, n, 8 * dtype.itemsize)
    register_bits = 64 if result == "f64" else 32
    read_c, write_d = vector_reader(c, f"b{register_bits}"), vector_writer(d, f"b{register_bits}")
    register_dtype = container(register_bits)

    def step(t: Threads) -> None:
        require_whole_warps(t, "mma")
        product = fragments.to_registers(multiply(read_a(t), read_b(t), is_integer))
        write_d(t, accumulate(read_c(t).view(dtype), product, saturates).view(register_dtype))

    return step


def matrix_reader(operand: Operand, type_: str, rows: int, k: int) -> Reader:
    """Gives the values of A, or of B transposed, as warps x `rows` x `k`."""
    if type_ == "f64":
        doubles, to_matrices = (
            vector_reader(operand, "f64"),
            operand_fragments(rows, k, 64).to_matrices,
        )
        return lambda t: to_matrices(doubles(t))
    bits = 8 if type_ in _SHIFTS else BITS[type_]
    registers, fragments = vector_reader(operand, "b32"), operand_fragments(rows, k, bits)

    def read(t: Threads) -> Array:
        codes = fragments.to_matrices(unpack(registers(t).view(np.uint8), bits))
        if type_ in _SHIFTS:
            codes = codes >> _SHIFTS[type_] & (1 << BITS[type_]) - 1
        return values_of(codes, type_)

    return read

"""`mma.sync`: each warp multiplies matrices in its own registers."""

from mosaic_sim.machine.masks import WARP
from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.mma.fragments import accumulator_fragments, require_whole
from mosaic_sim.ops.mma.multiplicands import register_reader, take_shape
from mosaic_sim.ops.mma.products import accumulate, multiply
from mosaic_sim.ops.operands import vector_reader, vector_writer
from mosaic_sim.ptx.types import DTYPES

_OPERANDS = ("f64", "tf32", "f16", "bf16", "e4m3", "e5m2", "e3m2", "e2m3", "e2m1")
_INTEGER_OPERANDS = ("s8", "u8", "s4", "u4")


@instruction("mma", converges=WARP)
def _warp_mma(op: Op) -> Step:
    if len(op.operands) != 4:
        raise op.unsupported("sparse and block-scaled forms are missing")
    op.ignore("sync", "aligned", "kind::f8f6f4", "rn")
    m, n, k = take_shape(op)
    layouts = op.choice("row", "col"), op.choice("row", "col")
    result, saturates = op.choice("f16", "f32", "f64", "s32"), op.flag("satfinite")
    is_integer = result == "s32"
    a_type, b_type = (op.choice(*(_INTEGER_OPERANDS if is_integer else _OPERANDS)) for _ in "ab")
    op.choice(result)
    if layouts != ("row", "col") or (a_type, m) == ("f16", 8):
        raise op.unsupported("the .m8n8k4 shape for .f16 is missing")
    d, a, b, c = op.operands
    read_a, read_b = register_reader(a, a_type, m, k), register_reader(b, b_type, n, k)
    dtype = DTYPES[result]
    fragments = accumulator_fragments(m, n, 8 * dtype.itemsize)
    register = "b64" if result == "f64" else "b32"
    read_c, write_d = vector_reader(c, register), vector_writer(d, register)

    def step(t: Threads) -> None:
        require_whole(t, "mma")
        product = fragments.to_registers(multiply(read_a(t), read_b(t), is_integer))
        write_d(t, accumulate(read_c(t).view(dtype), product, saturates).view(DTYPES[register]))

    return step

"""`mma.sync`: each warp multiplies matrices in its own registers."""

from collections.abc import Sequence

from mosaic_sim.machine.masks import WARP
from mosaic_sim.machine.state import Multiplied, Threads
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.mma.exact_products import Multiplicand, Unit, multiply_exactly
from mosaic_sim.ops.mma.fragments import accumulator_fragments, require_whole
from mosaic_sim.ops.mma.multiplicands import bits_in_register, register_reader, take_shape
from mosaic_sim.ops.mma.products import accumulate, multiply
from mosaic_sim.ops.operands import vector_reader, vector_writer
from mosaic_sim.ptx.syntax import Operand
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
    choices = _INTEGER_OPERANDS if result == "s32" else _OPERANDS
    a_type, b_type = op.choice(*choices), op.choice(*choices)
    op.choice(result)
    if layouts != ("row", "col") or (a_type, m) == ("f16", 8):
        raise op.unsupported("the .m8n8k4 shape for .f16 is missing")
    return warp_product(op, "mma", (m, n, k), (result, a_type, b_type), op.operands, saturates)


def warp_product(
    op: Op,
    name: str,
    shape: tuple[int, int, int],
    types: tuple[str, str, str],
    operands: Sequence[Operand],
    saturates: bool = False,
) -> Step:
    """D = A B + C in each warp. `types` are those of D, A and B."""
    (m, n, k), (result, a_type, b_type), (d, a, b, c) = shape, types, operands
    is_integer = result == "s32"
    read_a, read_b = register_reader(a, a_type, m, k), register_reader(b, b_type, n, k)
    dtype = DTYPES[result]
    fragments = accumulator_fragments(m, n, 8 * dtype.itemsize)
    register = "b64" if result == "f64" else "b32"
    read_c, write_d = vector_reader(c, register), vector_writer(d, register)
    unit = Unit(op.module.target, name, bits_in_register(a_type), result)

    def step(t: Threads) -> None:
        require_whole(t, name)
        t.block.device.events.emit(Multiplied(m, n, k, len(t.mask.warps)))
        lhs, rhs, addend = read_a(t), read_b(t), read_c(t).view(dtype)
        if t.block.device.exact_mma and not is_integer:
            factors = Multiplicand(lhs, a_type), Multiplicand(rhs, b_type)
            exact = multiply_exactly(unit, *factors, fragments.to_matrices(addend))
            total = fragments.to_registers(exact)
        else:
            product = fragments.to_registers(multiply(lhs, rhs, is_integer))
            total = accumulate(addend, product, saturates)
        write_d(t, total.view(DTYPES[register]))

    return step

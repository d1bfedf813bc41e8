"""Builds and reads the ops whose form depends on the installed jaxlib."""

from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, vector
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.ir.ops import attribute_value, constant_value

EXPECT = "mosaic_gpu.arrive_expect_tx"
# In 0.10, that op's byte count is an attribute, with a setter, and an alias id has 32 bits.
EXPECTS_BY_ATTRIBUTE = vars(mosaic_gpu.ArriveExpectTxOp)["expect_tx"].fset is not None
_ALIAS_ID_BITS = 64 if hasattr(mosaic_gpu.SliceTmemOp, "alias_id") else 32
HAS_CONVERGENT_ASM = hasattr(llvm.InlineAsmOp, "convergent")


def constant(type_: ir.Type, value: int | float | ir.Attribute) -> ir.Value:
    # jaxlib replaces the generated builder, but mypy sees only that one.
    return arith.constant(type_, value)  # type: ignore[call-arg, arg-type]


def make_convergent(assembly: ir.Operation) -> None:
    """Keeps LLVM from copying assembly that whole warps execute into divergent branches."""
    if HAS_CONVERGENT_ASM:
        assembly.attributes["convergent"] = ir.UnitAttr.get()
        return
    # LLVM copies no block that holds a convergent intrinsic.
    with ir.InsertionPoint(assembly), assembly.location:
        nvvm.bar_warp_sync(constant(ir.IntegerType.get_signless(32), -1))


def set_alias_id(slice_: ir.Operation, alias_id: int) -> None:
    type_ = ir.IntegerType.get_signless(_ALIAS_ID_BITS)
    slice_.attributes["alias_id"] = ir.IntegerAttr.get(type_, alias_id)


def slice_tmem(type_: ir.Type, source: ir.Value, offset: int, alias_id: int) -> ir.Value:
    op = mosaic_gpu.SliceTmemOp(type_, source, offset)
    set_alias_id(op.operation, alias_id)
    return op.result


def concatenate(parts: Sequence[ir.Value], dim: int) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    if hasattr(mosaic_gpu, "vector_concat"):
        return mosaic_gpu.vector_concat(parts, dim)
    shape, element = list(parts[0].type.shape), parts[0].type.element_type
    shape[dim] = sum(part.type.shape[dim] for part in parts)
    zero = (ir.FloatAttr if isinstance(element, ir.FloatType) else ir.IntegerAttr).get(element, 0)
    whole = vector.broadcast(ir.VectorType.get(shape, element), constant(element, zero))
    offsets = [0] * len(shape)
    for part in parts:
        whole = vector.insert_strided_slice(part, whole, offsets, [1] * len(shape))
        offsets[dim] += part.type.shape[dim]
    return whole


def expected_bytes(expectation: ir.Operation) -> int | None:
    if EXPECTS_BY_ATTRIBUTE:
        return attribute_value(expectation, "expect_tx")
    return constant_value(expectation.operands[1])


def set_expected_bytes(expectation: ir.Operation, count: int) -> None:
    i32 = ir.IntegerType.get_signless(32)
    if EXPECTS_BY_ATTRIBUTE:
        expectation.attributes["expect_tx"] = ir.IntegerAttr.get(i32, count)
    else:
        with ir.InsertionPoint(expectation):
            expectation.operands[1] = constant(i32, count)

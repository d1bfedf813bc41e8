"""Ops and arrays, in the words of the kernel's author."""

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import VECTOR_LOAD, VECTOR_STORE
from mosaic_passes.ir.ops import format_shape, integers_attribute, is_smem, is_tmem
from mosaic_passes.ir.vectors import BROADCAST_IN_DIM, MULTI_REDUCTION, SHAPE_CAST, SLICE

_VERBS = {BROADCAST_IN_DIM: "broadcast", SHAPE_CAST: "reshape", SLICE: "slice"}
_REDUCTIONS = {"add": "sum", "mul": "product", "max": "maximum", "min": "minimum"}
_PALLAS_NAMES = {
    **_VERBS,
    MULTI_REDUCTION: "reduction",
    VECTOR_LOAD: "load",
    VECTOR_STORE: "store",
    "mosaic_gpu.vector_concat": "concatenation",
    "mosaic_gpu.async_store_smem_to_tmem": "async_copy_smem_to_tmem",
    "mosaic_gpu.async_load": "copy_gmem_to_smem",
    "mosaic_gpu.async_store": "copy_smem_to_gmem",
    "mosaic_gpu.custom_primitive": "inline_mgpu",
    "mosaic_gpu.with_transforms": "transforms",
    "memref.subview": "slice",
    "scf.for": "loop",
    "scf.while": "loop",
    "scf.index_switch": "conditional",
    "scf.if": "conditional",
}


def pallas_name(op: ir.Operation) -> str:
    return _PALLAS_NAMES.get(op.name, op.name.partition(".")[2])


def array_of(op: ir.Operation) -> ir.Value | None:
    """The first operand of `op` that is in registers, or else such a result."""
    values = (*op.operands, *list(op.results)[:1])
    return next((value for value in values if isinstance(value.type, ir.VectorType)), None)


def describe_type(type_: ir.ShapedType) -> str:
    kind = "array"
    if isinstance(type_, ir.MemRefType):
        kind = f"{'SMEM' if is_smem(type_) else 'TMEM' if is_tmem(type_) else 'GMEM'} ref"
    return f"{format_shape(type_.shape) or 'scalar'} {type_.element_type} {kind}"


def describe(op: ir.Operation) -> str:
    """As in "the sum over axis 1 of the 4x128x32 f32 array"."""
    operands = [value.type for value in op.operands if isinstance(value.type, ir.ShapedType)]
    results = [value.type for value in op.results if isinstance(value.type, ir.ShapedType)]
    if op.name == MULTI_REDUCTION:
        kind = str(op.attributes["kind"]).partition("<")[2][:3]
        axes = integers_attribute(op, "reduction_dims")
        over = f"{'axis' if len(axes) == 1 else 'axes'} {', '.join(map(str, axes))}"
        name = _REDUCTIONS.get(kind, "reduction")
        return f"the {name} over {over} of the {describe_type(operands[0])}"
    if op.name in _VERBS:
        shape = format_shape(results[0].shape)
        return f"the {_VERBS[op.name]} of the {describe_type(operands[0])} to {shape}"
    if op.name == VECTOR_LOAD:
        return f"the load from the {describe_type(operands[0])}"
    if op.name == VECTOR_STORE:
        return f"the store to the {describe_type(operands[1])}"
    name = pallas_name(op)
    types = dict.fromkeys(
        f"the {describe_type(type_)}"
        for type_ in operands or results
        if "barrier" not in str(type_.element_type)
    )
    return f"the {name} of {' and '.join(types)}" if types else f"the {name}"

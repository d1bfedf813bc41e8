"""Gives the dialect's ops from another release their installed form, or refuses them."""

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.aliasing import MAX_SCOPED_ALIAS_ID
from mosaic_passes.core import releases
from mosaic_passes.core.capture_record import SWIZZLE, CaptureRecord
from mosaic_passes.core.diagnostics import Diagnostic, DiagnosticError
from mosaic_passes.hardware import targets
from mosaic_passes.ir import buffers, dialect
from mosaic_passes.ir.layouts import Transforms, row_swizzle
from mosaic_passes.ir.ops import (
    INLINE_PTX,
    array_attribute,
    attribute_value,
    constant_value,
    is_smem,
    position,
    ptx_of,
    walk,
)
from mosaic_passes.ir.views import WITH_TRANSFORMS

# Attributes that no op declares, and that all releases treat alike.
_UNDECLARED = {"operandSegmentSizes", "alias_id"}


class _Refused(Exception):
    """Why an op would not mean the same under the installed release."""


def adapt(
    module: ir.Operation, restored: list[ir.Operation], release: str, rule: str
) -> list[ir.Operation]:
    """Returns `restored`, with the ops that have taken the place of some."""
    origin, op = releases.numbers_of(release), module
    union_ids: dict[int, int] = {}
    try:
        _require_one_gpu(module, origin)
        for op in walk(module):
            if op.name.startswith("mosaic_gpu.") and op.context.is_registered_operation(op.name):
                _require_same_meaning(op, origin)
            elif op.name == INLINE_PTX and not dialect.HAS_CONVERGENT_ASM:
                _keep_convergent(op)
        adapted = []
        for op in restored:
            _renumber_alias(op, union_ids)
            _keep_optimization(op, origin)
            adapted.append(op := _convert_expectation(op) if op.name == dialect.EXPECT else op)
            _require_known_attributes(op)
    except _Refused as reason:
        raise DiagnosticError([Diagnostic(rule, "error", str(reason), *position(op))]) from None
    return adapted


def _require_one_gpu(module: ir.Operation, origin: tuple[int, ...]) -> None:
    record = CaptureRecord.read(module)
    is_same_series = origin[:2] == releases.NUMBERS[:2]
    if record and record.device_collective and not is_same_series:
        raise _Refused("the kernel reaches other GPUs, and the two tell it about them differently")
    if record and record.num_peers and not is_same_series:
        raise _Refused("the kernel spans several GPUs, and the two pass its arguments differently")


def _require_same_meaning(op: ir.Operation, origin: tuple[int, ...]) -> None:
    if targets.swizzle_follows_tiling(origin) != targets.SWIZZLE_FOLLOWS_TILING:
        if SWIZZLE in op.attributes:
            raise _Refused(f"{op.name} has a {SWIZZLE}, which only JAX 0.10 heeds")
        if _has_implied_swizzle(op):
            raise _Refused("a buffer has tiles but no swizzle, and only JAX 0.10 would add one")
    could = targets.expects_on_tensor_core_barriers(origin)
    if could and not targets.EXPECTS_ON_TENSOR_CORE_BARRIERS:
        announces = op.name in (dialect.EXPECT, buffers.ASYNC_STORE_SMEM)
        if announces and any("orders_tensor_core = true" in str(v.type) for v in op.operands):
            raise _Refused(f"{op.name} would arrive too often on a barrier that orders MMAs")


def _has_implied_swizzle(op: ir.Operation) -> bool:
    if op.name == WITH_TRANSFORMS:
        stated = [op.attributes.get("transforms")]
    elif op.name == buffers.CUSTOM_PRIMITIVE:
        stated = [*array_attribute(op, "in_transforms")]
    else:
        return False
    views = (value.type for value in op.operands if is_smem(value.type))
    return any(
        isinstance(transforms, ir.ArrayAttr)
        and not any(isinstance(t, mosaic_gpu.SwizzleTransformAttr) for t in transforms)
        and row_swizzle(Transforms.from_attribute(transforms, view).tiling, view)
        for transforms, view in zip(stated, views, strict=False)
    )


def _keep_convergent(assembly: ir.Operation) -> None:
    if ptx_of(assembly).startswith(("bar.", "tcgen05.wait")):
        dialect.make_convergent(assembly)


def _renumber_alias(op: ir.Operation, union_ids: dict[int, int]) -> None:
    """A union's members have hashes for ids, which 32 bits do not hold."""
    old = op.attributes.get("alias_id")
    if isinstance(old, ir.IntegerAttr):
        is_scoped = 0 <= old.value < MAX_SCOPED_ALIAS_ID
        new = old.value if is_scoped else union_ids.setdefault(old.value, -1 - len(union_ids))
        dialect.set_alias_id(op, new)


def _keep_optimization(op: ir.Operation, origin: tuple[int, ...]) -> None:
    """Before 0.12, no access to GMEM is optimized, and one to SMEM need be only on request."""
    was_required = targets.optimizes_by_default(origin)
    is_access = op.name in (buffers.VECTOR_LOAD, buffers.VECTOR_STORE)
    if not is_access or was_required == targets.OPTIMIZES_BY_DEFAULT:
        return
    if was_required and attribute_value(op, "optimized"):
        del op.attributes["optimized"]
    elif not was_required and not any(is_smem(value.type) for value in op.operands):
        op.attributes["optimized"] = ir.BoolAttr.get(False)


def _convert_expectation(op: ir.Operation) -> ir.Operation:
    stated = op.attributes.get("expect_tx")
    count: int | ir.Value | None
    if dialect.EXPECTS_BY_ATTRIBUTE and len(op.operands) == 2:
        if (count := constant_value(op.operands[1])) is None:
            raise _Refused(f"{op.name} needs a constant number of bytes")
    elif not dialect.EXPECTS_BY_ATTRIBUTE and isinstance(stated, ir.IntegerAttr) and op.operands:
        with ir.InsertionPoint(op), op.location:
            count = dialect.constant(stated.type, stated.value)
    else:
        return op
    with ir.InsertionPoint(op), op.location:
        converted = mosaic_gpu.ArriveExpectTxOp(op.operands[0], count)
    op.erase()
    return converted.operation


def _require_known_attributes(op: ir.Operation) -> None:
    """The lowering would ignore the others."""
    for name in list(op.attributes):
        if "." in name or name in _UNDECLARED or hasattr(type(op.opview), name):
            continue
        if op.attributes[name] != ir.BoolAttr.get(False):
            raise _Refused(f"{op.name} has no attribute '{name}'")
        del op.attributes[name]

"""What the rewrites need from the lowering, and JAX 0.10 does not do by itself."""

import contextvars
from collections.abc import Callable
from typing import Any

from jax.experimental.mosaic.gpu import layouts
from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_opt.jax_internals.releases.names import MOSAIC
from mosaic_opt.jax_internals.releases.patching import PatchSet, bound
from mosaic_passes.core.capture_record import SWIZZLE
from mosaic_passes.hardware.targets import SWIZZLE_FOLLOWS_TILING
from mosaic_passes.ir.ops import attribute_value, owner

PATCHES = PatchSet()

_swizzle: contextvars.ContextVar[int | None] = contextvars.ContextVar("swizzle", default=None)


def _lower_copy(original: Callable[..., Any], context: Any, op: Any) -> Any:
    with bound(_swizzle, attribute_value(op.operation, SWIZZLE)):
        return original(context, op)


def _copy(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """0.10 can swizzle an untiled copy, but its dialect has no way to ask for that."""
    if swizzle := _swizzle.get():
        options["swizzle"] = mosaic_gpu.SwizzlingMode(swizzle)
    return original(*args, **options)


def _read_registers(
    original: Callable[..., Any], value: ir.Value, *args: Any, **kwargs: Any
) -> Any:
    """0.10 wants their shape stated, which later releases take from the layout."""
    attributes = owner(value).attributes
    if "layout" in attributes and "registers_shape" not in attributes:
        layout = layouts.from_layout_attr(attributes["layout"])
        sizes = layout.registers_shape(tuple(value.type.shape))
        i64 = ir.IntegerType.get_signless(64)
        shape = [ir.IntegerAttr.get(i64, size) for size in sizes]
        attributes["registers_shape"] = ir.ArrayAttr.get(shape)
    return original(value, *args, **kwargs)


if SWIZZLE_FOLLOWS_TILING:
    PATCHES.wrap(f"{MOSAIC}.dialect_lowering:_fragmented_array_from_ir")(_read_registers)
    PATCHES.wrap_op("AsyncLoadOp")(_lower_copy)
    PATCHES.wrap_op("AsyncStoreOp")(_lower_copy)
    PATCHES.wrap(f"{MOSAIC}.launch_context:LaunchContext.async_copy")(_copy)

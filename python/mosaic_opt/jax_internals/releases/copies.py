"""TMA copies before 0.12."""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

from jax.experimental.mosaic.gpu import dialect_lowering, launch_context, utils
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_opt.jax_internals.patching import PatchSet
from mosaic_passes.analysis.buffers import ASYNC_LOAD, ASYNC_STORE
from mosaic_passes.analysis.ops import attribute_value
from mosaic_passes.capture_record import SWIZZLE
from mosaic_passes.targets import SWIZZLE_FOLLOWS_TILING

PATCHES = PatchSet()

_swizzle: contextvars.ContextVar[int | None] = contextvars.ContextVar("swizzle", default=None)


def _lower_copy(original: Callable[..., Any], context: Any, op: Any) -> Any:
    token = _swizzle.set(attribute_value(op.operation, SWIZZLE))
    try:
        return original(context, op)
    finally:
        _swizzle.reset(token)


def _copy(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """0.10 can swizzle an untiled copy, but its dialect has no way to ask for that."""
    if swizzle := _swizzle.get():
        options["swizzle"] = mosaic_gpu.SwizzlingMode(swizzle)
    return original(*args, **options)


if SWIZZLE_FOLLOWS_TILING:
    PATCHES.wrap(dialect_lowering._lowerings, ASYNC_LOAD)(_lower_copy)
    PATCHES.wrap(dialect_lowering._lowerings, ASYNC_STORE)(_lower_copy)
    PATCHES.wrap(launch_context.LaunchContext, "async_copy")(_copy)


def newest_locals(names: Mapping[str, Any]) -> Mapping[str, Any]:
    """For the locals of an older `async_copy`, what 0.12 has there. Empty if that is unknown."""
    if "gmem_ref" not in names or names["leader_tracked"] is not None:
        return {}
    array, window = names["gmem_ref"], names["gmem_slice"]
    if any(hasattr(index, "registers") for index in window):  # A gather.
        return {}
    _, lengths, is_squeezed = utils.parse_indices(window, array.type.shape, check_oob=False)
    squeezed = tuple(axis for axis, yes in enumerate(is_squeezed) if yes)
    # A transpose leads the transforms of a squeezed copy, but only once they are prepared.
    leading = (None,) * (bool(squeezed) and "squeezed_dims" not in names)
    return {
        **names,
        "untransformed_gmem_ref": array,
        "untransformed_slice_shape": lengths,
        "squeezed_dims": squeezed,
        "gather_indices": None,
        "gmem_transform": (*leading, *names["gmem_transform"]),
    }

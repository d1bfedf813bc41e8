"""Lets the code around a simulated kernel ask for a product by an algorithm that only GPUs have."""

from collections.abc import Callable
from typing import Any

from mosaic_opt.jax_internals.releases.patching import PatchSet
from mosaic_opt.jax_internals.session import current_simulation

PATCHES = PatchSet("a product outside a kernel may have only the CPU's algorithms")


@PATCHES.wrap("jax._src.lax.lax:_handle_dot_precision")
def _as_on_gpu(
    original: Callable[..., Any], ctx: Any, lhs: Any, rhs: Any, precision: Any, platform: str
) -> Any:
    """The operands get the algorithm's types, and the CPU then multiplies them in its own way."""
    try:
        return original(ctx, lhs, rhs, precision, platform)
    except ValueError:
        if not (current_simulation() and platform == "cpu"):
            raise
    *converted, _algorithm = original(ctx, lhs, rhs, precision, "cuda")
    return *converted, {}

"""Marks the ops of a cast to bool, which JAX lowers like a cast to any narrower integer."""

from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir

from mosaic_opt.jax_internals.marks import emitted
from mosaic_opt.jax_internals.releases.patching import PatchSet
from mosaic_opt.jax_internals.session import current_session
from mosaic_passes.core.capture_record import CAST_TO_BOOL
from mosaic_passes.rules.values.cast_to_bool import CLAMPS, TRUNCATIONS

PATCHES = PatchSet("casts to bool are not checked")


def _mark(original: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    if not (current_session() and ctx.avals_out[0].dtype == bool):
        return original(ctx, *args, **params)
    with emitted.collecting(*CLAMPS, *TRUNCATIONS) as ops:
        result = original(ctx, *args, **params)
    for op in ops:
        op.attributes[CAST_TO_BOOL] = ir.UnitAttr.get()
    return result


for _semantics in ("WGxWG", "WGxWARP", "LANExWG"):
    PATCHES.wrap_primitive("jax.lax:convert_element_type_p", _semantics)(_mark)

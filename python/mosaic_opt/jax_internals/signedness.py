"""Notes on an op whether its integers are signed. Pallas knows that, and MLIR's types do not."""

from collections.abc import Callable
from typing import Any

import jax
from jaxlib.mlir import ir

from mosaic_opt.jax_internals.patching import PatchSet
from mosaic_opt.jax_internals.releases import pallas
from mosaic_opt.jax_internals.releases.names import PALLAS
from mosaic_opt.jax_internals.session import current_session
from mosaic_passes.capture_record import SIGNED

_REMOTE_STORES = PatchSet()
PATCHES = (_REMOTE_STORES,)


@_REMOTE_STORES.wrap_entry(pallas.warpgroup_rules, f"{PALLAS}.primitives:async_store_smem_p")
def _note_signedness(original: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    results = original(ctx, *args, **params)
    if current_session() and params["atomic"]:
        ops = ir.InsertionPoint.current.block.operations
        is_signed = jax.dtypes.issubdtype(ctx.avals_in[0].dtype, jax.numpy.signedinteger)
        ops[len(ops) - 1].attributes[SIGNED] = ir.BoolAttr.get(bool(is_signed))
    return results

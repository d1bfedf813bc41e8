"""Marks the waits of an `emit_pipeline` that let too many `cp.async` copies stay under way.

JAX counts as if each stage were refilled at once. With `delay_release`, fewer copies follow the one
that a step needs, so the wait can end before that one has landed.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxlib.mlir import ir

from mosaic_opt.jax_internals.marks import emitted
from mosaic_opt.jax_internals.releases.names import PALLAS
from mosaic_opt.jax_internals.releases.patching import PatchSet
from mosaic_opt.jax_internals.session import current_session
from mosaic_passes.core import releases
from mosaic_passes.rules.copies.cp_async import SAFE_GROUPS, WAIT

PATCHES = PatchSet("before Hopper, only the simulator finds the race of a delay_release")

_LOCALS = {"in_brefs", "copies_per_step", "max_concurrent_steps", "num_steps"}


class _TooMany(int):
    """The count of a wait, which gets into the jaxpr as it is."""

    safe: int


def _safe_count(count: int, pipeline: Mapping[str, Any]) -> int:
    """Only the most delayed copies are sure to follow those of the step."""
    stages, steps = pipeline["max_concurrent_steps"], pipeline["num_steps"]
    copied = (ref.spec for ref in pipeline["in_brefs"] if ref.smem_ref is not None)
    delays = [getattr(spec, "delay_release", 0) for spec in copied]
    if not any(delays) or (isinstance(steps, int) and steps <= stages):
        return count
    ahead = min(count // pipeline["copies_per_step"], max(stages - 1 - max(delays), 0))
    return ahead * delays.count(max(delays))


def _trace_wait(original: Callable[[int], None], n: int) -> None:
    frame = inspect.currentframe() if current_session() else None
    while frame and frame.f_globals.get("__name__", "").startswith(("mosaic_opt.", "functools")):
        frame = frame.f_back
    is_pipeline = frame and frame.f_globals.get("__name__") == f"{PALLAS}.pipeline"
    names = frame.f_locals if frame and is_pipeline else {}
    if names.keys() >= _LOCALS and (safe := _safe_count(n, names)) < n:
        n = _TooMany(n)
        n.safe = safe
    original(n)


def _lower_wait(original: Callable[..., Any], ctx: Any, *, n: int) -> Any:
    if not (isinstance(n, _TooMany) and current_session()):
        return original(ctx, n=n)
    with emitted.collecting(WAIT) as waits:
        results = original(ctx, n=n)
    for op in waits:
        op.attributes[SAFE_GROUPS] = ir.IntegerAttr.get(op.attributes["n"].type, n.safe)
    return results


if releases.NUMBERS >= (0, 12, 1):
    PATCHES.wrap(f"{PALLAS}.primitives:wait_gmem_to_smem")(_trace_wait)
    for _semantics in ("WGxWG", "LANExWG"):
        PATCHES.wrap_primitive(f"{PALLAS}.primitives:wait_gmem_to_smem_p", _semantics)(_lower_wait)

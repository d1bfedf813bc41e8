"""Lowers a whole function for a GPU that need not be there."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from mosaic_opt.jax_internals import devices, failures
from mosaic_opt.jax_internals.hook import caches, hooks
from mosaic_opt.jax_internals.session import (
    DEFAULT_TIME_LIMIT,
    Findings,
    Session,
    is_simulating,
    thread_session,
)
from mosaic_opt.jax_internals.user_lines import keeping_frames
from mosaic_opt.launch.simulated_kernel import Simulation
from mosaic_opt.results.errors import KernelError, ToolchainError
from mosaic_passes import Target
from mosaic_passes.core.diagnostics import has_errors
from mosaic_passes.driver.rule_settings import RuleLevels, RuleSettings


def lower_kernels(
    fn: Callable[..., Any],
    args: Sequence[Any],
    target: Target,
    *,
    legalize: bool = False,
    capture: bool = False,
    rules: RuleLevels | RuleSettings | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
    simulation: Simulation | None = None,
) -> Findings:
    if not callable(fn):
        raise TypeError(f"expected a function, but got {type(fn).__name__}")
    devices.start_backends_quietly()
    shapes = jax.tree.map(_abstract, tuple(args))
    found = Findings()
    session = Session(
        legalize=legalize,
        capture=capture,
        time_limit=time_limit,
        rules=RuleSettings.of(rules),
        target=target,
        offline=object(),
        simulation=simulation,
    )

    def lower() -> Any:
        traced = jax.jit(lambda *args: fn(*args)).trace(*shapes)
        return traced.lower(lowering_platforms=("cpu" if is_simulating() else "cuda",))

    token = hooks.findings.set(found)
    try:
        with hooks.installed(), thread_session(session), keeping_frames():
            try:
                found.lowered = lower()
            except KernelError as error:
                found.diagnostics += hooks.offering_rewrites(error.diagnostics, lower)
                found.cause = found.cause or error.__cause__
            except ToolchainError:
                raise
            except Exception as error:
                if not has_errors(found.diagnostics):
                    explained = session.rules.apply_to_failure(failures.explain(error), error)
                    found.diagnostics += hooks.offering_rewrites(explained, lower)
                    found.cause = error
    finally:
        hooks.findings.reset(token)
        caches.count_call()
        found.seen.clear()
        found.buffers.clear()
    return found


def _abstract(argument: Any) -> jax.ShapeDtypeStruct:
    """Drops the argument's data and the device that it lives on."""
    try:
        aval = jax.typeof(argument)
    except TypeError:
        kind = type(argument).__name__
        raise TypeError(f"expected an array or a jax.ShapeDtypeStruct, but got {kind}") from None
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)

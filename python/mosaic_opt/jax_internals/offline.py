"""Lowers a whole function for a GPU that need not be there."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mosaic_opt.jax_internals import devices, failures, inference
from mosaic_opt.jax_internals.hook import caches, hooks
from mosaic_opt.jax_internals.hook.findings import Findings, collecting
from mosaic_opt.jax_internals.releases.names import resolve
from mosaic_opt.jax_internals.releases.patching import bound
from mosaic_opt.jax_internals.session import Session, current_simulation, thread_session
from mosaic_opt.jax_internals.user_lines import keeping_frames
from mosaic_opt.results.errors import KernelError, ToolchainError
from mosaic_passes.core.diagnostics import has_errors


def lower_kernels(fn: Callable[..., Any], args: Sequence[Any], session: Session) -> Findings:
    if not callable(fn):
        raise TypeError(f"expected a function, but got {type(fn).__name__}")
    devices.start_backends_quietly()
    shapes = shapes_of(args)
    found, session = Findings(), dataclasses.replace(session, call=object())

    def lower() -> Any:
        traced = jax.jit(lambda *args: fn(*args)).trace(*shapes)
        return traced.lower(lowering_platforms=("cpu" if current_simulation() else "cuda",))

    with (
        bound(collecting, found),
        hooks.installed(),
        thread_session(session),
        keeping_frames(),
        inference.limited_to(session.time_limit),
    ):
        try:
            found.lowered = lower()
        except KernelError as error:
            found.add_failure(hooks.offering_rewrites(error.diagnostics, lower), error.__cause__)
        except ToolchainError:
            raise
        except Exception as error:
            if not has_errors(found.diagnostics):
                explained = session.rules.apply_to_failure(failures.explain(error), error)
                found.add_failure(hooks.offering_rewrites(explained, lower), error)
    caches.count_call()
    found.hooked.clear()
    return found


def shapes_of(args: Sequence[Any]) -> tuple[Any, ...]:
    """All that `lower_kernels` reads of its arguments."""
    return jax.tree.map(_abstract, tuple(args))


def outside_of_tracing(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` under the session, but with arrays that have values."""
    with resolve("jax._src.core:eval_context")():
        return function(*args)


def _abstract(argument: Any) -> jax.ShapeDtypeStruct:
    """Drops the argument's data and the device that it lives on."""
    try:
        aval = jax.typeof(argument)
    except TypeError:
        kind = type(argument).__name__
        raise TypeError(f"expected an array or a jax.ShapeDtypeStruct, but got {kind}") from None
    sharding = None if aval.sharding.mesh.empty else aval.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)

"""Follows each kernel of a whole program: counts it, saves it, and reports its faults at once.

These wrappers go around those of `hooks`, and are inert in any other mode.
"""

import contextlib
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from jax._src.interpreters import mlir

from mosaic_opt.jax_internals import failures
from mosaic_opt.jax_internals.cpu import jax_errors
from mosaic_opt.jax_internals.hook.findings import Findings, collecting
from mosaic_opt.jax_internals.releases import pallas
from mosaic_opt.jax_internals.releases.names import MOSAIC
from mosaic_opt.jax_internals.releases.patching import PatchSet, bound
from mosaic_opt.jax_internals.session import Mode, current_session, thread_session
from mosaic_opt.launch.simulation import Simulation
from mosaic_opt.results.errors import LOWERING_FAILED, KernelError
from mosaic_passes.core.diagnostics import has_errors

_CALLS = PatchSet()
_TRACING = PatchSet("a fault that comes up while a kernel is traced is not counted or saved")
PATCHES = (_CALLS, _TRACING)

_KERNEL_MODULES = ("jax._src.pallas.mosaic_gpu.", "jax.experimental.mosaic.gpu.")
# On a module from `as_gpu_kernel`, which is built long before it is lowered: its captured text.
_plain_texts: dict[Any, str] = {}


def lower_kernel(rule: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    """Applies a kernel's lowering rule."""
    if not (program := _program()):
        return rule(ctx, *args, **params)
    program.lowered_kernels += 1
    body = pallas.body_of(params)
    lower_again = functools.partial(rule, ctx, *args, **params | {"debug": False})
    text = _plain_texts.get(params["module"]) if body is None else _text_to_dump(lower_again)
    with bound(collecting, found := Findings()):
        try:
            results = rule(ctx, *args, **params)
        except KernelError as error:
            found.add_failure(list(error.diagnostics), error.__cause__)
    if program.dump:
        program.dump.save(_name(found, params), text, found.ptx)
    if not has_errors(found.diagnostics):
        return results
    cause = found.cause
    if body is not None and not (cause or found.kernels or program.keep_going):
        cause = jax_errors.jax_exception_from(lower_again)
    fault = jax_errors.as_jax_would_raise(KernelError(dict.fromkeys(found.diagnostics)), cause)
    program.on_fault(fault)
    if not program.keep_going:
        raise fault from cause
    program.skipped_calls += 1
    return [mlir.full_like_aval(ctx, 0, aval) for aval in ctx.avals_out]


def as_fault(error: BaseException) -> KernelError | None:
    """Also explains what JAX refuses outside any kernel, such as the shape of a buffer."""
    if isinstance(error, KernelError):
        return error
    modules = [f.f_globals.get("__name__") or "" for f, _ in traceback.walk_tb(error.__traceback__)]
    if not (isinstance(error, Exception) and modules and modules[-1].startswith(_KERNEL_MODULES)):
        return None
    explained = failures.explain(error)
    return None if any(d.rule == LOWERING_FAILED for d in explained) else KernelError(explained)


def _name(found: Findings, params: dict[str, Any]) -> str:
    if (body := pallas.body_of(params)) is not None:
        return params["name"] or body.debug_info.func_name
    return found.kernels[-1].name if found.kernels else "kernel"


def _program() -> Simulation | None:
    session = current_session()
    return session.simulation if session and session.mode is Mode.PROGRAM else None


def _text_to_dump(build: Callable[[], object]) -> str | None:
    """Capturing changes a module, so the kernel is built once more for it."""
    session, found = current_session(), Findings()
    if session and session.simulation and session.simulation.dump:
        session = dataclasses.replace(session, mode=Mode.CAPTURE, legalize=False, simulation=None)
        with bound(collecting, found), thread_session(session), contextlib.suppress(KernelError):
            build()
    return found.texts[0] if found.texts else None


@contextlib.contextmanager
def _noting_faults() -> Iterator[None]:
    try:
        yield
        return
    except KernelError as error:
        if not (program := _program()) or collecting.get():
            raise
        own, cause = jax_errors.programs_own_exception(error), error.__cause__
        fault = jax_errors.as_jax_would_raise(error, cause)
    if own:
        raise own from own.__cause__
    program.on_fault(fault)
    raise fault from cause


@_TRACING.wrap("jax._src.pallas.mpmd:mpmd_map_tracing_context")
@contextlib.contextmanager
def _trace_kernel(original: Callable[..., Any], *args: Any) -> Iterator[None]:
    with _noting_faults(), original(*args):
        yield


@_TRACING.wrap(f"{MOSAIC}.core:_kernel_to_module")
def _build_plain_kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    text = _text_to_dump(lambda: original(*args, **kwargs))
    try:
        with _noting_faults():
            built = original(*args, **kwargs)
    except KernelError:
        if (program := _program()) and program.dump:
            program.dump.save(getattr(args[0], "__name__", "kernel"), text, None)
        raise
    if text:
        _plain_texts[built[0]] = text
    return built


@_CALLS.wrap("jax._src.pjit:_get_fastpath_data")
def _stay_in_python(
    original: Callable[..., Any], executable: Any, *args: Any, **kwargs: Any
) -> Any:
    """From its second call on, a jitted function would bypass the wrapper in `faults`."""
    if getattr(getattr(executable, "unsafe_call", None), "has_host_callbacks", False):
        return None
    return original(executable, *args, **kwargs)

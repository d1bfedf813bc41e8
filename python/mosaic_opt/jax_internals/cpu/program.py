"""Follows each kernel of a whole program through its lowering, and tells the journal.

These wrappers go around those of `hooks`, and are inert in a session without a journal.
"""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from jax._src.interpreters import mlir

from mosaic_opt.jax_internals import failures
from mosaic_opt.jax_internals.cpu import jax_errors
from mosaic_opt.jax_internals.hook import hooks
from mosaic_opt.jax_internals.releases import pallas
from mosaic_opt.jax_internals.releases.names import MOSAIC
from mosaic_opt.jax_internals.releases.patching import PatchSet
from mosaic_opt.jax_internals.session import Findings, Session, current_session, thread_session
from mosaic_opt.results.errors import LOWERING_FAILED, KernelError
from mosaic_passes.core.diagnostics import has_errors

PATCHES = PatchSet("a fault that comes up while a kernel is traced is not counted or saved")

_KERNEL_MODULES = ("jax._src.pallas.mosaic_gpu.", "jax.experimental.mosaic.gpu.")
# On a module from `as_gpu_kernel`, which is built long before it is lowered: its captured text.
_plain_texts: dict[Any, str] = {}


def lower_kernel(rule: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    """Applies a kernel's lowering rule."""
    session = current_session()
    if not (session and (journal := session.journal)):
        return rule(ctx, *args, **params)
    journal.kernels += 1
    text = _plain_texts.get(params.get("module"))
    is_pallas = pallas.body_of(params) is not None

    def lower_again() -> None:
        rule(ctx, *args, **params | {"debug": False})

    if journal.dump and is_pallas:
        text = _captured(session, lower_again)
    with _collecting() as found:
        try:
            results = rule(ctx, *args, **params)
        except KernelError as error:
            found.diagnostics += error.diagnostics
            found.cause = error.__cause__
    if journal.dump:
        journal.dump.save(_name(found, params), text, found.ptx)
    if not has_errors(found.diagnostics):
        return results
    if is_pallas and not (found.cause or found.kernels or journal.keep_going):
        found.cause = jax_errors.jax_exception_from(lower_again)
    fault = jax_errors.as_jax_would_raise(
        KernelError(dict.fromkeys(found.diagnostics)), found.cause
    )
    journal.on_fault(fault)
    if not journal.keep_going:
        raise fault from found.cause
    journal.skipped_calls += 1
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


@contextlib.contextmanager
def _collecting() -> Iterator[Findings]:
    token = hooks.findings.set(found := Findings())
    try:
        yield found
    finally:
        hooks.findings.reset(token)


def _captured(session: Session, build: Callable[[], object]) -> str | None:
    """Capturing changes a module, so the kernel is built once more for it."""
    capturing = dataclasses.replace(
        session, capture=True, legalize=False, simulation=None, journal=None
    )
    with _collecting() as found, thread_session(capturing), contextlib.suppress(KernelError):
        build()
    return found.texts[0] if found.texts else None


@contextlib.contextmanager
def _noting_faults() -> Iterator[None]:
    session = current_session()
    try:
        yield
        return
    except KernelError as error:
        if not (session and session.journal) or hooks.findings.get():
            raise
        own, cause = jax_errors.programs_own_exception(error), error.__cause__
        fault = jax_errors.as_jax_would_raise(error, cause)
    if own:
        raise own from own.__cause__
    session.journal.on_fault(fault)
    raise fault from cause


@PATCHES.wrap("jax._src.pallas.mpmd:mpmd_map_tracing_context")
@contextlib.contextmanager
def _trace_kernel(original: Callable[..., Any], *args: Any) -> Iterator[None]:
    with _noting_faults(), original(*args):
        yield


@PATCHES.wrap(f"{MOSAIC}.core:_kernel_to_module")
def _build_plain_kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    session = current_session()
    dump = session.journal.dump if session and session.journal else None
    text = _captured(session, lambda: original(*args, **kwargs)) if session and dump else None
    try:
        with _noting_faults():
            built = original(*args, **kwargs)
    except KernelError:
        if dump:
            dump.save(getattr(args[0], "__name__", "kernel"), text, None)
        raise
    if text:
        _plain_texts[built[0]] = text
    return built

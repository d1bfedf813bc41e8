"""Runs the passes inside JAX's lowering.

The hook is the exit of `core._launch`: the kernel's IR is complete there, and neither the C++
verifier nor layout inference has seen it. Every wrapper is inert in a thread without a session.
"""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax._src.interpreters import mlir
from jax._src.pallas.mosaic_gpu import core as pallas_core
from jax.experimental.mosaic.gpu import core
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from mosaic_opt.jax_internals import (
    dead_ends,
    devices,
    failures,
    forks,
    inference,
    locations,
    repeats,
)
from mosaic_opt.jax_internals.capture import recording
from mosaic_opt.jax_internals.capture.recording import CallOptions
from mosaic_opt.jax_internals.frames import with_room
from mosaic_opt.jax_internals.hook import (
    any_shape,
    any_transforms,
    any_types,
    copy_retry,
    dots,
    jax_first,
    lane_checks,
    lane_fallback,
    layout_retry,
)
from mosaic_opt.jax_internals.hook.findings import Findings, collecting
from mosaic_opt.jax_internals.marks import (
    bool_casts,
    iotas,
    pipeline_waits,
    signedness,
    wrapping_casts,
)
from mosaic_opt.jax_internals.op_lines import locating_ops
from mosaic_opt.jax_internals.releases import backports, pallas, patching, support
from mosaic_opt.jax_internals.releases.buffers import modernize
from mosaic_opt.jax_internals.releases.names import MOSAIC
from mosaic_opt.jax_internals.releases.patching import PatchSet, bound
from mosaic_opt.jax_internals.session import Mode, Session, current_session, thread_session
from mosaic_opt.jax_internals.user_lines import caller_position, keeping_frames, lowering_position
from mosaic_opt.launch import padding_marks
from mosaic_opt.results.errors import KernelError, ToolchainError
from mosaic_opt.results.kernels import LoweredKernel
from mosaic_opt.results.memory_map import memory_map
from mosaic_opt.results.mgpu_helps import for_mgpu
from mosaic_passes import Diagnostic, run_pipeline
from mosaic_passes.analysis.footprints import statement_buffers
from mosaic_passes.core.diagnostics import Position, has_errors
from mosaic_passes.driver.offers import with_offers
from mosaic_passes.rules.mma import op_not_on_target

_PATCHES = PatchSet()
_TRACING = PatchSet("under enable, an error while a kernel is traced stays JAX's own")
_PLAIN_KERNELS = PatchSet("under enable, an error in an as_gpu_kernel stays JAX's own")
PATCHES = (
    *(_PATCHES, _TRACING, _PLAIN_KERNELS),
    *(any_shape.PATCHES, any_transforms.PATCHES, any_types.PATCHES, dots.PATCHES),
    *(backports.PATCHES, inference.PATCHES, dead_ends.PATCHES, repeats.PATCHES),
    *devices.PATCHES,
    forks.PATCHES,
    *locations.PATCHES,
    *signedness.PATCHES,
    bool_casts.PATCHES,
    iotas.MENDS,
    pipeline_waits.PATCHES,
    wrapping_casts.PATCHES,
)
_HOOK = f"{core.__name__}._launch"
_LAUNCH_SIGNATURE = inspect.signature(core._launch)

# Set while Pallas lowers a kernel.
_call: contextvars.ContextVar[CallOptions | None] = contextvars.ContextVar("call", default=None)
# Set while a kernel is built: the modules that have come to the hook.
_hooked: contextvars.ContextVar[list[ir.Module]] = contextvars.ContextVar("hooked")


class _Captured(Exception):
    """Skips the lowering of a kernel whose text is all that was wanted."""


@contextlib.contextmanager
def installed() -> Iterator[None]:
    support.warn_if_untested()
    if "lowering_semantics" not in _LAUNCH_SIGNATURE.parameters:
        raise support.unsupported(f"lacks the argument lowering_semantics of {_HOOK}")
    with patching.installed(*PATCHES):
        yield


@contextlib.contextmanager
def _explaining(
    session: Session,
    jaxpr: Any = None,
    lane_semantics: bool = False,
    fallback: Position | None = None,
) -> Iterator[None]:
    """Turns JAX's exceptions into diagnostics."""
    try:
        with keeping_frames():
            yield
    except (KernelError, ToolchainError, _Captured):
        raise
    except Exception as error:
        explained = failures.explain(error, jaxpr, lane_semantics, fallback=fallback)
        explained = layout_retry.with_reasons(explained, error)
        raise KernelError(session.rules.apply_to_failure(explained, error)) from error


def offering_rewrites(
    errors: Iterable[Diagnostic], lower: Callable[[], object]
) -> list[Diagnostic]:
    """Offers to legalize if that lets `lower` succeed, unless the user has asked for it."""
    session = current_session()
    if not session or session.legalize or session.mode is Mode.CAPTURE:
        return list(errors)

    def try_legalizing() -> bool:
        trial = session.as_trial()
        with bound(collecting, None), thread_session(trial), inference.limited_to(trial.time_limit):
            lower()
        return True

    return with_offers(errors, try_legalizing, " (in Python, legalize=True)")


@contextlib.contextmanager
def _expecting_hook() -> Iterator[None]:
    """A release that builds its kernels in another way would leave them unchecked."""
    with bound(_hooked, modules := list[ir.Module]()):
        yield
    if not modules:
        raise support.unsupported(f"builds kernels without calling {_HOOK}")


def _build_somehow(build: Callable[[], Any]) -> Any:
    for retry in (jax_first, copy_retry, layout_retry):
        build = functools.partial(retry.build_with_retry, build)
    with repeats.for_kernel():
        return with_room(build)


@_TRACING.wrap("jax._src.pallas.mpmd:mpmd_map_tracing_context")
@contextlib.contextmanager
def _trace_kernel(original: Callable[..., Any], mesh: Any, *args: Any) -> Iterator[None]:
    session = current_session() if isinstance(mesh, pallas_core.Mesh) and not _call.get() else None
    with _explaining(session) if session else contextlib.nullcontext(), original(mesh, *args):
        yield


@pallas.wrap_lowering_rules(_PATCHES)
def _lower_pallas_kernel(original: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    if not (session := current_session()):
        return original(ctx, *args, **params)
    options = params["compiler_params"] or pallas_core.CompilerParams()

    def build(options: Any, **details: Any) -> Any:
        call = CallOptions(
            auto_barriers=not options.unsafe_no_auto_barriers,
            num_inputs=len(ctx.avals_in),
            num_outputs=len(ctx.avals_out),
            aliases=dict(params["input_output_aliases"]),
            **details,
        )
        settings = {"compiler_params": options, "debug": params["debug"] and not call.is_stand_in}
        with bound(_call, call):
            return original(ctx, *args, **params | settings)

    def lower(options: Any, remarks: tuple[Diagnostic, ...] = ()) -> Any:
        is_lane = pallas.is_lane(options)
        if is_lane and session.mode is not Mode.CAPTURE:
            lane_checks.check(functools.partial(build, is_stand_in=True), options)
        with _explaining(session, pallas.body_of(params), is_lane), _expecting_hook():
            return _build_somehow(lambda: build(options, remarks=remarks))

    def lower_somehow() -> Any:
        return lane_fallback.lower_with_retry(lower, options, pallas.body_of(params))

    def lower_aside() -> None:
        aside = ir.Module.create()
        with ir.InsertionPoint(aside.body):
            lower_somehow()

    with inference.for_kernel(session.time_limit):
        try:
            return lower_somehow()
        except _Captured:
            pass
        except KernelError as error:
            diagnostics = offering_rewrites(error.diagnostics, lower_aside)
            if not (found := collecting.get()):
                raise KernelError(diagnostics) from error.__cause__
            found.add_failure(diagnostics, error.__cause__)
    # Nothing will run, and the function's other kernels still have to be seen.
    return [mlir.full_like_aval(ctx, 0, aval) for aval in ctx.avals_out]


@_PLAIN_KERNELS.wrap(f"{MOSAIC}.core:_kernel_to_module")
def _lower_plain_kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A kernel written with `as_gpu_kernel`, without Pallas."""
    if not (session := current_session()):
        return original(*args, **kwargs)
    forks.spare_lost_threads(ir.Context.current)
    try:
        with (
            inference.for_kernel(session.time_limit),
            _explaining(session, fallback=caller_position()),
            _expecting_hook(),
            locating_ops(),
        ):
            return _build_somehow(lambda: original(*args, **kwargs))
    except KernelError as error:
        diagnostics = for_mgpu(error.diagnostics)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if session.legalize and given.get("thread_semantics") != core.LoweringSemantics.Warpgroup:
            diagnostics = lane_fallback.declined_without_pallas(diagnostics)
        raise KernelError(diagnostics) from error.__cause__


@_PATCHES.wrap(f"{MOSAIC}.core:_launch")
@contextlib.contextmanager
def _launch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    with original(*args, **kwargs) as (launch_context, references):
        yield launch_context, references
    if session := current_session():
        semantics = _LAUNCH_SIGNATURE.bind(*args, **kwargs).arguments["lowering_semantics"]
        # JAX ends the host function only later, and a module without that is invalid.
        terminator = func.ReturnOp([])
        _on_kernel(session, launch_context, semantics == core.LoweringSemantics.Warpgroup)
        terminator.erase()


def _on_kernel(session: Session, launch_context: Any, warpgroup_semantics: bool) -> None:
    module, call, found = launch_context.module, _call.get(), collecting.get()
    _hooked.get([]).append(module)
    if warpgroup_semantics:
        modernize(module.operation)
    if found and session.mode is Mode.CAPTURE:
        found.texts.append(recording.capture_text(launch_context, warpgroup_semantics, call))
        found.hooked.append((module, {}))
        if call:
            raise _Captured
        return
    run = functools.partial(
        run_pipeline,
        module,
        auto_barriers=call.auto_barriers if call else True,
        rules=session.rules,
        offer_rewrites=False,  # The trial has to go through JAX's lowering too.
        disabled_rules=[op_not_on_target.RULE.name] if devices.arch_is_a_guess() else [],
    )
    if call and call.is_stand_in:
        raise KernelError(run(["mosaic-verify"]))
    copy_retry.mark_refused(module.operation)
    diagnostics = layout_retry.run_passes(
        module if warpgroup_semantics else None,
        lambda: jax_first.run_passes(run, session.legalize),
        run,
    )
    if has_errors(diagnostics):
        raise KernelError(diagnostics)
    iotas.require_mends(module.operation)
    diagnostics = [*call.remarks, *diagnostics] if call else for_mgpu(diagnostics)
    layout_retry.report(diagnostics, functools.partial(_tell, session, found))
    if found:
        fields: dict[str, Any] = {"diagnostics": tuple(diagnostics)}
        if not session.simulation:
            fields["memory"] = memory_map(recording.launched_kernel(module))
        elif session.simulation.checks and warpgroup_semantics:
            fields["buffers"] = statement_buffers(recording.launched_kernel(module))
        found.hooked.append((module, fields))


def _tell(session: Session, found: Findings | None, diagnostics: list[Diagnostic]) -> None:
    diagnostics = copy_retry.not_yet_reported(diagnostics)
    for diagnostic in diagnostics:
        session.report(diagnostic)
    if found:
        found.diagnostics += diagnostics


@_PATCHES.wrap(f"{MOSAIC}.core:_run_serde_pass")
def _serialize(original: Callable[..., Any], module: ir.Module, **options: Any) -> ir.Module:
    """Every kernel passes here last, also one that was built before the session began."""
    serialized = original(module, **options)
    found, session = collecting.get(), current_session()
    if session and session.simulation and session.simulation.profile:
        padding_marks.mark(serialized.operation)
    if found and session:
        fields = next((fields for seen, fields in found.hooked if seen is module), None)
        if session.mode is not Mode.CAPTURE:
            kernel = recording.lowered_kernel(module, serialized, **fields or {})
            found.kernels.append(kernel if _call.get() else _as_plain(kernel))
        elif fields is None:
            found.texts.append(recording.lowered_text(module))
    return serialized


def _as_plain(kernel: LoweredKernel) -> LoweredKernel:
    """One that was built before the session has no lines, so that of its call has to do."""
    has_lines = bool(kernel.position.file)
    position = kernel.position if has_lines else lowering_position() or kernel.position
    return dataclasses.replace(kernel, position=position, is_plain=True, has_lines=has_lines)

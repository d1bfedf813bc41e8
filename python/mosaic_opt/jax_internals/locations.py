"""Gives ops and allocations the user's own source line, where JAX has none or a wrong one.

Every wrapper is inert in a thread without a session.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax._src import api_util, source_info_util
from jax._src.pallas.mosaic_gpu import core as pallas_core
from jax._src.pallas.mosaic_gpu import lowering
from jaxlib.mlir import ir

from mosaic_opt.jax_internals.releases import pallas
from mosaic_opt.jax_internals.releases.names import PALLAS, resolve
from mosaic_opt.jax_internals.releases.patching import PatchSet, bound
from mosaic_opt.jax_internals.scratch_source import scratch_positions
from mosaic_opt.jax_internals.session import current_session
from mosaic_opt.jax_internals.user_lines import caller_position, is_users
from mosaic_passes.core.diagnostics import Position, position_of

_BARRIER_TYPES = (f"{PALLAS}.core:BarrierType", f"{PALLAS}.core:ClusterBarrierType")

_BUFFERS = PatchSet(
    "diagnostics do not say at which line a buffer is allocated",
    reads=[*_BARRIER_TYPES, f"{PALLAS}.core:SMEM", f"{PALLAS}.core:TMEM"],
)
_PIPELINES = PatchSet(
    "a fault inside one of JAX's pipelines may have no line of the kernel's own",
    reads=["jax._src.source_info_util:user_frame", f"{PALLAS}.lowering:ModuleContext"],
)
_BACKWARD_PASSES = PatchSet(
    "a fault in the kernel of a backward pass gets the line of the forward call",
    reads=[f"jax._src.source_info_util:{name}" for name in ("_source_info_context", "SourceInfo")],
)
PATCHES = (_BUFFERS, _PIPELINES, _BACKWARD_PASSES)

_ORIGIN = "_mosaic_opt_origin"

# The origins of the buffers that the `run_scoped` being lowered has yet to allocate.
_pending: contextvars.ContextVar[Iterator[Position | None] | None] = contextvars.ContextVar(
    "pending", default=None
)
# The locations that `_locate_equation` has made for the kernel being lowered.
_made: contextvars.ContextVar[dict[Hashable, ir.Location]] = contextvars.ContextVar("made")
# Those of its locations that have been asked for. Finding a column means a look at the file.
_positions: contextvars.ContextVar[dict[ir.Attribute, Position]] = contextvars.ContextVar("at")


class _LocatedTransforms(tuple[Any, ...]):
    """A ref's transforms: the only part of `plgpu.SMEM(...)` that gets into a jaxpr as it is."""

    origin: Position


def origins_of(params: dict[str, Any]) -> list[Position | None]:
    """Where the user allocates each ref of the `run_scoped` that has `params`.

    A barrier, or a type that was made before the session, is looked up in the source. Failing
    that, its origin is the function that gets it.
    """
    return _completed(_noted_origins(params), _definition(params["jaxpr"].debug_info))


def origin_among(ref: Any, types: list[Any], body: Callable[..., Any]) -> Position | None:
    """Likewise for `ref`, one of the `types` of a `run_scoped` that has yet to trace `body`."""
    definition = _definition(api_util.debug_info("run_scoped", body, (), {}))
    origins = zip(types, _completed([None] * len(types), definition), strict=True)
    own = (origin for type_, origin in origins if any(r is ref for r in _with_members(type_)))
    return next(own, definition)


def _with_members(ref: Any) -> list[Any]:
    return [ref, *jax.tree.leaves(getattr(ref, "refs", ()))]


def _completed(origins: list[Position | None], body: Position | None) -> list[Position | None]:
    if all(origins) or not (body and body.file and body.line):
        return origins
    written = scratch_positions(body.file, body.line)
    if len(written) != len(origins):
        written = [body] * len(origins)
    return [origin or other for origin, other in zip(origins, written, strict=True)]


def _noted_origins(params: dict[str, Any]) -> list[Position | None]:
    return [getattr(transforms, "origin", None) for transforms in params["ref_transforms"]]


def origin_of(ref: Any) -> Position | None:
    """Where the user wrote a `plgpu.SMEM(...)` or the like."""
    # From 0.12.2 on, a union is no such ref itself, and takes the place of its first member.
    return next(filter(None, (vars(each).get(_ORIGIN) for each in _with_members(ref))), None)


def is_barrier(aval: Any) -> bool:
    return isinstance(getattr(aval, "dtype", None), tuple(map(resolve, _BARRIER_TYPES)))


def _definition(debug_info: Any) -> Position | None:
    file, line = debug_info.func_filename, debug_info.func_lineno
    return Position(file, line) if file and line and is_users(file) else None


def _at(where: Position | None) -> contextlib.AbstractContextManager[object]:
    if not (where and where.file):
        return contextlib.nullcontext()
    return ir.Location.file(where.file, where.line or 0, where.offset + 1 if where.column else 0)


def _current_position() -> Position:
    location, known = ir.Location.current or ir.Location.unknown(), _positions.get({})
    if (found := known.get(key := location.attr)) is None:
        found = known[key] = position_of(location)
    return found


@_BUFFERS.wrap(f"{PALLAS}.core:GPUMemoryRef.__post_init__")
def _note_origin(original: Callable[..., None], ref: Any) -> None:
    original(ref)
    if current_session():
        vars(ref)[_ORIGIN] = caller_position()


def _carry_origin(ref: Any, transforms: tuple[Any, ...]) -> tuple[Any, ...]:
    origin = origin_of(ref)
    if not origin or not current_session():
        return transforms
    located = _LocatedTransforms(transforms)
    located.origin = origin
    return located


pallas.replace_scoped_transforms(_BUFFERS, _carry_origin)


@_BUFFERS.wrap_primitive("jax._src.pallas.primitives:run_scoped_p")
def _lower_run_scoped(original: Callable[..., Any], *args: Any, **params: Any) -> Any:
    if not current_session():
        return original(*args, **params)
    body = params["jaxpr"]
    is_buffer = [
        ref.aval.memory_space in (pallas_core.SMEM, pallas_core.TMEM) and not is_barrier(ref.aval)
        for ref in body.invars
    ]
    origins = _noted_origins(params)
    if not all(itertools.compress(origins, is_buffer)):  # Reading the source takes time.
        origins = origins_of(params)
    file = _current_position().file
    where = None if file and is_users(file) else _definition(body.debug_info)
    with bound(_pending, itertools.compress(origins, is_buffer)), _at(where):
        return original(*args, **params)


@_BUFFERS.wrap(f"{PALLAS}.lowering:ModuleContext.scratch_view")
@_BUFFERS.wrap(f"{PALLAS}.lowering:ModuleContext.alloc_tmem")
@contextlib.contextmanager
def _allocate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    # The scratch of a reduction finds nothing pending, and stays at the reduction.
    origin = next(_pending.get() or iter(()), None)
    with contextlib.ExitStack() as stack:
        with _at(origin):
            ref = stack.enter_context(original(*args, **kwargs))
        yield ref


@_PIPELINES.wrap(f"{PALLAS}.lowering:lower_jaxpr_to_module")
def _lower_kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with bound(_made, {}), bound(_positions, {}):
        return original(*args, **kwargs)


@_PIPELINES.wrap("jax._src.interpreters.mlir:source_info_to_location")
def _locate_equation(
    original: Callable[..., Any], ctx: Any, primitive: Any, name_stack: Any, traceback: Any
) -> Any:
    """A traceback ends at the innermost traced function, which in `emit_pipeline` is JAX's."""
    if not isinstance(ctx, lowering.ModuleContext):
        return original(ctx, primitive, name_stack, traceback)
    frame = source_info_util.user_frame(traceback)  # JAX caches it.
    is_right = (frame and is_users(frame.file_name)) or not current_session()
    if is_right or not (outer := _current_position()).file:
        return original(ctx, primitive, name_stack, traceback)
    # A pipeline has hundreds of such equations, and few that differ.
    made = _made.get({})
    key = outer, primitive, name_stack, frame and frame.function_name
    if (location := made.get(key)) is None:
        location = _with_position(original(ctx, primitive, name_stack, traceback), outer)
        made[key] = location
    return location


def _with_position(location: ir.Location, where: Position) -> ir.Location:
    """Keeps the names that JAX has put around a location, which tell the primitive."""
    if isinstance(location, ir.NameLoc):
        return ir.Location.name(location.name_str, _with_position(location.child_loc, where))
    # Under a name, columns count from 0.
    return ir.Location.file(where.file or "", where.line or 0, where.offset)


@_BACKWARD_PASSES.wrap(f"{PALLAS}.core:Mesh.tracing_context")
@contextlib.contextmanager
def _trace_with_own_lines(original: Callable[..., Any], mesh: Any) -> Iterator[None]:
    """A backward pass would give all of its kernel's equations the forward call's line."""
    state = source_info_util._source_info_context
    outer = state.context
    if current_session():
        state.context = source_info_util.SourceInfo(None, outer.name_stack)
    try:
        with original(mesh):
            yield
    finally:
        state.context = outer

"""Finds the primitives of a kernel that JAX cannot lower."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src import core as jax_core
from jax._src.pallas.mosaic_gpu import core as pallas_core
from jax._src.pallas.mosaic_gpu import lowering
from jax.experimental.mosaic import gpu as mgpu

from mosaic_opt.jax_internals import user_lines
from mosaic_opt.jax_internals.failures.failure import Failure, Reading
from mosaic_opt.jax_internals.releases.clues import Function, Words, words
from mosaic_opt.jax_internals.releases.patching import SuppliedRule
from mosaic_opt.jax_internals.session import Mode, current_session
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.rules.descriptions import UnloweredPrimitive
from mosaic_passes.rules.values import narrow_arithmetic, narrow_cast, unsupported_primitive

_NO_RULE = words("^Unimplemented primitive in Pallas", "^Resource estimation does not support")
_NO_LAYOUT_RULE = Words("^No layout inference rule defined")
_TOO_NARROW = Words("^Pointwise operations on"), Words("^Packed 8-bit", since=(0, 12, 1))
_NO_CAST = words(
    "^Unsupported conversion involving narrow",
    "^Hardware has no support for converting",
    "^f4e2m1fn casts only supported",
    "^f8e8m0fnu type only supported",
)
_IN_A_WARP = Words("in warp-level lowering")
_SCAN_AS_LOOP = Function("jax._src.pallas.utils:pattern_match_scan_to_fori_loop")
_LIBRARIES = {"jnp": jax.numpy, "jax.nn": jax.nn, "jax.random": jax.random}

# An equation, after those in whose bodies it stands.
_Path = Sequence[Any]


def are_supplied() -> bool:
    """Whether the primitives that only a rewrite can lower get as far as the passes."""
    session = current_session()
    if not session or unsupported_primitive.RULE.name in session.rules.off:
        return False
    return session.legalize or session.mode is Mode.CAPTURE


def read_missing(failure: Failure, lane_semantics: bool) -> list[Reading]:
    """If JAX has stopped at a primitive without a rule: one for each call that has one."""
    if failure.equation is None or not failure.says(*_NO_RULE):
        return []
    semantics = mgpu.LoweringSemantics.Lane if lane_semantics else mgpu.LoweringSemantics.Warpgroup
    scopes = pallas_core.PrimitiveSemantics.Warpgroup, pallas_core.PrimitiveSemantics.Warp
    of_warpgroup, of_warp = (
        {
            primitive
            for primitive, rule in lowering.mosaic_lowering_rules[semantics, scope].items()
            if are_supplied() or not isinstance(rule, SuppliedRule)
        }
        for scope in scopes
    )

    def missing(jaxpr: Any, around: _Path) -> Iterator[_Path]:
        rules = of_warp if any(map(_maps_warps, around)) else of_warpgroup
        for equation in jaxpr.eqns:
            if equation.primitive not in rules:
                yield *around, equation
                continue
            for inner in jax_core.jaxprs_in_params(equation.params):
                yield from missing(inner, (*around, equation))

    paths = list(missing(failure.jaxpr, ()))
    # A lowering rule may have traced it, so that it is in no jaxpr of the kernel's.
    if all(path[-1] is not failure.equation for path in paths):
        paths.append(_path_of(failure))
    readings: dict[object, Reading] = {}
    for path in paths:
        needs_warpgroup = path[-1].primitive in of_warpgroup and any(map(_maps_warps, path[:-1]))
        found, where = _described(path, needs_warpgroup=needs_warpgroup)
        readings.setdefault((where, found.caller or found.name), Reading(found, where=where))
    return list(readings.values())


def read(failure: Failure) -> list[Reading]:
    """If JAX has a rule for a primitive on values, which refuses this use of it."""
    if failure.says(*_TOO_NARROW):
        element = str(failure.frames[0].f_locals["self"].mlir_dtype)
        return [Reading(None, narrow_arithmetic.RULE.name, narrow_arithmetic.message(element))]
    if failure.says(*_NO_CAST):
        names = failure.frames[0].f_locals
        message = narrow_cast.message(str(names["cur_dtype"]), str(names["new_dtype"]))
        return [Reading(None, narrow_cast.RULE.name, message)]
    reason = str(failure.error) or "JAX has no rule for these arguments"
    is_refusal = isinstance(failure.error, NotImplementedError)
    op = failure.locals_of(user_lines.LOWERS_OP, user_lines.GATHERS_CONSTRAINTS).get("op")
    dialect, _, name = op.operation.name.partition(".") if op is not None else ("", "", "")
    is_remainder = name == "remf" or (failure.equation and failure.equation.primitive.name == "rem")
    if is_remainder and isinstance(failure.error, TypeError):
        return [Reading(UnloweredPrimitive("rem", "it has no remainder of floats"))]
    if dialect == "math" and failure.says(_NO_LAYOUT_RULE):
        return [Reading(UnloweredPrimitive(name, "Warpgroup semantics infers no layout for it"))]
    if is_refusal and dialect in ("arith", "math"):
        return [Reading(UnloweredPrimitive("arithmetic", reason))]
    if failure.equation is None:
        return []
    on_values = all(isinstance(v.aval, jax_core.ShapedArray) for v in failure.equation.invars)
    is_of_lax = any(failure.equation.primitive is known for known in vars(jax.lax).values())
    if not ((is_refusal and on_values and is_of_lax) or failure.locals_of(_SCAN_AS_LOOP)):
        return []
    found, where = _described(_path_of(failure), reason, needs_warpgroup=failure.says(_IN_A_WARP))
    return [Reading(found, where=where)]


def _maps_warps(equation: Any) -> bool:
    meshes = equation.params.get("meshes") or [equation.params.get("mesh")]
    return isinstance(meshes[0], pallas_core.WarpMesh)


def _path_of(failure: Failure) -> _Path:
    return list(filter(None, map(user_lines.equation_in, reversed(failure.frames))))


def _described(
    path: _Path, reason: str = "", *, needs_warpgroup: bool
) -> tuple[UnloweredPrimitive, Position | None]:
    """The equations inside a jitted function of JAX's have no line of the user's."""
    places = [user_lines.equation_position(equation) for equation in path]
    start = max((n for n, place in enumerate(places) if place), default=0)
    session = current_session()
    target = session.target if session else None
    name, caller = path[-1].primitive.name, _library_function(path[start:])
    return UnloweredPrimitive(name, reason, caller, needs_warpgroup, target), places[start]


def _library_function(path: _Path) -> str | None:
    """The one that the user's line calls, such as `jax.nn.softplus`."""
    traceback = path[0].source_info.traceback
    frames = traceback.frames if traceback else ()
    inside = itertools.takewhile(lambda frame: not user_lines.is_users(frame.file_name), frames)
    called = [frame.function_name for frame in inside][-1:]
    bodies = (body for outer in path[:-1] for body in jax_core.jaxprs_in_params(outer.params))
    names = (name.lstrip("_") for name in (*called, *(b.debug_info.func_name for b in bodies)))
    found = (f"{p}.{n}" for n in names for p, library in _LIBRARIES.items() if n in vars(library))
    return next(found, None)

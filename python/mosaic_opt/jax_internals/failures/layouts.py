"""Explains JAX's exceptions about register layouts."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator

from jax.experimental.mosaic.gpu import layouts
from jaxlib.mlir import ir

from mosaic_opt.jax_internals.failures import layout_search, transfers
from mosaic_opt.jax_internals.failures.by_message import MISFIT_LAYOUT
from mosaic_opt.jax_internals.failures.failure import Failure
from mosaic_opt.jax_internals.failures.layout_search import layout_name
from mosaic_opt.jax_internals.failures.layout_trials import Change, OutOfTime, Trials
from mosaic_opt.jax_internals.inference import (
    INFERS,
    STRIDED_VECTORS,
    TimeLimitExceeded,
    allow_for_aftermath,
)
from mosaic_opt.jax_internals.releases.clues import Function, Words, words
from mosaic_opt.jax_internals.releases.names import MOSAIC
from mosaic_opt.jax_internals.session import DEFAULT_TIME_LIMIT, Mode, current_session
from mosaic_opt.jax_internals.user_lines import GATHERS_CONSTRAINTS, LOWERS_OP
from mosaic_passes import Diagnostic
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.ir.ops import array_attribute, format_shape, is_smem, position, round_up
from mosaic_passes.ir.vectors import BROADCAST_IN_DIM, LAYOUT_CAST, MULTI_REDUCTION
from mosaic_passes.rules.layout import layout_inference, register_transfer, time_limit
from mosaic_passes.rules.layout.wording import array_of, describe, describe_type
from mosaic_passes.rules.rule import Finding

_BLAMES_OP = Function(
    f"{MOSAIC}.layout_inference:try_raise_constraint_specific_error", since=(0, 12)
)
_NO_SOLUTION = words("^Failed to infer a possible set of layouts", "^Layout inference failed to")
# What the lowering says of layouts that inference has accepted.
_NOT_LOWERED = words(
    "^scratch must be provided",
    "^Only 1 reduction dimension",
    "^Tiling rank different than broadcast",
)
# It runs once there is no solution, and may itself fail.
_FINDS_INDEX = Function(
    f"{MOSAIC}.layout_inference:_check_unsatisfiable_divisibility_constraints", since=(0, 11, 1)
)
_MISFIT_CAST = Words("^Cannot cast to layout")
_NO_TRANSFER = Words(
    "transfer plan could be synthesized for register layout (.*) and (.*)", since=(0, 12)
)
_UNPROVEN_INDEX = Words(r"divisibility of index (\d+)", since=(0, 11, 1))
_ONLY_TILED = Words("^Unsupported transforms: ")
_NEEDS_LAYOUT = words(
    "^Atomic stores not supported for splat", "^No compatible layout found for the broadcast"
)
_REPLICATED_ATOMIC = Words("^Atomic stores not supported for layouts with replicated")
# Inference itself raises these, where it should only reject the transfer that it is trying.
_TRIPS_OVER_TRANSFER = (*MISFIT_LAYOUT, Words("^Cannot retrieve the architecture"))


@dataclasses.dataclass
class _Fault:
    op: ir.Operation
    # Of its operand.
    layout: str | None = None
    # JAX's own.
    reason: str | None = None
    # Edits that get JAX past the op.
    remedy: str | None = None
    # Whether `optimized=False` on the op is all that it takes.
    only_slow: bool = False


def explain(failure: Failure) -> list[Diagnostic]:
    if STRIDED_VECTORS in str(failure.error):
        return [register_transfer.RULE.diagnose(register_transfer.NOT_CONTIGUOUS, failure.where)]
    if not failure.locals_of(INFERS):
        op = _op(failure, LOWERS_OP)
        if op and op.name in (MULTI_REDUCTION, BROADCAST_IN_DIM) and failure.says(*_NOT_LOWERED):
            layout = layout_name(layouts.from_layout_attr(array_attribute(op, "in_layouts")[0]))
            return [_diagnose(_Fault(op, layout), failure)]
        return transfers.explain(failure, op) or _unusable_layout(failure)

    if isinstance(failure.error, TimeLimitExceeded):
        return [_timed_out(failure, failure.error)]
    op = _op(failure, GATHERS_CONSTRAINTS)
    if op is not None and op.name == LAYOUT_CAST and failure.says(_MISFIT_CAST):
        return _misfit_cast(op, failure)
    if not (failure.says(*_NO_SOLUTION, *_TRIPS_OVER_TRANSFER) or failure.locals_of(_FINDS_INDEX)):
        return []
    if index := _UNPROVEN_INDEX.found_in(failure.error):
        finding = Finding(
            f"JAX cannot prove that index {index[1]} of the copy is a multiple of the tile size",
            "if it is one, say so with pl.multiple_of(index, tile_size)",
        )
        return [layout_inference.RULE.diagnose(finding, failure.where)]
    if faults := _faults(failure):
        return _one_per_call(faults, failure)
    finding = Finding("JAX finds no layouts for the kernel, and no single op was found at fault")
    return [layout_inference.RULE.diagnose(finding, failure.where)]


def _unusable_layout(failure: Failure) -> list[Diagnostic]:
    if failure.says(*MISFIT_LAYOUT):
        help_ = "give the value a layout whose tiles divide its shape, or pad the value"
    elif failure.says(_ONLY_TILED):
        help_ = "give the buffer a SwizzleTransform too, or drop its TilingTransform"
    elif failure.says(*_NEEDS_LAYOUT):
        help_ = "give the value a layout with plgpu.layout_cast"
    elif failure.says(_REPLICATED_ATOMIC):
        help_ = "store the reduced value to SMEM and load it again, so that no two threads hold it"
    else:
        return []
    finding = Finding(f"the value has no layout that JAX can use here: {failure.error}", help_)
    return [layout_inference.RULE.diagnose(finding, failure.where)]


def _op(failure: Failure, function: Function) -> ir.Operation | None:
    op = failure.locals_of(function).get("op")
    return None if op is None else op.operation


def _where(op: ir.Operation, failure: Failure) -> Position:
    return where if (where := position(op)).file else failure.where


def _faults(failure: Failure) -> list[_Fault]:
    """As much as can be found out in time."""
    inference, session = failure.locals_of(INFERS), current_session()
    if session and session.mode is Mode.TRIAL:
        return []
    module = inference["module"]
    seconds = DEFAULT_TIME_LIMIT if (left := allow_for_aftermath()) is None else left
    faults = []
    with module.context, ir.Location.unknown(), contextlib.suppress(OutOfTime):
        trials = Trials(module, inference["arch"], seconds)
        for fault in _search(trials, failure):
            faults.append(fault)
    return faults


def _search(trials: Trials, failure: Failure) -> Iterator[_Fault]:
    """Yields each fault at once, and fills it in afterwards, as time may run out."""
    change, solved, count = Change(), 0, len(trials.steps)
    blamed = _op(failure, _BLAMES_OP)
    timed_out = isinstance(failure.error, TimeLimitExceeded)
    while True:
        if not solved and blamed is not None and blamed in trials.steps:
            step = trials.steps.index(blamed)
            reason = str(failure.error).partition(": ")[2]
            fault = _Fault(blamed, reason=reason, only_slow=reason.startswith("no optimized"))
        elif (
            found := layout_search.first_failing_step(trials, change, solved, or_stalling=timed_out)
        ) is not None:
            step, fault = found, _Fault(trials.steps[found])
        else:
            return
        yield fault
        if not fault.reason:
            fault.layout = layout_search.operand_layout(trials, step, change)
        complete = layout_search.find_change(trials, step, count, change)
        better = complete or layout_search.find_change(trials, step, step + 1, change)
        if better is None or better == change:
            fault.only_slow = False
            return
        fault.remedy = _instructions(trials, step, change, better)
        fault.only_slow = better.casts == change.casts and step in better.unoptimized
        if complete:
            return
        change, solved = better, step + 1


def _instructions(trials: Trials, step: int, before: Change, after: Change) -> str:
    edits = []
    if after.casts != before.casts:
        op = trials.steps[step]
        what = "operand" if array_of(op) in list(op.operands) else "result"
        layout = layout_name(after.casts[-1].layout)
        edits.append(f"cast the {what} with plgpu.layout_cast(x, plgpu.Layout.{layout})")
    for number in sorted(after.unoptimized - before.unoptimized):
        op = trials.steps[number]
        call, line = transfers.call_of(op), position(op).line
        place = f" on line {line}" if line else ""
        edits.append(f"write the {call}{place} as {register_transfer.unoptimized(str(call))}")
    return ", and ".join(dict.fromkeys(edits))


def _diagnose(fault: _Fault, failure: Failure) -> Diagnostic:
    op, rule = fault.op, layout_inference.RULE
    no_transfer = _NO_TRANSFER.found_in(fault.reason or "")
    if (call := transfers.call_of(op)) and (no_transfer or fault.only_slow):
        ref = next(value.type for value in op.operands if isinstance(value.type, ir.MemRefType))
        layout = fault.layout
        reason = "it would have bank conflicts" if is_smem(ref) else "it would not be coalesced"
        if no_transfer:
            layout, reason = no_transfer[1], f"the layout does not suit the {no_transfer[2]}"
        rule = register_transfer.RULE
        finding = register_transfer.explain(
            call, describe_type(ref), layout, reason, only_slow=fault.only_slow
        )
    else:
        finding = layout_inference.explain(op, fault.layout, fault.reason)
    if fault.remedy:
        finding = dataclasses.replace(finding, help=fault.remedy)
    return rule.diagnose(finding, _where(op, failure))


def _one_per_call(faults: list[_Fault], failure: Failure) -> list[Diagnostic]:
    """One call may be several ops, as a sum with `keepdims` is. The last is the hardest to mend."""
    calls: dict[Position, list[_Fault]] = {}
    for fault in faults:
        calls.setdefault(_where(fault.op, failure), []).append(fault)
    diagnostics = []
    for *earlier, last in calls.values():
        diagnostic = _diagnose(last, failure)
        also = "".join(f"; also, for {describe(fault.op)}, {fault.remedy}" for fault in earlier)
        diagnostics.append(dataclasses.replace(diagnostic, help=f"{diagnostic.help}{also}"))
    return diagnostics


def _timed_out(failure: Failure, error: TimeLimitExceeded) -> Diagnostic:
    explain = functools.partial(time_limit.explain, error.seconds, error.spent_on_others)
    if not (faults := _faults(failure)):
        return time_limit.RULE.diagnose(explain(None, None), failure.where)
    op = faults[0].op
    remedy = faults[0].remedy or layout_inference.explain(op, faults[0].layout).help
    return time_limit.RULE.diagnose(explain(op, remedy), _where(op, failure))


def _misfit_cast(op: ir.Operation, failure: Failure) -> list[Diagnostic]:
    layout, array = layouts.from_layout_attr(op.attributes["new_layout"]), op.result.type
    if (tile := getattr(layout, "base_tile_shape", None)) is None:
        return []
    if len(tile) > array.rank:
        help_ = "use the layout that remains after a reduction, such as Layout.WGMMA.reduce(1)"
    else:
        leading = array.shape[: array.rank - len(tile)]
        padded = map(round_up, array.shape[len(leading) :], tile)
        help_ = f"pad the array to {format_shape([*leading, *padded])}"
    message = (
        f"the layout {layout_name(layout)} needs whole {format_shape(tile)} tiles, "
        f"which the {describe_type(array)} does not consist of"
    )
    return [layout_inference.RULE.diagnose(Finding(message, help_), _where(op, failure))]

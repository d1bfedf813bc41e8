"""Runs Python and native passes together in jaxlib's PassManager."""

import dataclasses
import re
import typing
from collections.abc import Callable, Collection, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import ExternalPass, PassManager

from mosaic_passes.core import releases
from mosaic_passes.core.capture_record import CaptureRecord
from mosaic_passes.core.diagnostics import Diagnostic, from_mlir_error, has_errors
from mosaic_passes.driver.catalog import INVALID_OP, PASS_FAILED
from mosaic_passes.driver.offers import with_offers
from mosaic_passes.driver.registry import PASSES
from mosaic_passes.driver.rule_settings import RuleLevels, RuleSettings
from mosaic_passes.driver.state import JaxLimits, PassState
from mosaic_passes.driver.verify import verify
from mosaic_passes.hardware import targets
from mosaic_passes.ir.ops import native_errors

_LEGALIZE = "mosaic-legalize"
_ANCHORED = re.compile(r"\s*(?:builtin\.module|any)\s*\((.*)\)\s*", re.DOTALL)


class PipelineError(ValueError):
    """A pipeline that names an unknown pass, or does not parse."""


def parse_pipeline(text: str) -> list[str]:
    """The passes in `builtin.module(a,b{option=1},func.func(c))`, or in `a,b`."""
    elements, depth, start = [], 0, 0
    for index, character in enumerate(text + ","):
        depth += (character in "({") - (character in ")}")
        if character == "," and depth == 0:
            elements.append(text[start:index].strip())
            start = index + 1
        if depth < 0:
            break
    if depth:
        raise PipelineError(f"unbalanced brackets in the pass pipeline '{text}'")
    if len(elements) == 1 and (anchored := _ANCHORED.fullmatch(text)):
        return parse_pipeline(anchored[1])
    return [element for element in elements if element]


def check_passes(passes: Sequence[str], context: ir.Context) -> None:
    """Raises `PipelineError` unless all of `passes` exist."""
    for element in passes:
        if element not in PASSES:
            _add_native(PassManager("builtin.module", context), element)


def run_pipeline(
    module: ir.Module,
    passes: str | Sequence[str],
    *,
    arch: str | None = None,
    auto_barriers: bool | None = None,
    rules: RuleLevels | RuleSettings | None = None,
    disabled_rules: Collection[str] = (),
    configure: Callable[[PassManager], None] | None = None,
    jax_limits: JaxLimits | None = None,
    offer_rewrites: bool = True,
) -> list[Diagnostic]:
    """Runs `passes` on `module`, up to the first that reports an error.

    `arch` retargets the module. `auto_barriers` defaults to what the module has recorded.
    `rules` sets rules to "off" or "error" by name, and `disabled_rules` turns more of them off.
    `configure` may turn on the PassManager's printing and timing. `jax_limits` is the level of the
    limits that only JAX sets: by default "error", and on an untested release "warning". With
    `offer_rewrites`, errors are followed by a trial of `mosaic-legalize`, for a help to offer it.
    """
    passes = parse_pipeline(passes) if isinstance(passes, str) else list(passes)
    root = module.operation
    if auto_barriers is None and (record := CaptureRecord.read(root)):
        auto_barriers = record.auto_barriers
    if jax_limits not in (None, *typing.get_args(JaxLimits)):
        raise ValueError(f"jax_limits is 'error', 'warning', 'off' or None, not {jax_limits!r}")
    state = PassState(
        auto_barriers,
        RuleSettings.of(rules).without(disabled_rules),
        jax_limits=jax_limits or ("error" if releases.is_tested(releases.INSTALLED) else "warning"),
    )
    crashes: list[BaseException] = []

    manager = PassManager("builtin.module", module.context)
    # The Python passes take invalid IR, and check it themselves before a native pass gets it.
    manager.enable_verifier(False)
    for element, following in zip(passes, [*passes[1:], None], strict=False):
        if element in PASSES:
            run = _python_pass(element, state, crashes, must_leave_valid=following not in PASSES)
            manager.add(run, element, element, PASSES[element].description)
        else:
            _add_native(manager, element)
    if configure:
        configure(manager)

    with module.context, ir.Location.unknown():
        if arch:
            targets.set_module_target(root, targets.target_named(arch))
        if not passes or passes[0] not in PASSES:
            _require_valid(root, state)
        try:
            if not has_errors(state.diagnostics):
                manager.run(root)
        except ir.MLIRError as error:
            if crashes:
                raise crashes[0] from None
            if not has_errors(state.diagnostics):
                state.diagnostics += from_mlir_error(error, PASS_FAILED.name)
        if offer_rewrites and _LEGALIZE not in passes:
            return with_offers(state.diagnostics, lambda: _legalizes(root, state))
    return state.diagnostics


def _legalizes(module: ir.Operation, state: PassState) -> bool:
    trial = dataclasses.replace(state, diagnostics=[])
    PASSES[_LEGALIZE].run(module.clone(ip=False).operation, trial)
    return not has_errors(trial.diagnostics)


def _python_pass(
    name: str, state: PassState, crashes: list[BaseException], *, must_leave_valid: bool
) -> Callable[[ir.Operation, ExternalPass], None]:
    def run(module: ir.Operation, handle: ExternalPass) -> None:
        try:
            PASSES[name].run(module, state)
            if must_leave_valid and not (PASSES[name].verifies or has_errors(state.diagnostics)):
                _require_valid(module, state)
        except BaseException as error:  # Nothing may unwind through the C++ frames.
            crashes.append(error)
        if crashes or has_errors(state.diagnostics):
            handle.signal_pass_failure()

    return run


def _require_valid(module: ir.Operation, state: PassState) -> None:
    if native_errors(module, INVALID_OP.name):
        verify(module, state)


def _add_native(manager: PassManager, element: str) -> None:
    try:
        manager.add(element)
    except ValueError as error:
        words = re.findall(r"[\w.-]+", element)
        if ours := next((word for word in words if word in PASSES), None):
            reason = f"{ours} runs on the whole module, and takes no options"
        elif "does not refer to a registered pass" in str(error):
            reason = "no such pass; see --list-passes"
        else:
            reason = str(error).strip().splitlines()[0]
        raise PipelineError(f"cannot add '{element}' to the pipeline: {reason}") from None

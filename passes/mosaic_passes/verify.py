"""The `mosaic-verify` pass."""

import dataclasses

from jaxlib.mlir import ir

from mosaic_passes import catalog
from mosaic_passes.analysis.ops import native_errors, position, walk
from mosaic_passes.diagnostics import Diagnostic
from mosaic_passes.rules import RULES, all_violations, worth_reporting
from mosaic_passes.state import Declines, PassState

INVALID_OP = catalog.INVALID_OP.name


def verify(module: ir.Operation, state: PassState, declines: Declines | None = None) -> None:
    """Reports every violation, in program order, and changes nothing."""
    rules = [rule for rule in RULES if rule.name not in state.rules.off]
    violations = all_violations(module, rules)
    module_errors = native_errors(module, INVALID_OP)
    if not violations and not module_errors:
        return

    errors: dict[ir.Operation, list[Diagnostic]] = {op: [] for op in walk(module)}
    for v in worth_reporting(violations):
        declined = (declines or {}).get((v.rule.name, v.op))
        errors[v.op].append(v.rule.diagnose(v.finding, position(v.op), declined))
    # A warning stops nothing, so it cannot stand in for the C++ verifier's error.
    explained = {v.op for v in violations if v.rule.checked_natively and v.rule.severity == "error"}
    invalid = _invalid_ops(list(errors)) if module_errors else {}
    for op, native in invalid.items():
        if op not in explained:
            errors[op] += [dataclasses.replace(e, **position(op)._asdict()) for e in native]
    for diagnostic in state.rules.apply(d for found in errors.values() for d in found):
        # An unrolled loop, or a pipeline that verifies twice, meets the same warning again.
        if diagnostic.severity == "error" or diagnostic not in state.diagnostics:
            state.diagnostics.append(diagnostic)
    if not invalid:
        state.diagnostics += module_errors


def _invalid_ops(ops: list[ir.Operation]) -> dict[ir.Operation, list[Diagnostic]]:
    """Asks the C++ verifier about each op in turn, since it stops at a module's first error."""
    leaves = (op for op in ops if op.name.startswith("mosaic_gpu.") and not op.regions)
    return {op: errors for op in leaves if (errors := native_errors(op, INVALID_OP))}

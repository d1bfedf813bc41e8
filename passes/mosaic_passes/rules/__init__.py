"""The rules, and the one driver that applies them to ops and to other readers' descriptions."""

import dataclasses
import importlib
import itertools
import pkgutil
from collections.abc import Iterator, Sequence
from typing import TypeVar

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from mosaic_passes.core.diagnostics import Position
from mosaic_passes.hardware.targets import is_for_unknown_gpu
from mosaic_passes.ir.kernel import Kernel, kernels_of
from mosaic_passes.ir.ops import native_errors, position
from mosaic_passes.rules.rule import JAX_LIMIT, Finding, Rule

_FOLDERS = ("mma", "values", "memory", "copies", "async_store", "layout", "launch")
# The errors of one op come in this order, and then by folder and file.
_FIRST = (
    "unsupported-primitive",  # Its rewrite makes MMAs for the others to work on.
    *("mma-types", "mma-m", "sparse-mma-m", "mma-n", "mma-k", "async-store-size"),
)


def _rules_in(folder: str) -> Iterator[Rule]:
    package = importlib.import_module(f"{__name__}.{folder}")
    for file in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if rule := getattr(importlib.import_module(file.name), "RULE", None):
            yield rule


RULES = tuple(
    sorted(
        (rule for folder in _FOLDERS for rule in _rules_in(folder)),
        key=lambda rule: (*_FIRST, rule.name).index(rule.name),
    )
)

_TAG = "mosaic_opt.violation"


@dataclasses.dataclass(frozen=True)
class Fault:
    rule: Rule
    finding: Finding

    @property
    def subjects(self) -> tuple[object, ...]:
        """A fault can follow only from one that shares a subject with it."""
        return (None,)


@dataclasses.dataclass(frozen=True)
class Violation(Fault):
    op: ir.Operation
    kernel: Kernel

    @property
    def subjects(self) -> tuple[object, ...]:
        return self.op, *self.finding.buffers

    @property
    def position(self) -> Position:
        return self.kernel.position if self.op == self.kernel.root else position(self.op)


_Fault = TypeVar("_Fault", bound=Fault)


def faults_in(*descriptions: object) -> list[Fault]:
    """One fault for each cause, in the descriptions of one statement or buffer."""
    return _causes(
        [
            Fault(rule, finding)
            for rule in RULES
            for condition, description in itertools.product(rule.conditions, descriptions)
            if isinstance(description, condition.kind) and (finding := condition.check(description))
        ]
    )


def find_violations(module: ir.Operation, rules: Sequence[Rule] = RULES) -> list[Violation]:
    return worth_reporting(all_violations(module, rules))


def all_violations(module: ir.Operation, rules: Sequence[Rule]) -> list[Violation]:
    violations = _check_all(module, rules)
    if violations and not native_errors(module, ""):
        violations = _surviving_canonicalization(module, violations, rules)
    return violations


def worth_reporting(violations: list[Violation]) -> list[Violation]:
    """One violation for each cause, and only the first where one is enough for a kernel."""
    kept: dict[object, Violation] = {}
    for violation in _causes(violations):
        subject = violation.kernel if violation.rule.once_per_kernel else violation.op
        kept.setdefault((violation.rule.name, subject), violation)
    return list(kept.values())


def _check_all(module: ir.Operation, rules: Sequence[Rule]) -> list[Violation]:
    found = (
        Violation(rule, finding, op, kernel)
        for kernel in kernels_of(module)
        for rule in rules
        for op in rule.candidates(kernel)
        if (finding := rule.check(op, kernel))
    )
    return list(filter(None, map(_as_far_as_known, found)))


def _as_far_as_known(v: Violation) -> Violation | None:
    """Nothing is a limit of a GPU that the tables do not know. What JAX has refused still is."""
    if not (v.rule.blames_hardware(v.finding) and is_for_unknown_gpu(v.kernel.module)):
        return v
    finding = dataclasses.replace(v.finding, limit=JAX_LIMIT)
    return dataclasses.replace(v, finding=finding) if finding.is_refused else None


def _surviving_canonicalization(
    module: ir.Operation, violations: list[Violation], rules: Sequence[Rule]
) -> list[Violation]:
    """JAX canonicalizes before it lowers, so a fault in dead code does it no harm."""
    tags = {op: ir.StringAttr.get(str(n)) for n, op in enumerate({v.op for v in violations})}
    for op, tag in tags.items():
        op.attributes[_TAG] = tag
    copy = module.clone(ip=False).operation
    for op in tags:
        del op.attributes[_TAG]
    PassManager.parse("builtin.module(canonicalize,cse)").run(copy)
    surviving = {(v.rule.name, v.op.attributes.get(_TAG)) for v in _check_all(copy, rules)}
    # An op without a tag is one that the canonicalizer has made, in place of any of them.
    return [
        v
        for v in violations
        if v.rule.outlives_folding or surviving & {(v.rule.name, tags[v.op]), (v.rule.name, None)}
    ]


def _causes(violations: list[_Fault]) -> list[_Fault]:
    """Drops each violation that only follows from another."""
    causes = (v for v in violations if not v.finding.stands_alone)
    at_fault = {(v.rule.name, subject) for v in causes for subject in v.subjects}
    return [
        v
        for v in violations
        if v.finding.is_a_cause
        or at_fault.isdisjoint(itertools.product(v.rule.follows, v.subjects))
    ]

"""The rules, and the search for ops that break them."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from mosaic_passes.ir.kernel import Kernel, kernels_of
from mosaic_passes.ir.ops import native_errors
from mosaic_passes.rules import layout, memory
from mosaic_passes.rules.async_store import transfer_size
from mosaic_passes.rules.memory import union_transforms
from mosaic_passes.rules.mma import (
    collective,
    element_types,
    memory_space,
    op_not_on_target,
    operand_order,
    operand_swizzle,
    scales,
    shape_mismatch,
    size_k,
    size_m,
    size_n,
    sparse_m,
    sparse_metadata,
    tmem_packing,
    unsigned_operands,
)
from mosaic_passes.rules.rule import Finding, Rule
from mosaic_passes.rules.values import atomic_signed, cast_to_bool, tmem_load_unsigned

RULES = (
    op_not_on_target.RULE,
    shape_mismatch.RULE,
    element_types.RULE,
    size_m.RULE,
    sparse_m.RULE,
    size_n.RULE,
    size_k.RULE,
    operand_order.RULE,
    operand_swizzle.RULE,
    scales.RULE,
    sparse_metadata.RULE,
    tmem_packing.RULE,
    collective.RULE,
    memory_space.RULE,
    unsigned_operands.RULE,
    atomic_signed.RULE,
    tmem_load_unsigned.RULE,
    cast_to_bool.RULE,
    union_transforms.RULE,
    transfer_size.RULE,
    *memory.RULES,
    *layout.RULES,
)

_TAG = "mosaic_opt.violation"


@dataclasses.dataclass(frozen=True)
class Violation:
    rule: Rule
    op: ir.Operation
    kernel: Kernel
    finding: Finding

    @property
    def subjects(self) -> tuple[object, ...]:
        return self.op, *self.finding.buffers


def find_violations(module: ir.Operation, rules: Sequence[Rule] = RULES) -> list[Violation]:
    return worth_reporting(all_violations(module, rules))


def all_violations(module: ir.Operation, rules: Sequence[Rule]) -> list[Violation]:
    violations = _check_all(module, rules)
    if violations and not native_errors(module, ""):
        violations = _surviving_canonicalization(module, violations, rules)
    return violations


def worth_reporting(violations: list[Violation]) -> list[Violation]:
    """One violation for each cause."""
    return _first_where_one_is_enough(_causes(violations))


def _check_all(module: ir.Operation, rules: Sequence[Rule]) -> list[Violation]:
    return [
        Violation(rule, op, kernel, finding)
        for kernel in kernels_of(module)
        for rule in rules
        for op in rule.candidates(kernel)
        if (finding := rule.check(op, kernel))
    ]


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
    # The canonicalizer may fold a cast to bool away, into the same wrong value.
    surviving |= {(v.rule.name, tags[v.op]) for v in violations if v.rule is cast_to_bool.RULE}
    return [v for v in violations if (v.rule.name, tags[v.op]) in surviving]


def _causes(violations: list[Violation]) -> list[Violation]:
    """Drops each violation that only follows from another."""
    at_fault = {(v.rule.name, subject) for v in violations for subject in v.subjects}
    return [
        v for v in violations if at_fault.isdisjoint(itertools.product(v.rule.follows, v.subjects))
    ]


def _first_where_one_is_enough(violations: Iterable[Violation]) -> list[Violation]:
    kept: dict[object, Violation] = {}
    for violation in violations:
        subject = violation.kernel if violation.rule.once_per_kernel else violation.op
        kept.setdefault((violation.rule.name, subject), violation)
    return list(kept.values())

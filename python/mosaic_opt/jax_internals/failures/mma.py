"""Explains JAX's exceptions about MMAs."""

from typing import Any

from jaxlib.mlir import ir

from mosaic_opt.jax_internals import user_lines
from mosaic_opt.jax_internals.failures import by_message, products
from mosaic_opt.jax_internals.failures.failure import Failure
from mosaic_opt.jax_internals.releases import launches
from mosaic_opt.jax_internals.releases.clues import Function, Words, any_found, functions, words
from mosaic_opt.jax_internals.releases.names import MOSAIC, PALLAS
from mosaic_opt.jax_internals.session import current_session
from mosaic_passes import Diagnostic, Target
from mosaic_passes.core.diagnostics import Position, describe_exception
from mosaic_passes.hardware.product import LHS, RHS, Product
from mosaic_passes.ir.mma import Mma
from mosaic_passes.rules.mma import (
    element_types,
    memory_space,
    operand_order,
    operand_swizzle,
    scales,
    shape_mismatch,
    size_k,
    size_m,
    size_n,
    sparse_m,
    sparse_metadata,
)
from mosaic_passes.rules.rule import Finding, Rule

Explanation = tuple[Rule, Finding]

_CHECKS = (
    *((m.RULE, m.check) for m in (sparse_m, element_types, size_m, size_n, size_k, operand_order)),
    (operand_swizzle.RULE, operand_swizzle.check_shape),
    *((m.RULE, m.check) for m in (scales, sparse_metadata)),
)
# Pallas's functions that compare an MMA's operands. They all name them acc, a and b.
_TRACED = {
    "tcgen05_mma": Function(f"{PALLAS}.primitives:tcgen05_mma"),
    "wgmma": Function(f"{PALLAS}.primitives:wgmma"),
    "mma": Function(f"{PALLAS}.primitives:_mma_abstract_eval", since=(0, 11)),
}
_CHECKS_SPACES = Function(f"{PALLAS}.primitives:_tcgen05_mma_abstract_eval")
_LOWERING_RULES = functions(
    f"{MOSAIC}.dialect_lowering", "_mgpu_wgmma_op_lowering_rule", "_tcgen05_mma_op_lowering_rule"
)
# The modules of JAX that lay out and lower the operands of MMAs.
_MMA_MODULES = [f"{MOSAIC}.{name}" for name in ("tcgen05", "wgmma", "mma", "mma_utils")]
_SPACES = {
    "acc": ("the accumulator", ("TMEM",)),
    "a": ("the LHS", ("SMEM", "TMEM")),
    "b": ("the RHS", ("SMEM",)),
    "a_scale": ("a_scale", ("TMEM",)),
    "b_scale": ("b_scale", ("TMEM",)),
}
_NO_TRANSFORMS = Words("transforms_tree is not None", before=(0, 12))
_SWIZZLE_FAULTS = words(
    "(?i)swizzl",
    "(?i)[lr]hs has unsupported transforms",
    "(?i)unsupported transforms for [lr]hs",
    "B tiling too",
    # With a K that the instruction lacks, the jaxpr has told already.
    "^K must be a multiple of",
)


def check_product(product: Product, target: Target | None) -> list[Explanation]:
    """What the rules find in `product`, without what only follows from something else."""
    found: dict[str, Explanation] = {}
    for rule, check in _CHECKS:
        if found.keys().isdisjoint(rule.follows) and (finding := check(product, target)):
            found[rule.name] = rule, finding
    return list(found.values())


def errors_in_jaxpr(failure: Failure, lane_semantics: bool) -> list[Diagnostic]:
    """The errors in the jaxpr's MMAs, unless the passes have had the IR."""
    is_verified = any(map(launches.is_lowering_step, failure.frames))
    if failure.jaxpr is None or is_verified:
        return []
    session = current_session()
    # Once the other fault is mended, the rewrites will take care of theirs.
    will_rewrite = session and session.legalize and not lane_semantics
    found = []
    for equation in user_lines.equations_of(failure.jaxpr):
        product = products.from_equation(equation)
        for rule, finding in check_product(product, _target()) if product else ():
            where = user_lines.equation_position(equation) or failure.where
            if not (will_rewrite and rule.fix and not finding.help):
                found.append(rule.diagnose(finding, where))
    return list(dict.fromkeys(found))


def is_caused_by(failure: Failure, errors: list[Diagnostic]) -> bool:
    """Whether JAX failed on the MMA of one of these errors, or on laying out their operands."""
    if failure.equation is not None and failure.equation.primitive in products.INSTRUCTIONS:
        return any(Position(e.file, e.line, e.column) == failure.where for e in errors)
    is_in_mma = failure.frames[0].f_globals.get("__name__") in _MMA_MODULES
    return bool(errors) and (is_in_mma or failure.says(*by_message.MISFIT_LAYOUT))


def _target() -> Target | None:
    session = current_session()
    return session.target if session else None


def explain(failure: Failure) -> list[Diagnostic]:
    explained = (
        _by_arguments(failure, _target())
        or _by_memory_spaces(failure)
        or _by_chosen_swizzles(failure)
        or _by_equation(failure)
    )
    return [explained[0].diagnose(explained[1], failure.where)] if explained else []


def _by_arguments(failure: Failure, target: Target | None) -> Explanation | None:
    frame = failure.frames[0]
    instruction = next((name for name, f in _TRACED.items() if f.runs_in(frame)), None)
    if not instruction:
        return None
    if not (product := products.from_arguments(instruction, frame.f_locals)):
        return None
    if finding := shape_mismatch.check_shapes(product.shapes):
        return shape_mismatch.RULE, finding
    finding = element_types.check(product, target)
    return (element_types.RULE, finding) if finding else None


def _by_memory_spaces(failure: Failure) -> Explanation | None:
    frame = failure.frames[0]
    if not _CHECKS_SPACES.runs_in(frame):
        return None
    names = frame.f_locals
    for name, (argument, allowed) in _SPACES.items():
        space = str(getattr(names.get(name), "memory_space", allowed[0]) or "gmem").upper()
        if space not in allowed:
            return memory_space.RULE, memory_space.misplaced(argument, space, allowed)
    if names.get("orders_tensor_core") is False:
        return memory_space.RULE, memory_space.unordered_barrier()
    return None


def _by_chosen_swizzles(failure: Failure) -> Explanation | None:
    """Which swizzles inference picks is known only now."""
    product = failure.equation and products.from_equation(failure.equation)
    chosen: dict[int, Any] = {}
    for frame in failure.frames:
        names = frame.f_locals
        if any(rule.runs_in(frame) for rule in _LOWERING_RULES) and "b_swizzle" in names:
            op = next(v for v in names.values() if isinstance(v, ir.OpView) and Mma.of(v.operation))
            product = Mma(op.operation).product
            chosen = {LHS: names.get("a_swizzle"), RHS: names["b_swizzle"]}
    if not product:
        return None
    chosen = chosen or {number: product.operand(number).swizzle for number in (LHS, RHS)}
    chosen = {n: int(swizzle) for n in product.smem_operands if (swizzle := chosen[n])}
    finding = operand_swizzle.check_choice(product, chosen)
    return (operand_swizzle.RULE, finding) if finding else None


def _by_equation(failure: Failure) -> Explanation | None:
    instruction = failure.equation and products.INSTRUCTIONS.get(failure.equation.primitive)
    if not instruction:
        return None
    # Before 0.12, JAX only asserts that an operand has transforms.
    if _NO_TRANSFORMS.found_in(describe_exception(failure.error)):
        message = f"{instruction} needs swizzled operands, and Lane semantics infers no transforms"
        return operand_swizzle.RULE, Finding(message)
    if not any_found(_SWIZZLE_FAULTS, text := str(failure.error)):
        return None
    return operand_swizzle.RULE, Finding(
        f"{instruction} needs transforms that suit each operand: {text}"
    )

"""Explains JAX's exceptions about MMAs."""

import re
from typing import Any

from jax._src.pallas.mosaic_gpu import primitives
from jax.experimental.mosaic.gpu import dialect_lowering
from jaxlib.mlir import ir

from mosaic_opt.jax_internals.failures import products
from mosaic_opt.jax_internals.failures.failure import Failure
from mosaic_passes import Target
from mosaic_passes.analysis.mma import Mma
from mosaic_passes.analysis.product import LHS, RHS, Product
from mosaic_passes.diagnostics import describe_exception
from mosaic_passes.rules import (
    mma_collective,
    mma_k,
    mma_m,
    mma_memory_space,
    mma_n,
    mma_operand_order,
    mma_operand_swizzle,
    mma_scales,
    mma_shape_mismatch,
    mma_sparse_metadata,
    mma_types,
    sparse_mma_m,
)
from mosaic_passes.rules.rule import Finding, Rule

Explanation = tuple[Rule, Finding]

_CHECKS = (
    *((m.RULE, m.check) for m in (mma_types, mma_m, mma_n, mma_k, mma_operand_order)),
    (mma_operand_swizzle.RULE, mma_operand_swizzle.check_shape),
    *((m.RULE, m.check) for m in (mma_scales, mma_sparse_metadata)),
)
# Pallas's functions that compare an MMA's operands. They all name them acc, a and b.
_TRACED = {
    "tcgen05_mma": "tcgen05_mma",
    "wgmma": "wgmma",
    "_mma_abstract_eval": "mma",
}
_RULES_BY_MESSAGE = (
    (sparse_mma_m.RULE, r"Sparse MMA not supported for M="),
    (mma_shape_mismatch.RULE, r"^[MNK] mismatch|Accumulator shape mismatch|same contraction dim"),
    (mma_operand_swizzle.RULE, r"No swizzle is not supported|^Swizzle 16 is not supported"),
    (
        mma_collective.RULE,
        r"must be collective if collective_axis|^Can't mix collective and non-collective TMEM"
        r"|^Collective TMEM allocations are only|collective MMA along minormost"
        r"|^Collective (attributes are inconsistent|arrivals require the minormost)",
    ),
    (mma_scales.RULE, r"^a_scale and b_scale must both"),
)
_SPACES = {
    "acc": ("the accumulator", ("TMEM",)),
    "a": ("the LHS", ("SMEM", "TMEM")),
    "b": ("the RHS", ("SMEM",)),
    "a_scale": ("a_scale", ("TMEM",)),
    "b_scale": ("b_scale", ("TMEM",)),
}
_SWIZZLE_FAULT = re.compile(
    r"(?i)swizzl|[lr]hs has unsupported transforms|unsupported transforms for [lr]hs|B tiling too"
)


def check_product(product: Product, target: Target | None) -> list[Explanation]:
    """What the rules find in `product`, without what only follows from something else."""
    found: dict[str, Explanation] = {}
    if product.sparse and (
        finding := sparse_mma_m.check_accumulator(
            product.accumulator.shape, collective=product.collective
        )
    ):
        found[sparse_mma_m.RULE.name] = sparse_mma_m.RULE, finding
    for rule, check in _CHECKS:
        if found.keys().isdisjoint(rule.follows) and (finding := check(product, target)):
            found[rule.name] = rule, finding
    return list(found.values())


def explain(failure: Failure, target: Target | None) -> Explanation | None:
    return (
        _by_arguments(failure, target)
        or _by_memory_spaces(failure)
        or _by_chosen_swizzles(failure)
        or _by_equation(failure)
        or _by_message(failure)
    )


def _by_arguments(failure: Failure, target: Target | None) -> Explanation | None:
    frame = failure.frames[0]
    instruction = _TRACED.get(frame.f_code.co_name)
    if not instruction or frame.f_code.co_filename != primitives.__file__:
        return None
    if not (product := products.from_arguments(instruction, frame.f_locals)):
        return None
    if finding := mma_shape_mismatch.check_shapes(product.shapes):
        return mma_shape_mismatch.RULE, finding
    finding = mma_types.check(product, target)
    return (mma_types.RULE, finding) if finding else None


def _by_memory_spaces(failure: Failure) -> Explanation | None:
    frame = failure.frames[0]
    if frame.f_code is not primitives._tcgen05_mma_abstract_eval.__code__:
        return None
    names = frame.f_locals
    for name, (argument, allowed) in _SPACES.items():
        space = str(getattr(names.get(name), "memory_space", allowed[0]) or "gmem").upper()
        if space not in allowed:
            return mma_memory_space.RULE, mma_memory_space.misplaced(argument, space, allowed)
    if names.get("orders_tensor_core") is False:
        return mma_memory_space.RULE, mma_memory_space.unordered_barrier()
    return None


def _by_chosen_swizzles(failure: Failure) -> Explanation | None:
    """Which swizzles inference picks is known only now."""
    product = failure.equation and products.from_equation(failure.equation)
    chosen: dict[int, Any] = {}
    for frame in failure.frames:
        names = frame.f_locals
        if frame.f_code.co_filename == dialect_lowering.__file__ and "b_swizzle" in names:
            op = next(v for v in names.values() if isinstance(v, ir.OpView) and Mma.of(v.operation))
            product = Mma(op.operation).product
            chosen = {LHS: names.get("a_swizzle"), RHS: names["b_swizzle"]}
    if not product:
        return None
    chosen = chosen or {number: product.operand(number).swizzle for number in (LHS, RHS)}
    chosen = {n: int(swizzle) for n in product.smem_operands if (swizzle := chosen[n])}
    finding = mma_operand_swizzle.check_choice(product, chosen)
    return (mma_operand_swizzle.RULE, finding) if finding else None


def _by_equation(failure: Failure) -> Explanation | None:
    instruction = failure.equation and products.INSTRUCTIONS.get(failure.equation.primitive)
    if not instruction:
        return None
    # JAX 0.10 only asserts that an operand has transforms.
    if "transforms_tree is not None" in describe_exception(failure.error):
        message = f"{instruction} needs swizzled operands, and Lane semantics infers no transforms"
        return mma_operand_swizzle.RULE, Finding(message)
    if not _SWIZZLE_FAULT.search(text := str(failure.error)):
        return None
    return mma_operand_swizzle.RULE, Finding(f"{instruction} needs swizzled operands: {text}")


def _by_message(failure: Failure) -> Explanation | None:
    if failure.is_the_users:
        return None
    text = str(failure.error)
    matches = (rule for rule, pattern in _RULES_BY_MESSAGE if re.search(pattern, text))
    return next(((rule, Finding(text)) for rule in matches), None)

"""The accumulator (MxN), the LHS (MxK) and the RHS (KxN) must agree.

A sparse LHS stores half of K, and each block of a collective MMA holds half of the RHS's N.
No rewrite fixes a mismatch, since only the author knows which shape is meant.
"""

from mosaic_passes.ir.ops import format_shape
from mosaic_passes.rules.descriptions import MmaShapes
from mosaic_passes.rules.rule import Condition, Finding, Rule


def _check(described: MmaShapes) -> Finding | None:
    product = described.product
    shapes = product.accumulator.shape, product.lhs.shape, product.rhs.shape
    (acc_m, acc_n), (lhs_m, lhs_k), (rhs_k, rhs_n) = shapes
    acc, lhs, rhs = map(format_shape, shapes)
    blocks, sparsity = 1 + product.collective, 1 + product.sparse
    faults, ways_out = [], []
    if acc_m != lhs_m:
        faults.append(f"M: the accumulator is {acc}, but the LHS is {lhs}")
        ways_out.append(f"give the accumulator {lhs_m} rows, or the LHS {acc_m} rows")
    if acc_n != rhs_n * blocks:
        half = " and must hold half of N in each block" if product.collective else ""
        faults.append(f"N: the accumulator is {acc}, but the RHS is {rhs}{half}")
        ways_out.append(
            f"give the accumulator {rhs_n * blocks} columns, or the RHS {acc_n // blocks} columns"
        )
    if lhs_k * sparsity != rhs_k:
        half = " and, being sparse, stores half of K" if product.sparse else ""
        faults.append(f"K: the LHS is {lhs}{half}, but the RHS is {rhs}")
        ways_out.append(
            f"give the LHS {rhs_k // sparsity} columns, or the RHS {lhs_k * sparsity} rows"
        )
    if not faults:
        return None
    message = f"the operands of {product.instruction} disagree on {'; and on '.join(faults)}"
    return Finding(message, help="; and ".join(ways_out))


RULE = Rule(
    "mma-shape-mismatch",
    conditions=(Condition(MmaShapes, _check),),
    help="resize the accumulator to MxN, or the operands to MxK and KxN",
    doc=__doc__,
    checked_natively=True,
)

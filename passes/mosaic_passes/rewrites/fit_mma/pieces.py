"""Replaces an MMA by legal ones, one for each piece of the padded product."""

import functools
from collections.abc import Callable, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.hardware.product import ACCUMULATOR, LHS, RHS, Product
from mosaic_passes.ir.mma import Mma
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.fit_mma.choice import Fit
from mosaic_passes.rewrites.fit_mma.storage import joined, starts_of

# Emits a part of an operand, given its offsets and sizes.
PartOf = Callable[[ir.Value, Sequence[int], Sequence[int]], ir.Value]

_ACCUMULATE_OPERAND = 3


def split(mma: Mma, product: Product, fit: Fit, part_of: PartOf) -> None:
    """`product` is the MMA as its author wrote it."""
    op, blocks, density = mma.op, 1 + product.collective, 1 + product.sparse

    @functools.cache
    def part(number: int, *corner: tuple[int, int]) -> ir.Value:
        offsets, sizes = zip(*corner, strict=True)
        return part_of(mma.operand(number), offsets, sizes)

    def multiply(m: tuple[int, int], n: tuple[int, int]) -> ir.Value:
        accumulator = part(ACCUMULATOR, m, n)
        for k in starts_of(fit.k):
            operands = {
                ACCUMULATOR: accumulator,
                LHS: part(LHS, m, (k[0] // density, k[1] // density)),
                RHS: part(RHS, k, (n[0] // blocks, n[1] // blocks)),
            }
            if product.is_tcgen05 and k[0]:
                operands[_ACCUMULATE_OPERAND] = arith.constant(emit.integer(1), 1)
            piece = op.clone().operation
            for number, value in operands.items():
                piece.operands[number] = value
            if piece.results:
                piece.result.set_type(accumulator.type)
                accumulator = piece.result
        return accumulator

    with ir.InsertionPoint(op), op.location:
        rows = [[multiply(m, n) for n in starts_of(fit.n)] for m in starts_of(fit.m)]
        if op.results:
            op.result.replace_all_uses_with(joined([joined(row, 1) for row in rows], 0))
    op.erase()

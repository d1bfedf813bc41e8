"""Replaces all `vector.contract` and `vector.transpose` ops of a kernel.

A contraction is taken apart into products of matrices, and each of those becomes an MMA in whatever
shape it has. The transposes that are left then come last.
"""

import collections
import contextlib
import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Position
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import native_errors, position, uses
from mosaic_passes.ir.vectors import CONTRACT, TRANSPOSE
from mosaic_passes.rewrites.common.allocator import Allocator, DoesNotFit
from mosaic_passes.rewrites.common.rewrite import Cost, Declined, Outcome, Rewrite
from mosaic_passes.rewrites.layouts.flow import erase_unused
from mosaic_passes.rewrites.retarget.dots import transposes
from mosaic_passes.rewrites.retarget.dots.instructions import Choice
from mosaic_passes.rewrites.retarget.dots.matrices import Contraction
from mosaic_passes.rewrites.retarget.dots.products import Products
from mosaic_passes.rewrites.retarget.dots.sources import fence_before_refill
from mosaic_passes.rewrites.retarget.dots.tiles import Tiles
from mosaic_passes.rules.layout.layout_inference import REFUSED
from mosaic_passes.rules.values import unsupported_primitive

_Remarks = collections.defaultdict[Position, list[Outcome]]


def _lower(first: ir.Operation, kernel: Kernel) -> Outcome:
    if any(native_errors(op, "") for op in kernel.ops(CONTRACT, TRANSPOSE)):
        raise Declined("a vector.contract or a vector.transpose of the kernel is not valid")
    contractions = list(map(Contraction.of, kernel.ops(CONTRACT)))
    if not kernel.warpgroups:
        raise Declined("the launch's block is not a known number of warpgroups")
    Allocator(kernel).require_fit()

    where, smem, remarks = position(first), kernel.smem_bytes, _Remarks(list)
    products, details = Products(), _Remarks(list)
    for each in contractions:
        with ir.InsertionPoint(op := each.dot.op), op.location:
            place = position(op)
            if each.needs_mma:
                details[place].append(Outcome(each.as_matrices(products)))
            else:
                fence_before_refill(op.operands, kernel)
                each.as_arithmetic()
                remarks[place].append(Outcome("made elementwise arithmetic of the dot_general"))
    kernel.refresh()
    _multiply(products, kernel, remarks)
    erase_unused(kernel)
    _transpose(kernel, remarks)
    erase_unused(kernel)
    kernel.root.attributes[REFUSED] = ir.UnitAttr.get()

    said = {place: _joined([*own, *details[place]]) for place, own in remarks.items()}
    own = said.pop(where, Outcome("left out the transpose, whose result nothing needs"))
    cost = Cost((kernel.smem_bytes or 0) - (smem or 0))
    return dataclasses.replace(own, cost=cost, others=tuple(said.items()))


def _multiply(products: Products, kernel: Kernel, remarks: _Remarks) -> None:
    for choice in _choices_that_fit(products, kernel):
        product, description = choice.product, f"replaced the dot_general by {choice}"
        if choice.can_absorb_addition and product.absorb_addition():
            description += "; it adds to the f32 sum before any rounding to 16 bits"
        remarks[position(product.op)].append(Outcome(description))
        choice.emit()


def _choices_that_fit(products: Products, kernel: Kernel) -> list[Choice]:
    for hoists in (True, False):
        tiles = Tiles(allocator := Allocator(kernel))
        choices = [Choice.of(product, kernel, tiles, hoists) for product in products]
        with contextlib.suppress(DoesNotFit):
            allocator.require_fit()
            allocator.commit()
            return choices
    return [Choice.of(product, kernel) for product in products]


def _transpose(kernel: Kernel, remarks: _Remarks) -> None:
    """One that is only transposed again is left to the later one."""
    tiles = Tiles(allocator := Allocator(kernel))
    for op in kernel.ops(TRANSPOSE):
        if any(user.name != TRANSPOSE for user, _ in uses(op.result)):
            place = position(op)
            remarks[place].append(transposes.replace(op, tiles))
    allocator.commit()


def _joined(outcomes: list[Outcome]) -> Outcome:
    """One remark for a statement, also if a loop has unrolled it."""
    descriptions = dict.fromkeys(each.description for each in outcomes if each.description)
    slow = next((each.slow for each in outcomes if each.slow), None)
    return Outcome("; ".join(descriptions), slow=slow)


REWRITE = Rewrite("mosaic-retarget", unsupported_primitive.RULE, _lower, erases_others=True)

"""Replaces all `vector.contract` and `vector.transpose` ops of a kernel.

A contraction is taken apart into products of matrices, and each of those becomes an MMA in whatever
shape it has. The transposes that are left then come last.
"""

import collections
import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Position
from mosaic_passes.ir import vectors
from mosaic_passes.ir.dots import CONTRACT, TRANSPOSE
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import native_errors, position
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
    tiles = Tiles(allocator := Allocator(kernel))
    choices = [Choice.of(product, kernel, tiles) for product in products]
    try:
        allocator.require_fit()
        allocator.commit()
    except DoesNotFit:
        choices = [Choice.of(product, kernel, None) for product in products]
    for choice in choices:
        product = choice.product
        if choice.can_absorb_addition:
            product.absorb_addition()
        description = f"replaced the dot_general by {choice}"
        if product.is_rounded_and_added:
            description += (
                "; its result is rounded before it is added, so the MMA cannot accumulate it "
                "unless you pass preferred_element_type=jnp.float32"
            )
        remarks[position(product.op)].append(Outcome(description))
        choice.emit()


def _transpose(kernel: Kernel, remarks: _Remarks) -> None:
    """From the last one, which takes in those before it."""
    tiles = Tiles(allocator := Allocator(kernel))
    for op in reversed(kernel.ops(TRANSPOSE)):
        if not vectors.unused([op]):
            place = position(op)
            remarks[place].append(transposes.replace(op, tiles))
    allocator.commit()


def _joined(outcomes: list[Outcome]) -> Outcome:
    """One remark for a statement, also if a loop has unrolled it."""
    descriptions = dict.fromkeys(each.description for each in outcomes if each.description)
    slow = next((each.slow for each in outcomes if each.slow), None)
    return Outcome("; ".join(descriptions), slow=slow)


REWRITE = Rewrite("mosaic-retarget", unsupported_primitive.RULE, _lower, erases_others=True)

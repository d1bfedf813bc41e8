"""Carries out a plan."""

import functools
import math
from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.hardware.product import ACCUMULATOR, LHS, RHS, Product
from mosaic_passes.ir import dialect
from mosaic_passes.ir.buffers import VECTOR_LOAD
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import ancestors, owner, uses
from mosaic_passes.ir.padding_share import note_padding
from mosaic_passes.ir.vectors import is_vector
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Cost
from mosaic_passes.rewrites.fit import spanning
from mosaic_passes.rewrites.fit.buffers import tmem, zeros
from mosaic_passes.rewrites.fit.buffers.smem import PaddedSmem
from mosaic_passes.rewrites.fit.buffers.storage import Storage
from mosaic_passes.rewrites.fit.choose.choice import starts_of
from mosaic_passes.rewrites.fit.plan import Plan
from mosaic_passes.rewrites.fit.values.steps import Stage

_ACCUMULATE_OPERAND = 3


def apply(plan: Plan, kernel: Kernel) -> Cost:
    cost = plan.allocator.commit() if plan.allocator else Cost()
    _rewrite_buffers(plan)
    for value, paddings in plan.paddings.items():
        _keep_shape_outside(value, kernel.root)
        value.set_type(ir.VectorType.get([p.padded for p in paddings], value.type.element_type))
    _take_steps(plan, Stage.EARLY)
    plan.sides.apply()
    for copy in plan.copies:
        copy.apply()
    for relay in list(plan.relays.values()):
        relay.apply()
    storages = {view: storage for buffer, storage in plan.storages.items() for view in buffer.views}
    for place in range(len(plan.mmas)):
        _split(place, plan, storages)
    for storage in plan.storages.values():
        for op in storage.transfers:
            emit.drop_optimized(op)
            storage.rewrite_transfer(op)
    for stage in list(Stage)[1:]:
        _take_steps(plan, stage)
    if plan.cleared:
        zeros.clear_at_start(kernel, list(plan.cleared.items()))
    for storage in plan.storages.values():
        storage.erase_old_views()
    for copy in plan.copies:
        copy.finish()
    return cost


def _rewrite_buffers(plan: Plan) -> None:
    for buffer, layout in plan.heightened.items():
        tmem.make_full_height(buffer, layout)
    for buffer, transforms in plan.pins.items():
        buffer.repin(transforms)
        for root in () if buffer.pins else buffer.roots:
            emit.wrap_uses(root, functools.partial(emit.with_transforms, transforms=transforms))
    for storage in plan.storages.values():
        storage.install()


def _keep_shape_outside(value: ir.Value, root: ir.Operation) -> None:
    """A constant that was hoisted out of the kernel may have users there too."""
    if root not in ancestors(splat := owner(value)):
        with ir.InsertionPoint(splat):
            for user, number in uses(value):
                if root not in ancestors(user):
                    user.operands[number] = splat.clone().result


def _take_steps(plan: Plan, stage: Stage) -> None:
    for step in plan.steps:
        if step.stage == stage:
            with ir.InsertionPoint(step.op), step.op.location:
                step.apply()


def _split(place: int, plan: Plan, storages: dict[ir.Value, Storage]) -> None:
    """Replaces one of the plan's MMAs by legal ones, one for each piece of its padded product."""
    mma, product, fit = plan.mmas[place]
    op, blocks, density = mma.op, 1 + product.collective, 1 + product.sparse
    note_padding(op, product.m * product.n * product.k, math.prod(fit.shape))

    @functools.cache
    def part(number: int, *corner: tuple[int, int]) -> ir.Value:
        value, (offsets, sizes) = mma.operand(number), zip(*corner, strict=True)
        if value not in storages:
            return (emit.vector_part if is_vector(value) else emit.subview)(value, offsets, sizes)
        if value not in plan.dirty:
            return storages[value].part(value, offsets, sizes)
        # If both operands are one buffer, an earlier piece would be reading what this zeroes.
        with ir.InsertionPoint(before_all):
            found = storages[value].part(value, offsets, sizes)
            _clear_neighbours(op, storages[value], value, found, offsets, plan.dirty[value])
        return found

    def multiply(m: tuple[int, int], n: tuple[int, int]) -> ir.Value:
        accumulator = part(ACCUMULATOR, m, n)
        for k in starts_of(fit.k):
            if rhs := _spanned(storages.get(mma.operand(RHS)), product, n[1]):
                first = part(RHS, k, (n[0], rhs.panels[0].width))
                accumulator = spanning.multiply(accumulator, part(LHS, m, k), first, rhs)
                continue
            operands = {
                ACCUMULATOR: accumulator,
                LHS: part(LHS, m, (k[0] // density, k[1] // density)),
                RHS: part(RHS, k, (n[0] // blocks, n[1] // blocks)),
                **plan.sides.of_piece(place, m, n, k),
            }
            if product.is_tcgen05 and k[0]:
                operands[_ACCUMULATE_OPERAND] = dialect.constant(emit.integer(1), 1)
            if (piece := emit.clone(op, operands)).results:
                piece.result.set_type(accumulator.type)
                accumulator = piece.result
        return accumulator

    with ir.InsertionPoint(op), op.location:
        before_all = owner(emit.i32(0))
        rows = [[multiply(m, n) for n in starts_of(fit.n)] for m in starts_of(fit.m)]
        if op.results:
            joined = dialect.concatenate([dialect.concatenate(row, 1) for row in rows], 0)
            op.result.replace_all_uses_with(joined)
    before_all.erase()
    op.erase()


def _spanned(rhs: Storage | None, product: Product, columns: int) -> PaddedSmem | None:
    """The RHS, if a piece of so many columns takes several of its panels."""
    if not isinstance(rhs, PaddedSmem) or product.is_tcgen05 or product.is_k_major(RHS):
        return None
    return rhs if rhs.arrangement.in_panels and columns > rhs.panels[0].width else None


def _clear_neighbours(
    mma: ir.Operation,
    storage: Storage,
    operand: ir.Value,
    part: ir.Value,
    offsets: Sequence[int],
    k: int,
) -> None:
    """Zeroes what a copy has fetched beyond the author's `k`, if that lies in this part."""
    assert isinstance(storage, PaddedSmem)
    buffer = storage.buffer
    dim = buffer.views[operand].dims.index(buffer.type.rank - 1)
    if 0 < (first := k - offsets[dim]) < part.type.shape[dim]:
        if VECTOR_LOAD in buffer.accessed_by:
            emit.warpgroup_barrier()  # A slower warp may still be loading the padding.
        zeros.clear_last_columns(mma, storage.panel_at(k), part, first)

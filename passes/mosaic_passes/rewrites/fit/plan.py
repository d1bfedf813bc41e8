"""Everything that fitting a group of MMAs changes, as data. Planning leaves the IR as it is."""

import dataclasses
from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis import tma
from mosaic_passes.hardware.product import LHS, RHS, Product
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import buffers
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import enclosing, is_tmem, producer
from mosaic_passes.ir.vectors import LAYOUT_CAST, LOADS, STORES, Vector, is_vector, transferred
from mosaic_passes.rewrites.common import copies
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.fit import patterns, side_operands
from mosaic_passes.rewrites.fit.axes import Padding
from mosaic_passes.rewrites.fit.buffers import tmem, tmem_plan
from mosaic_passes.rewrites.fit.buffers.smem import PaddedSmem, require_rearrangeable
from mosaic_passes.rewrites.fit.buffers.storage import Storage
from mosaic_passes.rewrites.fit.choose.choice import Choice, Fit
from mosaic_passes.rewrites.fit.copies.by_threads import CopyByThreads, CopyWithinSmem
from mosaic_passes.rewrites.fit.copies.operands import OperandCopy
from mosaic_passes.rewrites.fit.foresight import why_untileable
from mosaic_passes.rewrites.fit.ties import Ties
from mosaic_passes.rewrites.fit.values import odd_shapes
from mosaic_passes.rewrites.fit.values.padded import PaddedValues
from mosaic_passes.rewrites.fit.values.register_layouts import RegisterLayouts
from mosaic_passes.rewrites.fit.values.steps import Step
from mosaic_passes.rewrites.fit.values.transfers import MaskedLoad

_K_DIMS = {LHS: 1, RHS: 0}
# They turn zero into zero.
_KEEP_ZERO = {
    LAYOUT_CAST,
    *(f"arith.{n}" for n in ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp")),
}


@dataclasses.dataclass
class Plan:
    # New transforms for the operands that stay where they are.
    pins: dict[buffers.Buffer, Transforms] = dataclasses.field(default_factory=dict)
    allocator: Allocator | None = None
    # Each MMA, as it was written, with its pieces.
    mmas: list[tuple[Mma, Product, Fit]] = dataclasses.field(default_factory=list)
    # The buffers that larger ones replace, and their copies.
    storages: dict[buffers.Buffer, Storage] = dataclasses.field(default_factory=dict)
    copies: list[OperandCopy | CopyByThreads] = dataclasses.field(default_factory=list)
    relays: dict[ir.Operation, CopyWithinSmem] = dataclasses.field(default_factory=dict)
    # The TMEM buffers that only come to span all lanes, with their new layout.
    heightened: dict[buffers.Buffer, TiledLayout] = dataclasses.field(default_factory=dict)
    sides: side_operands.SidePlan = dataclasses.field(default_factory=side_operands.SidePlan)
    paddings: dict[Vector, list[Padding]] = dataclasses.field(default_factory=dict)
    steps: list[Step] = dataclasses.field(default_factory=list)
    # The buffers that are zeroed at the start, each with an alias id for that.
    cleared: dict[PaddedSmem, int] = dataclasses.field(default_factory=dict)
    # The operands whose padding of K each copy overwrites, with their K.
    dirty: dict[ir.Value, int] = dataclasses.field(default_factory=dict)

    @property
    def changes_nothing(self) -> bool:
        is_pinned = all(buffer.pinned == [each] for buffer, each in self.pins.items())
        is_whole = all(fit == Fit((p.m,), (p.n,), (p.k,)) for _, p, fit in self.mmas)
        has_grown = self.storages or self.heightened or self.sides.heightened
        return is_pinned and is_whole and not has_grown

    @property
    def slow_copies(self) -> int:
        return sum(isinstance(copy, CopyByThreads) and bool(copy.why) for copy in self.copies)


def plan_swizzles(ties: Ties, mmas: list[Mma], choice: Choice) -> Plan:
    """For a choice that keeps the shapes. A buffer with no transforms is left to inference."""
    wanted = {buffer: each.transforms(buffer) for buffer, each in choice.arrangements.items()}
    if pins := {buffer: each for buffer, each in wanted.items() if set(buffer.pinned) - {each}}:
        return Plan(pins)
    raise Declined("no change of transforms makes the operands usable")


def plan_padding(ties: Ties, mmas: list[Mma], choice: Choice) -> Plan:
    """Raises `Declined`, or else gives a plan whose application cannot fail."""
    allocator = Allocator(ties.kernel, like=_as_allocated(ties.kernel))
    choice |= side_operands.paddings(mmas, choice, ties)
    choice = tmem_plan.completed(choice, ties, mmas)
    choice |= Choice(odd_shapes.paddings_besides(ties, choice.paddings))
    choice = tmem_plan.completed(choice, ties, mmas)
    fits = [(mma, mma.product, fit) for mma, fit in zip(mmas, choice.fits, strict=True)]
    plan = Plan(allocator=allocator, mmas=fits)
    paddings = {value: _paddings_of(value, ties, choice) for value in ties.vectors}
    plan.paddings = {v: each for v, each in paddings.items() if any(p.changes for p in each)}
    for buffer in choice.arrangements:
        _plan_smem(plan, buffer, ties, choice, allocator)
    in_tmem, plan.heightened = tmem_plan.plan(ties, choice, allocator)
    plan.sides = side_operands.plan(mmas, choice, ties, allocator)
    plan.storages |= {**in_tmem, **plan.sides.rebuilt}
    _require_all_fitted(plan)

    swizzles = {buffer: each.swizzle for buffer, each in choice.arrangements.items()}
    padded = PaddedValues(ties, allocator, plan.paddings, _register_layouts(plan, ties), swizzles)
    plan.steps += patterns.plan_values(padded)
    loads = (step for step in plan.steps if isinstance(step, MaskedLoad))
    zeroed = {(load.op.result, dim) for load in loads for dim in load.transfer.zeroed_dims}
    for mma in mmas:
        for number, dim in _K_DIMS.items():
            if not (padding := _paddings_of(mma.operand(number), ties, choice)[dim]).changes:
                continue
            for op, operand, along in _sources_of_zeros(mma, number, dim, ties):
                if op not in ties.boundary and (_origin(op.operands[operand]), along) not in zeroed:
                    plan.steps += padded.fill(op, operand, [along], 0)
            if number in mma.smem_operands:
                _plan_zeros_in_smem(plan, mma, number, padding.size, allocator)
    allocator.require_fit()
    return plan


@derived
def _as_allocated(kernel: Kernel) -> Allocator:
    return Allocator(kernel)


def _paddings_of(value: ir.Value, ties: Ties, choice: Choice) -> list[Padding]:
    return [choice.padding(ties.axis(value, dim)) for dim in range(value.type.rank)]


def _padded_shape(value: ir.Value, ties: Ties, choice: Choice) -> list[int]:
    return [padding.padded for padding in _paddings_of(value, ties, choice)]


def _plan_smem(
    plan: Plan, buffer: buffers.Buffer, ties: Ties, choice: Choice, allocator: Allocator
) -> None:
    arrangement, shape = choice.arrangements[buffer], list(buffer.type.shape)
    has_same_views = True
    for view in (access.view for access in buffer.accesses if buffer.is_traced):
        for dim, size in zip(view.dims, _padded_shape(view.value, ties, choice), strict=True):
            shape[dim] = max(shape[dim], view.extents[dim].max_start + size)
            has_same_views &= size == view.extents[dim].size
    shape[-2:] = arrangement.rounded(buffer, *shape[-2:])
    copying = list(filter(copies.is_copy, buffer.accesses))
    if shape == buffer.type.shape and has_same_views and not arrangement.in_panels:
        is_pinned = buffer.pinned == [arrangement.transforms(buffer)]
        if is_pinned and not why_untileable(buffer, ties.kernel):
            return
        if all(arrangement.copies_whole_tiles(buffer, copy) for copy in copying):
            require_rearrangeable(ties.kernel, buffer, arrangement)
            plan.pins[buffer] = arrangement.transforms(buffer)
            return
    if shape[:-2] != buffer.type.shape[:-2]:
        raise Declined(f"the stages of {buffer} would need padding")
    storage = plan.storages[buffer] = PaddedSmem(allocator, buffer, arrangement, *shape[-2:])
    for access in buffer.accesses:
        if (op := access.op).name == buffers.SMEM_COPY:
            plan.relays.setdefault(op, CopyWithinSmem(op)).add_end(storage, access)
        elif tma.is_for_threads(op):
            plan.copies.append(CopyByThreads(storage, access))
    for copy in copying:
        try:
            plan.copies.append(OperandCopy(ties.kernel, storage, copy))
        except Declined as reason:
            plan.copies.append(CopyByThreads(storage, copy, str(reason)))


def _require_all_fitted(plan: Plan) -> None:
    # An MMA that is not refitted would be erased with the old views.
    fitted = {mma for mma, *_ in plan.mmas}
    for buffer in (*plan.storages, *plan.heightened):
        if any((mma := Mma.of(a.op)) and mma not in fitted for a in buffer.accesses):
            raise Declined(f"{buffer} would grow, and an MMA that cannot be fitted uses it too")


def _register_layouts(plan: Plan, ties: Ties) -> RegisterLayouts:
    def shape_of(value: Vector) -> list[int]:
        return [padding.padded for padding in plan.paddings.get(value, ())] or value.type.shape

    from_tmem, has_new_height, collective = {}, set(), tmem.is_collective(ties.kernel)
    for op in ties.ops:
        is_tied = op.name in (*LOADS, *STORES) and op not in ties.boundary
        if is_tied and is_tmem(transferred(op)[1].type):
            value, memref = transferred(op)
            buffer, shape = ties.kernel.buffer(memref), shape_of(value)
            from_tmem[value] = tmem.register_layout(buffer, shape, collective)
            is_as_before = buffer.type.shape[0] == TMEM_LANES == min(shape[0], TMEM_LANES)
            if (buffer in plan.storages or buffer in plan.heightened) and not is_as_before:
                has_new_height.add(value)
    fits = [(mma, fit) for mma, _, fit in plan.mmas]
    return RegisterLayouts(ties, fits, shape_of, from_tmem, has_new_height)


def _sources_of_zeros(
    mma: Mma, number: int, dim: int, ties: Ties
) -> Iterator[tuple[ir.Operation, int, int]]:
    """The values that must be zero in the padding of K: each an op's operand, with a dimension."""
    operand = mma.operand(number)
    if is_vector(operand):
        yield mma.op, number, dim
        return
    buffer = ties.kernel.buffer(operand)
    k_dim = buffer.views[operand].dims[dim]
    for access in buffer.accesses:
        if (
            access.op.name in (buffers.VECTOR_STORE, buffers.STORE_TMEM)
            and k_dim in access.view.dims
        ):
            yield access.op, 0, access.view.dims.index(k_dim)
        elif access.may_write and Mma.of(access.op):
            raise Declined(f"an MMA writes {buffer}, so its padding would not be zero")


def _origin(value: ir.Value) -> ir.Value:
    while (maker := producer(value)) is not None and maker.name in _KEEP_ZERO:
        value = maker.operands[0]
    return value


def _plan_zeros_in_smem(plan: Plan, mma: Mma, number: int, k: int, allocator: Allocator) -> None:
    operand, kernel = mma.operand(number), allocator.kernel
    buffer = kernel.buffer(operand)
    storage = plan.storages[buffer]
    assert isinstance(storage, PaddedSmem)
    if storage not in plan.cleared:
        plan.cleared[storage] = allocator.new_alias_id()
    if buffer.views[operand].dims[_K_DIMS[number]] != buffer.type.rank - 1:
        return
    by_tma = (copy for copy in plan.copies if isinstance(copy, OperandCopy))
    greedy = [copy for copy in by_tma if copy.storage is storage and copy.reads_neighbours]
    if not (greedy := [copy for copy in greedy if not copy.leave_out_neighbours()]):
        return
    # One block of a pair cannot zero the other's padding, and no warp what another may be loading.
    is_apart = kernel.warpgroups != 1 or enclosing(mma.op, buffers.WARP_MAP)
    is_in_use = buffers.VECTOR_LOAD in buffer.accessed_by and is_apart
    if not (mma.product.collective or is_in_use or k * buffer.bits % 8):
        plan.dirty[operand] = k
        return
    why = f"TMA would fetch the array's next columns into the padding of {buffer}"
    plan.copies = [CopyByThreads(storage, c.access, why) if c in greedy else c for c in plan.copies]

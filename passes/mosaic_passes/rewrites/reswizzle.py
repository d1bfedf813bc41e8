"""The `mosaic-reswizzle` pass: gives MMA operands the narrowest swizzle that all users allow.

Every op that Pallas emits reaches an SMEM buffer through its transforms. So changing them on
all views at once permutes the buffer's bytes, and nothing else.
"""

import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.driver.state import PassState
from mosaic_passes.hardware import swizzles
from mosaic_passes.hardware.targets import SWIZZLE_ROWS, SWIZZLES
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import format_shape
from mosaic_passes.rewrites.common import copies
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    Outcome,
    Rewrite,
    require_allocated_here,
    require_sole_owner,
)
from mosaic_passes.rules.mma import operand_swizzle


@dataclasses.dataclass(frozen=True)
class SwizzlePlan:
    swizzle: int
    # The buffers that are pinned to something else.
    changes: list[Buffer]


def _partners(kernel: Kernel, buffer: Buffer) -> list[Buffer]:
    """`buffer` and those that wgmmas tie to the same swizzle."""
    found, seen = [buffer], {buffer}
    for current in found:
        for access in current.accesses:
            mma = Mma.of(access.op)
            if mma and swizzles.must_match(mma.product):
                operands = dict.fromkeys(kernel.buffer(mma.operand(n)) for n in mma.smem_operands)
                found += [operand for operand in operands if operand not in seen]
                seen.update(operands)
    return found


def _require_tileable(buffer: Buffer, transforms: Transforms) -> None:
    rank = buffer.type.rank
    tile = dict(zip((rank - 2, rank - 1), transforms.tiling, strict=True))
    tiles = f"{format_shape(transforms.tiling)} tiles"
    for view in buffer.views.values():
        if set(view.dims[-2:]) != set(tile) or not all(
            view.extents[dim].is_aligned(size) for dim, size in tile.items()
        ):
            raise Declined(
                f"a {format_shape(view.value.type.shape)} view of {buffer} is not known to "
                f"consist of whole {tiles}"
            )
    for access in filter(copies.is_copy, buffer.accesses):
        if not copies.moves_whole_tiles(buffer, access, tile):
            raise Declined(f"a copy of {buffer} is not known to move whole {tiles} of GMEM")


def _plan(kernel: Kernel, buffers: list[Buffer], swizzle: int) -> SwizzlePlan:
    changes = []
    for buffer in buffers:
        for access in buffer.accesses:
            mma = Mma.of(access.op)
            if mma and (
                obstacle := swizzles.swizzle_obstacle(mma.product, access.operand, swizzle)
            ):
                raise Declined(f"{buffer} cannot take the {swizzle}-byte swizzle: {obstacle}")
        transforms = Transforms.for_mma(swizzle, buffer.bits)
        if any(pinned != transforms for pinned in buffer.pinned):
            require_allocated_here(buffer)
            require_sole_owner(kernel, buffer)
            changes.append(buffer)
        elif buffer.pins:
            continue
        if buffer.is_traced:
            _require_tileable(buffer, transforms)
        # TMA and the tensor cores swizzle by address, but loads and stores by offset.
        if buffer.slices and buffer.offset % (SWIZZLE_ROWS * swizzle):
            raise Declined(
                f"{buffer} starts at byte {buffer.offset}, and the {swizzle}-byte swizzle needs a "
                f"multiple of {SWIZZLE_ROWS * swizzle}"
            )
    return SwizzlePlan(swizzle, changes)


@derived
def is_inferred(kernel: Kernel, buffer: Buffer, swizzle: int) -> bool:
    """Whether layout inference has no reason to give `buffer` a narrower swizzle than this."""
    for partner in _partners(kernel, buffer):
        if partner.pins or not partner.is_traced:
            return False
        try:
            _require_tileable(partner, Transforms.for_mma(swizzle, partner.bits))
        except Declined:
            return False
        for access in partner.accesses:
            mma = Mma.of(access.op)
            if mma and swizzles.likely_swizzle(mma.product, access.operand) != swizzle:
                return False
    return True


def plan_swizzle(kernel: Kernel, buffer: Buffer) -> SwizzlePlan:
    """The swizzle that changes the fewest buffers, and of those the narrowest."""
    buffers = _partners(kernel, buffer)
    plans, reasons = [], []
    for swizzle in SWIZZLES:
        try:
            plans.append(_plan(kernel, buffers, swizzle))
        except Declined as reason:
            reasons.append(reason)
    if not plans:
        raise reasons[0]
    return min(plans, key=lambda plan: len(plan.changes))


def _reswizzle_operands(op: ir.Operation, kernel: Kernel, state: PassState) -> Outcome:
    mma = Mma(op)
    chosen: dict[Buffer, int] = {}
    for number in mma.smem_operands:
        if operand_swizzle.operand_fault(mma, number, kernel) or swizzles.must_match(mma.product):
            plan = plan_swizzle(kernel, kernel.buffer(mma.operand(number)))
            chosen |= dict.fromkeys(plan.changes, plan.swizzle)
    if not chosen:
        raise Declined("no change of transforms makes the operands usable")

    for buffer, swizzle in chosen.items():
        buffer.repin(Transforms.for_mma(swizzle, buffer.bits))
    moves = (f"{buffer} to the {swizzle}-byte swizzle" for buffer, swizzle in chosen.items())
    return Outcome(f"moved {' and '.join(moves)}")


REWRITE = Rewrite("mosaic-reswizzle", operand_swizzle.RULE, _reswizzle_operands, is_in_place=True)

"""Completion by mbarrier: which blocks a copy reaches, and whose mbarriers it signals."""

from collections.abc import Callable
from typing import NamedTuple

from mosaic_sim.machine.mbarrier import MBarrier, mbarrier_in
from mosaic_sim.machine.memory import Memory
from mosaic_sim.machine.spaces import locate_shared
from mosaic_sim.machine.state import Block, Threads
from mosaic_sim.ops.decoding import Op
from mosaic_sim.ops.operands import lane_address_reader, reader
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Operand
from mosaic_sim.ptx.types import Array

COMPLETE_TX = "mbarrier::complete_tx::bytes"


class Receivers(NamedTuple):
    # The same in the shared memory of each.
    offset: int
    blocks: list[tuple[Block, MBarrier]]

    def deliver(self, data: Array, write: Callable[[Memory, Array], object]) -> None:
        for block, barrier in self.blocks:
            write(block.shared, data)
            barrier.complete_tx(data.size)


def receivers_reader(
    op: Op, space: str, destination: Operand, mbarrier: Operand, mask_index: int
) -> Callable[[Threads, int], Receivers]:
    """Gives one thread's receivers. A multicast has its mask in the operand at `mask_index`."""
    op.ignore(COMPLETE_TX)
    in_pairs = op.option("cta_group::1", "cta_group::2") == "cta_group::2"
    multicasts = op.option("multicast::cluster", "multicast::cluster::16b")
    mask = reader(op.operands[mask_index], "u16") if multicasts else None
    address, barrier_address = lane_address_reader(destination), lane_address_reader(mbarrier)

    def find(t: Threads, lane: int) -> Receivers:
        block, offset = locate_shared(t, address(t, lane), space)
        owner, barrier_offset = locate_shared(t, barrier_address(t, lane))
        if mask:
            blocks = _blocks_in(t, int(mask(t)[lane]))
        else:
            blocks = [block]
            if owner is not (_in_pair(block, owner.rank) if in_pairs else block):
                raise misplaced_mbarrier(block, owner)
        signalled = [_in_pair(block, owner.rank) for block in blocks] if in_pairs else blocks
        barriers = [mbarrier_in(block, barrier_offset) for block in signalled]
        return Receivers(offset, list(zip(blocks, barriers, strict=True)))

    return find


def misplaced_mbarrier(destination: Block, owner: Block) -> UndefinedBehavior:
    return UndefinedBehavior(
        f"a write to {destination.name} cannot signal an mbarrier of {owner.name}"
    )


def _blocks_in(t: Threads, mask: int) -> list[Block]:
    blocks = t.block.cluster.blocks
    if not 0 < mask < 1 << len(blocks):
        raise UndefinedBehavior(
            f"a multicast mask must name some of the cluster's {len(blocks)} blocks "
            f"and no other, but is {mask:#b}"
        )
    return [block for block in blocks if mask >> block.rank & 1]


def _in_pair(block: Block, like: int) -> Block:
    """Of `block` and its peer, the one whose rank has the parity of `like`."""
    rank, blocks = block.rank & ~1 | like & 1, block.cluster.blocks
    if rank == len(blocks):
        raise UndefinedBehavior(f".cta_group::2 needs a pair, but {block.name} has no peer")
    return blocks[rank]

"""`tcgen05.commit`, and the waits and fences."""

from mosaic_sim.machine.masks import WARP
from mosaic_sim.machine.mbarrier import mbarrier_in
from mosaic_sim.machine.spaces import locate_shared
from mosaic_sim.machine.state import Block, Threads
from mosaic_sim.ops.decoding import Op, Step, instruction, without_effect
from mosaic_sim.ops.operands import lane_address_reader, reader
from mosaic_sim.ops.tcgen05.issue import Completion, asynchronous, group_size
from mosaic_sim.ptx.errors import UndefinedBehavior

without_effect("tcgen05.wait::ld", "tcgen05.wait::st", ignores=("sync", "aligned"), converges=WARP)
without_effect("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")


@instruction("tcgen05.commit")
def _commit(op: Op) -> Step:
    """Operations complete in order, so the arrival only has to queue up behind the others."""
    op.ignore("mbarrier::arrive::one", "b64")
    space = op.space()
    address = lane_address_reader(op.operands[0], space)
    ranks = reader(op.operands[1], "u16") if op.flag("multicast::cluster") else None

    def issue(t: Threads, thread: int, group: list[Block]) -> Completion:
        owner, offset = locate_shared(t, address(t, thread), space)
        blocks = _blocks_in(t, int(ranks(t)[thread])) if ranks else [owner]

        def complete() -> None:
            for block in blocks:
                mbarrier_in(block, offset).arrive()

        return complete

    return asynchronous(group_size(op), issue)


def _blocks_in(t: Threads, ranks: int) -> list[Block]:
    blocks = t.block.cluster.blocks
    if ranks >> len(blocks):
        raise UndefinedBehavior(
            f"the multicast mask {ranks:#b} names a block outside the cluster of {len(blocks)}"
        )
    return [block for block in blocks if ranks >> block.rank & 1]

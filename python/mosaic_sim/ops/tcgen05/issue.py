"""Who issues a `tcgen05` operation, and which blocks it works on."""

from collections.abc import Callable

from mosaic_sim.machine.masks import WARP
from mosaic_sim.machine.state import Block, Threads
from mosaic_sim.ops.decoding import Op, Step
from mosaic_sim.ops.operands import uniform
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.types import Array

Completion = Callable[[], None]


def group_size(op: Op) -> int:
    """Takes `.cta_group`."""
    return int(op.choice("cta_group::1", "cta_group::2")[-1])


def group_of(block: Block, size: int) -> list[Block]:
    """The block alone, or its pair with the even one first."""
    first = block.rank - block.rank % size
    blocks = block.cluster.blocks[first : first + size]
    if len(blocks) < size:
        raise UndefinedBehavior(
            f"cta_group::2 needs a pair of blocks, but {block.name} has no peer in its "
            f"cluster of {len(block.cluster.blocks)}"
        )
    return blocks


def asynchronous(size: int, issue: Callable[[Threads, int, list[Block]], Completion]) -> Step:
    """Each executing thread starts an operation of its own, for which `issue` gets its index."""

    def step(t: Threads) -> None:
        blocks = running_group_of(t.block, size)
        for thread in t.mask.lanes.tolist():
            t.defer(issue(t, thread, blocks))

    return step


def running_group_of(block: Block, size: int) -> list[Block]:
    """Like `group_of`, for a block that is executing."""
    if size == 1:
        return [block]
    for each in (blocks := group_of(block, size)):
        if each.has_exited:
            raise UndefinedBehavior(f"cta_group::2 needs {each.name}, which has exited")
    return blocks


def value_by_warp(t: Threads, values: Array, what: str) -> dict[int, int]:
    """An operand of an instruction that a whole warp must execute with one value."""
    if missing := WARP * len(t.mask.warps) - len(t.mask.lanes):
        raise UndefinedBehavior(f"whole warps must execute this, but {missing} threads do not")
    return {warp: uniform(values[WARP * warp : WARP * (warp + 1)], what) for warp in t.mask.warps}

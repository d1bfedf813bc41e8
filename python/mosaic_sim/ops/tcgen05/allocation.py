"""`tcgen05.alloc`, `dealloc` and `relinquish_alloc_permit`."""

import collections
import dataclasses

import numpy as np

from mosaic_sim.machine.masks import WARP, mask_from_bits, warp_bits
from mosaic_sim.machine.spaces import locate_shared
from mosaic_sim.machine.state import Block, Move, Outcome, Threads, Wait
from mosaic_sim.machine.tensor_memory import COLUMNS, SHARED_COLUMNS
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.operands import address_reader, reader
from mosaic_sim.ops.tcgen05.issue import group_of, group_size, value_by_warp
from mosaic_sim.ptx.errors import InvalidAccess, UndefinedBehavior

_SIZES = (32, 64, 128, 256, 512)
_EXCLUSIVE_SIZES = range(32, COLUMNS + 1, 32)
_ADDRESS_BYTES = 4


@dataclasses.dataclass
class _Request:
    count: int
    # Where in shared memory the address goes.
    offset: int
    threads: Threads
    # Whether it waits until nothing else is allocated.
    is_exclusive: bool
    is_served: bool = False


class _Allocator:
    def __init__(self) -> None:
        self.requests: collections.deque[_Request] = collections.deque()
        self.has_permit = True
        # By instruction: how often a warp of the block has executed it.
        self.executed: collections.Counter[str] = collections.Counter()


def _group_size(op: Op) -> int:
    op.ignore("sync", "aligned", "b32")
    return group_size(op)


def _hold(waits: dict[int, Wait]) -> Outcome:
    """Takes each warp's wait."""
    return [
        Move(mask_from_bits(warp_bits(warp)), wait=wait)
        for warp, wait in waits.items()
        if not wait.until()
    ] or None


def _serve(blocks: list[Block]) -> None:
    """Grants the oldest requests for as long as all of `blocks` have one, and room for it."""
    queues = [block.unit(_Allocator).requests for block in blocks]
    memories = [block.tensor for block in blocks]
    while all(queues):
        count, peer_count = queues[0][0].count, queues[-1][0].count
        if count != peer_count:
            raise UndefinedBehavior(
                f"a pair of blocks must allocate alike, but they ask for {count} and {peer_count} "
                "columns of tensor memory"
            )
        span = COLUMNS if queues[0][0].is_exclusive else count
        starts = range(0, SHARED_COLUMNS, span)
        first = next((i for i in starts if all(m.is_free(i, span) for m in memories)), None)
        if first is None:
            return
        for block, memory, queue in zip(blocks, memories, queues, strict=True):
            request = queue.popleft()
            memory.allocate(first, count)
            # The warp that asked writes the address, whichever instruction frees the columns.
            actor, block.device.actor = block.device.actor, request.threads
            block.shared.write(request.offset, np.array([first], np.uint32).view(np.uint8))
            block.device.actor, request.is_served = actor, True


def _until_served(request: _Request, block: Block, blocks: list[Block]) -> Wait:
    def reason() -> str:
        if absent := [peer for peer in blocks if not peer.unit(_Allocator).requests]:
            return f"waiting for {absent[0].name} to execute tcgen05.alloc too"
        return (
            f"waiting for {request.count} free columns of tensor memory, which has "
            f"{COLUMNS if request.is_exclusive else SHARED_COLUMNS}, "
            f"with {block.tensor.describe()}"
        )

    return Wait(lambda: request.is_served, reason)


def _until_peer_joins(name: str, block: Block, blocks: list[Block]) -> Wait:
    """The ISA lets the first block of a pair wait for the second, so here it always does."""
    block.unit(_Allocator).executed[name] += 1
    turn = block.unit(_Allocator).executed[name]
    return Wait(
        lambda: all(peer.unit(_Allocator).executed[name] >= turn for peer in blocks),
        lambda: f"waiting for the other block of its pair to execute {name} too",
    )


@instruction("tcgen05.alloc", converges=WARP)
def _allocate(op: Op) -> Step:
    size, space, is_exclusive = _group_size(op), op.space(), op.flag("exclusive")
    destination, columns = address_reader(op.operands[0], space), reader(op.operands[1], "u32")

    def request(t: Threads, warp: int, address: int, count: int) -> _Request:
        if is_exclusive and count not in _EXCLUSIVE_SIZES:
            raise UndefinedBehavior(
                f"an exclusive allocation has a multiple of 32 up to {COLUMNS} columns, not {count}"
            )
        if not is_exclusive and count not in _SIZES:
            raise UndefinedBehavior(
                f"an allocation has a power of two from {_SIZES[0]} to {_SIZES[-1]} columns, "
                f"not {count}"
            )
        block, offset = locate_shared(t, address, space)
        if block is not t.block:
            raise InvalidAccess(f"the address of an allocation cannot go to {block.name}")
        block.shared.check(offset, _ADDRESS_BYTES, "write", alignment=_ADDRESS_BYTES)
        threads = Threads(t.warpgroup, mask_from_bits(warp_bits(warp)), t.pc)
        return _Request(count, offset, threads, is_exclusive)

    def step(t: Threads) -> Outcome:
        allocator, blocks = t.block.unit(_Allocator), group_of(t.block, size)
        if not allocator.has_permit:
            raise UndefinedBehavior("the block has given up its permit to allocate tensor memory")
        addresses, waits = value_by_warp(t, destination(t), "the destination"), {}
        for warp, count in value_by_warp(t, columns(t), "the number of columns").items():
            allocator.requests.append(request(t, warp, addresses[warp], count))
            waits[warp] = _until_served(allocator.requests[-1], t.block, blocks)
        _serve(blocks)
        return _hold(waits)

    return step


@instruction("tcgen05.dealloc", converges=WARP)
def _deallocate(op: Op) -> Step:
    size = _group_size(op)
    op.ignore("exclusive")
    address, columns = (reader(operand, "u32") for operand in op.operands)

    def step(t: Threads) -> Outcome:
        blocks, addresses = group_of(t.block, size), value_by_warp(t, address(t), "the address")
        for warp, count in value_by_warp(t, columns(t), "the number of columns").items():
            t.block.tensor.deallocate(addresses[warp], count)
        _serve(blocks)
        return _hold({warp: _until_peer_joins(op.name, t.block, blocks) for warp in addresses})

    return step


@instruction("tcgen05.relinquish_alloc_permit", converges=WARP)
def _relinquish(op: Op) -> Step:
    size = _group_size(op)

    def step(t: Threads) -> None:
        group_of(t.block, size)
        t.block.unit(_Allocator).has_permit = False

    return step

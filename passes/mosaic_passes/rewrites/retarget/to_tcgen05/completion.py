"""Tells a warpgroup when its MMAs have finished, as the groups of `wgmma` did.

Pallas promises that only the latest `wgmma` may still run once it returns, and kernels release
their stages on that promise. So each MMA commits to a barrier, and then waits for the one before:

    mma 0   commit A
    mma 1   commit B   wait A
    mma 2   commit A   wait B
                       wait A    <- wgmma_wait(0)

A `wgmma_wait(1)` then has nothing to do. A wait is left out where no MMA can be running.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import builtin, memref
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import LOOPS, ancestors, owner
from mosaic_passes.rewrites.common import emit, waits
from mosaic_passes.rewrites.common.addressing import Addressing
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.emit import Index, i32

_BARRIER_BYTES = 8
_MOST_BARRIERS = 2
# The memories that the latest MMA may still be using.
_Running = frozenset[Hashable]


class _Step(NamedTuple):
    # A constant holds its place, until it is known whether an MMA can be running there.
    op: ir.Operation
    # It has to wait if one of these is in use. None stands for any.
    needs: _Running | None = None
    # For the commit of an MMA.
    starts_using: _Running = frozenset()


class Completion:
    """Creating one only plans. The commits and the waits take their form in `finish`."""

    def __init__(self, allocator: Allocator, warpgroups: int) -> None:
        self._count = _MOST_BARRIERS * warpgroups
        self._block = allocator.reserve(self._count * _BARRIER_BYTES, _BARRIER_BYTES)
        self._steps: list[_Step] = []

    def wait_for(self, memory: Hashable | None) -> None:
        """Until no MMA uses that memory, or with None, until none runs."""
        self._steps.append(_Step(owner(i32(0)), None if memory is None else frozenset([memory])))

    def commit(self, *memories: Hashable) -> None:
        """Follows an MMA that uses these."""
        # LLVM would merge the MMAs of two statements that end alike, and lose the line of one.
        emit.ptx(f"// end of MMA {len(self._steps)}")
        self._steps.append(_Step(owner(i32(0)), starts_using=frozenset(memories)))

    def set_up(self) -> None:
        """A barrier of the whole block has to follow."""
        type_ = emit.smem_type([self._count], mosaic_gpu.BarrierType.get())
        barriers = mosaic_gpu.slice_smem(type_, self._block.offset)
        self._addressing = Addressing(barriers, Transforms(), 8 * _BARRIER_BYTES)
        mosaic_gpu.initialize_barrier(self._addressing.pointer([i32(0)]), 1, self._count, True)
        self._own = Index(emit.warpgroup_index()) * _MOST_BARRIERS
        self._commits = memref.alloca(ir.MemRefType.get([], emit.integer(32)), [], [])
        memref.store(i32(0), self._commits, [])

    def finish(self, body: ir.Block) -> None:
        flow = _Flow(self._steps)
        flow.through(body, frozenset())
        barriers = 1 + any(step.starts_using and overlaps for step, overlaps in flow.waits.items())
        for (op, _, is_mma), has_to_wait in flow.waits.items():
            if not (is_mma or has_to_wait):
                continue
            with ir.InsertionPoint(op), op.location:
                number = Index(memref.load(self._commits, []))
                if is_mma:
                    self._commit(number, barriers)
                if has_to_wait:
                    self._wait(number + -1, barriers)
        for step in self._steps:
            step.op.erase()

    def _commit(self, number: Index, barriers: int) -> None:
        memref.store((number + 1).value, self._commits, [])
        type_ = emit.smem_type([], mosaic_gpu.BarrierType.get(True))
        barrier = builtin.unrealized_conversion_cast([type_], [self._at(number, barriers)])
        mosaic_gpu.tcgen05_commit_arrive(barrier)

    def _at(self, number: Index, barriers: int) -> ir.Value:
        return self._addressing.pointer([(self._own + number % barriers).value])

    def _wait(self, number: Index, barriers: int) -> None:
        """It passes at once if the MMA has been waited for, and for number -1."""
        parity = number // barriers % 2
        waits.wait(self._at(number, barriers), parity.value)
        fence("after")


def fence(side: str) -> None:
    emit.ptx(f"tcgen05.fence::{side}_thread_sync;")


class _Flow:
    """Follows all paths through the kernel, and keeps the decisions of its last visit to an op."""

    def __init__(self, steps: Iterable[_Step]) -> None:
        self._steps = {step.op: step for step in steps}
        self._holders = {outer for op in self._steps for outer in list(ancestors(op))[1:]}
        # Whether the op has to wait. For an MMA, that is a wait for the one before.
        self.waits: dict[_Step, bool] = {}

    def through(self, block: ir.Block, running: _Running) -> _Running:
        for op in (each.operation for each in block):
            if step := self._steps.get(op):
                self.waits[step] = bool(running if step.needs is None else running & step.needs)
                running = step.starts_using or (frozenset() if self.waits[step] else running)
            elif op in self._holders:
                running = self._inside(op, running)
        return running

    def _inside(self, op: ir.Operation, running: _Running) -> _Running:
        blocks = [block for region in op.regions for block in region]
        if op.name not in LOOPS:
            may_skip = len(blocks) < len(op.regions)
            ends = (self.through(block, running) for block in blocks)
            return frozenset().union(*ends, running if may_skip else ())
        while True:
            # A `while` ends after its first block.
            after_first = after_all = self.through(blocks[0], running)
            if blocks[1:]:
                after_all = self.through(blocks[1], after_first)
            if after_all <= running:
                return after_first if blocks[1:] else running
            running |= after_all

"""The state of a running kernel, from the device down to threads that move together."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mosaic_sim.machine.events import Events
from mosaic_sim.machine.launch import Index, Launch, cluster_count, residency, resident_clusters
from mosaic_sim.machine.masks import WARP, WARPGROUP, Mask, mask_from_bits
from mosaic_sim.machine.memory import SHARED_START, GlobalMemory, Memory
from mosaic_sim.machine.ranges import in_ranges
from mosaic_sim.machine.tensor_memory import TensorMemory
from mosaic_sim.machine.variables import initial_memory
from mosaic_sim.ptx.errors import Site
from mosaic_sim.ptx.syntax import Instruction, Module
from mosaic_sim.ptx.types import POISON, Array, container

_Unit = TypeVar("_Unit")
_LOCAL_ALIGNMENT = 32


class Cause(NamedTuple):
    # Completes "the kernel hangs: ...".
    message: str
    help: str | None = None


class Wait(NamedTuple):
    until: Callable[[], bool]
    # Completes "warp 0 ...", as in "waits at barrier 1".
    reason: Callable[[], str]
    # Whether a block of another cluster could end it.
    is_global: bool = False
    # What to say if it never ends, where more is known than that it does not.
    cause: Callable[[], Cause] | None = None


class Move(NamedTuple):
    """Sends some threads elsewhere than straight on to the next instruction."""

    mask: Mask
    # None is the next instruction.
    pc: int | None = None
    wait: Wait | None = None
    # They stay until the rest of their warp or warpgroup joins them.
    gathers: bool = False


EXIT = -1
# What executing an instruction returns: None to go on, a pc for all its threads, or moves.
Outcome = int | list[Move] | None


class ClusterStarted(NamedTuple):
    cluster: "Cluster"


class ClusterFinished(NamedTuple):
    pass


class OperationStarted(NamedTuple):
    operation: "Deferred"


class TensorMemoryUsed(NamedTuple):
    block: "Block"
    memory: TensorMemory


class Multiplied(NamedTuple):
    """The actor starts this MMA so many `times`. K counts the zeros of a sparse A."""

    m: int
    n: int
    k: int
    times: int = 1


class Printed(NamedTuple):
    text: str


class _Units(dict[Callable[[], Any], Any]):
    def __missing__(self, kind: Callable[[], _Unit]) -> _Unit:
        self[kind] = made = kind()
        return made


class _HasUnits:
    def __init__(self) -> None:
        self._units = _Units()

    def unit(self, kind: Callable[[], _Unit]) -> _Unit:
        """The state that a family of instructions keeps here, made on first use."""
        return self._units[kind]


class Device:
    # Who is executing an instruction, or which operation is completing.
    actor: "Actor"

    def __init__(
        self, module: Module, launch: Launch, memory: GlobalMemory, exact_mma: bool = False
    ) -> None:
        # Whether MMAs round as the target's tensor cores do.
        self.exact_mma = exact_mma
        self.events = Events()
        # While an access goes to several memories: the executing threads that reach this one.
        self.selection: Array | None = None
        # While an MMA reads shared memory: "A" or "B".
        self.factor: str | None = None
        self.module, self.launch, self.memory = module, launch, memory
        self.parameters = Memory("the kernel's parameters", module.bytes_in("param"))
        for variable, value in zip(module.kernel.parameters, launch.parameters, strict=True):
            self.parameters.write(variable.offset, np.frombuffer(value, np.uint8))
        self.variables = initial_memory("the module's global variables", module, "global")
        self.constants = initial_memory("the module's constants", module, "const")
        counts = [blocks // size for blocks, size in zip(launch.grid, launch.cluster, strict=True)]
        # By their numbers in the grid, those that are to run.
        self._clusters = range(cluster_count(launch))
        self.residency = residency(module, launch)
        self.resident_clusters = resident_clusters(module, launch)
        self.clusters_taken = 0
        self._cluster_counts = counts
        # Passes over the running clusters, and instructions executed, so far.
        self.round = 0
        self.steps = 0
        poison = {bits: _poison(bits) for bits in set(module.register_bits)}
        self.fresh_registers = [poison[bits] for bits in module.register_bits]

    @property
    def instruction(self) -> Instruction:
        """The actor's."""
        return self.module.instructions[self.actor.pc]

    @property
    def cluster_count(self) -> int:
        return len(self._clusters)

    def confine_to(self, clusters: range) -> None:
        """From now on, it has room for one cluster, and the grid has only these."""
        self._clusters, self.clusters_taken, self.resident_clusters = clusters, 0, 1

    def describe_actor(self) -> str:
        return self.actor.warpgroup.describe(self.actor.mask)

    def take_cluster(self) -> Index | None:
        """The first block of a cluster that has not been launched, and now will not be."""
        if self.clusters_taken == self.cluster_count:
            return None
        index = np.unravel_index(
            self._clusters[self.clusters_taken], self._cluster_counts, order="F"
        )
        self.clusters_taken += 1
        x, y, z = (int(i) * size for i, size in zip(index, self.launch.cluster, strict=True))
        return x, y, z


@dataclasses.dataclass(eq=False)
class Deferred:
    """An asynchronous operation."""

    complete: Callable[[], None]
    # Who issued it, and where.
    warpgroup: "Warpgroup"
    mask: Mask
    pc: int
    can_end_waits: bool


class Cluster(_HasUnits):
    def __init__(self, device: Device, origin: Index) -> None:
        super().__init__()
        self.device, self.origin = device, origin
        positions = itertools.product(*map(range, reversed(device.launch.cluster)))
        self.blocks = [Block(self, rank, (x, y, z)) for rank, (z, y, x) in enumerate(positions)]
        self.warpgroups = [group for block in self.blocks for group in block.warpgroups]
        # The oldest is first.
        self.in_flight: collections.deque[Deferred] = collections.deque()
        # Counts towards the step limit; taking over another cluster's work resets it.
        self.steps = 0
        self.events = Events()
        device.events.emit(ClusterStarted(self))

    def finish(self) -> None:
        """Also lets go of its memories, for which the garbage collector might be long in coming."""
        self.events.emit(ClusterFinished())
        self.events.clear()
        for block in self.blocks:
            del block.shared
            vars(block).pop("tensor", None)
        for warpgroup in self.warpgroups:
            warpgroup.registers.clear()
            warpgroup._units.clear()


class Block(_HasUnits):
    def __init__(self, cluster: Cluster, rank: int, position: Index) -> None:
        super().__init__()
        self.cluster, self.device = cluster, cluster.device
        # Within the cluster, and then within the grid.
        self.rank, self.position = rank, position
        self.index = tuple(a + b for a, b in zip(cluster.origin, position, strict=True))
        self.name = f"block {self.index}"
        size = self.device.module.bytes_in("shared") + self.device.launch.smem_bytes
        self.shared = Memory(f"the shared memory of {self.name}", size, SHARED_START)
        self.dynamic_start = self.shared.end - self.device.launch.smem_bytes
        self.thread_count = math.prod(self.device.launch.block)
        self.warpgroups = [Warpgroup(self, i) for i in range(-(-self.thread_count // WARPGROUP))]

    @functools.cached_property
    def tensor(self) -> TensorMemory:
        self.cluster.events.emit(TensorMemoryUsed(self, memory := TensorMemory()))
        return memory

    @property
    def has_exited(self) -> bool:
        return not any(warpgroup.live.bits for warpgroup in self.warpgroups)


class Warpgroup(_HasUnits):
    def __init__(self, block: Block, index: int) -> None:
        super().__init__()
        self.block, self.index = block, index
        # One array of 128 values for each. An array is replaced, and never changed in place.
        self.registers = list(block.device.fresh_registers)
        size = min(block.thread_count - index * WARPGROUP, WARPGROUP)
        # The threads that have not exited.
        self.live = self._all = mask_from_bits((1 << size) - 1)
        self.strands = [Threads(self, self.live, block.device.module.kernel.start or 0)]

    @property
    def exited(self) -> Mask:
        return mask_from_bits(self._all.bits & ~self.live.bits)

    @functools.cached_property
    def local_stride(self) -> int:
        size = self.block.device.module.bytes_in("local")
        return -(-size // _LOCAL_ALIGNMENT) * _LOCAL_ALIGNMENT

    @functools.cached_property
    def local(self) -> Memory:
        return Memory("local memory", WARPGROUP * self.local_stride)

    def describe(self, mask: Mask) -> str:
        first = self.index * WARPGROUP
        if len(mask.lanes) == WARP * len(mask.warps):
            noun, numbers = "warp", first // WARP + np.array(mask.warps)
        else:
            noun, numbers = "thread", first + mask.lanes
        return f"{in_ranges(noun, numbers)} of {self.block.name}"


class Threads:
    """The threads of one warpgroup that are at the same instruction."""

    __slots__ = ("block", "gathers", "mask", "pc", "registers", "wait", "waits_at", "warpgroup")

    def __init__(self, warpgroup: Warpgroup, mask: Mask, pc: int) -> None:
        self.warpgroup, self.block, self.registers = warpgroup, warpgroup.block, warpgroup.registers
        # While an instruction executes, `mask` holds only the threads that pass its guard.
        self.mask, self.pc = mask, pc
        self.wait: Wait | None = None
        self.gathers = False
        self.waits_at = pc

    @property
    def site(self) -> Site:
        pc = self.waits_at if self.wait else self.pc
        return self.block.device.module.instructions[pc].site

    def run_for(self, some: Mask, step: Callable[["Threads"], Outcome]) -> list[Move]:
        """Executes `step` for only some of the threads."""
        if not some.bits:
            return []
        everyone, self.mask = self.mask, some
        outcome = step(self)  # After a fault, the mask still names who caused it.
        self.mask = everyone
        return [Move(some, outcome)] if isinstance(outcome, int) else outcome or []

    def defer(self, complete: Callable[[], None], can_end_waits: bool = True) -> None:
        """Calls `complete` as late as possible, so that a missing wait shows in the results.

        A cluster's operations complete in the order of their issue, whenever no thread can run.
        """
        cluster = self.block.cluster
        operation = Deferred(complete, self.warpgroup, self.mask, self.pc, can_end_waits)
        cluster.in_flight.append(operation)
        if OperationStarted in cluster.events:
            cluster.events.emit(OperationStarted(operation))


Actor = Threads | Deferred


def _poison(bits: int) -> Array:
    if bits == 1:
        return np.zeros(WARPGROUP, bool)
    return np.frombuffer(bytes([POISON]) * (WARPGROUP * bits // 8), container(bits))

"""One kernel of a module: its ops by name, its buffers and its launch."""

import collections
import functools
import math
from collections.abc import Hashable
from typing import Any

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Position, position_of
from mosaic_passes.hardware import targets
from mosaic_passes.ir.buffers import SLICE_SMEM, SLICE_TMEM, Buffer, root_of
from mosaic_passes.ir.ops import (
    ancestors,
    attribute_value,
    constant_value,
    enclosing,
    operand_group,
    producer,
    walk,
)

LAUNCH = "gpu.launch"
_GRID_GROUPS, _BLOCK_GROUPS, _CLUSTER_GROUPS, _SMEM_GROUP = (1, 2, 3), (4, 5, 6), (7, 8, 9), 10


class Kernel:
    """`root` is a `gpu.launch`, or a fragment of a kernel such as a bare function."""

    def __init__(self, root: ir.Operation, ops: list[ir.Operation] | None = None) -> None:
        self.root = root
        *_, self.module = ancestors(root)
        self.target = targets.module_target(self.module)
        # Whether JAX will put barriers around every store. Unless it will, rewrites add their own.
        self.auto_barriers: bool | None = None
        self.refresh(ops)

    def refresh(self, ops: list[ir.Operation] | None = None) -> None:
        """Forgets all that was derived from the IR, after a change to it."""
        self._ops: dict[str, list[ir.Operation]] = collections.defaultdict(list)
        for op in ops or walk(self.root):
            self._ops[op.name].append(op)
        self._roots: dict[Hashable, list[ir.Value]] = collections.defaultdict(list)
        for op in self.ops(SLICE_SMEM, SLICE_TMEM):
            self._roots[_identity(op.result)].append(op.result)
        # By their identity, and by each view that has been asked for.
        self._buffers: dict[Hashable, Buffer] = {}
        self.derived: dict[Hashable, Any] = {}

    @property
    def position(self) -> Position:
        """Where the kernel is called, or else its first statement."""
        positions = (position_of(op.location) for op in walk(self.root))
        return next((found for found in positions if found.file), Position())

    @property
    def op_names(self) -> list[str]:
        return list(self._ops)

    def ops(self, *names: str) -> list[ir.Operation]:
        """The ops of each name in turn, in program order."""
        return [op for name in names for op in self._ops.get(name, ())]

    @property
    def reductions(self) -> list[ir.Operation]:
        return self.ops(*(name for name in self._ops if name.endswith("reduction")))

    def buffer(self, memref: ir.Value) -> Buffer:
        """The buffer that `memref` is a view of."""
        if (buffer := self._buffers.get(memref)) is None:
            root = root_of(memref)
            if (identity := _identity(root)) not in self._buffers:
                self._buffers[identity] = Buffer(self._roots.get(identity, [root]))
            buffer = self._buffers[memref] = self._buffers[identity]
        return buffer

    def buffers(self, slice_name: str) -> list[Buffer]:
        """Every buffer that `slice_smem` or `slice_tmem` ops cut out."""
        return list(dict.fromkeys(self.buffer(op.result) for op in self.ops(slice_name)))

    @property
    def smem_size_operand(self) -> int | None:
        """Which operand of the launch is its SMEM size."""
        numbers = operand_group(self.root, _SMEM_GROUP) if self.root.name == LAUNCH else ()
        return numbers[0] if numbers else None

    @property
    def smem_bytes(self) -> int | None:
        number = self.smem_size_operand
        return None if number is None else constant_value(self.root.operands[number])

    @functools.cached_property
    def grid(self) -> tuple[int, ...] | None:
        """In blocks."""
        return _launch_sizes(self.root, _GRID_GROUPS)

    @property
    def block(self) -> tuple[int, ...] | None:
        return _launch_sizes(self.root, _BLOCK_GROUPS)

    @functools.cached_property
    def cluster(self) -> tuple[int, ...] | None:
        return _launch_sizes(self.root, _CLUSTER_GROUPS)

    @property
    def warpgroups(self) -> int | None:
        """None unless the block is a row of whole warpgroups."""
        block = self.block
        if not block or math.prod(block[1:]) != 1 or block[0] % targets.WARPGROUP_THREADS:
            return None
        return block[0] // targets.WARPGROUP_THREADS


def grid_around(op: ir.Operation) -> tuple[int, ...] | None:
    return _launch_sizes(enclosing(op, LAUNCH), _GRID_GROUPS)


def cluster_around(op: ir.Operation) -> tuple[int, ...] | None:
    return _launch_sizes(enclosing(op, LAUNCH), _CLUSTER_GROUPS)


def axis_of(query: ir.Operation) -> int:
    """Of an op such as `gpu.block_id`."""
    return "xyz".index(str(query.attributes["dimension"])[-2])


def _launch_sizes(launch: ir.Operation | None, groups: tuple[int, ...]) -> tuple[int, ...] | None:
    if launch is None or launch.name != LAUNCH:
        return None
    numbers = (operand_group(launch, group) for group in groups)
    sizes = [constant_value(launch.operands[each[0]]) if each else 1 for each in numbers]
    return None if None in sizes else tuple(size for size in sizes if size is not None)


def kernels_of(module: ir.Operation) -> list[Kernel]:
    tops = [op.operation for op in module.regions[0].blocks[0]]
    if any(op.name.startswith("mosaic_gpu.") for op in tops):
        return [Kernel(module)]
    kernels = []
    for top in tops:
        ops = walk(top)
        if len(ops) == 1 and "sym_name" in top.attributes:
            continue  # A declaration has no code for a rule to look at.
        launches = [op for op in ops if op.name == LAUNCH]
        if len(launches) == 1:
            kernels.append(Kernel(launches[0], ops))
        else:
            kernels += [Kernel(launch) for launch in launches] or [Kernel(top, ops)]
    return kernels


def _identity(root: ir.Value) -> Hashable:
    """Equal for the slices that JAX treats as one buffer."""
    op = producer(root)
    if op is None or op.name not in (SLICE_SMEM, SLICE_TMEM):
        return root
    alias_id = attribute_value(op, "alias_id")
    return op.name, alias_id, attribute_value(op, "offset"), root.type, *map(root_of, op.operands)

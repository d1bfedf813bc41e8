"""Makes room in SMEM and TMEM. It plans on a copy, so that a rewrite can still decline."""

import collections
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping

from jaxlib.mlir import ir

from mosaic_passes.analysis.aliasing import MAX_SCOPED_ALIAS_ID
from mosaic_passes.analysis.reductions import scratch_bytes
from mosaic_passes.hardware import targets
from mosaic_passes.ir.buffers import (
    SCRATCH,
    SLICE_SMEM,
    SLICE_TMEM,
    TMEM_ALLOC,
    Buffer,
    own_part,
    root_of,
    tmem_copies,
)
from mosaic_passes.ir.dialect import constant
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import (
    attribute_value,
    integer_attribute,
    is_tmem,
    producer,
    round_up,
    uses,
)
from mosaic_passes.rewrites.common import tmem_shares
from mosaic_passes.rewrites.common.rewrite import Cost, Declined
from mosaic_passes.rules.descriptions import Allocation
from mosaic_passes.rules.ir_reader import allocation_of
from mosaic_passes.rules.memory.fewer_stages import fewer_stages

# On a slice that reaches past its buffer's end, into bytes that nothing else uses.
PADDED_VIEW = "mosaic_opt.padded_view"
# On a slice that is only another way to see a buffer's bytes.
ALIAS = "mosaic_opt.alias"

_SMEM_ALIGNMENT = targets.SWIZZLE_ROWS * max(targets.SWIZZLES)
TMEM_ALIGNMENT = 8


class DoesNotFit(Declined):
    def __init__(
        self, needed: int, unit: str, limit: int, target: str, way: str | None = None
    ) -> None:
        super().__init__(
            f"the kernel would need {needed} {unit}, {needed - limit} more than the {limit} "
            f"of {target}" + (f"; to make room, {way}" if way else "")
        )
        self.share = needed / limit


@dataclasses.dataclass(eq=False)
class Block:
    offset: int
    size: int
    # The ops whose `offset` attribute points here.
    ops: list[ir.Operation] = dataclasses.field(default_factory=list)
    # Nothing accesses it, as with the slice that Pallas takes for a whole union.
    is_idle: bool = False

    @property
    def end(self) -> int:
        return self.offset + self.size

    def overlaps(self, start: int, end: int) -> bool:
        return self.offset < end and start < self.end

    def place(self, op: ir.Operation) -> None:
        op.attributes["offset"] = ir.IntegerAttr.get(op.attributes["offset"].type, self.offset)


@dataclasses.dataclass(frozen=True)
class Scratch:
    """Staging memory, which holds no data between one use and the next."""

    block: Block
    bytes_per_warpgroup: int
    warpgroups: int


class _Arena:
    def __init__(self, blocks: list[Block], size: int, alignment: int, movable: bool) -> None:
        self.blocks, self.alignment, self.movable = blocks, alignment, movable
        self.initial_size = size
        self.size = max([size, *(block.end for block in blocks)])

    def copy(self) -> "_Arena":
        twin = copy.copy(self)
        twin.blocks = [Block(b.offset, b.size, b.ops, b.is_idle) for b in self.blocks]
        return twin

    def block_of(self, buffer: Buffer) -> Block:
        first = buffer.slices[0]
        return next(block for block in self.blocks if first in block.ops)

    def append(self, block: Block, alignment: int | None = None) -> Block:
        block.offset = round_up(self.size, alignment or self.alignment)
        self.size = block.end
        self.blocks.append(block)
        return block

    def grow(self, buffer: Buffer, size: int, may_overlap: bool = False) -> int:
        """Pushes the later buffers up if it can, and otherwise moves `buffer` to the end.

        Returns by how much the arena has grown.
        """
        block, before = self.block_of(buffer), self.size
        others = [other for other in self.blocks if other is not block]
        start, end = block.offset, block.end
        is_shared = any(o.overlaps(start, end) and not o.is_idle for o in others)
        if not self.movable or (is_shared and not may_overlap):
            self.blocks = others
            if self.movable and size >= block.size:
                self._close_gap(block)
            block.size = size
            self.append(block)
            return self.size - before
        later = [other for other in others if other.offset >= end]
        block.size = size
        overrun = max(0, block.end - min([block.end] + [other.offset for other in later]))
        shift = round_up(overrun, self.alignment)
        for other in later:
            other.offset += shift
        self.size = max(self.size + shift, block.end)
        return self.size - before

    def _close_gap(self, vacated: Block) -> None:
        """The later blocks come down into the part of it that no other scope uses."""
        end = vacated.end
        ends = [block.offset + block.size for block in self.blocks if block.offset < end]
        unused = max(end - max([vacated.offset, *ends]), 0)
        shift = unused // self.alignment * self.alignment
        for block in self.blocks if shift else ():
            block.offset -= shift * (block.offset >= end)
        self.size -= shift

    def align(self, alignments: Mapping[Buffer, int]) -> None:
        """Pushes the later blocks up too, each to no worse an alignment than it has."""
        wanted = {self.block_of(buffer): step for buffer, step in alignments.items()}
        shift, ordered = 0, sorted(self.blocks, key=lambda block: block.offset)
        for offset, group in itertools.groupby(ordered, key=lambda block: block.offset):
            together = list(group)
            step = max(math.gcd(offset, self.alignment), *(wanted.get(b, 1) for b in together))
            shift = round_up(offset + shift, step) - offset
            for block in together:
                block.offset += shift
        self.size += shift

    def commit(self) -> int:
        for block in self.blocks:
            for op in block.ops:
                block.place(op)
        return self.size - self.initial_size


class Allocator:
    def __init__(self, kernel: Kernel, like: "Allocator | None" = None) -> None:
        """`like` is one that never plans. Copying its blocks is cheaper than reading them."""
        self.kernel, self._like = kernel, like
        self._tmem: dict[ir.Value, _Arena] = {}
        self._new_scratch: list[Scratch] = []
        self._last_alias_id: int = like._last_alias_id if like else _last_alias_id(kernel)
        # What each buffer has added by growing: bytes of SMEM, or columns of TMEM.
        self.growth = collections.Counter[Buffer]()

    @property
    def added_smem(self) -> int:
        return self._smem.size - self._smem.initial_size

    def new_alias_id(self) -> int:
        self._last_alias_id += 1
        return self._last_alias_id

    def grow_smem(self, buffer: Buffer, size: int) -> None:
        self.growth[buffer] += self._smem.grow(buffer, size)

    def cost_of_growing(self, buffers: Iterable[Buffer]) -> Cost:
        added = [0, 0]
        for buffer in buffers:
            added[is_tmem(buffer.type)] += self.growth[buffer]
        return Cost(*added)

    def align_smem(self, alignments: Mapping[Buffer, int]) -> None:
        if not self._smem.movable:
            raise Declined("the kernel computes addresses from the start of SMEM")
        self._smem.align(alignments)

    def grow_tmem(self, buffer: Buffer, columns: int, *, may_overlap: bool = False) -> None:
        """With `may_overlap`, it goes on sharing its columns with the buffers that it does now."""
        added = self._tmem_arena(buffer).grow(buffer, columns, may_overlap)
        self.growth[buffer] += added * tmem_copies(root_of(buffer.slices[0].operands[0]))

    def owns_padding(self, buffer: Buffer, size: int) -> bool:
        """Whether nothing else uses the bytes from the buffer's end up to `size`."""
        start, end = buffer.offset + buffer.footprint, buffer.offset + size
        return (
            self._smem.movable
            and end <= self._smem.initial_size
            and not any(
                block.overlaps(start, end) and not _is_padded_view(block, buffer)
                for block in self._smem.blocks
            )
        )

    def scratch(self, size: int) -> Scratch:
        """`size` bytes for each warpgroup, shared with earlier rewrites where they fit."""
        warpgroups = self.kernel.warpgroups
        if not warpgroups:
            raise Declined("the launch's block is not a known number of warpgroups")
        existing = [
            Scratch(block, integer_attribute(block.ops[0], SCRATCH), warpgroups)
            for block in self._smem.blocks
            if block.ops and SCRATCH in block.ops[0].attributes
        ]
        for scratch in (*existing, *self._new_scratch):
            # A memref can step from one warpgroup's part to the next only in whole tiles.
            available = scratch.bytes_per_warpgroup
            if available % size == 0 or (warpgroups == 1 and available >= size):
                return scratch
        scratch = Scratch(self._smem.append(Block(0, size * warpgroups)), size, warpgroups)
        self._new_scratch.append(scratch)
        return scratch

    def reserve(self, size: int, alignment: int | None = None) -> Block:
        """SMEM that nothing else uses. Its offset is final once the plan is committed."""
        return self._smem.append(Block(0, size), alignment)

    def require_fit(self, new_tmem_columns: int = 0) -> None:
        """Declines if the plan exceeds the target's memory, with a new allocation of TMEM."""
        smem = self._smem
        if smem.size <= smem.initial_size and not (self._tmem or new_tmem_columns):
            return
        target = self._target()
        if smem.size > max(target.smem_bytes, smem.initial_size):
            way = fewer_stages(self._planned_buffers(), smem.size - target.smem_bytes)
            raise DoesNotFit(smem.size, "bytes of SMEM", target.smem_bytes, target.name, way)
        if not (self._tmem or new_tmem_columns):
            return
        needed = [self._tmem_columns(op) for op in self.kernel.ops(TMEM_ALLOC)]
        needed += [new_tmem_columns] * bool(new_tmem_columns)
        # Each allocation is a power of two.
        allocated = sum(map(targets.tmem_allocated_columns, needed))
        if allocated > target.tmem_columns:
            columns = sum(needed) if sum(needed) > target.tmem_columns else allocated
            raise DoesNotFit(columns, "TMEM columns", target.tmem_columns, target.name)

    def commit(self) -> Cost:
        """Writes the planned offsets and sizes into the IR."""
        launch, number = self.kernel.root, self.kernel.smem_size_operand
        if (smem_bytes := self._smem.commit()) and number is not None:
            with ir.InsertionPoint(launch):
                launch.operands[number] = constant(launch.operands[number].type, self._smem.size)
        columns = 0
        for allocation, arena in self._tmem.items():
            columns += arena.commit() * tmem_copies(allocation)
            tmem_shares.resize(self.kernel.buffer(allocation), arena.size)
        return Cost(smem_bytes, columns)

    def _planned_buffers(self) -> list[Allocation]:
        blocks = {block.ops[0]: block for block in self._smem.blocks if block.ops}
        return [
            allocation_of(buffer)._replace(size=block.size, offset=block.offset)
            for buffer in self.kernel.buffers(SLICE_SMEM)
            if (block := blocks.get(buffer.slices[0]))
        ]

    def _target(self) -> targets.Target:
        kernel = self.kernel
        if capability := None if kernel.target else targets.module_capability(kernel.module):
            raise Declined(f"the memory limits of sm_{capability[0]}{capability[1]} are not known")
        return kernel.target or targets.TARGETS[targets.DEFAULT_ARCH]

    @functools.cached_property
    def _smem(self) -> _Arena:
        if self._like:
            return self._like._smem.copy()
        kernel = self.kernel
        if kernel.smem_bytes is None:
            raise Declined("there is no gpu.launch with a constant SMEM size to allocate from")
        blocks = [
            Block(buffer.offset, buffer.footprint, buffer.slices, _is_idle(buffer))
            for buffer in kernel.buffers(SLICE_SMEM)
            # Pallas first takes one unused slice that spans all its buffers.
            if buffer.alias_id is not None or any(map(uses, buffer.roots))
        ]
        for op in kernel.reductions:
            if (offset := attribute_value(op, "offset")) is not None:
                blocks.append(Block(offset, scratch_bytes(op), [op]))
        # Code that computes its own addresses from the base would not follow a move.
        movable = not any(uses(op.result) for op in kernel.ops("gpu.dynamic_shared_memory"))
        return _Arena(blocks, kernel.smem_bytes, _SMEM_ALIGNMENT, movable)

    def _tmem_arena(self, buffer: Buffer) -> _Arena:
        allocation = root_of(buffer.slices[0].operands[0])
        if allocation not in self._tmem and self._like:
            self._tmem[allocation] = self._like._tmem_arena(buffer).copy()
        if allocation not in self._tmem:
            op, whole = producer(allocation), self.kernel.buffer(allocation)
            own = own_part(allocation)
            if not (
                op
                and op.name == TMEM_ALLOC
                and (attribute_value(op, "packing") or 1) == 1
                and all(view.type == allocation.type or view == own for view in whole.views)
                and all(access.op.name == SLICE_TMEM for access in whole.accesses)
            ):
                raise Declined(f"{buffer} is not a slice of a tmem_alloc that only holds slices")
            parts = dict.fromkeys(self.kernel.buffer(a.op.result) for a in whole.accesses)
            blocks = [Block(p.offset, p.footprint, p.slices, _is_idle(p)) for p in parts]
            size = own.type.shape[1]
            self._tmem[allocation] = _Arena(blocks, size, TMEM_ALIGNMENT, movable=True)
        return self._tmem[allocation]

    def _tmem_columns(self, op: ir.Operation) -> int:
        if op.result in self._tmem:
            return self._tmem[op.result].size * tmem_copies(op.result)
        return op.result.type.shape[1] // (attribute_value(op, "packing") or 1)


def _last_alias_id(kernel: Kernel) -> int:
    ids = (attribute_value(op, "alias_id") or 0 for op in kernel.ops(SLICE_SMEM, SLICE_TMEM))
    return max([0, *(i for i in ids if i < MAX_SCOPED_ALIAS_ID)])


def _is_idle(buffer: Buffer) -> bool:
    return not buffer.accesses


def _is_padded_view(block: Block, buffer: Buffer) -> bool:
    return block.offset == buffer.offset and any(PADDED_VIEW in op.attributes for op in block.ops)

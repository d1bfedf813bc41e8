"""The parts of a kernel between which no padding can spread, so that each can be planned alone."""

import collections
import dataclasses
from collections.abc import Iterable

from jaxlib.mlir import ir

from mosaic_passes.ir import vectors
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import MMAS, Mma
from mosaic_passes.ir.ops import is_smem, is_tmem
from mosaic_passes.rewrites.fit import groups, patterns
from mosaic_passes.rewrites.fit.axes import Partition


@dataclasses.dataclass(eq=False)
class Island:
    """Ops that share vectors, operands of MMAs or buffers in TMEM. They are in program order."""

    ops: list[ir.Operation] = dataclasses.field(default_factory=list)
    mmas: list[Mma] = dataclasses.field(default_factory=list)


def planned_with(mma: Mma, kernel: Kernel) -> list[Island]:
    """Its own island, and those of the repeats of its statement."""
    found = _islands(kernel)
    mmas = (mma, *groups.repeats_of(mma, kernel))
    return list(dict.fromkeys(found[each.op] for each in mmas if each.op in found))


def island_of(op: ir.Operation, kernel: Kernel) -> Island | None:
    return _islands(kernel).get(op)


def joined(islands: Iterable[Island]) -> Island:
    whole = Island()
    for island in islands:
        whole.ops += island.ops
        whole.mmas += island.mmas
    return whole


@derived
def _islands(kernel: Kernel) -> dict[ir.Operation, Island]:
    linked: Partition[object] = Partition()
    ops = patterns.ops_with_data(kernel)
    for op in ops:
        linked.join(op, *vectors.vectors_of(op), *_growing_buffers(op, kernel))
        for region in op.regions:
            linked.join(op, *(a for b in region for a in b.arguments if vectors.is_vector(a)))
        if op.name in vectors.TERMINATORS:
            linked.join(op, op.parent)
    by_root: dict[object, Island] = collections.defaultdict(Island)
    found = {op: by_root[linked.find(op)] for op in ops}
    for op, island in found.items():
        island.ops.append(op)
    for mma in groups.sound_mmas(kernel):
        found.get(mma.op, Island()).mmas.append(mma)
    return found


def _growing_buffers(op: ir.Operation, kernel: Kernel) -> list[object]:
    memrefs = (value for value in op.operands if is_smem(value.type) or is_tmem(value.type))
    return [
        buffer
        for buffer in map(kernel.buffer, memrefs)
        if is_tmem(buffer.type) or not buffer.accessed_by.isdisjoint(MMAS)
    ]

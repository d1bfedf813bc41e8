"""Both blocks of a collective MMA must name the same part of each buffer.

Only the first block of the pair issues the instruction, and the hardware takes its addresses for
both. A view that depends on the block's index is therefore ignored in the second block, and JAX
compiles that without complaint. An index that depends on the kernel's data is not checked.
"""

from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis.sampling import depend_on_block, samples_in_block
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.ops import attribute_value, outside_warp_map, position, producer
from mosaic_passes.ir.views import SUBVIEW, VIEW_OPS
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Finding, Rule


def _candidates(kernel: Kernel) -> list[ir.Operation]:
    is_paired = kernel.cluster and kernel.cluster[0] == 2
    return [op for op in kernel.ops(TCGEN05_MMA) if is_paired and attribute_value(op, "collective")]


def _dynamic_starts(view: ir.Value, kernel: Kernel) -> Iterator[tuple[ir.Value, ...]]:
    """For each dimension, the indices that add up to its start."""
    if traced := kernel.buffer(view).views[view].extents:
        yield from (extent.dynamic for extent in traced)
        return
    while (op := producer(outside_warp_map(view))) and op.name in VIEW_OPS:
        view, *indices = op.operands
        yield from ((index,) for index in indices if op.name == SUBVIEW)


def _difference(
    statement: ir.Operation, terms: tuple[ir.Value, ...], kernel: Kernel
) -> tuple[int, int] | None:
    """The sum of `terms` in each block, at a time that they differ."""
    values = list(map(outside_warp_map, terms))
    if not values or not depend_on_block(kernel, values):
        return None
    first, second = (samples_in_block(kernel, statement, values, block) for block in (0, 1))
    # If one block gets there more often, there is no telling which times belong together.
    for ours, theirs in zip(first, second, strict=True) if len(first) == len(second) else ():
        sums = sum(filter(None, ours)), sum(filter(None, theirs))
        if None not in (*ours, *theirs) and sums[0] != sums[1]:
            return sums
    return None


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    # Pallas puts the op under a condition of its own, which only the first block meets.
    parent = op.parent or op
    statement = parent if parent.name == "scf.if" and position(parent) == position(op) else op
    for view in (each for each in op.operands if isinstance(each.type, ir.MemRefType)):
        for terms in _dynamic_starts(view, kernel):
            if starts := _difference(statement, terms, kernel):
                buffer = kernel.buffer(view)
                return Finding(
                    f"a collective MMA takes the first block's view of {buffer} in both blocks, "
                    f"but an index of it is {starts[0]} there and {starts[1]} in the second",
                    buffers=(buffer,),
                )
    return None


RULE = Rule(
    "mma-pair-operands",
    candidates=_candidates,
    check=_check,
    help="have each block put its half at the same place in its own buffer, and pass that view",
    note=HARDWARE_LIMIT,
    doc=__doc__,
    follows=("op-not-on-target", "mma-collective"),
    # The canonicalizer merges Pallas's condition with the author's.
    outlives_folding=True,
)

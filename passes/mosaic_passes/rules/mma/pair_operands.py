"""Both blocks of a collective MMA must name the same part of each buffer.

Only the first block of the pair issues the instruction, and the hardware takes its addresses for
both. A view that depends on the block's index is therefore ignored in the second block, and JAX
compiles that without complaint. An index that depends on the kernel's data is not checked.
"""

import itertools
from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis import formulas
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


def _is_for_first_block(statement: ir.Operation, kernel: Kernel) -> bool:
    """Most authors see to that, and it is far cheaper to tell than to run the second block."""
    for guard in formulas.formulas_of(kernel).guards(statement):
        parts = formulas.parts_of([guard.condition])
        point = {p: 1 for p in parts if (p.name, p.number) == (formulas.BLOCK, 0)}
        number = formulas.evaluate(parts, point, missing=None)[guard.condition]
        if number and number.is_whole and not number.value:
            return True
    return False


def _differences(
    statement: ir.Operation, starts: list[tuple[ir.Value, ...]], kernel: Kernel
) -> Iterator[tuple[int, tuple[int, int]]]:
    """The number of a start, with the sum of its terms in each block at a time that they differ."""
    values = [outside_warp_map(term) for terms in starts for term in terms]
    if not values or _is_for_first_block(statement, kernel) or not depend_on_block(kernel, values):
        return
    second = samples_in_block(kernel, statement, values, 1)
    first = samples_in_block(kernel, statement, values, 0) if second else []
    # If one block gets there more often, there is no telling which times belong together.
    if len(first) != len(second) or first == second:
        return
    ends = itertools.accumulate(map(len, starts), initial=0)
    for number, own in enumerate(itertools.starmap(slice, itertools.pairwise(ends))):
        if not depend_on_block(kernel, values[own]):
            continue
        for ours, theirs in zip(first, second, strict=True):
            sums = sum(filter(None, ours[own])), sum(filter(None, theirs[own]))
            if None not in (*ours[own], *theirs[own]) and sums[0] != sums[1]:
                yield number, sums


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    # Pallas puts the op under a condition of its own, which only the first block meets.
    parent = op.parent or op
    statement = parent if parent.name == "scf.if" and position(parent) == position(op) else op
    views = (each for each in op.operands if isinstance(each.type, ir.MemRefType))
    found = [(view, terms) for view in views for terms in _dynamic_starts(view, kernel)]
    for number, starts in _differences(statement, [terms for _, terms in found], kernel):
        buffer = kernel.buffer(found[number][0])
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

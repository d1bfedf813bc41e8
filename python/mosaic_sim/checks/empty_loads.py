"""Finds the TMA loads that lie wholly outside their array, and so give nothing but zeros.

One copy of the author's can be many instructions: a gather, the pieces that a rewrite has cut, or
the shares of a cluster's blocks. It is empty only if all of them are.
"""

import math
from collections.abc import Hashable

from mosaic_sim.checks.dataflow import Dataflow
from mosaic_sim.checks.findings import Checks, Finding
from mosaic_sim.machine.state import ClusterFinished, ClusterStarted, Device
from mosaic_sim.ops.copies.tensor import TensorLoadIssued
from mosaic_sim.ptx.errors import Site
from mosaic_sim.ptx.syntax import Instruction

# These are issued by several warps or blocks, whose arrivals come in any order.
_SHARED_OUT = ("multicast", "cta_group::2", "gather4")


def listen(checks: Checks, _: Dataflow, device: Device) -> None:
    def follow_cluster(started: ClusterStarted) -> None:
        # For each copy that is empty so far: its first load, where that is, and whose.
        copies: dict[Hashable, tuple[TensorLoadIssued, Site, str] | None] = {}

        def issued(load: TensorLoadIssued) -> None:
            copy = _copy_of(load, device.instruction)
            if not is_empty(load):
                copies[copy] = None
            elif copy not in copies:
                copies[copy] = load, device.instruction.site, device.actor.warpgroup.block.name

        def report(_: ClusterFinished) -> None:
            for load, site, block in filter(None, copies.values()):
                array = load.box.memory.name
                message = f"this copy lies wholly outside {array}, and loads only zeros"
                note = f"in {block}, {_start_of(load) or 'none of its elements is in the array'}"
                finding = Finding("load-outside-array", message, [(note, site)])
                checks.report(finding, site, about=array)

        started.cluster.events.listen(TensorLoadIssued, issued)
        started.cluster.events.listen(ClusterFinished, report)

    device.events.listen(ClusterStarted, follow_cluster)


def _copy_of(load: TensorLoadIssued, instruction: Instruction) -> Hashable:
    """Each copy has an arrival of its own, which tells apart those of one statement and phase."""
    barrier, site = load.barrier, instruction.site
    is_shared_out = any(part in instruction.opcode for part in _SHARED_OUT)
    statement = (site.file, site.line, site.column) if site.file else site.ptx_line
    return statement, load.box.memory, barrier, barrier.phase, is_shared_out or barrier.pending


def is_empty(load: TensorLoadIssued) -> bool:
    """An im2col load may well lie in the padding around its images."""
    is_im2col = bool(load.tensor.traversals)
    return load.box.is_empty and not (is_im2col and _dimension_outside(load) is None)


def _dimension_outside(load: TensorLoadIssued) -> int | None:
    tensor, start = load.tensor, load.start
    extents: dict[int, float] = dict(enumerate(tensor.box))
    if tensor.traversals:
        extents = {0: tensor.box[0], len(start) - 1: math.inf}
    elif len(start) != len(tensor.sizes):  # A gather has a start for each row.
        extents = {0: tensor.box[0]}
    return next((d for d, n in extents.items() if not -n < start[d] < tensor.sizes[d]), None)


def _start_of(load: TensorLoadIssued) -> str | None:
    """In terms of the array, whose axes the tensor map may have split into tiles."""
    elements, dimension = load.box.memory.elements, _dimension_outside(load)
    if not elements or dimension is None:
        return None
    shape, step = elements.shape, 8 * load.tensor.strides[dimension]
    strides = [elements.bits * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes = [
        axis
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
        if size * stride == load.tensor.sizes[dimension] * step and step % stride == 0
    ]
    if len(axes) != 1:
        return None
    index = load.start[dimension] * step // strides[axes[0]]
    return f"it starts at index {index:,} along axis {axes[0]}, whose size is {shape[axes[0]]:,}"

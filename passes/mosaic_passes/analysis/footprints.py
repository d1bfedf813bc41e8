"""Which buffers each statement of a kernel names, for the simulator to hold its accesses to."""

import collections
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.analysis.buffers import CUSTOM_PRIMITIVE, SLICE_SMEM, SLICE_TMEM, TMEM_ALLOC
from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.analysis.ops import walk
from mosaic_passes.diagnostics import Position, position_of


class Footprint(NamedTuple):
    """Bytes of SMEM, or columns of TMEM."""

    start: int
    end: int
    name: str


Footprints = dict[Position, list[Footprint]]


class StatementBuffers(NamedTuple):
    smem: Footprints
    tmem: Footprints


def statement_buffers(kernel: Kernel) -> StatementBuffers:
    """A statement that may also reach memory in some other way is left out."""
    unknown = {
        _position(op)
        for name in kernel.op_names
        if name.endswith("reduction")
        for op in kernel.ops(name)
    }
    unknown |= {
        _position(op)
        for outer in kernel.ops(CUSTOM_PRIMITIVE)
        for op in walk(outer)
        if op.name == "gpu.dynamic_shared_memory"
    }
    # Only the first allocation is known to start at column 0.
    tmem = _footprints(kernel, SLICE_TMEM, unknown) if len(kernel.ops(TMEM_ALLOC)) == 1 else {}
    return StatementBuffers(_footprints(kernel, SLICE_SMEM, unknown), tmem)


def _footprints(kernel: Kernel, slice_name: str, unknown: set[Position]) -> Footprints:
    found: Footprints = collections.defaultdict(list)
    for buffer in kernel.buffers(slice_name):
        footprint = Footprint(buffer.offset, buffer.offset + buffer.footprint, str(buffer))
        # A barrier is not read or written, and an access that lands on one is a stray.
        for access in () if "barrier" in str(buffer.type) else buffer.accesses:
            for where in {_position(op) for op in walk(access.op)}:
                found[where] += [footprint] * (footprint not in found[where])
    if Position() in unknown:
        return {}
    # In the PTX, an op without a position has that of a neighbour.
    anywhere = found.pop(Position(), [])
    return {where: own + anywhere for where, own in found.items() if where not in unknown}


def _position(op: ir.Operation) -> Position:
    return position_of(op.location)

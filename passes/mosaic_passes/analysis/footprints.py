"""Which buffers each statement of a kernel names, for the simulator to hold its accesses to."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Position, position_of
from mosaic_passes.ir import buffers
from mosaic_passes.ir.buffers import SCRATCH, SLICE_SMEM, SLICE_TMEM, Access, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import LHS, RHS, TCGEN05_MMA, WGMMA
from mosaic_passes.ir.ops import INLINE_PTX, uses, walk
from mosaic_passes.ir.vectors import TERMINATORS, is_vector

_FACTORS = {LHS: "A", RHS: "B"}
_LOADS = (buffers.VECTOR_LOAD, "memref.load")
# By the start of their names: the ops whose results may point to what their operands point to.
_POINTER_OPS = ("builtin.", "llvm.", "arith.", "memref.", "nvvm.mapa")


class Footprint(NamedTuple):
    """Bytes of SMEM, or columns of TMEM."""

    start: int
    end: int
    name: str
    # "A" or "B", if the statement is an MMA that names it as that operand.
    factor: str | None = None
    # Only a load that LLVM has merged into the statement may reach it.
    is_borrowed: bool = False


Footprints = dict[Position, list[Footprint]]


class StatementBuffers(NamedTuple):
    smem: Footprints
    tmem: Footprints
    barriers: Footprints
    # With their buffers. If a kernel writes no SMEM at all, LLVM drops its loads from the PTX.
    futile_loads: list[tuple[Position, str]]


def statement_buffers(kernel: Kernel) -> StatementBuffers:
    """A statement that may also reach memory in some other way is left out."""
    unknown = {_position(op) for op in kernel.reductions}
    unknown |= {
        _position(op)
        for outer in kernel.ops(buffers.CUSTOM_PRIMITIVE)
        for op in walk(outer)
        if op.name == "gpu.dynamic_shared_memory"
    }
    # Only the first allocation is known to start at column 0, and only its first share.
    allocates_once = (
        sum(buffers.tmem_copies(op.result) for op in kernel.ops(buffers.TMEM_ALLOC)) == 1
    )
    tmem = _footprints(kernel, SLICE_TMEM, unknown) if allocates_once else {}
    smem, futile_loads = _footprints(kernel, SLICE_SMEM, unknown), _futile_loads(kernel)
    _lend_to_users(kernel, smem)
    return StatementBuffers(smem, tmem, _barriers(kernel), [] if unknown else futile_loads)


def _footprints(kernel: Kernel, slice_name: str, unknown: set[Position]) -> Footprints:
    # Staging memory is reached from the position of any op that a rewrite has replaced, so it is
    # open to every statement, and restricts none.
    staging = [b for b in kernel.buffers(slice_name) if SCRATCH in b.slices[0].attributes]
    # A barrier is not read or written, and an access that lands on one is a stray.
    named = (
        (access.op, _footprint(buffer, _factor(access)))
        for buffer in kernel.buffers(slice_name)
        if not buffer.is_barrier and buffer not in staging
        for access in buffer.accesses
    )
    shared = list(dict.fromkeys(map(_footprint, staging)))
    return {where: own + shared for where, own in _by_statement(named, unknown).items()}


def _lend_to_users(kernel: Kernel, smem: Footprints) -> None:
    """LLVM may give a load the position of an op that takes its value, as it merges the two."""
    for buffer in kernel.buffers(SLICE_SMEM):
        own = _footprint(buffer)
        loaded = [value for access in buffer.accesses for value in access.op.results]
        for where in smem.keys() & map(_position, _takers_of(loaded)):
            smem[where] += [own._replace(is_borrowed=True)] * (own not in smem[where])


def _takers_of(values: Iterable[ir.Value]) -> Iterator[ir.Operation]:
    """The ops that take these vectors, or any that derives from them."""
    seen = set(pending := list(filter(is_vector, values)))
    while pending:
        for op, _ in uses(pending.pop()):
            yield op
            maker = op.block.owner.operation if op.name in TERMINATORS else op
            inner = (v for region in maker.regions for block in region for v in block.arguments)
            pending += (derived := set(filter(is_vector, (*maker.results, *inner))) - seen)
            seen |= derived


def _barriers(kernel: Kernel) -> Footprints:
    """JAX reaches a barrier through pointer arithmetic, so all that derives from one counts."""
    named = []
    for buffer in (each for each in kernel.buffers(SLICE_SMEM) if each.is_barrier):
        pending, seen = list(buffer.roots), set(buffer.roots)
        while pending:
            for op, _ in uses(pending.pop()):
                if op.name.startswith("scf."):
                    return {}
                is_arithmetic = op.name.startswith(_POINTER_OPS) and op.name != INLINE_PTX
                if op.name != buffers.INITIALIZE_BARRIER and not is_arithmetic:
                    named.append((op, _footprint(buffer)))
                if op.name.startswith(_POINTER_OPS):
                    pending += (derived := set(op.results) - seen)
                    seen |= derived
    return _by_statement(named, set())


def _futile_loads(kernel: Kernel) -> list[tuple[Position, str]]:
    accesses = [(a.op, buffer) for buffer in kernel.buffers(SLICE_SMEM) for a in buffer.accesses]
    if any(op.name not in _LOADS for op, _ in accesses):
        return []
    return [(_position(op), str(buffer)) for op, buffer in accesses]


def _by_statement(
    named: Iterable[tuple[ir.Operation, Footprint]], unknown: set[Position]
) -> Footprints:
    found: Footprints = collections.defaultdict(list)
    for user, footprint in named:
        for where in {_position(op) for op in walk(user)}:
            found[where] += [footprint] * (footprint not in found[where])
    if Position() in unknown:
        return {}
    # In the PTX, an op without a position has that of a neighbour.
    anywhere = found.pop(Position(), [])
    return {where: own + anywhere for where, own in found.items() if where not in unknown}


def _footprint(buffer: Buffer, factor: str | None = None) -> Footprint:
    return Footprint(buffer.offset, buffer.end, str(buffer), factor)


def _factor(access: Access) -> str | None:
    return _FACTORS.get(access.operand) if access.op.name in (WGMMA, TCGEN05_MMA) else None


def _position(op: ir.Operation) -> Position:
    return position_of(op.location)

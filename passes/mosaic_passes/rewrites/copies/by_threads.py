"""A copy that the threads make themselves, at once, with the effects that TMA's would have.

    barrier | each thread moves runs of up to 16 bytes | proxy fence | barrier | signal

A load then counts its bytes on its mbarrier, and a store commits an empty group. Each block of a
multicast fetches everything for itself.
"""

import math
from collections.abc import Callable, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import builtin, llvm, scf
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import tma
from mosaic_passes.hardware.targets import Feature, lacks
from mosaic_passes.ir.buffers import ASYNC_LOAD, ASYNC_STORE, SMEM_COPY, Buffer
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import (
    attribute_value,
    element_bits,
    is_smem,
    operand_group,
    size_in_bytes,
    target_around,
)
from mosaic_passes.rewrites.common import copies, emit, nibbles
from mosaic_passes.rewrites.common.addressing import smem_pointer
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.emit import Index, i32
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.common.team import Team
from mosaic_passes.rewrites.copies.ends import WIDEST_ACCESS_BITS, End, Finder, GlobalEnd, SharedEnd

_CLUSTER_SPACE = 7
_Op = llvm.AtomicBinOp
# By the name of a `TMAReduction`.
_OF_FLOATS = {"Add": _Op.fadd, "Min": _Op.fmin, "Max": _Op.fmax}
_OF_INTEGERS = {
    **{"Add": _Op.add, "Inc": _Op.uinc_wrap, "Dec": _Op.udec_wrap},
    **{"And": _Op._and, "Or": _Op._or, "Xor": _Op._xor},
    **{"Umin": _Op.umin, "Umax": _Op.umax, "Smin": _Op.min, "Smax": _Op.max},
}


class ThreadCopy:
    """Takes the place of a TMA copy, or of a `memref.copy` within SMEM. Creating it only plans."""

    def __init__(
        self, op: ir.Operation, allocator: Allocator, transforms_of: Callable[[Buffer], Transforms]
    ) -> None:
        self._op, self._team, kernel = op, Team.of(op), allocator.kernel
        if copies.is_between_gpus(op):
            raise Declined("only TMA reaches the memory of another GPU")
        self._ends: list[End] = [
            SharedEnd(kernel, value, transforms_of(kernel.buffer(value)))
            if is_smem(value.type)
            else GlobalEnd(op, allocator)
            for value in list(op.operands)[:2]
        ]
        self._type = tma.smem_view(op).type
        self._bits, self._reduction = element_bits(op.operands[0].type), _reduction_of(op)
        # A relay may have bytes for the nibbles of its source.
        self._widens = self._bits != (target_bits := element_bits(op.operands[1].type))
        most = 1 if self._reduction is not None else WIDEST_ACCESS_BITS // target_bits
        runs = (
            (math.gcd(most, size, *(end.run_along(dim) for end in self._ends)), dim)
            for dim, size in enumerate(self._type.shape)
        )
        self._run, self._inner = max(runs, default=(1, 0))
        if self._run * self._bits % 8 or (self._widens and self._run % nibbles.GROUP):
            raise Declined("the rows of the copy start or end inside a byte")

    def apply(self) -> None:
        op = self._op
        is_for_pair = op.name == SMEM_COPY and "collective" in op.attributes
        with ir.InsertionPoint(op), op.location:
            predicate = getattr(op.opview, "predicate", None)
            predicate = emit.is_leader_of_pair() if is_for_pair else predicate
            source, target = self._ends
            operands = source.operands() | target.operands()
            transforms = [each for each in operands.values() if each is not None]
            with emit.when(predicate):
                with emit.custom_primitive(list(operands), transforms) as (arguments, _):
                    inside = dict(zip(operands, arguments, strict=True))
                    self._team.synchronize()
                    bits = (self._bits, self._bits << self._widens)
                    finders = source.finder(inside, bits[0]), target.finder(inside, bits[1])
                    self._move(*finders)
                    if is_for_pair:
                        self._move(*map(_in_second_block, finders))
                        emit.ptx("fence.acq_rel.cluster;")
                    emit.proxy_fence(op)
                    self._team.synchronize()
                if op.name == ASYNC_LOAD and operand_group(op, tma.BARRIER_GROUP):
                    self._count_bytes()
                elif op.name == ASYNC_LOAD:  # A cp.async, whose waits count groups.
                    emit.ptx("cp.async.commit_group;")
            commits = op.name == ASYNC_STORE and attribute_value(op, "commit_group") is not False
            if commits and not lacks(target_around(op), Feature.TMA):
                emit.ptx("cp.async.bulk.commit_group;")
        op.erase()

    def _move(self, source: Finder, target: Finder) -> None:
        size = self._run * self._bits // 8
        word = min(size, 4)
        unit: ir.Type = ir.VectorType.get([size // word], emit.integer(8 * word))
        if self._reduction is not None:
            unit = self._type.element_type
        count = math.prod(self._type.shape) // self._run
        with emit.loop(self._team.thread(), count, self._team.threads) as number:
            position = self._position(Index(number))
            value = _load_or_zero(unit, *source(position), size)
            pointer, exists = target(position)
            with emit.when(exists):
                if self._widens:
                    llvm.store(nibbles.widened(value), pointer, alignment=2 * size)
                elif self._reduction is None:
                    llvm.store(value, pointer, alignment=size)
                else:
                    relaxed = llvm.AtomicOrdering.monotonic
                    llvm.atomicrmw(self._reduction, pointer, value, relaxed, syncscope="device")

    def _position(self, number: Index) -> Sequence[Index]:
        """Neighbouring threads take neighbouring runs."""
        shape, position = self._type.shape, {}
        for dim in sorted(range(len(shape)), key=lambda dim: (dim != self._inner, -dim)):
            run = self._run if dim == self._inner else 1
            position[dim] = number % (shape[dim] // run) * run
            number //= shape[dim] // run
        return [position[dim] for dim in range(len(shape))]

    def _count_bytes(self) -> None:
        """The instruction is relaxed, so a fence releases the stores."""
        op, is_first = self._op, self._team.is_first_thread()
        barrier = op.operands[operand_group(op, tma.BARRIER_GROUP)[0]]
        pointer = builtin.unrealized_conversion_cast([smem_pointer()], [barrier])
        address, scope = llvm.ptrtoint(emit.integer(32), pointer), "cta"
        if tma.collective_dims(op) and "leader_tracked" in op.attributes:
            address, scope = emit.in_block(address, emit.leader_of_pair()), "cluster"
        emit.ptx(f"fence.acq_rel.{scope};", predicate=is_first)
        signal = f"mbarrier.complete_tx.relaxed.{scope}.shared::{scope}.b64 [$0], $1;"
        emit.ptx(signal, address, i32(size_in_bytes(self._type)), predicate=is_first)


def _in_second_block(find: Finder) -> Finder:
    rank = (Index(emit.leader_of_pair()) + 1).value

    def find_there(position: Sequence[Index]) -> tuple[ir.Value, None]:
        address = emit.in_block(llvm.ptrtoint(emit.integer(32), find(position)[0]), rank)
        return llvm.inttoptr(llvm.PointerType.get(_CLUSTER_SPACE), address), None

    return find_there


def _reduction_of(op: ir.Operation) -> llvm.AtomicBinOp | None:
    if (number := attribute_value(op, "reduction_op")) is None:
        return None
    name, type_ = mosaic_gpu.TMAReduction(number).name, tma.smem_view(op).type
    known = _OF_FLOATS if isinstance(type_.element_type, ir.FloatType) else _OF_INTEGERS
    if name not in known or element_bits(type_) < (16 if known is _OF_FLOATS else 8):
        raise Declined(f"there is no such atomic update of {type_.element_type}")
    return known[name]


def _load_or_zero(
    type_: ir.Type, pointer: ir.Value, exists: ir.Value | None, size: int
) -> ir.Value:
    if exists is None:
        return llvm.load(type_, pointer, alignment=size)
    branch = emit.branch(exists, [type_])
    with ir.InsertionPoint(branch.then_block):
        scf.yield_([llvm.load(type_, pointer, alignment=size)])
    with ir.InsertionPoint(branch.else_block):
        scf.yield_([emit.splat(type_, 0)])
    return branch.result

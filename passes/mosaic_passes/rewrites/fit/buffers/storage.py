"""What padded buffers in SMEM and TMEM have in common: new roots, and views built from them."""

import abc
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.ir import dialect
from mosaic_passes.ir.buffers import WARP_MAP, Access, Buffer, root_of
from mosaic_passes.ir.dialect import constant
from mosaic_passes.ir.mma import MMAS
from mosaic_passes.ir.ops import ancestors, enclosing, owner, producer, uses
from mosaic_passes.ir.vectors import LOADS, STORES, transferred
from mosaic_passes.ir.views import Extent, View
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Declined

Start: TypeAlias = int | ir.Value


class Storage(abc.ABC):
    """A buffer that is replaced by a larger one. Creating it only plans."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        # By the old value: the new root, or the new argument of a `warp_map`.
        self._wholes: dict[ir.Value, ir.Value] = {}
        self.transfers = [a.op for a in buffer.accesses if a.op.name in (*LOADS, *STORES)]
        for access in buffer.accesses:
            require_indices_in_reach(access)

    @abc.abstractmethod
    def _new_root(self, old: ir.Operation) -> ir.Value:
        """Emits the replacement for a slice of SMEM or TMEM."""

    @abc.abstractmethod
    def _part(
        self, whole: ir.Value, view: View, offsets: Sequence[int], sizes: Sequence[int]
    ) -> ir.Value:
        """Emits a view of `sizes` elements at `offsets`, which count from the start of `view`."""

    @abc.abstractmethod
    def _cuts(self, view: View, shape: Sequence[int]) -> tuple[int, int]:
        """The dimension of a view along which its parts lie apart, and the size of a part."""

    def install(self) -> None:
        for op in self.buffer.slices:
            with ir.InsertionPoint.after(op), op.location:
                self._wholes[op.result] = self._new_root(op)
        for value in self.buffer.views:
            for op, number in uses(value):
                if op.name == WARP_MAP:
                    op.operands[number] = whole = self._wholes[root_of(value)]
                    argument = op.regions[0].blocks[0].arguments[number]
                    argument.set_type(whole.type)
                    self._wholes[argument] = argument

    def part(self, value: ir.Value, offsets: Sequence[int], sizes: Sequence[int]) -> ir.Value:
        """Emits the padded counterpart of the old view `value`, or a part of that."""
        whole = value
        while whole not in self._wholes:
            whole = owner(whole).operands[0]
        return self._part(self._wholes[whole], self.buffer.views[value], offsets, sizes)

    def rewrite_transfer(self, op: ir.Operation) -> None:
        """A load or a store, whose vector has its padded type, part by part."""
        value, memref = transferred(op)
        shape = value.type.shape
        dim, size = self._cuts(self.buffer.views[memref], shape)
        parts = []
        with ir.InsertionPoint(op), op.location:
            for start in range(0, shape[dim], size):
                offsets = [start if d == dim else 0 for d in range(len(shape))]
                sizes = [size if d == dim else n for d, n in enumerate(shape)]
                view = self.part(memref, offsets, sizes)
                if op.name in STORES:
                    emit.clone(op, {0: emit.vector_part(value, offsets, sizes), 1: view})
                else:
                    parts.append(emit.clone(op, {0: view}).results[0])
                    parts[-1].set_type(ir.VectorType.get(sizes, value.type.element_type))
            if parts:
                value.replace_all_uses_with(dialect.concatenate(parts, dim))
        op.erase()

    def erase_old_views(self) -> None:
        for value in self.buffer.roots + [v for v in self._wholes if producer(v) is None]:
            for op in _old_users(value, self.buffer):
                op.erase()
        for op in self.buffer.slices:
            op.erase()


def _old_users(value: ir.Value, buffer: Buffer) -> Iterator[ir.Operation]:
    """The old views of `value` and the ops on them that have no effect, innermost first."""
    for op, _ in uses(value):
        if op.results and op.results[0] in buffer.views:
            yield from _old_users(op.results[0], buffer)
            yield op
        elif producer(value) is not None:
            assert op.name not in MMAS, "an MMA still uses the old buffer"
            yield op


def start_of(extent: Extent, offset: int = 0, unit: int = 1) -> Start:
    """Emits `(the extent's start + offset) / unit`, which must be whole."""
    if not extent.dynamic:
        return (extent.start + offset) // unit
    start, *terms = extent.dynamic
    if extent.start + offset:
        terms.append(constant(start.type, extent.start + offset))
    for term in terms:
        start = arith.addi(start, term)
    return arith.divui(start, constant(start.type, unit)) if unit > 1 else start


def require_indices_in_reach(access: Access) -> None:
    """A `warp_map` body can use only the values that are defined in it."""
    region = enclosing(access.op, WARP_MAP)
    for index in (value for extent in access.view.extents for value in extent.dynamic):
        if region and region not in ancestors(owner(index)):
            raise Declined("an operand is sliced outside the warp_map that uses it")

"""Takes an accumulator of more than 128 rows from TMEM to memory, one part after the other.

Loaded all at once, it may not fit in the registers:

    load 0, load 1, arithmetic, store    ->    load 0, arithmetic, store, load 1, arithmetic, store
"""

import functools
import itertools
from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis.registers import RegisterGroups
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import vectors, views
from mosaic_passes.ir.buffers import LOAD_TMEM, VECTOR_LOAD, VECTOR_STORE, Buffer
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.ops import (
    attribute_value,
    is_transposed,
    owner,
    producer,
    string_attribute,
    uses,
)
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.fit.values.steps import Stage, Step

_WAIT = "tcgen05.wait::ld.sync.aligned;"
# None of these writes to TMEM, or tells another thread that it may.
_PASSABLE = {
    *views.VIEW_OPS,
    *(
        LOAD_TMEM,
        VECTOR_LOAD,
        vectors.IOTA,
        vectors.BROADCAST_IN_DIM,
        vectors.CONCAT,
        vectors.LAYOUT_CAST,
    ),
    *("mosaic_gpu.assume_multiple", "memref.load", "gpu.thread_id", "gpu.block_dim"),
    *("gpu.block_id", "gpu.grid_dim", "gpu.cluster_block_id", "gpu.cluster_dim_blocks"),
}


class Epilogue:
    """The elementwise ops that serve only one store, back to the loads from TMEM."""

    def __init__(self, store: ir.Operation) -> None:
        self._store = store
        self.part_shape = [TMEM_LANES, *store.operands[0].type.shape[1:]]
        # Latest first.
        self._ops: list[ir.Operation] = []
        # The later loads that have a wait between them and the store.
        self._awaited: set[ir.Operation] = set()
        self.has_parts = False
        shape = store.operands[0].type.shape
        if not shape or shape[0] <= TMEM_LANES:  # It has one part, and the search is slow.
            return
        served, is_awaited = {store}, False
        for op in itertools.takewhile(_can_pass, _before(store)):
            is_awaited |= _instruction(op) == _WAIT
            users = {user for result in op.results for user, _ in uses(result)}
            if not users or not users <= served:
                continue
            if self._is_joined_loads(op):
                self.has_parts = True
                if is_awaited:
                    self._awaited.update(map(owner, op.operands))
            elif not self._works_on_parts(op):
                continue
            served.add(op)
            self._ops.append(op)

    def parts(self) -> Iterator[tuple[int, ir.Value]]:
        """Emits each part of the stored value when it is asked for. Gives its first row too."""
        whole = self._store.operands[0]
        for row in range(0, whole.type.shape[0], TMEM_LANES):
            yield row, self._part(whole, row)

    def erase(self) -> None:
        self._store.erase()
        for op in self._ops:
            op.erase()

    def _is_joined_loads(self, op: ir.Operation) -> bool:
        """The loads that `Storage` has cut stand right before their concatenation."""
        if op.name != vectors.CONCAT or op.result.type != self._like_stored(op.result):
            return False
        passed = set(itertools.takewhile(_is_part_of_load, _before(op)))
        return all(
            part.type.shape == self.part_shape
            and (load := producer(part)) is not None
            and load in passed
            and load.name == LOAD_TMEM
            and len(load.results) == len(uses(part)) == 1
            for part in op.operands
        )

    def _works_on_parts(self, op: ir.Operation) -> bool:
        if len(op.results) != 1 or not vectors.is_vector(op.result):
            return False
        if op.name == vectors.LAYOUT_CAST:
            layout = TiledLayout.from_attribute(op.attributes["new_layout"])
            if not (layout and layout.tiles_shape(self.part_shape)):
                return False
        return (
            op.name.startswith((*vectors.ARITHMETIC, vectors.LAYOUT_CAST))
            and not vectors.is_fill(op.result)
            and all(
                value.type == self._like_stored(value)
                for value in filter(vectors.is_vector, (*op.operands, op.result))
            )
        )

    def _like_stored(self, value: ir.Value) -> ir.Type:
        return ir.VectorType.get(self._store.operands[0].type.shape, value.type.element_type)

    def _part(self, whole: ir.Value, row: int) -> ir.Value:
        groups = RegisterGroups()

        @functools.cache
        def part(value: ir.Value) -> ir.Value:
            if not vectors.is_vector(value):
                return value
            op = producer(value)
            # JAX cannot slice a splat.
            if op is None or not (op in self._ops or groups.is_splat(value)):
                return emit.vector_part(value, (row, 0), self.part_shape)
            if op.name == vectors.CONCAT:
                return self._moved(op.operands[row // TMEM_LANES]) if row else op.operands[0]
            return _cloned(op, list(map(part, op.operands)), self.part_shape)

        return part(whole)

    def _moved(self, loaded: ir.Value) -> ir.Value:
        load = owner(loaded)
        load.move_before(self._store)
        if load in self._awaited:
            emit.ptx(_WAIT, convergent=True)
            emit.warpgroup_barrier()
        return loaded


def can_be_cut(op: ir.Operation, buffer: Buffer) -> bool:
    """Whether `op` is a tall store, to a view whose rows JAX can slice."""
    if op.name != VECTOR_STORE or attribute_value(op, "multimem"):
        return False
    memref = op.operands[1]
    tiling = buffer.transforms.tiling if buffer.transforms else ()
    return (
        memref.type.rank == 2
        and memref.type.shape[0] > TMEM_LANES
        and buffer.is_traced
        and not is_transposed(memref.type)
        and all(TMEM_LANES % rows == 0 for rows in tiling[:-1])
    )


class StoreInParts(Step):
    """For a store that is not masked, and that `can_be_cut`."""

    stage = Stage.TALL_STORES

    def apply(self) -> None:
        if (epilogue := Epilogue(self.op)).has_parts:
            for row, part in epilogue.parts():
                view = emit.subview(self.op.operands[1], (row, 0), part.type.shape)
                emit.clone(self.op, {0: part, 1: view})
            epilogue.erase()


def _before(op: ir.Operation) -> list[ir.Operation]:
    """The ops before `op` in its block, nearest first."""
    ops = (other.operation for other in op.block.operations)
    return list(itertools.takewhile(lambda other: other != op, ops))[::-1]


def _instruction(op: ir.Operation) -> str:
    return string_attribute(op, "asm_string") if op.name == "llvm.inline_asm" else ""


def _can_pass(op: ir.Operation) -> bool:
    """Whether a load from TMEM may as well come after `op`."""
    return (
        op.name in _PASSABLE
        or op.name.startswith(("arith.", "math.", "vector.", "nvvm.read.ptx.sreg."))
        or _instruction(op) == _WAIT
        or (_instruction(op).startswith("bar.sync ") and _instruction(op).endswith(", 128;"))
    )


def _is_part_of_load(op: ir.Operation) -> bool:
    return op.name in (LOAD_TMEM, *views.VIEW_OPS) or op.name.startswith("arith.")


def _cloned(op: ir.Operation, operands: list[ir.Value], shape: list[int]) -> ir.Value:
    clone = emit.clone(op, dict(enumerate(operands)))
    clone.result.set_type(ir.VectorType.get(shape, op.result.type.element_type))
    if clone.name == "arith.constant":
        emit.resize_splat(clone)
    return clone.result

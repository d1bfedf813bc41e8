"""Scales and sparse metadata that come from registers, in a buffer that is rebuilt.

    value --store--> staging, row by row --each thread gathers its lane's cells--> store to TMEM

The first step is taken before planning, so that the value may have any padding and any layout. A
marked copy holds the place of the second, which is a store again and ends with the same commit.
"""

import dataclasses
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, builtin, llvm, vector
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.hardware.memory_limits import TMEM_CELL_BITS
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import layouts
from mosaic_passes.ir.buffers import COPY_METADATA, COPY_SCALES, STORE_TMEM, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import element_bits, owner, producer, uses
from mosaic_passes.ir.vectors import LAYOUT_CAST
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import Addressing
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.common.rewrite import Outcome
from mosaic_passes.rewrites.common.staging import Staging
from mosaic_passes.rewrites.fit.buffers.side_tiles import METADATA, TILE_CELLS, Format, Tile
from mosaic_passes.rules.mma import sparse_metadata
from mosaic_passes.rules.rule import Finding

_STAGED = "mosaic_opt.staged_store"


def is_staged(copy: ir.Operation) -> bool:
    return _STAGED in copy.attributes


def needs_rebuilding(buffer: Buffer) -> bool:
    """JAX stores no metadata, whatever its shape."""
    is_refused = buffer.bits == METADATA.bits and STORE_TMEM in buffer.accessed_by
    return is_refused or any(is_staged(access.op) for access in buffer.accesses)


def _check_stored_metadata(op: ir.Operation, kernel: Kernel) -> Finding | None:
    mma = Mma.of(op)
    if not (mma and mma.product.sparse):
        return None
    is_stored = needs_rebuilding(kernel.buffer(list(op.operands)[-1]))
    return Finding("JAX cannot store sparse metadata from registers") if is_stored else None


STORED_METADATA = dataclasses.replace(sparse_metadata.RULE, check=_check_stored_metadata)


def stage(buffer: Buffer, kernel: Kernel) -> Outcome | None:
    """None if nothing is stored, or if a value has no bytes to stage."""
    stores = [access.op for access in buffer.accesses if access.op.name == STORE_TMEM]
    values = [_in_bytes(store.operands[0]) for store in stores]
    if not stores or any(element_bits(value.type) < 8 for value in values):
        return None
    allocator = Allocator(kernel)
    stagings = [Staging(allocator, value.type.shape, value.type.element_type) for value in values]
    allocator.require_fit()
    cost = allocator.commit()
    name = COPY_METADATA if buffer.bits == METADATA.bits else COPY_SCALES
    for store, value, staging in zip(stores, values, stagings, strict=True):
        with ir.InsertionPoint(store), store.location:
            staging.write(value, tile := staging.view())
            marks: dict[str, ir.Attribute] = {_STAGED: ir.UnitAttr.get()}
            ir.Operation.create(name, operands=[tile, store.operands[1]], attributes=marks)
        stored = store.operands[0]
        store.erase()
        while stored != value and not uses(stored):
            stored, narrowing = owner(stored).operands[0], owner(stored)
            narrowing.erase()
    return Outcome(f"took the values that are stored to {buffer} through SMEM", cost)


def _in_bytes(value: ir.Value) -> ir.Value:
    """Metadata from before it was narrowed, since JAX has no arithmetic on 2 bits."""
    while element_bits(value.type) < 8 and (op := producer(value)) is not None:
        if op.name not in ("arith.trunci", LAYOUT_CAST):
            break
        value = op.operands[0]
    return value


def store(staged: ir.Value, format_: Format, tiles: Sequence[Tile], cells: ir.Value) -> None:
    """Emits the store of `tiles` to `cells`, which has a word in each."""
    type_ = ir.VectorType.get([TMEM_LANES, len(tiles) * TILE_CELLS], emit.integer(TMEM_CELL_BITS))
    layout, bits = layouts.row_per_lane_layout(1), element_bits(staged.type)
    primitive = emit.custom_primitive([staged], [Transforms()], results=[(type_, layout)])
    with primitive as ([view], out):
        addressing, lane = Addressing(view, Transforms(), bits), Index(emit.thread_in_warpgroup())
        register = ir.VectorType.get([1], type_.element_type)
        words = [
            vector.broadcast(register, _cell(addressing, bits, format_, tile, lane, number))
            for tile in tiles
            for number in range(TILE_CELLS)
        ]
        whole = builtin.UnrealizedConversionCastOp([type_], words)
        whole.attributes["layout"] = layout.to_attribute()
        out.append(whole.result)
    mosaic_gpu.async_store_tmem(out[0], cells)


def _cell(
    staged: Addressing, bits: int, format_: Format, tile: Tile, lane: Index, number: int
) -> ir.Value:
    """Emits one of a lane's cells. Junk rows repeat the last row, and K is padded with a filler."""
    count, mask, word = TMEM_CELL_BITS // format_.bits, (1 << format_.bits) - 1, emit.i32(0)
    for place in range(count):
        element = emit.i32(format_.filler >> place % format_.unit * format_.bits & mask)
        if tile.used:
            row, column = format_.element_at(lane, number * count + place)
            index = (
                _at_most(tile.rows.element(row + tile.position), tile.rows.size - 1) + tile.top,
                _at_most(column, tile.used - 1) + tile.left,
            )
            loaded = llvm.load(emit.integer(bits), staged.pointer([each.value for each in index]))
            resize = arith.extui if bits < TMEM_CELL_BITS else arith.trunci
            loaded = loaded if bits == TMEM_CELL_BITS else resize(word.type, loaded)
            kept = arith.andi(loaded, emit.i32(mask))
            element = arith.select(column.is_below(tile.used), kept, element)
        word = arith.ori(word, arith.shli(element, emit.i32(place * format_.bits)))
    return word


def _at_most(index: Index, limit: int) -> Index:
    return Index(arith.minui(index.value, emit.i32(limit)))

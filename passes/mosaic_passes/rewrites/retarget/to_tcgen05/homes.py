"""Gives each value its buffers, and moves it between those and the registers."""

import dataclasses
import itertools
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.hardware.memory_limits import TMEM_CELL_BITS
from mosaic_passes.hardware.product import LHS
from mosaic_passes.hardware.targets import TMEM_LANES
from mosaic_passes.ir import dialect, layouts, vectors
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import element_bits, format_shape, producer
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.retarget.to_tcgen05.completion import fence
from mosaic_passes.rewrites.retarget.to_tcgen05.pieces import WGMMA_ROWS, Grid
from mosaic_passes.rewrites.retarget.to_tcgen05.storage import InSmem, InTmem, Storage
from mosaic_passes.rewrites.retarget.to_tcgen05.webs import Link, Web

_IN_REGISTERS = {WGMMA_ROWS: layouts.WGMMA_LAYOUT, TMEM_LANES: layouts.TCGEN05_LAYOUT}


@dataclasses.dataclass(eq=False)
class Home:
    """The pieces of a value in TMEM. Webs that are never live together share them."""

    grid: Grid
    buffers: dict[tuple[range, range], InTmem]
    webs: list[Web] = dataclasses.field(default_factory=list)

    def load(self) -> ir.Value:
        loaded = {at: mosaic_gpu.async_load_tmem(each.view) for at, each in self.buffers.items()}
        _finish_access("ld")
        rows = [
            dialect.concatenate([_laid_out(loaded[row, part]) for part in self.grid.columns], 1)
            for row in self.grid.rows
        ]
        return dialect.concatenate(rows, 0)

    def store(self, value: ir.Value) -> None:
        for at, buffer in self.buffers.items():
            mosaic_gpu.async_store_tmem(_laid_out(_part(value, *at)), buffer.view)
        _finish_access("st")


class _Lhs(NamedTuple):
    """All that were in registers and are alike pass through one buffer."""

    type: ir.VectorType
    is_in_tmem: bool

    def __str__(self) -> str:
        memory = "TMEM" if self.is_in_tmem else "SMEM"
        return f"the {format_shape(self.type.shape)} LHS in registers passes through {memory}"


class Homes:
    def __init__(self, webs: list[Web], storage: Storage, most_rows: int) -> None:
        self._storage = storage
        self.of: dict[Web, Home] = {}
        self.stages: dict[_Lhs, Home | InSmem] = {}
        for web in webs:
            self.of[web] = home = self._free_home(web, Grid.of(web, most_rows))
            home.webs.append(web)
            for lhs in filter(None, (self._lhs(mma, link, web) for mma, link in web.updates)):
                if lhs not in self.stages:
                    self.stages[lhs] = self._new_stage(lhs)

    def stage_of(self, mma: Mma, link: Link, web: Web) -> Home | InSmem | None:
        """Where its LHS goes, if that is in registers."""
        return self.stages[lhs] if (lhs := self._lhs(mma, link, web)) else None

    def _free_home(self, web: Web, grid: Grid) -> Home:
        alike = (home for other, home in self.of.items() if other.type == web.type)
        free = (home for home in alike if home.grid == grid and home.webs[-1].last < web.first)
        return next(free, None) or self._new_home(grid, web.type.element_type)

    def _new_home(self, grid: Grid, element: ir.Type, packing: int = 1) -> Home:
        places, in_tmem = itertools.product(*grid), self._storage.in_tmem
        return Home(grid, {at: in_tmem([*map(len, at)], element, packing) for at in places})

    def _lhs(self, mma: Mma, link: Link, web: Web) -> _Lhs | None:
        """JAX takes one from TMEM only with 128 rows, and stores it there only with 16 bits."""
        if not vectors.is_vector(mma.operand(LHS)):
            return None
        type_, rows = mma.operand(LHS).type, self.of[web].grid.covered_by(mma, link).rows
        is_suited = layouts.TCGEN05_LAYOUT.tiles_shape(type_.shape) and element_bits(type_) == 16
        return _Lhs(type_, is_suited and all(len(each) == TMEM_LANES for each in rows))

    def _new_stage(self, lhs: _Lhs) -> Home | InSmem:
        (m, k), element = lhs.type.shape, lhs.type.element_type
        if not lhs.is_in_tmem:
            return self._storage.in_smem((m, k), element)
        rows = tuple(range(start, start + TMEM_LANES) for start in range(0, m, TMEM_LANES))
        packing = TMEM_CELL_BITS // element_bits(lhs.type)
        return self._new_home(Grid(rows, (range(k),)), element, packing)


def filler_of(value: ir.Value) -> ir.Value | None:
    """The scalar of a value that repeats one."""
    while (op := producer(value)) and op.name == vectors.LAYOUT_CAST:
        value = op.operands[0]
    is_broadcast = op and op.name == vectors.BROADCAST and vectors.is_fill(value)
    return op.operands[0] if op and is_broadcast else None


def _finish_access(kind: str) -> None:
    emit.ptx(f"tcgen05.wait::{kind}.sync.aligned;", convergent=True)
    fence("before")


def _part(value: ir.Value, rows: range, columns: range) -> ir.Value:
    shape = [len(rows), len(columns)]
    if scalar := filler_of(value):
        return emit.broadcast(scalar, shape)
    return emit.vector_part(value, [rows.start, columns.start], shape)


def _laid_out(piece: ir.Value) -> ir.Value:
    """Inference might choose a layout that suits TMEM alone."""
    layout = _IN_REGISTERS.get(piece.type.shape[0])
    is_suited = layout and layout.tiles_shape(piece.type.shape)
    return emit.layout_cast(piece, layout) if layout and is_suited else piece

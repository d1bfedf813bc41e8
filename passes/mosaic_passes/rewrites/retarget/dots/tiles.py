"""The buffers in SMEM through which values pass, with a copy for each warpgroup that needs one."""

import dataclasses
from collections.abc import Hashable, Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.runners import groups_that_run
from mosaic_passes.hardware.targets import WARPGROUP_THREADS
from mosaic_passes.ir.ops import size_in_bytes
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator, Block
from mosaic_passes.rewrites.common.emit import Index
from mosaic_passes.rewrites.common.staging import fence_store


@dataclasses.dataclass(eq=False)
class Tile:
    allocator: Allocator
    # With the warpgroups as its first dimension.
    type: ir.MemRefType
    block: Block
    alias_id: int
    _latest_store: object = None

    def view(self) -> ir.Value:
        """Emits the running warpgroup's part."""
        copies, *shape = self.type.shape
        whole = mosaic_gpu.slice_smem(self.type, self.block.offset, alias_id=self.alias_id)
        own: ir.Value | int = 0
        if copies > 1:
            number = Index(emit.warpgroup_index()) % copies
            own = arith.index_cast(ir.IndexType.get(), number.value)
        return emit.subview(whole, [own, *[0] * len(shape)], [1, *shape], drop=[0])

    def store(self, value: ir.Value, order: Sequence[int] = ()) -> None:
        """Through a view in that order, after the warpgroup's earlier reads and before its later.

        A repeat of the latest store is left out, so they must come in the order of the text.
        """
        store = value, order, ir.InsertionPoint.current.block
        if store != self._latest_store:
            view = self.view()
            view = view if list(order) == sorted(order) else emit.transpose(view, order)
            fence_store(mosaic_gpu.vector_store(value, view), self.allocator.kernel)
        self._latest_store = store


class Tiles:
    """It only plans."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._tiles: dict[Hashable, Tile] = {}

    def get(
        self, shape: Sequence[int], element: ir.Type, user: ir.Operation, key: Hashable = None
    ) -> Tile:
        """Users with the same `key` take turns with one tile."""
        allocator = self._allocator
        runners = groups_that_run(allocator.kernel, user, WARPGROUP_THREADS) or [0]
        type_ = emit.smem_type([max(runners) - min(runners) + 1, *shape], element)
        if (key := (key, type_, min(runners))) not in self._tiles:
            block = allocator.reserve(size_in_bytes(type_))
            self._tiles[key] = Tile(allocator, type_, block, allocator.new_alias_id())
        return self._tiles[key]

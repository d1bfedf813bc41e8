"""Marks where the kernel uses its cells, and gives the marks in the shape of its control flow."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence

from jaxlib.mlir import ir

from mosaic_passes.ir.ops import attribute_value
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.retarget.from_tcgen05.cells import Cell

_HOLDER, _NUMBER = "builtin.unrealized_conversion_cast", "mosaic_opt.mark"


@dataclasses.dataclass(eq=False)
class Mark:
    # It holds the place, and is erased in the end.
    op: ir.Operation


@dataclasses.dataclass(eq=False)
class Read(Mark):
    cell: Cell


@dataclasses.dataclass(eq=False)
class Write(Mark):
    cell: Cell


@dataclasses.dataclass(eq=False)
class Start(Mark):
    """From here, the MMAs so far are using these. `groups` is how many it has committed."""

    used: Sequence[Hashable]
    groups: int


@dataclasses.dataclass(eq=False)
class Wait(Mark):
    """Until no MMA is using any of these, or with None, until none runs."""

    needed: Sequence[Hashable] | None


@dataclasses.dataclass(eq=False)
class Nest(Mark):
    """A loop or a branch of the kernel, with the marks in each of its regions."""

    regions: list[list[Mark]]


class Marks:
    def __init__(self) -> None:
        self._marks: list[Mark] = []

    def read(self, cell: Cell) -> ir.Value:
        self._marks.append(Read(op := self._holder(results=[cell.type]), cell))
        return op.result

    def write(self, cell: Cell, value: ir.Value) -> None:
        self._marks.append(Write(self._holder([value]), cell))

    def start(self, used: Iterable[Hashable], groups: int) -> None:
        self._marks.append(Start(self._holder(), list(used), groups))

    def wait(self, needed: Iterable[Hashable] | None = None) -> None:
        self._marks.append(Wait(self._holder(), None if needed is None else list(needed)))

    def within(self, block: ir.Block) -> list[Mark]:
        found: list[Mark] = []
        for op in (each.operation for each in block):
            if (number := attribute_value(op, _NUMBER)) is not None:
                found.append(self._marks[number])
            elif any(inner := [self.within(r.blocks[0]) if r.blocks else [] for r in op.regions]):
                found.append(Nest(op, inner))
        return found

    def _holder(
        self, operands: Sequence[ir.Value] = (), results: Sequence[ir.Type] = ()
    ) -> ir.Operation:
        number = ir.IntegerAttr.get(emit.integer(32), len(self._marks))
        return ir.Operation.create(_HOLDER, results, operands, {_NUMBER: number})

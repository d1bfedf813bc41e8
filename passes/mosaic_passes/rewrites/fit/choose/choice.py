"""What the search decides: the paddings, the arrangements in SMEM, and the pieces of each MMA."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence

from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.rewrites.fit.axes import Axis, Padding
from mosaic_passes.rewrites.fit.choose.arrangement import Arrangement


@dataclasses.dataclass(frozen=True)
class Fit:
    """One MMA as legal ones: the sizes of its pieces along M, N and K."""

    m: tuple[int, ...]
    n: tuple[int, ...]
    k: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int, int]:
        return sum(self.m), sum(self.n), sum(self.k)

    @property
    def cuts(self) -> tuple[tuple[int, ...], ...]:
        """Those of the accumulator."""
        return self.m, self.n

    @property
    def count(self) -> int:
        return len(self.m) * len(self.n) * len(self.k)


def starts_of(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Each piece's start and size."""
    return list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))


@dataclasses.dataclass(frozen=True)
class Choice:
    paddings: dict[Axis, Padding] = dataclasses.field(default_factory=dict)
    arrangements: dict[Buffer, Arrangement] = dataclasses.field(default_factory=dict)
    # In the order of the MMAs.
    fits: tuple[Fit, ...] = ()
    # By accumulator: its pieces along M and N.
    cuts: dict[Hashable, tuple[tuple[int, ...], ...]] = dataclasses.field(default_factory=dict)

    def __or__(self, later: "Choice") -> "Choice":
        return Choice(
            self.paddings | later.paddings,
            self.arrangements | later.arrangements,
            self.fits + later.fits,
            self.cuts | later.cuts,
        )

    def padding(self, axis: Axis) -> Padding:
        return self.paddings.get(axis) or Padding(axis.size, axis.size)

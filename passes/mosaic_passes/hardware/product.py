"""An MMA as plain data, which is also known for a kernel that never became IR."""

import dataclasses
import re
from typing import Literal

from mosaic_passes.hardware.targets import Target

Space = Literal["smem", "tmem", "registers"]

ACCUMULATOR, LHS, RHS = range(3)
OPERAND_NAMES = ("accumulator", "LHS", "RHS")


@dataclasses.dataclass(frozen=True)
class Matrix:
    shape: tuple[int, ...]
    # As MLIR spells it: f16, f8E4M3FN, i8.
    element: str
    space: Space
    # Whether the first dimension is the contiguous one.
    transposed: bool = False
    # The swizzle that the kernel has pinned.
    swizzle: int | None = None

    @property
    def bits(self) -> int:
        width = re.search(r"\d+", self.element)
        return int(width[0]) if width else 64

    @property
    def row_bytes(self) -> int:
        """The length of the contiguous dimension."""
        return self.shape[0 if self.transposed else 1] * self.bits // 8

    def elements_in(self, size_in_bytes: int) -> int:
        return 8 * size_in_bytes // self.bits


@dataclasses.dataclass(frozen=True)
class Product:
    """M counts one block's rows, N the accumulator's columns, and K the RHS's rows."""

    instruction: str
    accumulator: Matrix
    lhs: Matrix
    rhs: Matrix
    collective: bool = False
    # The LHS's, then the RHS's.
    scales: tuple[Matrix, ...] = ()
    metadata: Matrix | None = None
    # Given with scales, whose forms differ from one target to the next.
    target: Target | None = None

    @property
    def m(self) -> int:
        return self.accumulator.shape[0]

    @property
    def n(self) -> int:
        return self.accumulator.shape[1]

    @property
    def k(self) -> int:
        return self.rhs.shape[0]

    @property
    def sparse(self) -> bool:
        return self.metadata is not None

    @property
    def is_tcgen05(self) -> bool:
        return self.instruction == "tcgen05_mma"

    @property
    def smem_operands(self) -> list[int]:
        return [number for number in (LHS, RHS) if self.operand(number).space == "smem"]

    def operand(self, number: int) -> Matrix:
        return (self.accumulator, self.lhs, self.rhs)[number]

    def is_k_major(self, number: int) -> bool:
        return self.operand(number).transposed == (number == RHS)

    def resized(self, dimension: str, size: int) -> "Product":
        """The same product with another "m", "n" or "k". Scales and metadata stay as they are."""
        m, n, k = {**{"m": self.m, "n": self.n, "k": self.k}, dimension: size}.values()
        return dataclasses.replace(
            self,
            accumulator=dataclasses.replace(self.accumulator, shape=(m, n)),
            lhs=dataclasses.replace(self.lhs, shape=(m, k // (1 + self.sparse))),
            rhs=dataclasses.replace(self.rhs, shape=(k, n // (1 + self.collective))),
        )

    def __str__(self) -> str:
        traits = {"sparse": self.sparse, "block-scaled": self.scales, "collective": self.collective}
        return " ".join([*(trait for trait, has in traits.items() if has), self.instruction])

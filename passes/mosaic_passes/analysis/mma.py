"""One typed view of the dialect's three matrix multiplications."""

import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.analysis.ops import attribute_value, is_smem, operand_group

TCGEN05_MMA = "mosaic_gpu.tcgen05_mma"
WGMMA = "mosaic_gpu.wgmma"
MMA = "mosaic_gpu.mma"

ACCUMULATOR, LHS, RHS = range(3)
OPERAND_NAMES = ("accumulator", "LHS", "RHS")

_A_SCALE_GROUP, _METADATA_GROUP = 4, 6


@dataclasses.dataclass(frozen=True)
class MmaShapes:
    """The shapes alone, which are also known for a kernel that never became IR."""

    instruction: str
    accumulator: tuple[int, ...]
    lhs: tuple[int, ...]
    rhs: tuple[int, ...]
    sparse: bool = False
    collective: bool = False


@dataclasses.dataclass(frozen=True)
class Mma:
    op: ir.Operation

    @classmethod
    def of(cls, op: ir.Operation) -> "Mma | None":
        """None unless `op` multiplies matrices."""
        if op.name not in (TCGEN05_MMA, WGMMA, MMA):
            return None
        types = [operand.type for operand in op.operands][:3]
        is_matrix = [isinstance(t, ir.ShapedType) and t.has_rank and t.rank == 2 for t in types]
        return cls(op) if is_matrix == [True] * 3 else None

    def operand(self, number: int) -> ir.Value:
        return self.op.operands[number]

    @property
    def is_tcgen05(self) -> bool:
        return self.op.name == TCGEN05_MMA

    @property
    def metadata(self) -> ir.Value | None:
        return self._optional(_METADATA_GROUP)

    @property
    def is_scaled(self) -> bool:
        return self._optional(_A_SCALE_GROUP) is not None

    @property
    def smem_operands(self) -> list[int]:
        return [number for number in (LHS, RHS) if is_smem(self.operand(number).type)]

    @property
    def shapes(self) -> MmaShapes:
        accumulator, lhs, rhs = (tuple(self.operand(n).type.shape) for n in range(3))
        return MmaShapes(
            self.op.name.removeprefix("mosaic_gpu."),
            accumulator,
            lhs,
            rhs,
            sparse=self.metadata is not None,
            collective=bool(attribute_value(self.op, "collective")),
        )

    def _optional(self, group: int) -> ir.Value | None:
        numbers = operand_group(self.op, group) if self.is_tcgen05 else ()
        return self.operand(numbers[0]) if numbers else None

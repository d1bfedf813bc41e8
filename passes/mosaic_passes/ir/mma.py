"""One typed view of the dialect's three matrix multiplications."""

import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.hardware.product import LHS, RHS, Matrix, Product
from mosaic_passes.ir.ops import (
    attribute_value,
    is_smem,
    is_transposed,
    operand_group,
    strides_of,
    target_around,
)

TCGEN05_MMA = "mosaic_gpu.tcgen05_mma"
WGMMA = "mosaic_gpu.wgmma"
MMA = "mosaic_gpu.mma"
MMAS = TCGEN05_MMA, WGMMA, MMA

_A_SCALE_GROUP, _B_SCALE_GROUP, _METADATA_GROUP = 4, 5, 6


@dataclasses.dataclass(frozen=True)
class Mma:
    op: ir.Operation

    @classmethod
    def of(cls, op: ir.Operation) -> "Mma | None":
        """None unless `op` multiplies matrices."""
        if op.name not in MMAS:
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
    def scales(self) -> list[ir.Value]:
        scales = map(self._optional, (_A_SCALE_GROUP, _B_SCALE_GROUP))
        return [scale for scale in scales if scale is not None]

    @property
    def smem_operands(self) -> list[int]:
        return [number for number in (LHS, RHS) if is_smem(self.operand(number).type)]

    @property
    def product(self) -> Product:
        accumulator, lhs, rhs = (_matrix(self.operand(number)) for number in range(3))
        return Product(
            self.op.name.removeprefix("mosaic_gpu."),
            accumulator,
            lhs,
            rhs,
            collective=bool(attribute_value(self.op, "collective")),
            scales=tuple(map(_matrix, self.scales)),
            metadata=None if self.metadata is None else _matrix(self.metadata),
            target=target_around(self.op) if self.scales else None,
        )

    def _optional(self, group: int) -> ir.Value | None:
        numbers = operand_group(self.op, group) if self.is_tcgen05 else ()
        return self.operand(numbers[0]) if numbers else None


def _matrix(value: ir.Value) -> Matrix:
    type_ = value.type
    if not (isinstance(type_, ir.ShapedType) and type_.has_rank):
        return Matrix((), str(type_), "registers")
    shape, element = tuple(type_.shape), str(type_.element_type)
    if isinstance(type_, ir.MemRefType) and is_smem(type_):
        # A single column that is turned into a row has the same stride both ways.
        was_column = strides_of(type_)[-2:] == [1, 1] and type_.shape[-1] > 1
        return Matrix(shape, element, "smem", is_transposed(type_) or was_column)
    return Matrix(shape, element, "tmem" if isinstance(type_, ir.MemRefType) else "registers")

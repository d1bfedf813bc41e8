"""Takes a `dot_general` of any rank apart, into products of matrices or into plain arithmetic."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import signs
from mosaic_passes.core.capture_record import BF16_PRODUCTS
from mosaic_passes.ir import dialect, dots, vectors
from mosaic_passes.ir.dots import Dot, Labelled
from mosaic_passes.ir.ops import attribute_value, producer
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.retarget.dots import splits
from mosaic_passes.rewrites.retarget.dots.products import Products, add

# Each matrix of a batch gets code of its own.
_MOST_MATRICES = 16
# For each type of operands, that of their sums.
_SUMS = {
    **dict.fromkeys(("f16", "bf16", "f32", "f8E4M3FN", "f8E5M2"), "f32"),
    **dict.fromkeys(("i8", "i16", "i32"), "i32"),
    "f64": "f64",
}


@dataclasses.dataclass(frozen=True)
class Contraction:
    """The labels of a `vector.contract`, by their roles."""

    dot: Dot
    sizes: dict[int, int]
    batch: list[int]
    rows: list[int]
    columns: list[int]
    summed: list[int]

    @classmethod
    def of(cls, op: ir.Operation) -> "Contraction":
        lhs, rhs, result = (dot := Dot(op)).parts
        elements = [str(part.value.type.element_type) for part in (lhs, rhs)]
        sums = getattr(op.result.type, "element_type", op.result.type)
        if not dot.adds or elements[0] != elements[1] or _SUMS.get(elements[0]) != str(sums):
            raise Declined(f"no MMA adds up products of {' and '.join(elements)} in {sums}")
        if attribute_value(op, BF16_PRODUCTS) not in (None, *splits.BF16_PAIRS):
            raise Declined(f"{BF16_PRODUCTS} is none of {', '.join(map(str, splits.BF16_PAIRS))}")
        found = cls(
            dot,
            lhs.sizes | rhs.sizes,
            batch=[n for n in result.labels if n in lhs.labels and n in rhs.labels],
            rows=[n for n in result.labels if n not in rhs.labels],
            columns=[n for n in result.labels if n not in lhs.labels],
            summed=[n for n in lhs.labels if n not in result.labels],
        )
        if found.needs_mma and (count := found.size(found.batch)) > _MOST_MATRICES:
            raise Declined(
                f"its batch dimensions hold {count} matrices, and at most {_MOST_MATRICES} are "
                "unrolled; map the batch to the grid, or loop over it"
            )
        return found

    def size(self, labels: Sequence[int]) -> int:
        return math.prod(self.shape(labels))

    def shape(self, labels: Sequence[int]) -> list[int]:
        return [self.sizes[label] for label in labels]

    @property
    def needs_mma(self) -> bool:
        return bool(self.rows and self.columns) and self.size(self.summed) > 1

    def as_matrices(self, products: Products) -> str:
        """Replaces the op, and says what there is to say besides the MMAs."""
        op, (lhs, rhs, _) = self.dot.op, self.dot.parts
        left = _arranged(lhs, [*self.batch, *self.rows, *self.summed])
        right = _arranged(rhs, [*self.batch, *self.summed, *self.columns])
        m, n, k = map(self.size, (self.rows, self.columns, self.summed))
        parts = []
        for index in itertools.product(*map(range, self.shape(self.batch))):
            a = _reshaped(_at(left, index), [m, k])
            b = _reshaped(_at(right, index), [k, n])
            product, how = splits.multiply(a, b, op, products)
            shape = [*[1] * bool(index), *self.shape(self.rows), *self.shape(self.columns)]
            parts.append(_reshaped(product, shape))
        labels = [*self.batch, *self.rows, *self.columns]
        whole = _reshaped(dialect.concatenate(parts, 0), self.shape(labels))
        self._replace(Labelled(whole, labels))
        batch = f"its batch is unrolled into {len(parts)} products" * (len(parts) > 1)
        return "; ".join(filter(None, (batch, how)))

    def as_arithmetic(self) -> None:
        """For a product with a vector, or one without a sum. The larger operand stays as it is."""
        op, (lhs, rhs, start) = self.dot.op, self.dot.parts
        element = getattr(op.result.type, "element_type", op.result.type)
        summed = [label for label in self.summed if self.sizes[label] > 1]
        larger = max(lhs, rhs, key=lambda part: len(part.labels))
        labels = list(larger.labels if summed else start.labels)
        a, b = (
            self._spread(Labelled(_widened(part.value, element, is_unsigned), part.labels), labels)
            for part, is_unsigned in zip((lhs, rhs), signs.unsigned_operands(op), strict=True)
        )
        product = (arith.mulf if isinstance(element, ir.FloatType) else arith.muli)(a, b)
        kept = [label for label in labels if label in start.labels]
        dims = [dim for dim, label in enumerate(labels) if label not in kept]
        self._replace(Labelled(_sum(product, dims) if dims else product, kept))

    def _spread(self, part: Labelled, labels: list[int]) -> ir.Value:
        """It loses the other labels, which have one element each."""
        own = [label for label in part.labels if label in labels]
        if not own:
            scalar = vector.extract(part.value, [], [0] * len(part.labels))
            return emit.broadcast(scalar, self.shape(labels)) if labels else scalar
        ordered = [label for label in labels if label in own]
        value = _arranged(Labelled(_reshaped(part.value, self.shape(own)), own), ordered)
        if ordered == labels:
            return value
        type_ = ir.VectorType.get(self.shape(labels), value.type.element_type)
        return mosaic_gpu.broadcast_in_dim(type_, value, list(map(labels.index, ordered)))

    def _replace(self, product: Labelled) -> None:
        start = self.dot.parts[2]
        result = _arranged(product, start.labels)
        emit.replace(self.dot.op, result if _is_zero(start.value) else add(start.value, result))


def _arranged(part: Labelled, labels: Sequence[int]) -> ir.Value:
    return dots.transpose(part.value, [part.labels.index(label) for label in labels])


def _at(value: ir.Value, index: Sequence[int]) -> ir.Value:
    return vector.extract(value, [], list(index)) if index else value


def _reshaped(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    if value.type.shape == list(shape):
        return value
    return vector.shape_cast(ir.VectorType.get(shape, value.type.element_type), value)


def _widened(value: ir.Value, element: ir.Type, is_unsigned: bool) -> ir.Value:
    if value.type.element_type == element:
        return value
    extend = arith.extui if is_unsigned else arith.extsi
    convert = arith.extf if isinstance(element, ir.FloatType) else extend
    return convert(vectors.with_element(value, element), value)


def _sum(value: ir.Value, dims: Sequence[int]) -> ir.Value:
    """It gets its scratch memory once its layout is chosen."""
    element, kind = value.type.element_type, vector.CombiningKind.ADD
    if shape := [size for dim, size in enumerate(value.type.shape) if dim not in dims]:
        zeros = emit.broadcast(emit.splat(element, 0), shape)
        op = vector.MultiDimReductionOp(kind, value, zeros, dims).operation
    else:
        flat = _reshaped(value, [math.prod(value.type.shape)])
        op = vector.ReductionOp(element, kind, flat).operation
    for name in ("offset", "scratch_size"):
        op.attributes[name] = ir.IntegerAttr.get(emit.integer(32), 0)
    return op.result


def _is_zero(value: ir.Value) -> bool:
    op = producer(value)
    if op and op.name == vectors.BROADCAST:
        return _is_zero(op.operands[0])
    number = op.attributes["value"] if op and op.name == vectors.CONSTANT else None
    if isinstance(number, ir.DenseElementsAttr) and number.is_splat:
        number = number.get_splat_value()
    return isinstance(number, ir.FloatAttr | ir.IntegerAttr) and number.value == 0

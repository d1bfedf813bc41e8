"""The products of two matrices that each take one MMA, until their instructions are chosen."""

import dataclasses

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from mosaic_passes.core.capture_record import ROUNDS_PRODUCT
from mosaic_passes.ir import dots, vectors
from mosaic_passes.ir.ops import owner, precedes, producer, uses
from mosaic_passes.rewrites.common import emit

_ADDITIONS = ("arith.addf", "arith.addi")
_LHS, _RHS, _START = range(3)


@dataclasses.dataclass(eq=False)
class Product:
    """A `vector.contract` of M x K by K x N."""

    op: ir.Operation
    unsigned: tuple[bool, bool]
    starts_at_zero: bool

    @property
    def lhs(self) -> ir.Value:
        return self.op.operands[_LHS]

    @property
    def rhs(self) -> ir.Value:
        return self.op.operands[_RHS]

    @property
    def start(self) -> ir.Value:
        return self.op.operands[_START]

    def absorb_addition(self) -> bool:
        """Makes `acc + x @ y` one op, if `acc` is there by the time of the product.

        Returns whether that has saved a rounding to 16 bits, as it may in XLA.
        """
        value, casts = self.op.result, list[ir.Operation]()
        rounding = _only_user(value)
        widening = (
            rounding and ROUNDS_PRODUCT in rounding.attributes and _only_user(rounding.result)
        )
        if rounding and widening and widening.name == "arith.extf":
            value, casts = widening.result, [widening, rounding]
        addition = _only_user(value)
        if not (self.starts_at_zero and addition and addition.name in _ADDITIONS):
            return False
        [other] = (operand for operand in addition.operands if operand != value)
        is_there = not producer(other) or precedes(owner(other), self.op)
        if not is_there or addition.block != self.op.block or other.type != self.start.type:
            return False
        self.op.operands[_START], self.starts_at_zero = other, False
        emit.replace(addition, self.op.result)
        for cast in casts:
            cast.erase()
        return bool(casts)


def _only_user(value: ir.Value) -> ir.Operation | None:
    users = uses(value)
    return users[0][0] if len(users) == 1 else None


class Products(list[Product]):
    def emit(
        self,
        lhs: ir.Value,
        rhs: ir.Value,
        start: ir.Value | None = None,
        unsigned: tuple[bool, bool] = (False, False),
    ) -> ir.Value:
        element = lhs.type.element_type
        if not isinstance(element, ir.F64Type):
            element = ir.F32Type.get() if isinstance(element, ir.FloatType) else emit.integer(32)
        shape = lhs.type.shape[0], rhs.type.shape[1]
        given = emit.broadcast(emit.splat(element, 0), shape) if start is None else start
        op = dots.contract(given, lhs, rhs, batch=([], []), summed=([1], [0]))
        self.append(Product(op, unsigned, start is None))
        return op.result


def add(first: ir.Value, second: ir.Value) -> ir.Value:
    element = first.type.element_type if vectors.is_vector(first) else first.type
    return (arith.addf if isinstance(element, ir.FloatType) else arith.addi)(first, second)

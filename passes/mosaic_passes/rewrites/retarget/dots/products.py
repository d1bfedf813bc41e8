"""The products of two matrices that each take one MMA, until their instructions are chosen."""

import dataclasses

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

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

    def absorb_addition(self) -> None:
        """Makes `acc + x @ y` one op, if `acc` is there by the time of the product."""
        users = uses(self.op.result)
        if not self.starts_at_zero or len(users) != 1 or users[0][0].name not in _ADDITIONS:
            return
        [(addition, number)] = users
        other = addition.operands[1 - number]
        is_there = not producer(other) or precedes(owner(other), self.op)
        if is_there and addition.block == self.op.block:
            self.op.operands[_START], self.starts_at_zero = other, False
            emit.replace(addition, self.op.result)

    @property
    def is_rounded_and_added(self) -> bool:
        """As `acc + x @ y` is, if the operands have 16 bits."""
        users = [user for user, _ in uses(self.op.result)]
        if not self.starts_at_zero or [user.name for user in users] != ["arith.truncf"]:
            return False
        after = [user for user, _ in uses(users[0].result) if user.name == "arith.extf"]
        return any(user.name in _ADDITIONS for op in after for user, _ in uses(op.result))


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

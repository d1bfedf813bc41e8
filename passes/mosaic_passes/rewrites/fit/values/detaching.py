"""Lets a value have one padding in memory, and another in the ops on it.

A load or a store ties its value to the operand of an MMA. Where the two cannot be padded alike, the
value gets a reshape that changes nothing, and that goes to the boundary:

    accumulator, padded in two halves --load--> boundary --store--> LHS, padded at its end
"""

import collections
import contextlib
from collections.abc import Iterator

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import owner, position
from mosaic_passes.ir.vectors import LOADS, STORES, is_fill, is_vector
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.fit.values.boundary import STANDS_FOR
from mosaic_passes.rules.layout.wording import pallas_name


def candidates(mmas: list[Mma], kernel: Kernel) -> list[list[ir.Operation]]:
    """The loads and stores to try: each statement's, and then all.

    Stores come first, since an operand has narrower elements than an accumulator.
    """
    values = (mma.operand(number) for mma in mmas for number in range(3))
    buffers = dict.fromkeys(kernel.buffer(value) for value in values if not is_vector(value))
    ops = [access.op for buffer in buffers for access in buffer.accesses]
    stores = [op for op in ops if op.name in STORES and not is_fill(op.operands[0])]
    transfers = [*stores, *(op for op in ops if op.name in LOADS)]
    statements = collections.defaultdict(list)
    for op in transfers:
        statements[op.name, position(op)].append(op)
    # A lone MMA is rarely at odds with itself, so one try will do.
    singly = list(statements.values()) if mmas[1:] and len(statements) > 1 else []
    return [*singly, transfers] if transfers else []


@contextlib.contextmanager
def detached(transfers: list[ir.Operation], kernel: Kernel) -> Iterator[set[ir.Operation]]:
    """Gives the new ops, for the boundary. They are taken out again if the body declines."""
    reshapes = list(map(_detach, transfers))
    kernel.refresh()
    try:
        yield set(reshapes)
    except Declined:
        for op in reshapes:
            emit.replace(op, op.operands[0])
        kernel.refresh()
        raise


def _detach(transfer: ir.Operation) -> ir.Operation:
    def reshaped(value: ir.Value) -> ir.Value:
        return vector.shape_cast(value.type, value)

    if transfer.name in LOADS:
        value = emit.wrap_uses(transfer.results[0], reshaped)
    else:
        with ir.InsertionPoint(transfer), transfer.location:
            value = transfer.operands[0] = reshaped(transfer.operands[0])
    owner(value).attributes[STANDS_FOR] = ir.StringAttr.get(pallas_name(transfer))
    return owner(value)

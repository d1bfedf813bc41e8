"""What the scalar integer ops and the queries about a launch compute."""

import operator
from collections.abc import Callable, Sequence

from jaxlib.mlir import ir

from mosaic_passes.ir.ops import integer_attribute

SHUFFLE, THREAD_ID = "nvvm.shfl.sync", "gpu.thread_id"
BLOCK_IDS = ("gpu.block_id", "gpu.cluster_id", "gpu.cluster_block_id")


def _toward_zero(x: int, y: int) -> int:
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


_SIGNED: dict[str, Callable[..., int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.maxsi": max,
    "arith.minsi": min,
    "arith.divsi": _toward_zero,
    "arith.floordivsi": operator.floordiv,
    "arith.remsi": lambda x, y: x - y * _toward_zero(x, y),
    "arith.shli": lambda x, y: x << y % 64,
    "arith.shrsi": lambda x, y: x >> y % 64,
    **dict.fromkeys(("arith.index_cast", "arith.extsi", "arith.trunci"), int),
    "mosaic_gpu.assume_multiple": int,
}
_UNSIGNED: dict[str, Callable[..., int]] = {
    "arith.maxui": max,
    "arith.minui": min,
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
    "arith.shrui": operator.rshift,
    **dict.fromkeys(("arith.index_castui", "arith.extui"), int),
}
# By the number of a `cmpi` predicate. The last four are unsigned.
_COMPARISONS = (operator.eq, operator.ne, *(operator.lt, operator.le, operator.gt, operator.ge) * 2)
OPS = frozenset((*_SIGNED, *_UNSIGNED, "arith.cmpi"))


def is_integer(value: ir.Value) -> bool:
    return isinstance(value.type, ir.IntegerType | ir.IndexType)


def width_of(value: ir.Value) -> int:
    return getattr(value.type, "width", 64)


def wrapped(number: int, width: int) -> int:
    half = 1 << width - 1
    return (number + half) % (2 * half) - half


def function_of(op: ir.Operation, name: str) -> Callable[..., int]:
    """What one of `OPS` computes, before that is cut to its width. It may divide by zero."""
    number = integer_attribute(op, "predicate") if name == "arith.cmpi" else None
    function = _SIGNED.get(name) or _UNSIGNED[name] if number is None else _COMPARISONS[number]
    if name not in _UNSIGNED and (number is None or number in range(2, 6)):
        return function
    modulus = 1 << width_of(op.operands[0])
    return lambda *operands: function(*[each % modulus for each in operands])


def unwrapped_result(op: ir.Operation, name: str, operands: Sequence[int]) -> int | None:
    """None for a division by zero."""
    try:
        return int(function_of(op, name)(*operands))
    except ZeroDivisionError:
        return None


def block_query(name: str, block: int, cluster: int) -> int:
    """One of `BLOCK_IDS`, from the block's index and the cluster's size along its axis."""
    return (block, *divmod(block, cluster))[BLOCK_IDS.index(name)]


def size_query(name: str, grid: int, threads: int, cluster: int) -> int | None:
    """From the launch's sizes along its axis. None for any other op."""
    return {
        "gpu.block_dim": threads,
        "gpu.grid_dim": grid,
        "gpu.cluster_dim": grid // cluster,
        "gpu.cluster_dim_blocks": cluster,
    }.get(name)

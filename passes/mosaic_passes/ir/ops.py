"""Small questions about ops, values and types."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Diagnostic, Position, from_mlir_error, position_of
from mosaic_passes.hardware.targets import Target, module_target

INLINE_PTX = "llvm.inline_asm"
LOOPS = ("scf.for", "scf.while")
BRANCHES = ("scf.if", "scf.index_switch")


def walk(root: ir.Operation) -> list[ir.Operation]:
    """`root` and every op inside it, in program order."""
    ops, advance = [], ir.WalkResult.ADVANCE

    def visit(op: ir.Operation) -> ir.WalkResult:
        ops.append(op)
        return advance

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return ops


def ancestors(op: ir.Operation) -> Iterator[ir.Operation]:
    """`op`, then the ops around it, outwards."""
    outer: ir.Operation | None = op
    while outer is not None:
        yield outer
        outer = outer.parent


def enclosing(op: ir.Operation, *names: str) -> ir.Operation | None:
    _, *around = ancestors(op)
    return next((outer for outer in around if outer.name in names), None)


def precedes(first: ir.Operation, second: ir.Operation) -> bool:
    """Whether `first` stands before `second` in the program's text."""
    paths = (reversed(list(ancestors(op))) for op in (first, second))
    for left, right in zip(*paths, strict=False):
        if left == right:
            continue
        if left.block == right.block:
            return left.is_before_in_block(right)
        blocks = [block for region in left.parent.regions for block in region]
        return blocks.index(left.block) < blocks.index(right.block)
    return False


def runs_with(op: ir.Operation, other: ir.Operation) -> bool:
    """Whether `op` is in a block around `other`, and so runs whenever that does."""
    return any(outer.parent is not None and outer.block == op.block for outer in ancestors(other))


def _compare(first: ir.Operation, second: ir.Operation) -> int:
    return precedes(second, first) - precedes(first, second)


# A key that sorts ops as they stand in the program's text.
in_order = functools.cmp_to_key(_compare)


def producer(value: ir.Value) -> ir.Operation | None:
    """The op whose result `value` is; None for a block argument."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def owner(value: ir.Value) -> ir.Operation:
    """The op whose result `value` is, or in whose body it is an argument."""
    holder = value.owner
    return (holder.owner if isinstance(holder, ir.Block) else holder).operation


def uses(value: ir.Value) -> list[tuple[ir.Operation, int]]:
    """Each op that takes `value`, with the operand's number."""
    return [(use.owner.operation, use.operand_number) for use in value.uses]


def outside_warp_map(value: ir.Value) -> ir.Value:
    """The value that an argument of a `warp_map` body stands for; otherwise `value`."""
    while producer(value) is None and owner(value).name == "mosaic_gpu.warp_map":
        value = owner(value).operands[ir.BlockArgument(value).arg_number]
    return value


def constant_value(value: ir.Value) -> int | None:
    op = producer(value)
    if op is None or op.name != "arith.constant":
        return None
    constant = op.attributes["value"]
    return int(constant.value) if isinstance(constant, ir.IntegerAttr | ir.BoolAttr) else None


def attribute_value(op: ir.Operation, name: str) -> int | None:
    """The value of an optional integer, boolean or enum attribute."""
    return integer_attribute(op, name) if name in op.attributes else None


def integer_attribute(op: ir.Operation, name: str) -> int:
    """The value of an integer, boolean or enum attribute that the op must have."""
    return cast(ir.IntegerAttr, op.attributes[name]).value


def string_attribute(op: ir.Operation, name: str) -> str:
    return ir.StringAttr(op.attributes[name]).value


def ptx_of(instruction: ir.Operation) -> str:
    return string_attribute(instruction, "asm_string")


def array_attribute(op: ir.Operation, name: str) -> list[ir.Attribute]:
    """Empty if the op lacks it."""
    return list(ir.ArrayAttr(op.attributes[name])) if name in op.attributes else []


def integers_attribute(op: ir.Operation, name: str) -> list[int]:
    """The elements of a dense array, or of an array of integers. Empty if the op lacks it."""
    items: Any = op.attributes.get(name) or ()
    return [cast(Any, x).value for x in items] if isinstance(items, ir.ArrayAttr) else list(items)


def operand_group(op: ir.Operation, group: int) -> range:
    """The operand numbers in one group of an op that has optional or variadic operands."""
    sizes = integers_attribute(op, "operandSegmentSizes")
    return range(sum(sizes[:group]), sum(sizes[: group + 1]))


def position(op: ir.Operation) -> Position:
    """Where `op` came from, or else the nearest op around it that knows."""
    positions = (position_of(outer.location) for outer in ancestors(op))
    return next((found for found in positions if found.file), Position())


def target_around(op: ir.Operation) -> Target | None:
    return next(filter(None, map(module_target, ancestors(op))), None)


def native_errors(op: ir.Operation, rule: str) -> list[Diagnostic]:
    """What MLIR's and the dialect's C++ verifiers say about `op`."""
    try:
        op.verify()
    except ir.MLIRError as error:
        return from_mlir_error(error, rule)
    return []


def element_bits(shaped: ir.ShapedType) -> int:
    element = shaped.element_type
    if isinstance(element, ir.FloatTF32Type):
        return 32
    if isinstance(element, ir.IntegerType | ir.FloatType):
        return element.width
    if isinstance(element, ir.IndexType) or "barrier" in str(element):
        return 64
    # The dialect's padded 6-bit types: a group of 16, or one value.
    return 128 if "b6x16" in str(element).lower() else 8


def size_in_bytes(shaped: ir.ShapedType) -> int:
    bits = element_bits(shaped)
    # In memory, a boolean has a byte.
    return -(-math.prod(shaped.shape) * (8 if bits == 1 else bits) // 8)


def is_smem(type_: ir.Type) -> bool:
    return isinstance(type_, ir.MemRefType) and "workgroup" in str(type_.memory_space)


def is_tmem(type_: ir.Type) -> bool:
    return isinstance(type_, ir.MemRefType) and "tmem" in str(type_.memory_space)


def strides_of(memref: ir.MemRefType) -> list[int]:
    return memref.get_strides_and_offset()[0]


def is_transposed(memref: ir.MemRefType) -> bool:
    """Whether the last dimension is not the one that is contiguous in memory."""
    strides = strides_of(memref)
    return len(strides) >= 2 and strides[-2] < strides[-1]


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))

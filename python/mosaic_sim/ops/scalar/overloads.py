"""The families of scalar types, and functions over those that pack several values."""

from collections.abc import Callable

from mosaic_sim.ops.decoding import Op, Step, elementwise
from mosaic_sim.ptx.types import DTYPES, Array

Function = Callable[..., Array]

BITS = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
PACKED_INTEGERS = ("u16x2", "s16x2", "u8x4", "s8x4")
PACKED_FLOATS = ("f16x2", "bf16x2", "f32x2")


def chain(first: Function, *rest: Function) -> Function:
    """Each function gets the result of the one before."""
    if not rest:
        return first
    then = chain(*rest)
    return lambda *sources: then(first(*sources))


def element_of(type_: str) -> str:
    return type_.removesuffix("x2").removesuffix("x4")


def each_element(op: Op, function: Function, type_: str, arity: int) -> Step:
    """`elementwise` for operands of one type. Of a packed type, `function` sees all elements."""
    element, packed = DTYPES[element_of(type_)], DTYPES[type_]

    def unpacking(*sources: Array) -> Array:
        return function(*[source.view(element) for source in sources]).view(packed)

    return elementwise(op, function if element == packed else unpacking, type_, *[type_] * arity)

"""Opcodes that take integers and floats alike, and types that pack two values."""

from collections.abc import Callable

from mosaic_sim.ops.decoding import Decoder, Op, Step, elementwise, instruction
from mosaic_sim.ptx.types import DTYPES, Array

Function = Callable[..., Array]

BITS = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
PACKED_INTEGERS = ("u16x2", "s16x2")
FLOATS = ("f16", "bf16", "f32", "f64")
PACKED_FLOATS = ("f16x2", "bf16x2", "f32x2")

_OVERLOADS: dict[tuple[str, bool], Decoder] = {}


@instruction("add", "sub", "mul", "mad", "div", "abs", "neg", "min", "max")
def _overloaded(op: Op) -> Step:
    takes_floats = any(element_of(modifier) in FLOATS for modifier in op.modifiers)
    return _OVERLOADS[op.name, takes_floats](op)


def overload(*names: str, floats: bool) -> Callable[[Decoder], Decoder]:
    """Like `instruction`, for the integer or the float forms of those opcodes alone."""

    def register(decoder: Decoder) -> Decoder:
        _OVERLOADS.update({(name, floats): decoder for name in names})
        return decoder

    return register


def chain(first: Function, *rest: Function) -> Function:
    """Each function gets the result of the one before."""
    if not rest:
        return first
    then = chain(*rest)
    return lambda *sources: then(first(*sources))


def element_of(type_: str) -> str:
    return type_.removesuffix("x2")


def each_element(op: Op, function: Function, type_: str, arity: int) -> Step:
    """`elementwise` for operands of one type. Of a packed type, `function` sees 256 elements."""
    element, packed = DTYPES[element_of(type_)], DTYPES[type_]

    def unpacking(*sources: Array) -> Array:
        return function(*[source.view(element) for source in sources]).view(packed)

    return elementwise(op, function if element == packed else unpacking, type_, *[type_] * arity)

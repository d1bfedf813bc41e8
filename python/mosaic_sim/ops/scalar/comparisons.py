"""Comparisons, and selections by their results."""

import numpy as np

from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.decoding import Op, Step, elementwise, instruction
from mosaic_sim.ops.operands import Reader, items_of, reader, writer
from mosaic_sim.ops.scalar.logic import BITWISE
from mosaic_sim.ops.scalar.overloads import BITS, INTEGERS, Function, element_of
from mosaic_sim.ops.scalar.rounding import flusher
from mosaic_sim.ptx.types import DTYPES, FLOATS, Array, bits_of, container

_SCALARS = (*BITS, *INTEGERS, *FLOATS)
_PAIRS = ("f16x2", "bf16x2")
_RELATIONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED_RELATIONS: dict[str, Function] = {
    **_RELATIONS,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT_RELATIONS: dict[str, Function] = {
    **_RELATIONS,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_PROPERTIES: dict[str, Function] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: ~np.isnan(a),
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ~_is_subnormal(a),
    "subnormal": lambda a: _is_subnormal(a),
}


@instruction("setp")
def _set_predicate(op: Op) -> Step:
    type_ = op.choice(*_SCALARS, *_PAIRS)
    if len(items_of(op.operands[0])) == 1 and type_ not in _PAIRS:
        relation, name = _relation(op, type_), op.option(*BITWISE)
        if not name:
            return elementwise(op, relation, "pred", type_, type_)
        join = BITWISE[name]
        return elementwise(
            op, lambda a, b, c: join(relation(a, b), c), "pred", *[type_] * 2, "pred"
        )
    compare, (combine, other) = _comparison(op, type_), _combination(op)
    first, second = (writer(item, "pred") for item in items_of(op.operands[0]))

    def step(t: Threads) -> None:
        holds = compare(t)
        p, q = (holds[0::2].copy(), holds[1::2].copy()) if type_ in _PAIRS else (holds, ~holds)
        if other:
            p, q = combine(p, other(t)), combine(q, other(t))
        first(t, p)
        second(t, q)

    return step


@instruction("set")
def _set(op: Op) -> Step:
    result, type_ = op.choice(*_SCALARS, *_PAIRS), op.choice(*_SCALARS, *_PAIRS)
    compare, (combine, other) = _comparison(op, type_), _combination(op)
    write, count = writer(op.operands[0], result), 2 if type_ in _PAIRS else 1
    bits = container(bits_of(result) // count)
    if element_of(result) in FLOATS:
        true = np.ones((), DTYPES[element_of(result)]).view(bits)
    else:
        true = np.array(np.iinfo(bits).max, bits)

    def step(t: Threads) -> None:
        holds = combine(compare(t), other(t).repeat(count)) if other else compare(t)
        write(t, (holds * true).view(DTYPES[result]))

    return step


def _comparison(op: Op, type_: str) -> Reader:
    """Compares the first two sources. For a packed type, it gives two results a thread."""
    relation = _relation(op, type_)
    a, b = (reader(operand, type_) for operand in op.operands[1:3])
    return lambda t: relation(a(t), b(t))


def _relation(op: Op, type_: str) -> Function:
    element = element_of(type_)
    integer_relations = _RELATIONS if element.startswith("s") else _UNSIGNED_RELATIONS
    relations = _FLOAT_RELATIONS if element in FLOATS else integer_relations
    relation, dtype = relations[op.choice(*relations)], DTYPES[element]
    if element in FLOATS and op.flag("ftz"):
        flush = flusher(element)
        return lambda a, b: relation(flush(a.view(dtype)), flush(b.view(dtype)))
    if type_ in _PAIRS:
        return lambda a, b: relation(a.view(dtype), b.view(dtype))
    return relation


def _combination(op: Op) -> tuple[Function, Reader | None]:
    """The Boolean operator and its predicate, if the instruction has them."""
    name = op.option(*BITWISE)
    return BITWISE[name or "and"], reader(op.operands[3], "pred") if name else None


@instruction("testp")
def _test_property(op: Op) -> Step:
    return elementwise(op, _PROPERTIES[op.choice(*_PROPERTIES)], "pred", op.choice("f32", "f64"))


def _is_subnormal(a: Array) -> Array:
    return (a != 0) & (np.abs(a) < np.finfo(a.dtype).smallest_normal)


@instruction("selp")
def _select(op: Op) -> Step:
    type_ = op.choice(*_SCALARS)
    return elementwise(op, _pick, type_, type_, type_, "pred")


@instruction("slct")
def _select_by_sign(op: Op) -> Step:
    type_, sign_type = op.choice(*_SCALARS), op.choice("s32", "f32")
    flush: Function = flusher("f32") if sign_type == "f32" and op.flag("ftz") else lambda c: c
    return elementwise(
        op, lambda a, b, c: _pick(a, b, flush(c) >= 0), type_, type_, type_, sign_type
    )


def _pick(a: Array, b: Array, takes_a: Array) -> Array:
    return np.where(takes_a, a, b)

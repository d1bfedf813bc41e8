"""Bitwise logic, shifts and byte permutations."""

import numpy as np

from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.decoding import Op, Step, elementwise, instruction
from mosaic_sim.ops.operands import constant, reader, value_and_flag_writers
from mosaic_sim.ops.scalar.overloads import BITS, INTEGERS, Function, each_element
from mosaic_sim.ptx.syntax import Immediate
from mosaic_sim.ptx.types import DTYPES, Array, bits_of

BITWISE: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum, **BITWISE}

# Each mode of `prmt` as four selectors of the generic form, by the low two bits of `c`.
_PERMUTATION_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@instruction(*BITWISE, "not")
def _bitwise(op: Op) -> Step:
    function = BITWISE.get(op.name, np.invert)
    return each_element(op, function, op.choice("pred", *BITS), function.nin)


@instruction("cnot")
def _logical_not(op: Op) -> Step:
    return each_element(op, lambda a: (a == 0).astype(a.dtype), op.choice(*BITS), 1)


@instruction("lop3")
def _look_up(op: Op) -> Step:
    type_, combine = op.choice("b32"), op.option("and", "or")
    destination, a, b, c, table, *rest = op.operands
    sources = [reader(operand, type_) for operand in (a, b, c)]
    function = _truth_table(constant(table))
    write, write_flag = value_and_flag_writers(destination)
    other = reader(rest[0], "pred") if combine else None

    def step(t: Threads) -> None:
        result = function(*[read(t) for read in sources])
        write(t, result)
        if combine and other:
            write_flag(t, BITWISE[combine](result != 0, other(t)))

    return step


def _truth_table(table: int) -> Function:
    rows = [row for row in range(8) if table >> row & 1]

    def look_up(a: Array, b: Array, c: Array) -> Array:
        by_a, by_b, by_c = (~a, a), (~b, b), (~c, c)
        result = np.zeros_like(a)
        for row in rows:
            result |= by_a[row >> 2] & by_b[row >> 1 & 1] & by_c[row & 1]
        return result

    return look_up


@instruction("shl", "shr")
def _shift(op: Op) -> Step:
    # Like PTX, NumPy shifts everything out for an amount of the width or more.
    shift = np.left_shift if op.name == "shl" else np.right_shift
    type_ = op.choice(*BITS, *INTEGERS)
    dtype, bits = DTYPES[type_], bits_of(type_)
    if isinstance(op.operands[2], Immediate) and 0 <= constant(op.operands[2]) <= bits:
        return elementwise(op, shift, type_, type_, type_, variant="within the width")
    return elementwise(
        op, lambda a, b: shift(a, np.minimum(b, bits).astype(dtype)), type_, type_, "u32"
    )


@instruction("shf")
def _funnel_shift(op: Op) -> Step:
    is_left, limit = op.choice("l", "r") == "l", clamp_or_wrap(op)

    def shift(low: Array, high: Array, amount: Array) -> Array:
        right = 32 - limit(amount) if is_left else limit(amount)
        return high << 32 - right | low >> right

    return each_element(op, shift, op.choice("b32"), 3)


def clamp_or_wrap(op: Op) -> Function:
    """Brings a count of bits within a word, as the instruction's mode says."""
    if op.choice("clamp", "wrap") == "clamp":
        return lambda count: np.minimum(count, 32)
    return lambda count: count & 31


@instruction("prmt")
def _permute(op: Op) -> Step:
    type_, mode = op.choice("b32"), op.option(*_PERMUTATION_MODES)
    if mode:
        selectors = np.array(_PERMUTATION_MODES[mode])
        return each_element(op, lambda a, b, c: _permutation(a, b, selectors[c & 3]), type_, 3)
    if isinstance(op.operands[3], Immediate):
        selector = constant(op.operands[3]) & 0xFFFF
        permute = _fixed_permutation(selector)
        return elementwise(op, lambda a, b, _: permute(a, b), *[type_] * 4, variant=selector)
    return each_element(op, _permutation, type_, 3)


def _permutation(a: Array, b: Array, selectors: Array) -> Array:
    nibbles, sign_shifts = _nibbles_and_sign_shifts(selectors[:, None])
    chosen = np.take_along_axis(_bytes_of_both(a, b), nibbles, axis=1)
    return (chosen >> sign_shifts).view(a.dtype).ravel()


def _fixed_permutation(selector: int) -> Function:
    nibbles, sign_shifts = _nibbles_and_sign_shifts(np.array(selector))
    return lambda a, b: (_bytes_of_both(a, b).take(nibbles, 1) >> sign_shifts).view(a.dtype).ravel()


def _nibbles_and_sign_shifts(selectors: Array) -> tuple[Array, Array]:
    nibbles = selectors >> np.arange(0, 16, 4)
    return nibbles & 7, np.where(nibbles & 8, 7, 0).astype(np.int8)


def _bytes_of_both(a: Array, b: Array) -> Array:
    """A row of eight for each thread."""
    both = np.empty((len(a), 2), a.dtype)
    both[:, 0], both[:, 1] = a, b
    return both.view(np.int8)

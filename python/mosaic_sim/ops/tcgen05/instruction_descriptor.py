"""The instruction descriptor of `tcgen05.mma`, and the shapes and types that the ISA allows."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from mosaic_sim.ops.tcgen05.shared_operands import WITH_LONG_K, field
from mosaic_sim.ptx.errors import UndefinedBehavior, Unsupported


class Kind(NamedTuple):
    # The room that an element of A or B takes.
    bits: int
    # Both by their code in the descriptor. A block-scaled kind has no code for D.
    operand_types: dict[int, str]
    result_types: dict[int, str]
    # The bits of the descriptor that must be 0.
    reserved: int

    @property
    def is_scaled(self) -> bool:
        return not self.result_types


def _bits(*positions: int) -> int:
    return sum(1 << position for position in positions)


_SMALL_FLOATS = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_RESERVED_IN_FLOATS = _bits(3, 6, 23, 29)
_RESERVED_IN_SCALED = _bits(0, 1, 3, 6, 24, 25, 26)
_FOUR_BITS = Kind(4, {1: "e2m1"}, {}, _RESERVED_IN_SCALED | _bits(12, 15, 16))
# What sm_107 gives a meaning. The ISA is older, so this follows the descriptors that JAX builds.
_FREED_IN_SCALED = _bits(26)
_FREED_IN_FOUR_BITS = _bits(12, 24, 26)
_SCALE_TYPES = {0: "ue4m3", 1: "ue8m0", 2: "ue5m3"}
KINDS = {
    "tf32": Kind(32, {2: "tf32"}, {1: "f32"}, _RESERVED_IN_FLOATS),
    "f16": Kind(16, {0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}, _RESERVED_IN_FLOATS),
    "f8f6f4": Kind(8, _SMALL_FLOATS, {0: "f16", 1: "f32"}, _RESERVED_IN_FLOATS),
    "i8": Kind(8, {0: "u8", 1: "s8"}, {2: "s32"}, _bits(6, 13, 14, 23, 29)),
    "mxf8f6f4": Kind(8, _SMALL_FLOATS, {}, _RESERVED_IN_SCALED | _bits(31)),
    "mxf4": _FOUR_BITS,
    "mxf4nvf4": _FOUR_BITS,
}
# By qualifier: the scales in a row of A or B, at the kind's usual K.
SCALE_COUNTS: dict[str, dict[str | None, int]] = {
    "mxf8f6f4": {None: 1, "scale_vec::1X": 1, "block32": 1},
    "mxf4": {None: 2, "scale_vec::2X": 2, "block32": 2},
    "mxf4nvf4": {"scale_vec::2X": 2, "block32": 2, "scale_vec::4X": 4, "block16": 4},
}
_ROW_BITS, _LONG_K, _MAX_N = 256, 96, 256


class Form(NamedTuple):
    """What the opcode says."""

    kind: str
    blocks: int
    is_sparse: bool
    # A value of SCALE_COUNTS, or 0.
    scale_count: int
    target: str


class Factor(NamedTuple):
    """A or B."""

    name: str
    type: str
    is_negated: bool
    is_k_major: bool
    # The byte of a cell at which its scales start.
    scale_id: int


class Mma(NamedTuple):
    # M and N are those of all the blocks together. K counts the zeros of a sparse A.
    m: int
    n: int
    k: int
    bits: int
    a: Factor
    b: Factor
    result_type: str
    saturates: bool
    selector: int
    scale_type: str
    scale_count: int
    # Whether each row of A has its scales in its own lane, and in no other.
    has_scales_by_lane: bool = False
    # Whether a sparse A of 4 bits keeps two of four elements, and not two of four pairs.
    has_fine_sparsity: bool = False

    @property
    def is_long(self) -> bool:
        return self.k == _LONG_K


@functools.lru_cache(maxsize=1024)
def decode_descriptor(descriptor: int, form: Form) -> Mma:
    try:
        mma = _decode(descriptor, form)
        _check_types(mma, form)
        _check_shape(mma, form)
    except UndefinedBehavior as error:
        raise UndefinedBehavior(
            f"{error.message}, in the instruction descriptor {descriptor:#010x} of a "
            f"{'sparse' if form.is_sparse else 'dense'} kind::{form.kind} MMA "
            f"with cta_group::{form.blocks}"
        ) from None
    return mma


def _require(what: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise UndefinedBehavior(f"{what} must be {' or '.join(map(str, choices))}, but is {value}")


def _decode(descriptor: int, form: Form) -> Mma:
    kind, bits = KINDS[form.kind], functools.partial(field, descriptor)
    is_newer = kind.is_scaled and form.target.startswith("sm_107")
    freed = (_FREED_IN_FOUR_BITS if kind.bits == 4 else _FREED_IN_SCALED) * is_newer
    if stray := descriptor & kind.reserved & ~freed:
        raise UndefinedBehavior(f"bit {stray.bit_length() - 1} must be 0")
    _require("the sparsity bit", bits(2), [int(form.is_sparse)])

    def type_of(name: str, code: int, types: dict[int, str]) -> str:
        _require(f"the code of {name}'s type", code, types)
        return types[code]

    def factor(name: str, type_at: int, negation_at: int, order_at: int, scale_at: int) -> Factor:
        width = 2 if (kind.bits, name) == (4, "B") else 3
        type_ = type_of(name, bits(type_at, width), kind.operand_types)
        scale_id = bits(scale_at, 2) if kind.is_scaled else 0
        return Factor(name, type_, bool(bits(negation_at)), not bits(order_at), scale_id)

    is_long = kind.is_scaled and bits(31)
    return Mma(
        m=bits(27, 2) << 7 if kind.is_scaled else bits(24, 5) << 4,
        n=bits(17, 6) << 3,
        k=_LONG_K if is_long else _ROW_BITS // kind.bits * (1 + form.is_sparse),
        bits=kind.bits,
        a=factor("A", 7, 13, 15, 29),
        b=factor("B", 10, 14, 16, 4),
        result_type="f32" if kind.is_scaled else type_of("D", bits(4, 2), kind.result_types),
        saturates=bool(bits(3)),
        selector=bits(0, 2) if form.is_sparse else 0,
        scale_type=type_of("the scales", bits(23, 2) if kind.is_scaled else 0, _SCALE_TYPES),
        scale_count=form.scale_count * 3 // 2 if is_long else form.scale_count,
        has_scales_by_lane=is_newer and bool(bits(26)),
        has_fine_sparsity=is_newer and kind.bits == 4 and bool(bits(12)),
    )


def _check_types(mma: Mma, form: Form) -> None:
    if "bf16" in (mma.a.type, mma.b.type):
        _require("the type of D for bf16 operands", mma.result_type, ["f32"])
        if mma.a.type != mma.b.type:
            raise Unsupported("the simulator does not model an MMA of f16 with bf16")
    if mma.bits <= 8:
        _require("the sparsity selector", mma.selector, [0])
    if form.scale_count:
        takes_any = form.kind == "mxf4nvf4" and form.target.startswith("sm_107")
        if form.scale_count < 4 and not takes_any:
            _require("the type of the scales", mma.scale_type, ["ue8m0"])
        step = {1: 1, 2: 2, 3: 1, 4: 4, 6: 2}[mma.scale_count]
        for factor in (mma.a, mma.b):
            _require(f"the scale factor ID of {factor.name}", factor.scale_id, range(0, 4, step))


def _check_shape(mma: Mma, form: Form) -> None:
    if mma.is_long and (form.is_sparse or form.target not in WITH_LONG_K):
        raise UndefinedBehavior(f"K can be {_LONG_K} only in a dense MMA on sm_103a or sm_107a")
    is_full_only = form.scale_count and (form.blocks == 1 or form.is_sparse or mma.is_long)
    _require("M", mma.m, [form.blocks * rows for rows in ((128,) if is_full_only else (64, 128))])
    is_coarse = form.kind == "i8" and (form.blocks == 2 or mma.n > 32)
    is_coarse |= mma.bits == 8 and not mma.b.is_k_major
    step = form.blocks * (16 if is_coarse else 8)
    if mma.n not in range(step, _MAX_N + 1, step):
        raise UndefinedBehavior(f"N must be a multiple of {step} up to {_MAX_N}, but is {mma.n}")

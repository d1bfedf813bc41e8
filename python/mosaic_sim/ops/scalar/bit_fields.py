"""Counting, finding, extracting and inserting bits."""

import numpy as np

from mosaic_sim.ops.decoding import Op, Step, elementwise, instruction
from mosaic_sim.ops.scalar.logic import clamp_or_wrap
from mosaic_sim.ops.scalar.overloads import each_element
from mosaic_sim.ptx.types import DTYPES, Array, bits_of, container

_WORDS = ("u32", "s32", "u64", "s64")


@instruction("popc")
def _count_ones(op: Op) -> Step:
    return elementwise(op, _ones, "u32", op.choice("b32", "b64"))


@instruction("clz")
def _count_leading_zeros(op: Op) -> Step:
    type_ = op.choice("b32", "b64")
    return elementwise(op, lambda a: bits_of(type_) - _bit_length(a), "u32", type_)


@instruction("bfind")
def _find_top_bit(op: Op) -> Step:
    as_shift, type_ = op.flag("shiftamt"), op.choice(*_WORDS)
    bits = bits_of(type_)

    def find(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where((length > 0) & as_shift, bits - length, length - 1)

    return elementwise(op, find, "u32", type_)


@instruction("fns")
def _find_nth_one(op: Op) -> Step:
    def find(mask: Array, base: Array, offset: Array) -> Array:
        places, base, offset = np.arange(32), base[:, None], offset[:, None].astype(np.int64)
        searched = (np.sign(places - base) == np.sign(offset)) | (places == base)
        ones = searched & (mask[:, None] >> places & 1 == 1)
        ranks = np.where(offset < 0, ones[:, ::-1].cumsum(axis=1)[:, ::-1], ones.cumsum(axis=1))
        found = ones & (ranks == np.maximum(abs(offset), 1))
        return np.where(found.any(axis=1), found.argmax(axis=1), -1).astype(np.int32)

    return elementwise(op, find, op.choice("b32"), "b32", "u32", "s32")


def _ones(a: Array) -> Array:
    return np.bitwise_count(a).astype(np.uint32)


def _bit_length(a: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return _ones(a)


@instruction("brev")
def _reverse_bits(op: Op) -> Step:
    def reverse(a: Array) -> Array:
        bits = np.unpackbits(a.byteswap().view(np.uint8), bitorder="big")
        return np.packbits(bits, bitorder="little").view(a.dtype)

    return each_element(op, reverse, op.choice("b32", "b64"), 1)


@instruction("bfe")
def _extract_field(op: Op) -> Step:
    type_ = op.choice(*_WORDS)
    dtype = DTYPES[type_]

    def extract(a: Array, position: Array, length: Array) -> Array:
        return _extend(a >> (position & 0xFF).astype(dtype), length & 0xFF)

    return elementwise(op, extract, type_, type_, "u32", "u32")


@instruction("szext")
def _sign_or_zero_extend(op: Op) -> Step:
    limit, type_ = clamp_or_wrap(op), op.choice("u32", "s32")
    return elementwise(op, lambda a, length: _extend(a, limit(length)), type_, type_, "u32")


def _extend(a: Array, length: Array) -> Array:
    """Keeps `length` low bits, and fills the rest as the signedness of `a` says."""
    bits = 8 * a.itemsize
    unused = (bits - np.minimum(length, bits)).astype(a.dtype)
    return a << unused >> unused


@instruction("bfi")
def _insert_field(op: Op) -> Step:
    type_ = op.choice("b32", "b64")

    def insert(field: Array, into: Array, position: Array, length: Array) -> Array:
        position = position & 0xFF
        mask = _field_mask(bits_of(type_), position, length & 0xFF)
        return into & ~mask | field << position & mask

    return elementwise(op, insert, type_, type_, type_, "u32", "u32")


@instruction("bmsk")
def _make_mask(op: Op) -> Step:
    limit = clamp_or_wrap(op)
    return each_element(op, lambda a, b: _field_mask(32, limit(a), limit(b)), op.choice("b32"), 2)


def _field_mask(bits: int, position: Array, length: Array) -> Array:
    return (np.ones(len(length), container(bits)) << length) - 1 << position

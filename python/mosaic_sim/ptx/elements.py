"""The element types of matrices, from their bit patterns to numbers."""

import functools

import ml_dtypes
import numpy as np

from mosaic_sim.ptx.types import Array, container

BITS = {
    **dict.fromkeys(("f32", "tf32", "s32"), 32),
    **dict.fromkeys(("f16", "bf16"), 16),
    **dict.fromkeys(("e4m3", "e5m2", "ue8m0", "ue4m3", "ue5m3", "s8", "u8"), 8),
    **dict.fromkeys(("e2m3", "e3m2"), 6),
    **dict.fromkeys(("e2m1", "s4", "u4"), 4),
}
DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "ue4m3": ml_dtypes.float8_e4m3fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "s8": np.int8,
    "u8": np.uint8,
    "s4": ml_dtypes.int4,
    "u4": ml_dtypes.uint4,
}
# The bits of an element in each format whose chunks have padding.
PADDED_BITS = {"b6x16_p32": 6, "b4x16_p64": 4}
# By the bits of an element that has a byte to itself: how far up in the byte it lies.
CONTAINER_SHIFTS = {4: 2, 6: 0}
# TMA, the swizzles and the tensor cores move this many bytes as one.
CHUNK = 16
_MANY = 2048
_F16_EXPONENT = np.uint16(0x7C00)
# The sign and the other 15 bits, once its fraction begins where that of f32 does.
_F16_IN_F32 = np.uint32(0x8FFF_E000).view(np.int32)
_F16_TO_F32_BIAS = np.float32(2.0 ** (127 - 15))
_TF32_BITS = np.uint32(0xFFFF_E000)


def unpack(data: Array, bits: int) -> Array:
    """Splits the bytes along the last axis into codes of 1, 2, 4, 8, 16 or 32 bits, low first."""
    if bits >= 8:
        return np.ascontiguousarray(data).view(container(bits))
    codes = data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return codes.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def unpad(data: Array, bits: int) -> Array:
    """One code in each byte, from chunks of 16 bytes that hold 16 codes and then padding."""
    used = data.reshape(-1, CHUNK)[:, : CHUNK * bits // 8]
    digits = unpack(used, 1).reshape(*data.shape, bits)
    return np.packbits(digits, axis=-1, bitorder="little")[..., 0]


def from_containers(codes: Array, bits: int) -> Array:
    return codes >> CONTAINER_SHIFTS[bits] & (1 << bits) - 1


def values_of(codes: Array, type_: str) -> Array:
    """As float32, which holds every one of them exactly. The tensor cores truncate tf32."""
    if type_ == "tf32":
        return (codes & _TF32_BITS).view(np.float32)
    if codes.ndim == 2 and codes.strides[0] < codes.strides[1]:
        return values_of(codes.T, type_).T  # A transposed matrix stays so, for BLAS.
    if type_ == "bf16":
        return np.left_shift(codes, 16, dtype=np.uint32).view(np.float32)
    if type_ == "f16" and codes.size >= _MANY and (codes & _F16_EXPONENT).max() < _F16_EXPONENT:
        return _finite_halves(codes)
    return _table(type_).take(codes, mode="wrap")  # None is out of range, and this is the fastest.


def _finite_halves(codes: Array) -> Array:
    """Twice as fast as the table, which does not stay in the processor's cache."""
    bits = codes.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= _F16_IN_F32
    values = bits.view(np.float32)
    values *= _F16_TO_F32_BIAS
    return values


@functools.cache
def _table(type_: str) -> Array:
    codes = np.arange(1 << BITS[type_], dtype=f"uint{max(BITS[type_], 8)}")
    if type_ == "ue5m3":  # Not every release of ml_dtypes has it.
        exponents, fractions = np.divmod(codes.astype(int), 8)
        sizes = np.ldexp(fractions + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 18)
        return np.where(codes == 255, np.nan, sizes).astype(np.float32)
    values = codes.view(DTYPES[type_]).astype(np.float32)
    return np.abs(values) if type_ == "ue4m3" else values

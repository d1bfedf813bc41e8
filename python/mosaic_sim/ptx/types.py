"""PTX's types, as NumPy holds them in a register."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

_INTEGERS = {
    f"{letter}{bits}": f"{kind}{bits}"
    for letter, kind in (("b", "uint"), ("u", "uint"), ("s", "int"))
    for bits in (8, 16, 32, 64)
}
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
# Types that NumPy has no arithmetic for stay bit patterns.
_CONTAINERS = {
    np.uint8: "e2m1x2",
    np.uint16: "e4m3x2 e5m2x2 e2m3x2 e3m2x2 ue8m0x2 ue5m3x2 s2f6x2 e2m1x4",
    np.uint32: "tf32 f16x2 bf16x2 u16x2 s16x2 u8x4 s8x4 e4m3x4 e5m2x4 e2m3x4 e3m2x4",
    np.uint64: "f32x2",
}
DTYPES: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(bool),
    "b128": np.dtype("V16"),
    **{name: np.dtype(dtype) for name, dtype in (_INTEGERS | FLOATS).items()},
    **{name: np.dtype(dtype) for dtype, names in _CONTAINERS.items() for name in names.split()},
}

# What unwritten memory and registers hold: NaN in every float type that has one, -1 as an
# integer, and illegal as sparse metadata.
POISON = 0xFF


def bits_of(type_: str) -> int:
    return 1 if type_ == "pred" else 8 * DTYPES[type_].itemsize


@functools.cache
def container(bits: int) -> np.dtype[Any]:
    """The untyped dtype of that width."""
    return DTYPES["pred" if bits == 1 else f"b{bits}"]

"""The types in which XLA computes a `dot_general` on a GPU."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_F16, _BF16, _F32, _F64 = map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))
_FP8 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
# Three bf16 parts hold all bits of an f32, so their nine products are exact.
_EXACT = 9
# For each preset: the type of its operands, and the number of bf16 products that it takes.
_PRESETS = {
    **dict.fromkeys(("F16_F16_F16", "F16_F16_F32"), (_F16, 0)),
    **dict.fromkeys(("BF16_BF16_BF16", "BF16_BF16_F32"), (_BF16, 0)),
    "BF16_BF16_F32_X3": (_F32, 3),
    **dict.fromkeys(("BF16_BF16_F32_X6", "TF32_TF32_F32_X3"), (_F32, 6)),
    **dict.fromkeys(("BF16_BF16_F32_X9", "F32_F32_F32"), (_F32, _EXACT)),
    "TF32_TF32_F32": (_F32, 0),
    "F64_F64_F64": (_F64, 0),
}


class Types(NamedTuple):
    # They differ at most in their signs.
    operands: tuple[Any, ...]
    accumulator: Any
    bf16_products: int = 0

    @property
    def has_wide_integers(self) -> bool:
        return not _is_float(self.accumulator) and _bits(self.operands[0]) > 8


def choose(lhs: Any, rhs: Any, result: Any, precision: Any) -> Types:
    """Raises `NotImplementedError` with the reason, like a rule of Pallas."""
    if isinstance(precision, lax.DotAlgorithm):
        raise NotImplementedError("of the algorithms, only a lax.DotAlgorithmPreset is followed")
    if isinstance(precision, lax.DotAlgorithmPreset):
        return _of_preset(lhs, rhs, result, precision.name)
    if not _is_float(result):
        return _of_integers(lhs, rhs, result)
    levels = set(precision if isinstance(precision, tuple) else [precision])
    is_default = levels <= {None, lax.Precision.DEFAULT}
    return _of_floats(lhs, rhs, result, is_default, _EXACT * (lax.Precision.HIGHEST in levels))


def _of_preset(lhs: Any, rhs: Any, result: Any, name: str) -> Types:
    if name == "DEFAULT":
        return choose(lhs, rhs, result, None)
    if name.startswith("ANY_F8") and lhs in _FP8 and rhs in _FP8:
        return _of_floats(lhs, rhs, _F32, name.endswith("FAST_ACCUM"), 0)
    if name not in _PRESETS:
        raise NotImplementedError(f"the algorithm {name} is not followed for {lhs} and {rhs}")
    operand, products = _PRESETS[name]
    return _in_type(operand, (lhs, rhs), products)


def _of_floats(lhs: Any, rhs: Any, result: Any, is_fast: bool, products: int) -> Types:
    if lhs in _FP8 and rhs in _FP8 and result != _F64:
        # Hopper adds up products of 8-bit floats in 13 bits, which only the default allows.
        operand = lhs if lhs == rhs and is_fast else _F16
    elif lhs == rhs and _is_float(lhs) and result != _F64:
        operand = lhs
    elif lhs == rhs and result != _F64:
        operand = _F32
    else:  # JAX casts operands of two types to that of the result.
        operand = result
    return _in_type(operand, (lhs, rhs), products)


def _in_type(operand: Any, given: tuple[Any, Any], products: int) -> Types:
    """Operands that 16 bits hold exactly have the same products there."""
    accumulator = _F64 if operand == _F64 else _F32
    if operand == _F32:
        fitting = (t for t in (_F16, _BF16) if all(_holds(t, each) for each in given))
        operand = next(fitting, _F32)
    if operand not in (*_FP8, _F16, _BF16, _F32, _F64):
        raise NotImplementedError(f"no MMA multiplies {operand}; cast the operands to bfloat16")
    return Types((operand, operand), accumulator, products * (operand == _F32))


def _of_integers(lhs: Any, rhs: Any, result: Any) -> Types:
    """Sums wrap, so it makes no difference when they are narrowed to the result's type."""
    if _is_float(lhs) or _is_float(rhs):
        raise NotImplementedError(f"its operands are floats, and its result is {result}")
    if max(map(_bits, (lhs, rhs, result))) > 32:
        raise NotImplementedError("the tensor cores add up integers in 32 bits, not in 64")
    bits = max(8, _bits(lhs), _bits(rhs))
    kinds = ("u" * jnp.issubdtype(each, np.unsignedinteger) for each in (lhs, rhs))
    return Types(tuple(np.dtype(f"{kind}int{bits}") for kind in kinds), np.dtype(np.int32))


def _holds(wide: Any, narrow: Any) -> bool:
    """Whether every value of `narrow` is one of the float `wide`."""
    own = jnp.finfo(wide)
    if not _is_float(narrow):
        return _bits(narrow) <= own.nmant + 1
    other = jnp.finfo(narrow)
    return bool(other.nmant <= own.nmant and other.nexp <= own.nexp)


def _is_float(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jnp.floating))


def _bits(dtype: Any) -> int:
    return 8 * np.dtype(dtype).itemsize

"""The arithmetic of the tensor cores, on values from `elements.values_of`.

Leading axes, such as one for the warps, pass through every function.
"""

import numpy as np

from mosaic_sim.ops.scalar.integers import saturating
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.types import Array

# M times N times K, in the OpenBLAS that comes with NumPy.
_SHARED_OUT_FROM = 2**19
_NIBBLES = np.arange(16)
_FIRST, _SECOND = _NIBBLES & 3, _NIBBLES >> 2
# Those whose indices ascend, and one more.
_ORDERED_NIBBLES = (_FIRST < _SECOND) | (_NIBBLES == 0b0110)
_TF32_NIBBLES = np.isin(_NIBBLES, (0b0100, 0b1110))


def multiply(
    a: Array, b_transposed: Array, is_integer: bool, selected: Array | None = None
) -> Array:
    """The new M x N product of `a` (M x K) and `b_transposed` (N x K).

    It has the operands' dtype, or int32 if `is_integer`: no sum of 256 products of 8-bit integers
    is rounded in float32. For a sparse A, pass both results of `expand_sparse`.
    """
    if selected is None or np.isfinite(b_transposed).all():
        product = _on_one_thread(a, b_transposed.swapaxes(-1, -2))
    else:  # Zero times NaN is NaN, but the hardware never multiplies by an omitted zero.
        terms = a[..., :, None, :] * b_transposed[..., None, :, :]
        product = terms.sum(axis=-1, where=selected[..., :, None, :])
    return product.astype(np.int32) if is_integer else product


def _on_one_thread(a: Array, b: Array) -> Array:
    """In bands of rows that are too small for BLAS to share out.

    Its threads would gain nothing at this size, and would take the cores of the other workers.
    """
    rows = a.shape[-2]
    while rows % 2 == 0 and rows * b.shape[-2] * b.shape[-1] >= _SHARED_OUT_FROM:
        rows //= 2
    if rows == a.shape[-2] or a.ndim > 2:
        return a @ b
    return (a.reshape(-1, rows, a.shape[1]) @ b).reshape(len(a), -1)


def expand_sparse(stored: Array, nibbles: Array, is_ordered: bool = False) -> tuple[Array, Array]:
    """The dense M x K matrix A, and which of its elements were stored.

    `stored` is M x K/2. `nibbles` has one 4-bit metadata value for each chunk of a row, so its
    width tells the sparsity: K/2 for tf32's 1:2, K/4 for 2:4, and K/8 for 4:8 in pairs.
    With `is_ordered`, only the nibbles that the ISA lists for tcgen05 are legal.
    """
    chunks = nibbles.shape[-1]
    per_chunk = stored.shape[-1] // chunks
    if per_chunk == 1:
        _check_nibbles(nibbles, _TF32_NIBBLES)
        within = _FIRST[nibbles][..., None] // 2
    else:
        _check_nibbles(nibbles, _ORDERED_NIBBLES if is_ordered else _FIRST != _SECOND)
        width = per_chunk // 2
        indices = np.stack([_FIRST, _SECOND], axis=-1).repeat(width, axis=-1)
        within = (indices * width + np.arange(per_chunk) % width)[nibbles]
    positions = np.arange(nibbles.size).reshape(*nibbles.shape, 1) * 2 * per_chunk + within
    shape = (*stored.shape[:-1], 2 * stored.shape[-1])
    dense, selected = np.zeros(shape, stored.dtype), np.zeros(shape, bool)
    dense.put(positions, stored)
    selected.put(positions, True)
    return dense, selected


def accumulate(accumulator: Array, product: Array, saturates: bool = False) -> Array:
    """Their new sum, in the accumulator's dtype. Integers wrap, unless `saturates`."""
    if saturates:
        return saturating(np.add)(accumulator, product)
    return (accumulator + product).astype(accumulator.dtype, copy=False)


def _check_nibbles(nibbles: Array, legal: Array) -> None:
    if (is_legal := legal[nibbles]).all():
        return
    where = tuple(np.argwhere(~is_legal)[0])
    choices = ", ".join(f"{nibble:#06b}" for nibble in _NIBBLES[legal])
    raise UndefinedBehavior(
        f"sparse metadata must be one of {choices}, "
        f"but is {nibbles[where]:#06b} for chunk {where[-1]} of row {where[-2]}"
    )

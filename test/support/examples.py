"""Random inputs, and what NumPy makes of them.

An example is a function from a random generator to a kernel's inputs and its expected result.
Inputs are small integers, so that every product is exact in any order of summation.
"""

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

METADATA_ROWS = 128


def small_integers(rng, shape, dtype, limit=2):
    low = 0 if jnp.issubdtype(dtype, jnp.unsignedinteger) else -limit
    return rng.integers(low, limit + 1, shape).astype(jnp.dtype(dtype))


def like(rng, *arrays):
    return [small_integers(rng, array.shape, array.dtype) for array in arrays]


def wide(array, transposed=False):
    return (array.T if transposed else array).astype(np.float64)


def product(a, b, transpose_a=False, transpose_b=False):
    def example(rng):
        inputs = like(rng, a, b)
        return inputs, wide(inputs[0], transpose_a) @ wide(inputs[1], transpose_b)

    return example


def sparsify(rng, compressed, dtype, first_row=0):
    """Picks where the elements of `compressed` stand. Gives the dense matrix and its metadata.

    The tile's other rows hold zero, which is illegal as metadata.
    """
    m, groups = compressed.shape[0], compressed.shape[1] // 2
    positions = np.sort(rng.random((m, groups, 4)).argsort()[..., :2])
    dense = np.zeros((m, groups, 4))
    np.put_along_axis(dense, positions, compressed.reshape(m, groups, 2), axis=-1)
    tile = np.zeros((METADATA_ROWS, groups, 2), jnp.uint2)
    tile[first_row : first_row + m] = positions.astype(jnp.uint2)
    return dense.reshape(m, -1), plgpu.format_tcgen05_sparse_metadata(tile, jnp.dtype(dtype))


def sparse_product(a, b, transpose_a=False, transpose_b=False, first_row=0):
    def example(rng):
        lhs, rhs = like(rng, a, b)
        dense, metadata = sparsify(rng, wide(lhs, transpose_a), a.dtype, first_row)
        return [lhs, rhs, metadata], dense @ wide(rhs, transpose_b)

    return example


def sparse_halves(a, b):
    """The two halves of A's rows each have a metadata tile, and a result, of their own."""

    def example(rng):
        lhs, rhs = like(rng, a, b)
        halves = [sparsify(rng, h, a.dtype) for h in wide(lhs).reshape(2, -1, a.shape[-1])]
        metadata = np.stack([tile for _, tile in halves])
        return [lhs, rhs, metadata], np.stack([dense @ wide(rhs) for dense, _ in halves])

    return example


def adjusted(example, inputs=lambda *arrays: arrays, result=lambda expected, *arrays: expected):
    def adjusted_example(rng):
        arrays, expected = example(rng)
        return inputs(*arrays), result(expected, *arrays)

    return adjusted_example

"""Operands in shared memory, and their products."""

import numpy as np
import pytest

from mosaic_sim import InvalidAccess, UndefinedBehavior, Unsupported
from mosaic_sim.machine.memory import Memory
from mosaic_sim.ops.mma import smem_matrix
from mosaic_sim.ops.mma.products import accumulate, expand_sparse, multiply
from mosaic_sim.ops.mma.smem_matrix import MatrixLayout

DATA = np.random.default_rng(0).integers(0, 256, 1 << 15, np.uint8)
SHARED = Memory("shared memory", len(DATA))
SHARED.write(0, DATA)


def read_matrix(shared, layout, *shape):
    return smem_matrix.read_matrix(shared, (layout,), *shape)


def offsets(shape, strides):
    """Of one mode of a CuTe layout, whose first index runs fastest."""
    indices = np.unravel_index(np.arange(np.prod(shape)), shape, order="F")
    return np.dot(strides, indices)


def expected(rows, columns, bits, swizzle_bits, start=0, base=4, shift=3, origin=0):
    """The elements of the layout `Swizzle<swizzle_bits, base, shift> o (rows, columns)`."""
    first_bit = 8 * start + bits * (offsets(*rows)[:, None] + offsets(*columns))
    byte = first_bit // 8
    byte ^= (byte - origin) >> shift & (2**swizzle_bits - 1) << base
    digits = np.unpackbits(DATA, bitorder="little")
    return digits[(8 * byte + first_bit % 8)[..., None] + np.arange(bits)] @ 2 ** np.arange(bits)


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
@pytest.mark.parametrize(
    ("swizzle", "k_bytes", "advance"),
    [
        (16, 32, 0),
        (16, 64, 16),
        (32, 32, 0),
        (64, 32, 32),
        (64, 64, 0),
        (128, 32, 96),
        (128, 64, 64),
    ],
)
def test_k_major(bits, swizzle, k_bytes, advance):
    t, lbo, sbo, start = 128 // bits, 256, 2048, 1024 + advance
    rows = (8, 3), (swizzle // 16 * t, 8 * sbo // bits)
    columns = (t, k_bytes // 16), (1, 8 * lbo // bits if swizzle == 16 else t)
    layout = MatrixLayout(start, lbo, sbo, swizzle)
    np.testing.assert_array_equal(
        read_matrix(SHARED, layout, 24, 8 * k_bytes // bits, bits, True),
        expected(rows, columns, bits, swizzle.bit_length() - 5, start),
    )


@pytest.mark.parametrize("bits", [8, 16, 32])
@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
def test_mn_major(bits, swizzle):
    t, chunks, lbo, sbo = 128 // bits, swizzle // 16, 8192, 2048
    outer = (sbo, lbo) if swizzle == 16 else (lbo, sbo)
    rows = (t, chunks, 2), (1, t, 8 * outer[0] // bits)
    columns = (8, 4), (chunks * t, 8 * outer[1] // bits)
    whole = expected(rows, columns, bits, swizzle.bit_length() - 5, 1024)
    for count in (8, len(whole)):
        got = read_matrix(SHARED, MatrixLayout(1024, lbo, sbo, swizzle), count, 32, bits, False)
        np.testing.assert_array_equal(got, whole[:count])


def test_32_byte_atoms():
    np.testing.assert_array_equal(
        read_matrix(SHARED, MatrixLayout(0, 4096, 512, 128, atom=32), 64, 8, 32, False),
        expected(((32, 2), (1, 1024)), ((4, 2), (32, 128)), 32, 2, base=5, shift=2),
    )


@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_a_matrix_that_starts_inside_a_tile_is_swizzled_by_address(swizzle):
    def rows_from(start, count):
        return read_matrix(
            SHARED, MatrixLayout(start, 16, 8 * swizzle, swizzle), count, 16, 16, True
        )

    np.testing.assert_array_equal(rows_from(128, 8), rows_from(0, 16)[128 // swizzle :][:8])


def test_the_base_offset_moves_the_pattern():
    np.testing.assert_array_equal(
        read_matrix(SHARED, MatrixLayout(384, 16, 1024, 128, base_offset=3), 16, 16, 16, True),
        expected(((8, 2), (64, 512)), ((16,), (1,)), 16, 3, start=384, origin=384),
    )


def test_faults():
    with pytest.raises(InvalidAccess, match="outside shared memory"):
        read_matrix(SHARED, MatrixLayout(len(DATA) - 1024, 16, 1024, 128), 16, 16, 16, True)
    with pytest.raises(Unsupported, match="64 bytes are wider than its 32-byte swizzle"):
        read_matrix(SHARED, MatrixLayout(0, 16, 256, 32), 8, 32, 16, True)


def test_integer_products_are_exact():
    a, b = np.random.default_rng(0).integers(250, 256, (2, 8, 256))
    got = multiply(a.astype(np.float32), b.astype(np.float32), True)
    np.testing.assert_array_equal(got, (a @ b.T).astype(np.int32), strict=True)


def test_nan_and_infinity_stay_in_their_row_and_column():
    a, b = np.ones((2, 16, 16), np.float32)
    a[3, 5], b[7, 2] = np.nan, np.inf
    want = np.full((16, 16), 16.0)
    want[:, 7], want[3] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(multiply(a, b, False), want)


def test_integer_sums_wrap_or_saturate():
    limits, step = np.array([2**31 - 1, -(2**31)], np.int32), np.array([1, -1], np.int32)
    np.testing.assert_array_equal(accumulate(limits, step), limits[::-1], strict=True)
    np.testing.assert_array_equal(accumulate(limits, step, True), limits, strict=True)


@pytest.mark.parametrize(
    ("nibbles", "dense"),
    [
        ([0b0100, 0b1110, 0b1110, 0b0100], [1, 0, 0, 2, 0, 3, 4, 0]),
        ([0b1101, 0b0110], [0, 1, 0, 2, 0, 4, 3, 0]),
        ([0b1001], [0, 0, 1, 2, 3, 4, 0, 0]),
    ],
)
def test_sparsity(nibbles, dense):
    got, selected = expand_sparse(np.array([[1, 2, 3, 4]], np.float32), np.array([nibbles]))
    assert got.tolist() == [dense]
    assert selected.tolist() == [[value != 0 for value in dense]]


def test_only_selected_elements_of_b_count():
    a, selected = expand_sparse(np.array([[2, 3], [0, 1]], np.float32), np.array([[4], [14]]))
    b = np.array([[1, 10, np.nan, 100]], np.float32)
    np.testing.assert_array_equal(multiply(a, b, False, selected), [[32], [np.nan]])


@pytest.mark.parametrize(
    ("stored", "nibble", "is_ordered"), [(6, 0b1111, False), (6, 0b0001, True), (3, 0b1000, False)]
)
def test_illegal_metadata(stored, nibble, is_ordered):
    nibbles = np.full((2, 3), 0b0100)
    nibbles[1, 2] = nibble
    with pytest.raises(UndefinedBehavior, match=f"is {nibble:#06b} for chunk 2 of row 1"):
        expand_sparse(np.ones((2, stored), np.float32), nibbles, is_ordered)

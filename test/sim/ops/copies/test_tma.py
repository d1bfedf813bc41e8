"""Tensor copies in PTX, against boxes cut out of NumPy arrays."""

import ml_dtypes
import numpy as np
import pytest

from mosaic_sim import InvalidAccess, TensorMap, UndefinedBehavior, Unsupported
from mosaic_sim.machine.tensor_map import Traversal
from support.snippets import run

SMEM = 8192
POISON = 0xFF
TYPES = {
    "u8": np.uint8,
    "u16": np.uint16,
    "u32": np.uint32,
    "s32": np.int32,
    "u64": np.uint64,
    "s64": np.int64,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
}
# The mbarrier, %r0, follows the data.
SETUP = f"""add.u32 %r0, %smem, {SMEM}; mbarrier.init.shared.b64 [%r0], 1;"""
WAIT = "W: mbarrier.try_wait.parity.shared.b64 %p0, [%r0], 0; @!%p0 bra W;"
DUMP = f"cp.async.bulk.global.shared::cta.bulk_group [%arg1], [%smem], {SMEM};"
FILL = f"""mbarrier.arrive.expect_tx.shared.b64 _, [%r0], {SMEM};
cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%smem], [%arg1], {SMEM}, [%r0];
{WAIT}"""


def numbered(*shape, dtype=np.uint16):
    return (np.arange(np.prod(shape)) % 251 + 1).astype(dtype).reshape(shape)


def map_of(x, box, *options, sizes=None):
    """Shapes are in NumPy's order, here and below."""
    [element] = [name for name, dtype in TYPES.items() if dtype == x.dtype]
    shape = (sizes or x.shape)[::-1]
    return lambda address, _: [
        TensorMap(address, element, shape, x.strides[::-1], box[::-1], *options)
    ]


def braced(numbers):
    return "{" + ", ".join(map(str, numbers[::-1])) + "}"


def load(x, maps, start, size, mode="tile", at=0, rest="", rank=None):
    """All of shared memory, after a copy that must signal `size` bytes."""
    body = f"""{SETUP} mbarrier.arrive.expect_tx.shared.b64 _, [%r0], {size};
    prefetch.tensormap [%map0];
    cp.async.bulk.tensor.{rank or x.ndim}d.shared::cta.global.{mode}.mbarrier::complete_tx::bytes
        [%smem+{at}], [%map0, {braced(start)}], [%r0]{rest};
    {WAIT} {DUMP}"""
    return run(body, x, np.zeros(SMEM, np.uint8), threads=1, maps=maps, smem_bytes=SMEM + 8)[1]


def store(x, maps, start, shared, mode="tile", opcode="cp.async.bulk.tensor", at=0):
    body = f"""{SETUP} {FILL}
    {opcode}.{x.ndim}d.global.shared::cta.{mode}.bulk_group [%map0, {braced(start)}], [%smem+{at}];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    return run(body, x, shared, threads=1, maps=maps, smem_bytes=SMEM + 8)[0]


def cut(x, start, box):
    result = np.zeros(box, x.dtype)
    for index in np.ndindex(box):
        source = tuple(np.add(start, index))
        if all(0 <= i < size for i, size in zip(source, x.shape, strict=True)):
            result[index] = x[source]
    return result


# From the ISA's tables: the chunk that each place in a 128-byte line holds.
PATTERNS = {
    16: ["01234567"],
    32: ["01234567", "10325476"],
    64: ["01234567", "10325476", "23016745", "32107654"],
    128: [
        "01234567",
        "10325476",
        "23016745",
        "32107654",
        "45670123",
        "54761032",
        "67452301",
        "76543210",
    ],
}


def image(data, swizzle=16, at=0):
    """Shared memory that holds `data`."""
    plain = np.full(SMEM, POISON, np.uint8)
    plain[at : at + data.nbytes] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    lines, pattern = plain.reshape(-1, 8, 16), PATTERNS[swizzle]
    return np.concatenate(
        [line[list(map(int, pattern[i % len(pattern)]))] for i, line in enumerate(lines)]
    ).ravel()


BOXES = [
    ((64,), (16,), (24,)),
    ((6, 32), (1, 8), (4, 16)),
    ((3, 6, 32), (1, 2, 16), (2, 3, 16)),
    ((3, 4, 5, 16), (1, 1, 2, 8), (2, 3, 2, 8)),
    ((3, 2, 4, 5, 16), (1, 0, 1, 2, 0), (2, 2, 3, 2, 16)),
    ((20,), (8,), (32,)),
    ((6, 32), (4, 24), (4, 16)),
    ((6, 32), (2**31 - 2, 0), (4, 16)),
    ((6, 32), (0, 64), (4, 16)),
    ((3, 4, 5, 16), (2, 3, 4, 8), (2, 3, 2, 16)),
]
NEGATIVE_BOXES = [((6, 32), (-2, -8), (10, 48)), ((6, 32), (0, -64), (4, 16)), ((8,), (-8,), (16,))]


@pytest.mark.parametrize(("shape", "start", "box"), BOXES + NEGATIVE_BOXES)
def test_a_load_fills_with_zeros_outside_the_tensor(shape, start, box):
    x = numbered(*shape)
    wanted = cut(x, start, box)
    np.testing.assert_array_equal(load(x, map_of(x, box), start, wanted.nbytes), image(wanted))


@pytest.mark.parametrize(("shape", "start", "box"), BOXES)
def test_a_store_is_clipped(shape, start, box):
    x, data = np.zeros(shape, np.uint16), numbered(*box)
    wanted = cut(data, np.negative(start), shape)
    np.testing.assert_array_equal(store(x, map_of(x, box), start, image(data)), wanted)


def test_rows_that_end_within_16_bytes_leave_their_padding_alone():
    x = numbered(4, 32)
    maps = map_of(x, (4, 32), sizes=(4, 19))
    np.testing.assert_array_equal(
        load(x, maps, (0, 0), 256), image(cut(x[:, :19], (0, 0), (4, 32)))
    )
    stored = store(x, maps, (0, 0), image(x + 1))
    np.testing.assert_array_equal(stored, x + (np.arange(32) < 19))


@pytest.mark.parametrize("at", [0, 384])
@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_a_swizzle_follows_the_shared_address(swizzle, at):
    x = np.arange(20 * swizzle // 2, dtype=np.uint16).reshape(20, -1)
    maps, shared = map_of(x, x.shape, swizzle), image(x, swizzle, at)
    np.testing.assert_array_equal(load(x, maps, (0, 0), x.nbytes, at=at), shared)
    np.testing.assert_array_equal(store(np.zeros_like(x), maps, (0, 0), shared, at=at), x)


def test_a_row_narrower_than_the_swizzle_is_padded_to_it():
    x = numbered(16, 32, dtype=np.uint8)
    padded = np.pad(x, ((0, 0), (0, 96)), constant_values=POISON)
    loaded = load(x, map_of(x, x.shape, 128), (0, 0), x.nbytes)
    np.testing.assert_array_equal(loaded, image(padded, 128))


def test_a_cache_hint_changes_nothing():
    x = numbered(64)
    body = f"""{SETUP} mbarrier.arrive.expect_tx.shared.b64 _, [%r0], 128;
    createpolicy.fractional.L2::evict_last.b64 %d0, 0.5;
    cp.async.bulk.prefetch.tensor.1d.L2.global.tile.L2::cache_hint [%map0, {{0}}], %d0;
    cp.async.bulk.prefetch.L2.global [%arg0], 128;
    prefetch.global.L2::evict_last [%arg0];
    cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint
        [%smem], [%map0, {{0}}], [%r0], %d0;
    {WAIT} {DUMP}"""
    maps, out = map_of(x, (64,)), np.zeros(SMEM, np.uint8)
    _, shared = run(body, x, out, threads=1, maps=maps, smem_bytes=SMEM + 8)
    np.testing.assert_array_equal(shared, image(x))


def test_gather4_and_scatter4_move_the_listed_rows():
    x = np.arange(10 * 128, dtype=np.uint16).reshape(10, 128)
    maps, data = map_of(x, (1, 64), 128), x[[7, 2, 0, 5], 64:]
    data[2] = 0
    shared, start = image(data, 128, at=512), (5, 10, 2, 7, 64)
    np.testing.assert_array_equal(load(x, maps, start, 512, "tile::gather4", at=512), shared)
    wanted = np.zeros_like(x)
    wanted[[7, 2, 5], 64:] = x[[7, 2, 5], 64:]
    stored = store(np.zeros_like(x), maps, start, shared, "tile::scatter4", at=512)
    np.testing.assert_array_equal(stored, wanted)


@pytest.mark.parametrize(
    ("shape", "traversals", "start", "offsets"),
    [
        ((3, 9, 16), [(-1, -1, 1)], (0, 3), (2,)),
        ((2, 4, 5, 16), [(-1, -1, 1), (-1, -1, 1)], (0, 1, 2), (0, 2)),
        ((3, 7, 8, 16), [(-2, 0, 3), (0, -1, 2)], (1, 1, 4), (1, 0)),
        ((2, 3, 2, 4, 16), [(0, -1, 1), (-1, 0, 1), (0, 0, 2)], (0, 1, 0, 2), (1, 0, 1)),
    ],
)
def test_im2col_walks_the_filter_over_the_images(shape, traversals, start, offsets):
    x, pixels = numbered(*shape), 40
    axes = [range(lo, n + hi, s) for n, (lo, hi, s) in zip(shape[1:-1], traversals, strict=True)]
    bases = [
        (n, *(axis[i] for axis, i in zip(axes, index, strict=True)))
        for n, *index in np.ndindex(pixels, *map(len, axes))
    ]
    chosen = bases[bases.index(start) :][:pixels]
    box = (1,) * len(start) + (8,)
    wanted = np.stack([cut(x, (*np.add(base, (0, *offsets)), 8), box) for base in chosen])
    maps = map_of(x, (pixels, 8), 16, tuple(Traversal(*t) for t in traversals[::-1]))
    loaded = load(x, maps, (*start, 8), wanted.nbytes, "im2col", rest=f", {braced(offsets)}")
    np.testing.assert_array_equal(loaded, image(wanted))


def test_an_im2col_store_skips_what_is_outside_the_corners():
    x, data = np.zeros((2, 5, 8), np.uint16), numbered(8, 8)
    maps = map_of(x, (8, 8), 16, (Traversal(1, -1),))
    wanted = x.copy()
    wanted[:, 1:4] = data[:6].reshape(2, 3, 8)
    np.testing.assert_array_equal(store(x, maps, (0, 1, 0), image(data), "im2col_no_offs"), wanted)


REDUCTIONS = {
    "add": (np.add, "u32 s32 u64 f32 f16 bf16"),
    "min": (np.minimum, "u32 s32 u64 s64 f16 bf16"),
    "max": (np.maximum, "u32 s32 u64 s64 f16 bf16"),
    "and": (np.bitwise_and, "u32 u64"),
    "or": (np.bitwise_or, "u32 u64"),
    "xor": (np.bitwise_xor, "u32 u64"),
    "inc": (np.vectorize(lambda r, s: 0 if r >= s else r + 1, "I"), "u32"),
    "dec": (np.vectorize(lambda r, s: s if r == 0 or r > s else r - 1, "I"), "u32"),
}


@pytest.mark.parametrize(
    ("operation", "type_"), [(name, t) for name, (_, ts) in REDUCTIONS.items() for t in ts.split()]
)
def test_a_reduction_combines_by_the_maps_type(operation, type_):
    numbers = np.random.default_rng(0).integers(-9, 9, (2, 6, 16))
    x, data = numbers.astype(TYPES[type_])
    wanted = x.copy()
    wanted[2:, :15] = REDUCTIONS[operation][0](x[2:, :15], data[:4, :15])
    maps = map_of(x, x.shape, sizes=(6, 15))
    result = store(x, maps, (2, 0), image(data), operation, "cp.reduce.async.bulk.tensor")
    np.testing.assert_array_equal(result, wanted)


X = numbered(8, 64)
TILED, IM2COL = map_of(X, (4, 16)), map_of(X[None], (4, 16), 16, (Traversal(0, -2),))
ZEROS = np.zeros(SMEM, np.uint8)


@pytest.mark.parametrize(
    ("copy", "message"),
    [
        (lambda: load(X, TILED, (0, 4), 128), "multiple of 16 bytes .* element 4, which is byte 8"),
        (lambda: load(X, TILED, (0, 0), 128, at=64), "aligned to 128 bytes, but has one 64"),
        (lambda: load(X, TILED, (0, -4), 128), "multiple of 16 bytes .* which is byte -8"),
        (lambda: store(X, TILED, (0, 4), ZEROS), "multiple of 16 bytes .* which is byte 8"),
        (lambda: store(X, TILED, (0, 0), ZEROS, at=16), "aligned to 128 bytes, but has one 16"),
        (lambda: load(X, TILED, (0,), 128, rank=1), "a 1-D copy has a 2-D tensor map"),
        (lambda: load(X, TILED, (0,) * 5, 128, "tile::gather4"), "a box of 1 row, not 4"),
        (lambda: load(X[None], IM2COL, (0, 0, 0), 128), "a tiled copy has an im2col tensor map"),
        (
            lambda: load(X[None], IM2COL, (0, 6, 0), 128, "im2col", rest=", {0}"),
            "0 to 5, but is at 6",
        ),
        (lambda: store(X, TILED, (-1, 0), ZEROS), r"negative coordinates, but has \(0, -1\)"),
        (lambda: store(X, TILED, (0, 0), ZEROS, "add", "cp.reduce.async.bulk.tensor"), "has u16"),
    ],
)
def test_undefined_copies_are_reported(copy, message):
    with pytest.raises(UndefinedBehavior, match=message):
        copy()


def test_a_box_must_fit_in_both_memories():
    with pytest.raises(InvalidAccess, match="outside the shared memory"):
        load(X, map_of(X, (8, 64)), (0, 0), 1024, at=SMEM - 128)
    with pytest.raises(InvalidAccess, match="outside array 0"):
        load(X, map_of(X, (4, 16), sizes=(9, 64)), (5, 0), 128)


def test_wide_im2col_is_not_modelled():
    with pytest.raises(Unsupported, match="im2col::w"):
        load(X[None], IM2COL, (0, 0, 0), 128, "im2col::w", rest=", {0, 0}")

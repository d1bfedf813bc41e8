"""Allocating tensor memory, and moving its cells to and from registers."""

import numpy as np
import pytest

from mosaic_sim import Deadlock, InvalidAccess, UndefinedBehavior
from support.snippets import run

POISON = 0xFFFF_FFFF
PAIR = {"grid": (2, 1, 1), "cluster": (2, 1, 1)}
CELLS = np.random.default_rng(0).integers(2**32, size=(128, 32), dtype=np.uint32)
# From CuTe's traits, for .x2: the extent of each digit of a thread's and of a register's index,
# lowest first, with the lanes and columns that one step of it moves.
DIGITS = {
    "32x32b": ([(32, 1, 0)], [(2, 0, 1)]),
    "16x64b": ([(2, 8, 0), (2, 0, 1), (8, 1, 0)], [(2, 0, 2)]),
    "16x128b": ([(4, 0, 1), (8, 1, 0)], [(2, 8, 0), (2, 0, 4)]),
    "16x256b": ([(4, 0, 2), (8, 1, 0)], [(2, 0, 1), (2, 8, 0), (2, 0, 8)]),
    "16x32bx2": ([(16, 1, 0), (2, 0, 0)], [(2, 0, 1)]),
}
SPLIT = 10


def alloc(columns, at=0, group=1):
    return f"tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [%smem+{at}], {columns};"


def dealloc(address, columns, group=1):
    return f"tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 {address}, {columns};"


def registers(count, first=0):
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def load_row(array, count):
    return "".join(f"ld.global.b32 %r{i}, [%own{array}+{4 * i}];" for i in range(count))


def store_row(array, count):
    return "".join(f"st.global.b32 [%own{array}+{4 * i}], %r{i};" for i in range(count))


def with_memory(body, *arrays, **options):
    """`%r201` is the address of 32 columns, and `%r202` that of the warp's own lanes in them."""
    setup = f"""
        setp.lt.u32 %p0, %thread, 32; @%p0 {alloc(32)}
        bar.sync 0; ld.shared.b32 %r201, [%smem];
        and.b32 %r202, %thread, 96; mad.lo.u32 %r202, %r202, 65536, %r201;"""
    return run(setup + body, *arrays, smem_bytes=16, **options)


FILL = f"{load_row(0, 32)} tcgen05.st.sync.aligned.32x32b.x32.b32 [%r202], {registers(32)};"
DUMP = f"tcgen05.ld.sync.aligned.32x32b.x32.b32 {registers(32)}, [%r202]; {store_row(0, 32)}"


def places(shape, is_packed):
    """The offset in the address, and then the lane and column of each thread's registers."""

    def steps(digits):
        total = np.zeros((1, 2), int)
        for extent, *step in digits:
            total = (np.arange(extent)[:, None, None] * step + total).reshape(-1, 2)
        return total

    threads, values = map(steps, DIGITS[shape])
    lane, column = np.tile(threads[:, None] + values, (4, 1, 1)).transpose(2, 0, 1)
    first, thread = 0 if shape == "32x32b" else 16, np.arange(128)[:, None]
    split = SPLIT * (thread % 32 >= 16) if shape == "16x32bx2" else 0
    return first << 16, lane + first + thread // 32 * 32, column * (1 + is_packed) + split


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("shape", DIGITS)
def test_load(shape, is_packed):
    offset, lane, column = places(shape, is_packed)
    count, split = lane.shape[1], f", {SPLIT}" * (shape == "16x32bx2")
    body = f"""{FILL}
        tcgen05.wait::st.sync.aligned;
        tcgen05.ld.sync.aligned.{shape}.x2{".pack::16b" * is_packed}.b32
            {registers(count)}, [%r202+{offset}]{split};
        tcgen05.wait::ld.sync.aligned;
        {store_row(1, count)}"""
    expected = CELLS[lane, column]
    if is_packed:
        expected = expected % 2**16 + CELLS[lane, column + 1] % 2**16 * 2**16
    np.testing.assert_array_equal(with_memory(body, CELLS, np.zeros_like(expected))[1], expected)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("shape", DIGITS)
def test_store_leaves_other_cells_poison(shape, is_packed):
    offset, lane, column = places(shape, is_packed)
    count, split = lane.shape[1], f"{SPLIT}, " * (shape == "16x32bx2")
    body = f"""{load_row(0, count)}
        tcgen05.st.sync.aligned.{shape}.x2{".unpack::16b" * is_packed}.b32
            [%r202+{offset}], {split}{registers(count)};
        {DUMP}"""
    expected, values = np.full_like(CELLS, POISON), CELLS[:, :count]
    if is_packed:
        expected[lane, column + 1], values = np.divmod(values, 2**16)
    expected[lane, column] = values
    np.testing.assert_array_equal(with_memory(body, CELLS)[0], expected)


def test_each_warp_has_its_own_address_and_guard():
    body = f"""{FILL}
        shr.u32 %r40, %thread, 5; setp.ne.u32 %p1, %r40, 1; add.u32 %r40, %r40, %r201;
        @%p1 tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r31}}, [%r40+4];
        @%p1 tcgen05.st.sync.aligned.32x32b.x1.b32 [%r201], {{%r31}};
        {DUMP}"""
    expected = CELLS.copy()
    for warp in (0, 2, 3):
        expected[32 * warp : 32 * warp + 32, 0] = CELLS[32 * warp : 32 * warp + 32, 4 + warp]
    np.testing.assert_array_equal(with_memory(body, CELLS)[0], expected)


@pytest.mark.parametrize(
    ("modifiers", "dtype", "reduce"),
    [
        ("max.u32", "u4", np.maximum.reduce),
        ("min.s32", "i4", np.minimum.reduce),
        ("min.f32", "f4", np.fmin.reduce),
        ("max.NaN.f32", "f4", np.maximum.reduce),
        ("min.abs.NaN.f32", "f4", lambda x: np.minimum.reduce(np.abs(x))),
    ],
)
def test_load_and_reduce(modifiers, dtype, reduce):
    values = np.random.default_rng(1).normal(size=(128, 32)).astype("f4")
    values[::3, 1] = values[5] = np.nan
    values = values.view(dtype)
    body = f"""{FILL}
        tcgen05.ld.red.sync.aligned.32x32b.x4.{modifiers} {registers(4, 1)}, %r0, [%r202];
        {store_row(1, 5)}"""
    _, out = with_memory(body, values, np.zeros((128, 5), dtype), arch="sm_103a")
    np.testing.assert_array_equal(out[:, 1:], values[:, :4])
    np.testing.assert_array_equal(out[:, 0], reduce(values[:, :4].T))


@pytest.mark.parametrize(
    ("setup", "address", "error", "message"),
    [
        ("", "%r202+31", InvalidAccess, "columns 31-32 .* columns 0-31 allocated"),
        ("", f"%r201+{32 << 16}", InvalidAccess, "warp 0 .* lanes 0-31 .* not lane 32"),
        ("", f"%r202+{16 << 16}", InvalidAccess, "multiple of 32, but starts at lane 16"),
        ("", "%thread", UndefinedBehavior, "must be the same in all threads"),
        (f"@%p0 {dealloc('%r201', 32)}", "%r202", InvalidAccess, "nothing"),
        ("setp.eq.u32 %p1, %thread, 3; @%p1 exit;", "%r202", UndefinedBehavior, "whole warps"),
    ],
)
def test_faulty_load(setup, address, error, message):
    with pytest.raises(error, match=message):
        with_memory(f"{setup} tcgen05.ld.sync.aligned.32x32b.x2.b32 {{%r0, %r1}}, [{address}];")


def test_allocations_do_not_overlap():
    body = f"""{alloc(256)} {alloc(128, 4)} {alloc(64, 8)} {alloc(64, 12)}
        ld.shared.v4.b32 {registers(4)}, [%smem]; {store_row(0, 4)}"""
    [out] = run(body, np.zeros((32, 4), "u4"), threads=32, smem_bytes=16)
    spans = [range(first, first + n) for first, n in zip(out[0], (256, 128, 64, 64), strict=True)]
    assert sorted(column for span in spans for column in span) == list(range(512))


def test_an_allocation_waits_for_room_and_gets_poison():
    body = f"""{FILL} bar.sync 0;
        setp.eq.u32 %p1, %r202, {96 << 16}; @!%p0 bra OTHERS;
        {alloc(512)}
        OTHERS: @!%p1 bra DONE;
        {dealloc(0, 32)}
        DONE: bar.sync 0; {DUMP}"""
    assert (with_memory(body, CELLS)[0] == POISON).all()


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (alloc(256) * 3, Deadlock, "256 free columns .* 0-255, 256-511 allocated"),
        (f"mov.b32 %r0, 96; {alloc('%r0')}", UndefinedBehavior, "power of two .* not 96"),
        (alloc(64) + dealloc(0, 32), UndefinedBehavior, "32 columns at the address 0x0 are no"),
        (alloc(32, at=16), InvalidAccess, "outside the shared memory"),
        (alloc(32, group=2), UndefinedBehavior, "has no peer"),
        (
            f"tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; {alloc(32)}",
            UndefinedBehavior,
            "given up its permit",
        ),
    ],
)
def test_faulty_allocation(body, error, message):
    with pytest.raises(error, match=message):
        run(body, threads=32, smem_bytes=16)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (f"@%p0 {alloc(32, group=2)}", Deadlock, r"block \(1, 0, 0\) to execute tcgen05.alloc"),
        (f"selp.b32 %r0, 32, 64, %p0; {alloc('%r0', group=2)}", UndefinedBehavior, "32 and 64"),
        (
            f"{alloc(32, group=2)} @!%p0 exit; {dealloc(0, 32, group=2)}",
            Deadlock,
            "to execute tcgen05.dealloc too",
        ),
    ],
)
def test_a_pair_must_act_together(body, error, message):
    is_even = "mov.u32 %r0, %cluster_ctarank; setp.eq.u32 %p0, %r0, 0;"
    with pytest.raises(error, match=message):
        run(is_even + body, threads=32, smem_bytes=16, **PAIR)

"""ldmatrix, stmatrix and movmatrix."""

import numpy as np
import pytest

from mosaic_sim import InvalidAccess, UndefinedBehavior
from support.snippets import run

# Each thread owns 16 bytes of shared memory, and names those of its mirror image in the warp.
SETUP = """
mad.lo.u32 %r20, %thread, 16, %smem;
xor.b32 %r21, %r20, 496;
ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%own0];
"""
FILL = SETUP + "st.shared.v4.b32 [%r20], {%r0, %r1, %r2, %r3}; bar.sync 0;"
BYTES = np.random.default_rng(0).integers(0, 256, (128, 16), np.uint8)


def registers(count):
    return "{" + ", ".join(f"%r{i}" for i in range(count)) + "}"


def mirrored(rows):
    return rows.reshape(4, 32, 16)[:, ::-1]


def load(form, count, before="", guard="", address="%r21"):
    """The bytes that the threads get, as warps x lanes x registers x 4."""
    body = f"""{FILL} {before}
    {guard} ldmatrix.sync.aligned.{form} {registers(count)}, [{address}];
    st.global.v4.b32 [%own0], {registers(4)};"""
    return run(body, BYTES, smem_bytes=2048)[0].reshape(4, 32, 4, 4)[:, :, :count]


def store(form, count, before="", guard=""):
    """The rows that the threads name, as warps x lanes x 16."""
    body = f"""{SETUP} st.shared.v4.b32 [%r20], {{0, 0, 0, 0}}; bar.sync 0; {before}
    {guard} stmatrix.sync.aligned.{form} [%r21], {registers(count)};
    bar.sync 0;
    ld.shared.v4.b32 {registers(4)}, [%r20];
    st.global.v4.b32 [%own0], {registers(4)};"""
    return mirrored(run(body, BYTES, smem_bytes=2048)[0])


def dealt(matrices):
    """From warps x registers x 8 rows of 16 bytes: four threads share a row."""
    return np.ascontiguousarray(matrices).view(np.uint8).reshape(4, -1, 32, 4).swapaxes(1, 2)


def halves(rows, count, trans):
    matrices = np.ascontiguousarray(rows).view(np.uint16).reshape(4, 4, 8, 8)[:, :count]
    return matrices.swapaxes(2, 3) if trans else matrices


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, trans):
    got = load(f"m8n8.x{count}{trans}.shared.b16", count)
    np.testing.assert_array_equal(got, dealt(halves(mirrored(BYTES), count, trans)))


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_stmatrix(count, trans):
    rows = store(f"m8n8.x{count}{trans}.shared::cta.b16", count)
    given = BYTES.reshape(4, 32, 4, 4)[:, :, :count]
    np.testing.assert_array_equal(dealt(halves(rows, count, trans)), given)
    assert not rows[:, 8 * count :].any()


def transposed_bytes(rows, count):
    matrices = rows.reshape(4, 2, 16, 16)[:, :count]
    return dealt(matrices.swapaxes(2, 3))


@pytest.mark.parametrize("count", [1, 2])
def test_ldmatrix_transposes_bytes(count):
    got = load(f"m16n16.x{count}.trans.shared.b8", 2 * count)
    np.testing.assert_array_equal(got, transposed_bytes(mirrored(BYTES), count))


@pytest.mark.parametrize(("source", "bits"), [("b4x16_p64", 4), ("b6x16_p32", 6)])
def test_ldmatrix_widens_packed_elements(source, bits):
    numbers = [int.from_bytes(row.tobytes(), "little") for row in BYTES]
    wide = [[number >> bits * i & 2**bits - 1 for i in range(16)] for number in numbers]
    rows = mirrored(np.array(wide, np.uint8))
    np.testing.assert_array_equal(load(f"m8n16.x4.shared.b8x16.{source}", 4), dealt(rows))
    got = load(f"m16n16.x2.trans.shared.b8x16.{source}", 4)
    np.testing.assert_array_equal(got, transposed_bytes(rows, 2))


@pytest.mark.parametrize("count", [1, 2, 4])
def test_stmatrix_transposes_bytes_that_lie_like_an_accumulator(count):
    rows = store(f"m16n8.x{count}.trans.shared.b8", count)
    matrices = rows.reshape(4, 4, 8, 16).swapaxes(2, 3)
    for lane, register, i in np.ndindex(32, count, 4):
        element = matrices[:, register, lane // 4 + 8 * (i // 2), lane % 4 * 2 + i % 2]
        np.testing.assert_array_equal(element, BYTES[lane::32, 4 * register + i])


def test_movmatrix():
    body = f"""{SETUP} movmatrix.sync.aligned.m8n8.trans.b16 %r1, %r0;
    st.global.b32 [%own0], %r1;"""
    got = run(body, BYTES)[0][:, :4].copy().view(np.uint16).reshape(4, 8, 8)
    given = BYTES[:, :4].copy().view(np.uint16).reshape(4, 8, 8)
    np.testing.assert_array_equal(got, given.swapaxes(1, 2))


def test_generic_addresses():
    before = "cvt.u64.u32 %d0, %r21; cvta.shared.u64 %d0, %d0;"
    got = load("m8n8.x4.b16", 4, before, address="%d0")
    np.testing.assert_array_equal(got, dealt(mirrored(BYTES)))


def test_unused_addresses_may_be_invalid():
    before = "and.b32 %r22, %thread, 24; setp.ne.u32 %p0, %r22, 0; @%p0 mov.b32 %r21, -1;"
    np.testing.assert_array_equal(
        load("m8n8.x1.shared.b16", 1, before), dealt(mirrored(BYTES))[:, :, :1]
    )


def test_only_some_warps():
    before = "and.b32 %r22, %thread, 32; setp.ne.u32 %p0, %r22, 0; @!%p0 mov.b32 %r21, -1;"
    given = BYTES.reshape(4, 32, 4, 4)
    got = load("m8n8.x4.shared.b16", 4, before, "@%p0")
    np.testing.assert_array_equal(got[1::2], dealt(mirrored(BYTES))[1::2])
    np.testing.assert_array_equal(got[::2], given[::2])
    rows = store("m8n8.x4.shared.b16", 4, before, "@%p0")
    np.testing.assert_array_equal(dealt(rows)[1::2], given[1::2])
    assert not rows[::2].any()


@pytest.mark.parametrize("move", [load, store])
def test_faults(move):
    form = "m8n8.x4.shared.b16"
    with pytest.raises(UndefinedBehavior, match=r"all 32 threads .* only 8 do"):
        move(form, 4, "setp.lt.u32 %p0, %thread, 40;", "@%p0")
    with pytest.raises(InvalidAccess, match="not aligned to 16"):
        move(form, 4, "add.u32 %r21, %smem, 8;")
    with pytest.raises(InvalidAccess, match="outside the shared memory"):
        move(form, 4, "add.u32 %r21, %r21, 16;")


def test_a_generic_address_must_be_in_shared_memory():
    with pytest.raises(InvalidAccess, match="in no block"):
        load("m8n8.x4.b16", 4, address="%own0")

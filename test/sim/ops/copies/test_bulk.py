"""Copies without a tensor map, and the groups that threads wait for."""

import numpy as np
import pytest

from mosaic_sim import InvalidAccess, UndefinedBehavior
from support.snippets import run

SMEM = 4096
X = np.arange(512, dtype=np.uint32).reshape(128, 4)
POISON = 0xFFFF_FFFF
# %r0 is an mbarrier, %r1 each thread's 16 bytes of shared memory, and %p1 names thread 0.
SETUP = f"""add.u32 %r0, %smem, {SMEM}; mad.lo.u32 %r1, %thread, 16, %smem;
setp.eq.u32 %p1, %thread, 0;"""
WAIT = "W: mbarrier.try_wait.parity.shared.b64 %p0, [%r0], 0; @!%p0 bra W;"
ROW = "{%r4, %r5, %r6, %r7}"
FILL = f"""ld.global.v4.u32 {ROW}, [%own0]; st.shared.v4.u32 [%r1], {ROW};
fence.proxy.async; bar.sync 0;"""
DUMP = f"ld.shared.v4.u32 {ROW}, [%r1]; st.global.v4.u32 [%own1], {ROW};"
LOAD = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
STORE = "cp.async.bulk.global.shared::cta.bulk_group"


def result(body, x=X, out=None):
    return run(SETUP + body, x, np.zeros_like(x) if out is None else out, smem_bytes=SMEM + 8)[1]


def barrier(arrivals):
    return f"@%p1 mbarrier.init.shared.b64 [%r0], {arrivals}; bar.sync 0;"


def test_each_thread_issues_its_own_load():
    body = f"""{barrier(128)} mbarrier.arrive.expect_tx.shared.b64 _, [%r0], 16;
    {LOAD} [%r1], [%own0], 16, [%r0]; {WAIT} {DUMP}"""
    np.testing.assert_array_equal(result(body), X)


def test_a_load_has_not_landed_before_the_wait():
    body = f"{barrier(1)} @%p1 {LOAD} [%smem], [%arg0], 2048, [%r0]; bar.sync 0; {DUMP}"
    assert (result(body) == POISON).all()


def test_a_copy_of_no_bytes_may_be_out_of_bounds():
    body = f"mov.u32 %r2, 0; {STORE} [%arg1+65536], [%smem], %r2;"
    assert not result(body).any()


def test_a_store_with_a_byte_mask():
    body = f"{FILL} mov.b16 %h0, 0x8031; @%p1 {STORE}.cp_mask [%arg1], [%smem], 2048, %h0;"
    x = np.random.default_rng(0).integers(1, 256, (128, 16), np.uint8)
    np.testing.assert_array_equal(result(body, x), x * np.isin(np.arange(16), (0, 4, 5, 15)))


@pytest.mark.parametrize(
    ("form", "dtype", "function"),
    [
        ("add.f64", np.float64, np.add),
        ("add.noftz.f16", np.float16, np.add),
        ("min.s64", np.int64, np.minimum),
        ("max.u32", np.uint32, np.maximum),
        ("xor.b64", np.uint64, np.bitwise_xor),
    ],
)
def test_a_bulk_reduction(form, dtype, function):
    shape = 2, 128, 16 // np.dtype(dtype).itemsize
    x, out = np.random.default_rng(0).integers(-99, 99, shape).astype(dtype)
    body = f"""{FILL}
    @%p1 cp.reduce.async.bulk.global.shared::cta.bulk_group.{form} [%arg1], [%smem], 2048;"""
    np.testing.assert_array_equal(result(body, x, out), function(x, out))


@pytest.mark.parametrize(
    ("wait", "intact"), [("wait_group 0", 3), ("wait_group.read 1", 2), ("wait_group 3", 0)]
)
def test_a_wait_protects_the_sources_of_the_older_groups(wait, intact):
    """The fourth copy is in no group."""
    copies = [f"@%p1 {STORE} [%arg1+{i * 512}], [%smem+{i * 512}], 512;" for i in range(4)]
    body = f"""{FILL} {"cp.async.bulk.commit_group;".join(copies)}
    cp.async.bulk.{wait}; bar.sync 0; st.shared.v4.u32 [%r1], {{0, 0, 0, 0}};"""
    np.testing.assert_array_equal(result(body), X * (np.arange(128) < 32 * intact)[:, None])


@pytest.mark.parametrize(("wait", "seen"), [("wait_group", X[0, 1]), ("wait_group.read", 0)])
def test_only_a_full_wait_promises_the_write(wait, seen):
    body = f"""{FILL} @!%p1 ret; {STORE} [%arg1], [%smem], 16;
    cp.async.bulk.commit_group; cp.async.bulk.{wait} 0;
    ld.global.u32 %r2, [%arg1+4]; st.global.u32 [%arg1+16], %r2;"""
    assert result(body)[1, 0] == seen


def test_a_wait_does_not_hold_warps_that_issued_nothing():
    body = f"""{FILL} @%p1 {STORE} [%arg1], [%smem], 2048;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
    st.shared.v4.u32 [%r1], {{0, 0, 0, 0}};"""
    np.testing.assert_array_equal(result(body), X * (np.arange(128) < 32)[:, None])


def test_st_bulk_clears_a_range():
    wanted = X.copy()
    wanted.ravel()[2:12] = 0
    body = f"{FILL} @%p1 st.bulk.weak.shared::cta [%smem+8], 40, 0; bar.sync 0; {DUMP}"
    np.testing.assert_array_equal(result(body), wanted)


@pytest.mark.parametrize(
    ("wait", "words"),
    [("wait_all", 4), ("wait_group 0", 3), ("wait_group 1", 2), ("bulk.wait_group 0", 0)],
)
def test_cp_async_lands_group_by_group(wait, words):
    body = f"""cp.async.ca.shared.global [%r1], [%own0], 8; cp.async.commit_group;
    cp.async.ca.shared.global.L2::128B [%r1+8], [%own0+8], 4; cp.async.commit_group;
    cp.async.ca.shared.global [%r1+12], [%own0+12], 4; cp.async.{wait}; {DUMP}"""
    np.testing.assert_array_equal(result(body), np.where(np.arange(4) < words, X, POISON))


def test_cp_async_reads_only_its_source_size():
    x = np.random.default_rng(0).integers(1, 256, (128, 16), np.uint8)
    body = f"""rem.u32 %r2, %thread, 17; createpolicy.fractional.L2::evict_first.b64 %d0;
    cp.async.cg.shared.global.L2::cache_hint [%r1], [%own0], 16, %r2, %d0;
    cp.async.wait_all; {DUMP}"""
    wanted = x * (np.arange(16) < np.arange(128)[:, None] % 17)
    np.testing.assert_array_equal(result(body, x), wanted)


def test_cp_async_does_not_touch_an_ignored_source():
    body = f"""setp.ge.u32 %p2, %thread, 64;
    cp.async.cg.shared.global [%r1], [%own0+1024], 16, %p2; cp.async.wait_all; {DUMP}"""
    np.testing.assert_array_equal(result(body), np.concatenate([X[64:], 0 * X[64:]]))


@pytest.mark.parametrize(
    ("arrivals", "arrive"),
    [
        (128, "cp.async.mbarrier.arrive.noinc.shared.b64 [%r0];"),
        (1, "cp.async.mbarrier.arrive.shared.b64 [%r0]; @%p1 mbarrier.arrive.shared.b64 _, [%r0];"),
    ],
)
def test_an_mbarrier_can_track_cp_async(arrivals, arrive):
    body = f"{barrier(arrivals)} cp.async.cg.shared.global [%r1], [%own0], 16; {arrive} {WAIT}"
    np.testing.assert_array_equal(result(body + DUMP), X)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (f"{STORE} [%arg1], [%smem], %r2;", UndefinedBehavior, "multiple of 16 bytes, but is 20"),
        (f"{STORE} [%arg1+8], [%smem], 16;", InvalidAccess, "not aligned to 16"),
        (f"{STORE} [%arg1+16], [%smem], 2048;", InvalidAccess, "outside array 1"),
        (f"{LOAD} [%smem], [%arg0], 16, [%r0];", UndefinedBehavior, "not been initialized"),
        ("cp.async.ca.shared.global [%r1], [%own0], 16, %r2;", UndefinedBehavior, "cannot read 20"),
        ("cp.async.ca.shared.global [%r1], [%own0+4], 8;", InvalidAccess, "not aligned to 8"),
        ("cp.async.ca.shared.global [%r1], [%own0+4], 8, 4;", UndefinedBehavior, "aligned to 8"),
    ],
)
def test_faults_are_reported(body, error, message):
    with pytest.raises(error, match=message):
        result("mov.u32 %r2, 20;" + body)

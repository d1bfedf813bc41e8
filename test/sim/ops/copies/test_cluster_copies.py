"""Copies and stores that reach other blocks of a cluster, with one thread in each block."""

import numpy as np
import pytest

from mosaic_sim import TensorMap, UndefinedBehavior
from support.snippets import run

X = np.arange(1, 17, dtype=np.uint32).reshape(4, 4)
TX = "mbarrier::complete_tx::bytes"
TENSOR = f"cp.async.bulk.tensor.1d.shared::cluster.global.{TX}"
REDUCE = f"red.async.relaxed.cluster.shared::cluster.{TX}"
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
ROW = "{%r20, %r21, %r22, %r23}"


def exchange(copy, expected_bytes):
    """Each block's first 16 bytes, which start as 100s, once it has got what it expects.

    `%r0` is the rank, `%r1` the mbarrier, and `%r2` and `%r3` are the next block's data and
    mbarrier. `ROW` and `%smem+16` hold the block's row of `X`. `%p1` names block 0.
    """
    blocks = len(expected_bytes)
    body = f"""mov.u32 %r0, %cluster_ctarank; add.u32 %r1, %smem, 32; setp.eq.u32 %p1, %r0, 0;
    add.u32 %r4, %r0, 1; rem.u32 %r4, %r4, {blocks};
    mapa.shared::cluster.u32 %r2, %smem, %r4; mapa.shared::cluster.u32 %r3, %r1, %r4;
    mad.wide.u32 %d0, %r0, 16, %arg0; ld.global.v4.u32 {ROW}, [%d0];
    st.shared.v4.u32 [%smem], {{100, 100, 100, 100}}; st.shared.v4.u32 [%smem+16], {ROW};
    mad.wide.u32 %d0, %r0, 4, %arg2; ld.global.u32 %r4, [%d0];
    mbarrier.init.shared.b64 [%r1], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%r1], %r4;
    fence.proxy.async; {SYNC} {copy}
    W: mbarrier.try_wait.parity.shared.b64 %p0, [%r1], 0; @!%p0 bra W; {SYNC}
    ld.shared.v4.u32 {ROW}, [%smem];
    mad.wide.u32 %d0, %r0, 16, %arg1; st.global.v4.u32 [%d0], {ROW};"""
    return run(
        body,
        X,
        np.zeros((blocks, 4), np.uint32),
        np.array(expected_bytes, np.uint32),
        maps=lambda x, *_: [TensorMap(x, "u32", (16,), (4,), (4,))],
        threads=1,
        grid=(blocks, 1, 1),
        cluster=(blocks, 1, 1),
        smem_bytes=40,
    )[1]


@pytest.mark.parametrize(
    "copy",
    [
        f"{TENSOR}.multicast::cluster [%smem], [%map0, {{4}}], [%r1], 0b1010;",
        f"""cp.async.bulk.shared::cluster.global.{TX}.multicast::cluster
        [%smem], [%arg0+16], 16, [%r1], 0b1010;""",
    ],
)
def test_a_multicast_reaches_and_signals_the_blocks_of_its_mask(copy):
    out = exchange(f"@%p1 {copy}", [0, 16, 0, 16])
    np.testing.assert_array_equal(out, [[100] * 4, X[1]] * 2)


def test_both_blocks_of_a_pair_can_signal_its_first():
    copy = f"""and.b32 %r4, %r0, 2; mapa.shared::cluster.u32 %r3, %r1, %r4; shl.b32 %r5, %r0, 2;
    cp.async.bulk.tensor.1d.shared::cta.global.{TX}.cta_group::2
    [%smem], [%map0, {{%r5}}], [%r3];"""
    np.testing.assert_array_equal(exchange(copy, [32, 0, 32, 0]), X)


@pytest.mark.parametrize(("barrier", "signals"), [("%r1", [32, 0, 16, 0]), ("%r3", [0, 32, 0, 16])])
def test_a_multicast_to_pairs_signals_blocks_of_the_mbarriers_parity(barrier, signals):
    copy = f"""@%p1 {TENSOR}.multicast::cluster.cta_group::2
    [%smem], [%map0, {{0}}], [{barrier}], 0b1011;"""
    np.testing.assert_array_equal(exchange(copy, signals), [X[0], X[0], [100] * 4, X[0]])


@pytest.mark.parametrize(
    ("copy", "added"),
    [
        (f"shl.b32 %r5, %r0, 2; {TENSOR} [%r2], [%map0, {{%r5}}], [%r3];", 0),
        (f"cp.async.bulk.shared::cluster.shared::cta.{TX} [%r2], [%smem+16], 16, [%r3];", 0),
        (
            f"""cp.reduce.async.bulk.shared::cluster.shared::cta.{TX}.add.u32
            [%r2], [%smem+16], 16, [%r3];""",
            100,
        ),
        (f"st.async.shared::cluster.{TX}.v4.b32 [%r2], {ROW}, [%r3];", 0),
        (
            f"""cvt.u64.u32 %d2, %r2; cvt.u64.u32 %d3, %r3;
            cvta.shared::cluster.u64 %d2, %d2; cvta.shared::cluster.u64 %d3, %d3;
            ld.shared.v2.b64 {{%d4, %d5}}, [%smem+16];
            st.async.{TX}.b64 [%d2], %d4, [%d3]; st.async.{TX}.b64 [%d2+8], %d5, [%d3];""",
            0,
        ),
        (
            "".join(f"{REDUCE}.add.u32 [%r2+{4 * i}], %r2{i}, [%r3];" for i in range(4)),
            100,
        ),
    ],
)
def test_each_block_writes_to_the_next(copy, added):
    np.testing.assert_array_equal(exchange(copy, [16] * 4), np.roll(X, 1, axis=0) + added)


def test_atomics_reach_another_block():
    out = exchange("red.shared::cluster.add.u32 [%r2], %r20;", [0, 0])
    assert out[:, 0].tolist() == [100 + X[1, 0], 100 + X[0, 0]]


def test_asynchronous_writes_to_global_memory_need_no_mbarrier():
    body = """st.async.release.gpu.global.u32 [%own0], %thread;
    red.async.release.gpu.global.add.u32 [%arg1], %thread;"""
    each, total = run(body, np.zeros(128, np.uint32), np.zeros(1, np.uint32))
    assert (each.tolist(), total.item()) == (list(range(128)), sum(range(128)))


@pytest.mark.parametrize(
    ("blocks", "copy", "message"),
    [
        (1, f"st.async.shared::cluster.{TX}.b32 [%r2], %r0, [%r3];", "2 or more blocks, not 1"),
        (2, f"st.async.shared::cluster.{TX}.b32 [%r2], %r0, [%r1];", "cannot signal"),
        (2, f"{TENSOR} [%smem], [%map0, {{0}}], [%r3];", "cannot signal"),
        (4, f"{TENSOR}.cta_group::2 [%r2], [%map0, {{0}}], [%r1];", "cannot signal"),
        (2, f"{TENSOR}.multicast::cluster [%smem], [%map0, {{0}}], [%r1], 5;", "but is 0b101"),
        (
            2,
            f"cp.async.bulk.shared::cluster.shared::cta.{TX} [%smem], [%smem+16], 16, [%r1];",
            "must go to another block's",
        ),
    ],
)
def test_undefined_destinations_are_reported(blocks, copy, message):
    with pytest.raises(UndefinedBehavior, match=message):
        exchange(copy, [16] * blocks)

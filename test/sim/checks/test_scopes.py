"""A plain store into another block, handed over by an mbarrier at each scope."""

import numpy as np
import pytest

from support.snippets import run

SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
CLUSTER_ARRIVAL = "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r3];"
CTA_ARRIVAL = "mbarrier.arrive.shared::cluster.b64 _, [%r3];"
ASYNC_ARRIVAL = """mbarrier.arrive.expect_tx.release.cluster.shared::cluster.b64 _, [%r3], 4;
st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%r2+4], %r0, [%r3];"""
ROUNDS = 3


def wait(scope="", verb="try_wait"):
    return f"""{{ W: mbarrier.{verb}.parity{scope}.shared::cta.b64 %p0, [%smem+8], %r5;
    @!%p0 bra W; }}"""


CTA_WAIT, CLUSTER_WAIT = wait(), wait(".acquire.cluster")


def exchange(arrival, waits, lockstep=True):
    """In each round, warp 0 of each block stores to the other block, where both warps read.

    The barrier that frees the place again has CTA scope, like those of JAX's pipelines.
    """
    one_round = f"""add.u32 %r6, %r6, 10; cvt.u16.u32 %h0, %r6;
    @!%p1 bra SENT; st.shared::cluster.b16 [%r2], %h0; {arrival}
    SENT: {waits}
    ld.shared.u16 %r7, [%smem]; add.u32 %r8, %r8, %r7;
    mbarrier.arrive.shared::cluster.b64 _, [%r3+8];
    FREE: mbarrier.try_wait.parity.shared.b64 %p0, [%smem+16], %r5; @!%p0 bra FREE;
    xor.b32 %r5, %r5, 1;"""
    body = f"""mov.u32 %r0, %cluster_ctarank; xor.b32 %r1, %r0, 1; setp.eq.u32 %p1, %thread, 0;
    mapa.shared::cluster.u32 %r2, %smem, %r1; add.u32 %r3, %r2, 8;
    mov.u32 %r5, 0; mov.u32 %r6, %r0; mov.u32 %r8, 0;
    @%p1 mbarrier.init.shared.b64 [%smem+8], 1; @%p1 mbarrier.init.shared.b64 [%smem+16], 64;
    {SYNC} {f"{{ {one_round} }}" * ROUNDS} {SYNC}
    mad.wide.u32 %d0, %r0, 4, %arg0; @%p1 st.global.u32 [%d0], %r8;"""
    launch = {"grid": (2, 1, 1), "cluster": (2, 1, 1), "smem_bytes": 24}
    [sums] = run(body, np.zeros(2, np.uint32), threads=64, lockstep=lockstep, **launch)
    np.testing.assert_array_equal(sums, [60 + ROUNDS, 60])


def test_a_wait_at_cta_scope_does_not_acquire_a_release_at_cluster_scope(findings):
    exchange(CLUSTER_ARRIVAL, CTA_WAIT)
    assert {finding.rule for finding in findings} == {"race"}
    assert "after a wait at CTA scope" in findings[0].message
    assert "ld.shared" in findings[0].site.text
    assert "st.shared::cluster" in findings[0].notes[0][1].text


@pytest.mark.parametrize("lockstep", [True, False])
@pytest.mark.parametrize(
    ("arrival", "waits"),
    [
        (CLUSTER_ARRIVAL, CLUSTER_WAIT),
        (CLUSTER_ARRIVAL, CTA_WAIT + CLUSTER_WAIT),
        (CLUSTER_ARRIVAL, wait(".acquire.cluster", "test_wait")),
        (CLUSTER_ARRIVAL, f"{CTA_WAIT} @!%p1 bra MEET; {CLUSTER_WAIT} MEET: bar.sync 0;"),
        (CTA_ARRIVAL, CTA_WAIT + SYNC),
        (ASYNC_ARRIVAL, CLUSTER_WAIT),
    ],
    ids=["wait", "second wait", "test_wait", "passed on", "cluster barrier", "complete_tx"],
)
def test_cluster_scope_on_both_sides_hands_a_store_over(findings, arrival, waits, lockstep):
    exchange(arrival, waits, lockstep)
    assert findings == []


@pytest.mark.parametrize(
    ("arrival", "waits"),
    [(CTA_ARRIVAL, CTA_WAIT), (CTA_ARRIVAL, CLUSTER_WAIT), (ASYNC_ARRIVAL, CTA_WAIT)],
    ids=["both at CTA scope", "arrival at CTA scope", "complete_tx"],
)
def test_the_signals_that_jax_sends_get_a_rule_of_their_own(findings, arrival, waits):
    exchange(arrival, waits)
    assert {finding.rule for finding in findings} == {"narrow-scope"}

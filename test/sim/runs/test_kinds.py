"""Only one cluster of each kind goes through the checks, and no finding is lost by that.

In each kernel, all blocks are alike but for the one whose entry in a table says otherwise.
"""

import numpy as np
import pytest

import mosaic_sim
from mosaic_sim.checks.order import Order
from support.snippets import run

BLOCKS, ODD_ONE = 7, 5
# %r1 is 1 in the odd block, and %p1 says so. %d1 is the thread's own word of the output.
PRELUDE = """
mov.u32 %r0, %ctaid.x;
mad.wide.u32 %d0, %r0, 4, %arg0;
ld.global.u32 %r1, [%d0];
setp.eq.u32 %p1, %r1, 1;
mad.lo.u32 %r2, %r0, 128, %thread;
mad.wide.u32 %d1, %r2, 4, %arg1;
mad.lo.u32 %r3, %thread, 4, %smem;
xor.b32 %r4, %thread, 32;
"""
READ_NEIGHBOUR = """
mad.lo.u32 %r5, %r4, 4, %smem;
ld.shared.u32 %r6, [%r5];
st.global.u32 [%d1], %r6;
"""
DIFFERENCES = {
    "a branch": (
        "race",
        f"st.shared.u32 [%r3], %r2; @%p1 bra SKIP; bar.sync 0; SKIP: {READ_NEIGHBOUR}",
    ),
    "a guard that follows from the block's index": (
        "race",
        f"""setp.ne.u32 %p2, %r0, {ODD_ONE}; not.pred %p3, %p2;
        st.shared.u32 [%r3], %r2; @!%p3 bar.sync 0; {READ_NEIGHBOUR}""",
    ),
    "a jump table": (
        "race",
        f"""st.shared.u32 [%r3], %r2;
        TABLE: .branchtargets WAIT, SKIP;
        brx.idx %r1, TABLE;
        WAIT: bar.sync 0;
        SKIP: {READ_NEIGHBOUR}""",
    ),
    "an address in SMEM": (
        "race",
        f"""st.shared.u32 [%r3], %r2; selp.u32 %r4, %r4, %thread, %p1; {READ_NEIGHBOUR}""",
    ),
    "a named barrier": (
        "race",
        f"""shr.u32 %r7, %thread, 5; shr.u32 %r8, %thread, 6; and.b32 %r7, %r7, 1;
        selp.u32 %r7, %r7, %r8, %p1;
        st.shared.u32 [%r3], %r2; bar.sync %r7, 64; {READ_NEIGHBOUR}""",
    ),
    "an mbarrier": (
        "race",
        f"""setp.eq.u32 %p2, %thread, 0;
        @%p2 mbarrier.init.shared.b64 [%smem+1024], 128;
        @%p2 mbarrier.init.shared.b64 [%smem+1032], 128;
        bar.sync 0;
        mbarrier.arrive.shared.b64 _, [%smem+1032];
        st.shared.u32 [%r3], %r2;
        mbarrier.arrive.shared.b64 _, [%smem+1024];
        mad.lo.u32 %r7, %r1, 8, %smem;
        mbarrier.try_wait.parity.shared.b64 %p3, [%r7+1024], 0; {READ_NEIGHBOUR}""",
    ),
    "a value that a store repeats in SMEM": (
        "race",
        """st.shared.u32 [%r3], 0; mad.lo.u32 %r5, %r4, 4, %smem; st.shared.u32 [%r5], %r1;
        st.global.u32 [%d1], 0;""",
    ),
    "a value that a store repeats in GMEM": (
        "race",
        "st.global.u32 [%d1], 0; xor.b64 %d2, %d1, 128; st.global.u32 [%d2], %r1;",
    ),
    "an address in GMEM": (
        "race",
        """mul.wide.u32 %d2, %r1, 128; xor.b64 %d2, %d1, %d2;
        ld.global.u32 %r5, [%d2]; st.global.u32 [%d1], %r5;""",
    ),
    "a read of what nothing has written": (
        "uninitialized-memory",
        """st.shared.u32 [%r3], %r2; mad.lo.u32 %r5, %r1, 512, %r3;
        ld.shared.u32 %r6, [%r5]; st.global.u32 [%d1], %r6;""",
    ),
}


def findings_of(body, odd_one):
    table, checks = (np.arange(BLOCKS) == odd_one).astype(np.uint32), mosaic_sim.Checks()
    body = body.replace(f"%r0, {ODD_ONE};", f"%r0, {odd_one};")
    out, options = np.zeros(BLOCKS * 128, np.uint32), {"checks": checks}
    run(PRELUDE + body, table, out, grid=(BLOCKS, 1, 1), smem_bytes=2048, options=options)
    return checks.findings


@pytest.fixture
def checked(monkeypatch):
    """The clusters that go through the checks."""
    origins, start = [], Order.__init__

    def noting(self, cluster, *rest):
        origins.append(cluster.origin[0])
        start(self, cluster, *rest)

    monkeypatch.setattr(Order, "__init__", noting)
    return origins


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_block_that_differs_is_checked(difference):
    rule, body = DIFFERENCES[difference]
    assert findings_of(body, odd_one=BLOCKS) == []
    findings = findings_of(body, ODD_ONE)
    assert {finding.rule for finding in findings} == {rule}
    assert all(f"block ({ODD_ONE}, 0, 0)" in finding.message for finding in findings)


@pytest.mark.parametrize("difference", ["a branch", "an address in SMEM", "an address in GMEM"])
def test_the_others_are_not(difference, checked):
    findings_of(DIFFERENCES[difference][1], ODD_ONE)
    assert checked == [0, ODD_ONE]


def test_blocks_that_all_differ_are_checked_once_each(checked):
    body = "mad.lo.u32 %r5, %r0, 4, %r3; st.shared.u32 [%r5], %r2; st.global.u32 [%d1], 0;"
    assert findings_of(body, ODD_ONE) == []
    assert checked == list(range(BLOCKS))

"""Clusters that cancel others and do their work, on a GPU that fits a few blocks at once."""

import numpy as np
import pytest

from mosaic_sim import UndefinedBehavior
from support.snippets import run

# Leaves room for one block on each SM.
SMEM = 200 * 1024
SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
SETUP = """add.u32 %r0, %smem, 16; mbarrier.init.shared.b64 [%r0], 1; mov.u32 %r1, 0;
mov.u32 %r2, %cluster_ctarank; setp.eq.u32 %p1, %r2, 0;"""
CANCEL = """clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes\
.multicast::cluster::all.b128 [%smem], [%r0];"""
QUERY = "clusterlaunchcontrol.query_cancel"
REQUEST = f"""mbarrier.arrive.expect_tx.shared.b64 _, [%r0], 16; {SYNC} @%p1 {CANCEL}
W: mbarrier.try_wait.parity.shared.b64 %p0, [%r0], %r1; @!%p0 bra W; xor.b32 %r1, %r1, 1;
ld.shared.b128 %q0, [%smem]; {QUERY}.is_canceled.pred.b128 %p2, %q0;"""
AS_VECTOR = f"{QUERY}.get_first_ctaid.v4.b32.b128 {{%r10, %r11, %r12, _}}, %q0;"
ONE_BY_ONE = "".join(
    f"{QUERY}.get_first_ctaid::{axis}.b32.b128 %r1{i}, %q0;" for i, axis in enumerate("xyz")
)


def work(grid, size, sm_count, query=AS_VECTOR, **options):
    """How often each block's work was done, and how many blocks started."""
    x, y, _ = grid
    body = f"""{SETUP} red.global.add.u32 [%arg1], 1;
    mov.u32 %r10, %ctaid.x; mov.u32 %r11, %ctaid.y; mov.u32 %r12, %ctaid.z;
    L: mad.lo.u32 %r3, %r12, {y}, %r11; mad.lo.u32 %r3, %r3, {x}, %r10;
    mad.wide.u32 %d0, %r3, 4, %arg0; red.global.add.u32 [%d0], 1;
    {REQUEST} @!%p2 ret; {query} add.u32 %r10, %r10, %r2; bra L;"""
    launch = {"grid": grid, "cluster": (size, 1, 1), "sm_count": sm_count, "smem_bytes": SMEM}
    arrays = np.zeros(grid[::-1], np.uint32), np.zeros(1, np.uint32)
    done, started = run(body, *arrays, threads=1, **launch, **options)
    return done, started.item()


@pytest.mark.parametrize("query", [AS_VECTOR, ONE_BY_ONE])
@pytest.mark.parametrize("size", [1, 2])
def test_the_first_wave_does_all_the_work_once(size, query):
    done, started = work((4, 3, 2), size, sm_count=6, query=query)
    assert (done == 1).all()
    assert started == 6


def test_nothing_is_canceled_in_a_grid_that_fits():
    done, started = work((4, 1, 1), 1, sm_count=6)
    assert (done.ravel().tolist(), started) == ([1] * 4, 4)


def test_work_taken_over_does_not_count_towards_the_step_limit():
    done, _ = work((50, 1, 1), 1, sm_count=1, step_limit=100)
    assert (done == 1).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (REQUEST + AS_VECTOR, "failed, so it names no block"),
        (REQUEST + CANCEL, "must not try again"),
        (f"ld.shared.b128 %q0, [%smem]; {QUERY}.is_canceled.pred.b128 %p2, %q0;", "no response"),
        (f"@%p1 ret; {CANCEL}", "which has exited"),
    ],
)
def test_undefined_requests_are_reported(body, message):
    with pytest.raises(UndefinedBehavior, match=message):
        run(SETUP + body, threads=1, grid=(2, 1, 1), cluster=(2, 1, 1), smem_bytes=24)

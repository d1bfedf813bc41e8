"""A grid gives the same in any number of processes, and none of them outlives it."""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
import mosaic_sim
from mosaic_sim.runs import crew
from support.case import array
from support.kernels import shipped
from support.snippets import run

BLOCKS = 40
PRELUDE = """
mov.u32 %r0, %ctaid.x;
mad.lo.u32 %r2, %r0, 128, %thread;
mad.wide.u32 %d1, %r2, 4, %arg0;
mad.lo.u32 %r3, %thread, 4, %smem;
setp.ge.u32 %p1, %r0, 30;
"""
GRIDS = {
    "blocks of their own": "st.global.u32 [%d1], %r2;",
    "a race in late blocks": """
        st.shared.u32 [%r3], %r2; @!%p1 bar.sync 0; ld.shared.u32 %r4, [%smem];
        st.global.u32 [%d1], %r4;""",
    "unwritten memory in late blocks": """
        @!%p1 st.shared.u32 [%r3], %r2; ld.shared.u32 %r4, [%r3]; st.global.u32 [%d1], %r4;""",
    "a fault in late blocks": "st.global.u32 [%d1], %r2; @%p1 st.shared.u32 [%r3+4096], 0;",
    "a hang in late blocks": "st.global.u32 [%d1], %r2; @%p1 bar.sync 1, 256;",
    "late blocks read what early ones write": """
        mov.u32 %r4, %r2; @%p1 ld.global.u32 %r4, [%d1+-1024]; st.global.u32 [%d1], %r4;""",
    "early blocks read what late ones write": """
        mov.u32 %r4, %r2; @!%p1 ld.global.u32 %r4, [%d1+5120]; st.global.u32 [%d1], %r4;""",
    "atomics in late blocks": """
        @!%p1 st.global.u32 [%d1], %r2; @%p1 red.global.add.u32 [%arg0+16000], 1;""",
}


def workers_of(parent):
    """Those that name it in their command line, even if it is gone."""
    found = []
    for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            words = path.read_bytes().split(b"\0")
            if b"mosaic_sim.runs.worker" in words and words[-2] == b"%d" % parent:
                found.append(int(path.parent.name))
    return found


@pytest.fixture
def posted(monkeypatch):
    """Has this process do its first share, and then wait for the others to do some."""
    posted, post, claim = [], crew.Crew._post, crew.Crew._claim

    def noting(self, results):
        posted.extend(results)
        post(self, results)

    def patient(self, most):
        is_own = sys._getframe(1).f_code.co_name == "results"
        return (
            range(0) if is_own and self._claimed and workers_of(os.getpid()) else claim(self, most)
        )

    monkeypatch.setattr(crew, "SECONDS_ALONE", -1)
    monkeypatch.setattr(crew.Crew, "_post", noting)
    monkeypatch.setattr(crew.Crew, "_claim", patient)
    yield posted
    assert workers_of(os.getpid()) == []


def ending(body, workers, **options):
    checks, out = mosaic_sim.Checks(), np.ones(BLOCKS * 128, np.uint32)
    options |= {"checks": checks, "workers": workers}
    try:
        [out] = run(PRELUDE + body, out, grid=(BLOCKS, 1, 1), smem_bytes=512, options=options)
    except mosaic_sim.SimulationError as fault:
        checks.findings.append(fault)
    return out.tolist(), [(finding.rule, str(finding)) for finding in checks.findings]


@pytest.mark.parametrize("grid", GRIDS)
def test_results_and_findings_are_those_of_the_clusters_run_together(grid, posted, monkeypatch):
    alone, shared_out = ending(GRIDS[grid], 1), ending(GRIDS[grid], 3)
    assert posted
    monkeypatch.setattr("mosaic_sim.runs.grid.shares_of", lambda *_: crew.Shares(1, BLOCKS))
    assert alone == shared_out == ending(GRIDS[grid], 1)
    assert bool(alone[1]) == (grid not in ("blocks of their own", "atomics in late blocks"))


@pytest.mark.parametrize("collective", [False, True])
def test_clusters_that_cancel_launches_do_each_tile_once(collective, posted, monkeypatch):
    monkeypatch.setattr("mosaic_sim.runs.shares.resident_clusters", lambda *_: 3)
    case = shipped.blackwell_matmul(shipped.Sizes(512, 1024, 128), collective)
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=each.shape).astype(each.dtype) for each in case.args)
    alone, shared_out = (case.simulate(a, b, workers=workers) for workers in (1, 2))
    assert posted == [1, 2]
    np.testing.assert_array_equal(alone, shared_out)
    np.testing.assert_allclose(alone, np.float32(a) @ np.float32(b), atol=0.05)


def test_subnormal_numbers_are_the_same_on_xlas_threads_as_in_a_worker(posted):
    def body(x, out):
        block = lax.axis_index("block")
        out[block] = x[block] * 0.5

    x = np.full((4, 1 << 12), 2.0**-130, np.float32)
    halve = plgpu.kernel(body, out_type=array(x.shape, x.dtype), grid=(4,), grid_names=("block",))
    work = np.ones((512, 512), np.float32)  # So that XLA does not run it on the caller's thread.
    out, _ = mosaic_opt.simulate(lambda x, w: (halve(x), w @ w), x, work, workers=2)
    assert posted
    np.testing.assert_array_equal(jax.device_get(out).view(np.uint32), (x / 2).view(np.uint32))


def test_a_worker_that_is_killed_gives_an_error(posted):
    def kill(finished, _):
        for pid in workers_of(os.getpid()) if finished > 1 else ():
            os.kill(pid, signal.SIGKILL)

    slow = "mov.u32 %r4, 0; L: add.u32 %r4, %r4, 1; setp.lt.u32 %p2, %r4, 20000; @%p2 bra L;"
    _, [(rule, message)] = ending(slow, 2, progress=kill)
    assert rule == "not-simulated"
    assert "a worker of the simulator has ended with status -9" in message


@pytest.mark.parametrize("workers", [0, -1, 1.5, "2"])
def test_workers_are_counted_from_one(workers):
    with pytest.raises(ValueError, match="workers is a positive integer or None"):
        mosaic_opt.simulate(lambda: None, workers=workers)


ENDLESS = """
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
import mosaic_opt

def body(x, out):
    pl.loop(0, 1 << 30)(lambda _: plgpu.commit_smem())

x = np.ones((512, 512), np.float32)
kernel = plgpu.kernel(body, out_type=x, grid=(8,), grid_names=("block",))
mosaic_opt.simulate(lambda x: kernel(x @ x), x, workers=3, step_limit=None)
"""


@pytest.mark.parametrize("signal_", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill"])
def test_no_process_is_left_behind(signal_, tmp_path):
    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    (script := tmp_path / "endless.py").write_text(ENDLESS)
    with subprocess.Popen([sys.executable, script], stderr=subprocess.PIPE, text=True) as user:
        try:
            wait_until(lambda: len(workers_of(user.pid)) == 2)
            user.send_signal(signal_)
            _, errors = user.communicate(timeout=120)
        finally:
            user.kill()
    wait_until(lambda: not workers_of(user.pid))
    assert signal_ == signal.SIGKILL or errors.strip().endswith("KeyboardInterrupt")

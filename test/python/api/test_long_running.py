"""Many calls in one process: at once, and one after another."""

import concurrent.futures
import gc
import sys
import threading
import weakref

import jax
from jax.experimental.mosaic.gpu import core

import mosaic_opt
from mosaic_opt.jax_internals.hook.caches import CALLS_PER_SWEEP
from mosaic_opt.jax_internals.session import current_session
from support.case import BLACKWELL, HOPPER
from support.kernels import dense, plain


def test_threads_keep_their_own_settings_and_targets():
    case = dense.matmul(swizzles=(16, 16))

    def fn(*args):
        # Every thread's settings are in force while each of them traces and lowers.
        all_inside.wait(timeout=120)
        return case.fn(*args)

    def checked(**options):
        return sorted(
            {(d.severity, d.rule) for d in mosaic_opt.check(fn, *case.args, **options).diagnostics}
        )

    def enabled(**options):
        seen = []
        with mosaic_opt.enable(on_diagnostic=seen.append, **options):
            try:
                jax.jit(fn).trace(*case.args).lower(lowering_platforms=("cuda",))
            except mosaic_opt.KernelError as error:
                seen += error.diagnostics
        return sorted({(d.severity, d.rule) for d in seen})

    settings = [
        ({"arch": BLACKWELL}, ("error", "mma-operand-swizzle")),
        ({"arch": BLACKWELL, "legalize": True}, ("remark", "mma-operand-swizzle")),
        ({"arch": HOPPER}, ("error", "op-not-on-target")),
    ]
    jobs = [(way, *setting) for way in (checked, enabled) for setting in settings]
    all_inside = threading.Barrier(len(jobs))
    with concurrent.futures.ThreadPoolExecutor(len(jobs)) as pool:
        results = [pool.submit(way, **options) for way, options, _ in jobs]
    assert [result.result() for result in results] == [[expected] for *_, expected in jobs]
    assert current_session() is None


def test_a_block_never_reaches_another_thread_even_as_it_begins():
    with concurrent.futures.ThreadPoolExecutor(1) as elsewhere:
        seen = set()
        sys.setprofile(lambda *_: seen.add(elsewhere.submit(current_session).result()))
        try:
            with mosaic_opt.enable(legalize=True):
                own = current_session()
        finally:
            sys.setprofile(None)
    assert (own.legalize, seen) == (True, {None})


def test_threads_may_enter_one_object_and_leave_in_any_order():
    shared = mosaic_opt.enable()
    with concurrent.futures.ThreadPoolExecutor(1) as elsewhere:
        with shared:
            elsewhere.submit(shared.__enter__).result()
        sessions = current_session(), elsewhere.submit(current_session).result()
        elsewhere.submit(shared.__exit__).result()
    assert [session is None for session in sessions] == [True, False]


def test_what_a_call_has_traced_and_lowered_is_let_go():
    traces, case = [], plain.add_one()

    @jax.jit
    def long_lived(x):
        return x

    def fn(x):
        traces.append(weakref.ref(long_lived.trace(x).jaxpr.jaxpr))
        return x

    assert case.check().ok
    kernels = set(core.KNOWN_KERNELS)
    for _ in range(2 * CALLS_PER_SWEEP):
        mosaic_opt.capture(fn, *case.args)
    gc.collect()
    assert sum(trace() is not None for trace in traces) <= CALLS_PER_SWEEP
    assert kernels.isdisjoint(core.KNOWN_KERNELS)

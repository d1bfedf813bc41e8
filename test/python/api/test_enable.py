import concurrent.futures
import sys

import jax
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu import lowering

import mosaic_opt
from mosaic_opt.api.enable import print_diagnostic
from support.case import BLACKWELL
from support.kernels import dense, sparse


def lower(jitted, case):
    return jitted.trace(*case.args).lower(lowering_platforms=("cuda",))


def outcome(jitted, case):
    try:
        lower(jitted, case)
    except mosaic_opt.KernelError:
        return "diagnosed"
    except ValueError:
        return "rejected by JAX"
    return "lowered"


def quietly(legalize):
    return mosaic_opt.enable(legalize, arch=BLACKWELL, on_diagnostic=lambda diagnostic: None)


@pytest.fixture
def unswizzled():
    case = dense.matmul(swizzles=(16, 16))
    yield jax.jit(case.fn), case
    mosaic_opt.disable()


def test_no_cache_serves_a_kernel_built_under_another_setting(unswizzled):
    for _ in range(2):
        with quietly(legalize=True):
            assert outcome(*unswizzled) == "lowered"
            with quietly(legalize=False):
                assert outcome(*unswizzled) == "diagnosed"
            assert outcome(*unswizzled) == "lowered"
        assert outcome(*unswizzled) == "rejected by JAX"


def test_a_function_traced_earlier_is_lowered_under_the_current_setting(unswizzled):
    jitted, case = unswizzled
    traced = jitted.trace(*case.args)
    with quietly(legalize=True):
        traced.lower(lowering_platforms=("cuda",))
    with pytest.raises(mosaic_opt.KernelError), quietly(legalize=False):
        traced.lower(lowering_platforms=("cuda",))


def test_a_bare_call_covers_every_thread_and_a_block_only_its_own(unswizzled):
    with concurrent.futures.ThreadPoolExecutor(1) as elsewhere:
        with quietly(legalize=True):
            assert elsewhere.submit(outcome, *unswizzled).result() == "rejected by JAX"
        enabled = quietly(legalize=True)
        assert elsewhere.submit(outcome, *unswizzled).result() == "lowered"
        quietly(legalize=False).disable()
        assert outcome(*unswizzled) == "lowered"
        enabled.disable()
        assert elsewhere.submit(outcome, *unswizzled).result() == "rejected by JAX"


def functions_in_jax():
    tables = [vars(module) for name, module in sys.modules.items() if name.split(".")[0] == "jax"]
    tables += lowering.mosaic_lowering_rules.values()
    return {(id(t), key): value for t in tables for key, value in t.items() if callable(value)}


def test_jax_is_left_as_it_was_found(unswizzled):
    unswizzled[1].check(legalize=True)  # JAX imports some modules on first use.
    before, settings = functions_in_jax(), dict(jax.config.values)
    with pytest.raises(mosaic_opt.KernelError), quietly(legalize=False):
        lower(*unswizzled)
    quietly(legalize=True)
    assert any(functions_in_jax()[key] is not value for key, value in before.items())
    mosaic_opt.disable()
    unswizzled[1].check()
    after = functions_in_jax()
    assert all(after[key] is value for key, value in before.items())
    assert jax.config.values == settings


def test_calling_a_jitted_function_raises_the_diagnostic():
    case = dense.matmul(acc_shape=(64, 64))
    arrays = [np.zeros(a.shape, a.dtype) for a in case.args]
    with pytest.raises(mosaic_opt.KernelError, match="mma-shape-mismatch"), mosaic_opt.enable():
        jax.jit(case.fn)(*arrays)


def test_remarks_go_to_standard_error(capsys):
    case = sparse.single()
    with mosaic_opt.enable(legalize=True, arch=BLACKWELL):
        lower(jax.jit(case.fn), case)
    assert "remark: padded the sparse MMA from M=64 to M=128" in capsys.readouterr().err


def test_jaxs_guess_of_the_architecture_raises_no_false_alarm():
    case = dense.matmul()
    with mosaic_opt.enable():
        assert outcome(jax.jit(case.fn), case) == "lowered"


@pytest.mark.parametrize(("no_color", "is_colored"), [("", True), ("1", False)])
def test_remarks_are_colored_on_a_terminal_unless_declined(
    monkeypatch, capsys, no_color, is_colored
):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    print_diagnostic(mosaic_opt.Diagnostic("mma-m", "remark", "padded"))
    assert ("\x1b[" in capsys.readouterr().err) == is_colored

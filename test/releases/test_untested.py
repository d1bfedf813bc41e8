"""On an untested release, a stale limit in the tables stops no kernel that JAX accepts."""

import jax
import pytest

import mosaic_opt
from mosaic_passes import load, run_pipeline
from mosaic_passes.core import releases
from mosaic_passes.hardware import mma_limits
from mosaic_passes.rules.mma import products
from support.case import HOPPER
from support.kernels import dense, sparse
from support.kernels.release_kernels import FIRST_ERRORS, REWRITTEN
from support.ptx import kernels_in

pytestmark = pytest.mark.filterwarnings("ignore::mosaic_opt.UntestedJaxWarning")


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(releases, "TESTED", ())


@pytest.fixture
def lifted(monkeypatch):
    """A valid kernel, with tables by which JAX has no sparse MMA of its N yet."""
    n_limit = mma_limits.n_limit

    def stale(product):
        return mma_limits.Limit(mma_limits.Sizes(128, 256), n_limit(product).hardware)

    monkeypatch.setattr(mma_limits, "n_limit", stale)
    monkeypatch.setitem(products._LIMITS, "n", stale)
    return sparse.single(m=128, n=64)


def test_on_a_tested_release_the_tables_decide(lifted):
    assert [d.rule for d in lifted.check().diagnostics] == ["mma-n"]


@pytest.mark.parametrize("legalize", [False, True])
def test_a_lifted_limit_leaves_the_kernel_alone(untested, lifted, legalize):
    kernel = lifted.compile(legalize=legalize, rules={"mma-n": "error"})
    assert kernel.diagnostics == ()
    assert kernels_in(kernel.ptx) == kernels_in(lifted.compile(rules={"mma-n": "off"}).ptx)


def test_a_lifted_limit_under_enable(untested, lifted):
    with mosaic_opt.enable(arch=lifted.arch, on_diagnostic=(seen := []).append):
        lowered = jax.jit(lifted.fn).trace(*lifted.args).lower(lowering_platforms=("cuda",))
    assert ("mosaic_gpu" in lowered.as_text(), seen) == (True, [])


def test_a_lifted_limit_in_a_file(untested, lifted, opt):
    text = lifted.capture()
    compiled, verified = opt(text, "--emit=ptx"), opt(text, "--mosaic-verify")
    assert (compiled.status, compiled.err) == (0, "")
    assert verified.status == 0
    assert "warning: " in verified.err
    assert "may have lifted this limit" in verified.err


@pytest.mark.parametrize(("rule", "case"), FIRST_ERRORS)
def test_a_limit_that_still_holds_is_explained_as_ever(rule, case, request):
    expected = case().check().diagnostics
    request.getfixturevalue("untested")
    assert case().check().diagnostics == expected
    assert [d.rule for d in expected] == [rule]


def test_a_limit_that_still_holds_in_a_file(untested, opt):
    run = opt(REWRITTEN["swizzle"]().capture(), "--emit=lowered")
    assert (run.status, run.err.count("error:"), run.err.count("warning:")) == (1, 1, 0)
    assert "[mma-operand-swizzle]" in run.err


@pytest.mark.parametrize("name", ["sparse M", "swizzle", "padded transfer", "ragged K, tall"])
def test_a_limit_that_still_holds_is_mended(untested, name):
    remarks = REWRITTEN[name]().assert_simulates_right(legalize=True)
    assert {remark.severity for remark in remarks} == {"remark"}


def test_a_limit_of_the_hardware_stays_an_error(untested):
    text = dense.matmul("wgmma", n=40, dtype="int8", arch=HOPPER).capture()
    [error] = run_pipeline(load(text), "mosaic-verify")
    assert (error.rule, error.severity) == ("mma-n", "error")


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("0.12.1", True), ("0.12.1+local", True), ("0.12.2.dev20261201", False), ("0.12.99", False)],
)
def test_only_a_release_by_name_is_tested(version, is_tested):
    assert releases.is_tested(version) == is_tested

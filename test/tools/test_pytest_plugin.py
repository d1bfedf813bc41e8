"""`pytest --mosaic-arch`, on suites that know nothing of it."""

import re

import pytest

from support import programs

pytestmark = pytest.mark.slow

SUITE = {
    "conftest.py": """
        import jax

        assert jax.devices("gpu")[0].compute_capability == "9.0"
    """,
    "test_suite.py": """
        import concurrent.futures
        import numpy as np
        import pytest
        from jax._src import test_util as jtu
        from support import programs
        from support.kernels import dense
        from support.programs import X

        class TestJax(jtu.JaxTestCase):
            def test_helpers(self):
                assert jtu.is_cuda_compute_capability_equal("9.0")
                assert jtu.test_device_matches(["cuda"]) and jtu.device_under_test() == "gpu"

            def test_unused_result(self):
                programs.hang_if_negative(X - 1)

        def test_right():
            np.testing.assert_array_equal(programs.hang_if_negative(X), X)

        def test_rounded():
            assert programs.sum_of_bytes() == 1

        def test_lost_in_thread():
            with concurrent.futures.ThreadPoolExecutor() as pool:
                pool.submit(programs.hang_if_negative, X - 1)

        def test_not_compiled():
            programs.too_much_smem()

        def test_expected():
            with pytest.raises(ValueError):
                programs.too_much_smem()

        @pytest.mark.xfail(raises=ValueError, strict=True)
        def test_known():
            programs.too_much_smem()

        @pytest.mark.parametrize("seed", [0, 1])
        def test_padded(seed):
            case = dense.matmul("wgmma", m=32)
            inputs, expected = case.example(np.random.default_rng(seed))
            case.assert_equal(np.asarray(case.fn(*inputs)), expected)
    """,
}


def run_suite(folder, *flags):
    programs.write(folder, SUITE)
    flags = "-v", "--mosaic-arch", "sm_90a", "--mosaic-legalize", *flags
    run = programs.run(folder, "pytest", *flags)
    outcomes = {}
    for line in run.stdout.splitlines():
        name, outcome = re.search(r"::(test_\S+)", line), re.search(r"\b[A-Z]{5,}\b", line)
        if name and outcome:
            outcomes[name[1]] = outcome[0]
    return run, outcomes


def test_a_fault_fails_its_own_test_also_under_xdist(tmp_path):
    run, outcomes = run_suite(tmp_path, "-n2", "--mosaic-exact-mma", "--mosaic-profile")
    failed = ["test_unused_result", "test_lost_in_thread", "test_not_compiled"]
    assert {name for name in outcomes if outcomes[name] == "FAILED"} == set(failed), run.stdout
    assert "3 failed, 6 passed, 1 xfailed" in run.stdout
    failures, _, remarks = run.stdout.partition("Mosaic GPU remarks and warnings")
    assert failures.count("[deadlock]") == 2
    assert "site-packages" not in failures.partition("FAILURES")[2]
    assert remarks.count("remark:") == 1
    # In whichever processes: two calls that are half padding, and a smaller one that has none.
    assert re.search(r"Mosaic GPU profile(.|\n)*3 calls(.|\n)* 40%", remarks)


def test_check_only_skips_the_tests_that_compare_results(tmp_path):
    flags = "--mosaic-check-only", "--mosaic-dump=kernels", "-k", "right or not_compiled or unused"
    run, outcomes = run_suite(tmp_path, *flags)
    assert outcomes == {
        "test_unused_result": "PASSED",
        "test_right": "SKIPPED",
        "test_not_compiled": "FAILED",
    }, run.stdout
    assert {"body.mlir", "body.ptx"} <= {p.name for p in tmp_path.glob("kernels/*")}


def test_without_the_flag_nothing_is_imported(tmp_path):
    suite = """
        import sys

        def test_modules():
            assert "mosaic_tools.pytest_plugin" in sys.modules
            assert not {"jax", "jaxlib", "numpy", "mosaic_opt"} & set(sys.modules)
    """
    programs.write(tmp_path, {"test_suite.py": suite})
    run = programs.run(tmp_path, "pytest")
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--mosaic-legalize", "need --mosaic-arch"), ("--mosaic-arch=sm_1", "unknown architecture")],
)
def test_a_wrong_call(tmp_path, flag, message):
    run = programs.run(tmp_path, "pytest", flag)
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in run.stderr

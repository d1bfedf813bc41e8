"""Each way in, from end to end. This runs on every release of JAX that has its CUDA plugin."""

import inspect
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import mosaic_opt
from mosaic_passes.core import releases
from support import catalog, programs
from support.case import HOPPER, line_of
from support.from_file import simulate_text
from support.hazards import HAZARDS
from support.kernels import dense
from support.kernels.release_kernels import (
    INPUTS,
    REWRITTEN,
    STORED,
    VALID,
    WAYS_TO_WRITE,
    short_wgmma,
)
from support.ptx import kernels_in
from support.under_jit import MARKER

pytestmark = pytest.mark.filterwarnings("error:JAX .* lacks:mosaic_opt.UntestedJaxWarning")
NEWEST_TYPE = "float32" if releases.NUMBERS >= (0, 12, 2) else "float16"


def test_valid_kernels_get_the_ptx_of_unmodified_jax(opt):
    run = subprocess.run(
        [sys.executable, "-m", "support.under_jit", *VALID],
        env=os.environ | {"PYTHONPATH": programs.ENVIRONMENT["PYTHONPATH"]},
        capture_output=True,
        text=True,
        check=True,
    )
    for name, part in zip(VALID, run.stdout.split(MARKER)[1:], strict=True):
        case, [expected] = catalog.VALID[name], kernels_in(part.partition("\n")[2])
        kernel = case.compile(legalize=True)
        assert (kernel.diagnostics, kernels_in(kernel.ptx)) == ((), [expected]), name
        assert kernel.resources.tmem_columns == 64 * name.startswith("tcgen05")
        replayed = opt(case.capture(), "--mosaic-legalize", "--emit=ptx")
        assert (replayed.err, kernels_in(replayed.out)) == ("", [expected]), name


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make_kernel", WAYS_TO_WRITE)
def test_a_fault_is_found_at_its_line_and_mended(make_kernel, opt):
    case, where = short_wgmma(make_kernel), line_of(short_wgmma, "plgpu.wgmma(")
    [error] = case.check().diagnostics
    assert (error.rule, (error.file, error.line)) == ("mma-m", where)
    with pytest.raises(mosaic_opt.KernelError, match="mma-m"), mosaic_opt.enable(arch=HOPPER):
        jax.jit(case.fn).trace(*case.args).lower(lowering_platforms=("cuda",))

    assert "from M=32 to M=64" in case.assert_simulates_right(legalize=True)[-1].message
    text = case.capture()
    assert f"{where[0]}:{where[1]}:" in opt(text, "--mosaic-verify").err
    assert "wgmma.mma_async" in opt(text, "--mosaic-legalize", "--emit=ptx").out


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_rewritten_kernel_equals_numpy(name):
    remarks = REWRITTEN[name]().assert_simulates_right(legalize=True)
    assert {remark.severity for remark in remarks} == {"remark"}


@pytest.mark.parametrize(
    "shape", [{"k": 48}, {"k": 16, "transpose_a": True}, {"k": 24, "dtype": NEWEST_TYPE}], ids=str
)
def test_what_0_12_2_allows_equals_numpy_with_or_without_a_rewrite(shape):
    remarks = dense.matmul(**shape).assert_simulates_right(legalize=True)
    assert bool(remarks) == (releases.NUMBERS < (0, 12, 2))


@pytest.mark.parametrize("file", STORED)
def test_a_stored_file_of_any_release_equals_numpy(file):
    case = STORED[file]()
    inputs, expected = case.example(np.random.default_rng(0))
    result = jax.eval_shape(case.fn, *case.args)
    case.assert_equal(simulate_text((INPUTS / file).read_text(), inputs, result), expected)


def test_a_hazard_is_found_at_its_line():
    hazard = HAZARDS["read_before_wait"]
    with pytest.raises(mosaic_opt.KernelError) as caught:
        hazard.case(buggy=True).assert_simulates_right()
    error = caught.value.diagnostics[0]
    assert (error.rule, (error.file, error.line)) == (hazard.rule, hazard.marked("error"))
    assert not hazard.case(buggy=False).assert_simulates_right()


SCRIPT = """
    import jax
    from support import programs

    def test_doubling():
        assert jax.devices()[0].compute_capability == "9.0"
        assert programs.double(programs.X)[3] == 6

    def test_hanging():
        programs.hang_if_negative(programs.X - 1)

    if __name__ == "__main__":
        test_doubling()
        print("doubled")
        test_hanging()
"""


def test_mosaic_run_and_the_pytest_plugin(tmp_path):
    programs.write(tmp_path, {"test_script.py": SCRIPT})
    file, line = line_of(inspect.unwrap(programs.hang_if_negative), "barrier_wait")
    run = programs.run(tmp_path, "mosaic-run", "--arch", HOPPER, "test_script.py")
    assert (run.returncode, run.stdout) == (1, "doubled\n")
    assert run.stderr.startswith(f"{file}:{line}:")
    suite = programs.run(tmp_path, "pytest", f"--mosaic-arch={HOPPER}")
    assert "1 failed, 1 passed" in suite.stdout
    assert "[deadlock]" in suite.stdout

"""Each way in, for an installed mosaic-opt. tools/check_wheel.py runs a copy of this folder.

pytest --mosaic-arch=sm_90a jobs.py
"""

import importlib
import pathlib
import pkgutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from product import EXPECTED, A, B, product

import mosaic_opt

PREFIX = pathlib.Path(sys.prefix)
MOSAIC_OPT, MOSAIC_RUN = PREFIX / "bin" / "mosaic-opt", PREFIX / "bin" / "mosaic-run"


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture(scope="module")
def captured():
    [text] = mosaic_opt.capture(product, A, B, arch="sm_90a")
    path = pathlib.Path(__file__).with_name("product.mlir")
    path.write_text(text)
    return path


@pytest.mark.parametrize("name", ["mosaic_opt", "mosaic_passes", "mosaic_sim", "mosaic_tools"])
def test_every_module_comes_from_the_installed_copy(name):
    package = importlib.import_module(name)
    found = pkgutil.walk_packages(package.__path__, f"{name}.")
    for module in (package, *(importlib.import_module(info.name) for info in found)):
        assert pathlib.Path(module.__file__).resolve().is_relative_to(PREFIX.resolve())


def test_a_captured_file_is_legalized_to_ptx(captured):
    assert not mosaic_opt.check(product, A, B, arch="sm_90a").ok
    assert "wgmma.mma_async" in output_of(MOSAIC_OPT, captured, "--mosaic-legalize", "--emit=ptx")


def test_simulate():
    out = mosaic_opt.simulate(product, A, B, arch="sm_90a", legalize=True)
    np.testing.assert_array_equal(out, EXPECTED)


def test_mosaic_run():
    assert "equal: True" in output_of(MOSAIC_RUN, "--arch=sm_90a", "--legalize", "product.py")


def test_the_plugin_runs_kernels():
    def double(x, out):
        out[...] = 2 * x[...]

    x = np.arange(128, dtype=np.float32)
    out = plgpu.kernel(double, out_type=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)
    np.testing.assert_array_equal(out, 2 * x)


def test_cmake_builds_with_the_installed_program(captured, tmp_path):
    package = output_of(MOSAIC_OPT, "--cmake-dir").strip()
    assert pathlib.Path(package).is_relative_to(PREFIX)
    output_of("cmake", "-S", captured.parent, "-B", tmp_path, f"-DMosaicOpt_DIR={package}")
    assert f"={MOSAIC_OPT}\n" in (tmp_path / "CMakeCache.txt").read_text()
    output_of("cmake", "--build", tmp_path)
    assert (tmp_path / "product.cubin").read_bytes().startswith(b"\x7fELF")

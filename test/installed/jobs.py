"""Each way in, with the cuda13 extra. tools/check_wheel.py runs a copy of this folder.

pytest --mosaic-arch=sm_90a jobs.py
"""

import pathlib

import jax
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu
from lowering_jobs import MOSAIC_OPT, MOSAIC_RUN, PREFIX, captured, output_of
from product import EXPECTED, A, B, product

import mosaic_opt


def test_a_captured_file_is_legalized_to_ptx():
    assert "wgmma.mma_async" in output_of(MOSAIC_OPT, captured(), "--mosaic-legalize", "--emit=ptx")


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


def test_cmake_builds_with_the_installed_program(tmp_path):
    package = output_of(MOSAIC_OPT, "--cmake-dir").strip()
    assert pathlib.Path(package).is_relative_to(PREFIX)
    output_of("cmake", "-S", captured().parent, "-B", tmp_path, f"-DMosaicOpt_DIR={package}")
    assert f"={MOSAIC_OPT}\n" in (tmp_path / "CMakeCache.txt").read_text()
    output_of("cmake", "--build", tmp_path)
    assert (tmp_path / "product.cubin").read_bytes().startswith(b"\x7fELF")

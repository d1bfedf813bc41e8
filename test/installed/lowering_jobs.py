"""What an installed mosaic-opt does without an extra. tools/check_wheel.py runs a copy."""

import importlib
import pathlib
import pkgutil
import subprocess
import sys

import pytest
from product import A, B, product

import mosaic_opt

pytestmark = pytest.mark.filterwarnings("error::mosaic_opt.UntestedJaxWarning")

PREFIX = pathlib.Path(sys.prefix)
MOSAIC_OPT, MOSAIC_RUN = PREFIX / "bin" / "mosaic-opt", PREFIX / "bin" / "mosaic-run"


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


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


def test_a_fault_is_diagnosed_and_mended():
    [error] = mosaic_opt.check(product, A, B, arch="sm_90a").diagnostics
    assert (error.rule, pathlib.Path(error.file).name) == ("mma-m", "product.py")
    assert mosaic_opt.check(product, A, B, arch="sm_90a", legalize=True).ok


def test_a_captured_file_is_legalized_and_lowered():
    lowered = output_of(MOSAIC_OPT, captured(), "--mosaic-legalize", "--emit=lowered")
    assert "wgmma.mma_async" in lowered

"""Releases and files that mosaic-opt does not know, and a plugin that does not suit jaxlib."""

import contextlib
import pathlib
import re
import warnings

import jax
import pytest
from jax._src.pallas.mosaic_gpu import lowering, pallas_call_registration
from jax.experimental.mosaic.gpu import core

import mosaic_opt
from mosaic_opt.toolchain import packages
from mosaic_passes.core import releases
from support import programs
from support.kernels import plain
from support.kernels.transfers import Swap

INPUTS = pathlib.Path(__file__).parents[1] / "tools" / "Inputs"
OLDEST = (INPUTS / "matmul-0.10.2.mlir").read_text()


def test_an_untested_release_gets_one_warning_and_is_still_checked(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.99.0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert plain.add_one().check().ok
        assert not Swap((30,)).case().check().ok
    [warning] = (w for w in caught if w.category is mosaic_opt.UntestedJaxWarning)
    assert "JAX 0.99.0" in str(warning.message)
    assert releases.SUPPORTED in str(warning.message)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (core, "_launch"),
        (pallas_call_registration, "mpmd_map_mgpu_lowering_rule"),
        (core, "_run_serde_pass"),
    ],
)
def test_a_missing_hook_is_named_and_no_patch_stays(module, name, monkeypatch):
    monkeypatch.delattr(module, name)
    patched = core, lowering.ModuleContext, pallas_call_registration
    before = [dict(vars(owner)) for owner in patched]
    for use in (plain.add_one().check, mosaic_opt.enable, mosaic_opt.SimulatedGpu().__enter__):
        with pytest.raises(mosaic_opt.UnsupportedJaxError) as caught:
            use()
        assert f"lacks {module.__name__}.{name}," in str(caught.value)
        assert releases.SUPPORTED in str(caught.value)
    assert [dict(vars(owner)) for owner in patched] == before


def test_a_kernel_that_bypasses_the_hook_is_not_passed_unchecked():
    launch = core._launch
    with contextlib.ExitStack() as stack:
        stack.enter_context(mosaic_opt.enable(arch="sm_100a"))
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(core, "_launch", launch)
        with pytest.raises(mosaic_opt.UnsupportedJaxError, match="without calling"):
            plain.add_one().check()


# Takes a name away from JAX as soon as its module has been imported.
WITHOUT_LAUNCH = """
    import jax.experimental.mosaic.gpu.core
    del jax.experimental.mosaic.gpu.core._launch
"""


@pytest.mark.parametrize(
    ("command", "status"),
    [
        (["mosaic-opt", str(INPUTS / "capture-v1.mlir"), "--mosaic-legalize", "--emit=ptx"], 2),
        (["mosaic-run", "test_it.py"], 2),
        (["pytest", "--mosaic-arch=sm_90a"], 4),
    ],
    ids=["mosaic-opt", "mosaic-run", "pytest"],
)
def test_the_commands_name_a_hook_that_is_missing_on_import(command, status, tmp_path):
    programs.write(tmp_path, {"sitecustomize.py": WITHOUT_LAUNCH, "test_it.py": "import jax"})
    run = programs.run(tmp_path, *command, PYTHONPATH=str(tmp_path))
    assert run.returncode == status
    assert "lacks jax.experimental.mosaic.gpu.core._launch" in run.stdout + run.stderr
    assert "Traceback" not in run.stdout + run.stderr


def test_a_plugin_of_another_release_is_refused(tmp_path, monkeypatch):
    metadata = "Name: jax-cuda13-plugin\nVersion: 0.9.1\n"
    programs.write(tmp_path, {"jax_cuda13_plugin-0.9.1.dist-info/METADATA": metadata})
    monkeypatch.syspath_prepend(tmp_path)
    advice = re.escape(f'pip install "jax[cuda13-local]=={releases.INSTALLED}"')
    with pytest.raises(mosaic_opt.ToolchainError, match=f"0.9.1 does not match jaxlib.*{advice}"):
        packages.find_toolchain()


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"mosaic_gpu.async_load_tmem"', '"mosaic_gpu.bygone"', "mosaic_gpu.bygone"),
        ("<{collective = false}>", "<{bygone = true, collective = false}>", "attribute 'bygone'"),
        ("tile<[8, 8]>", "tile<[8, 64]>", "only JAX 0.10 would add one"),
        ("num_peers = 0", "num_peers = 2", "several GPUs"),
    ],
)
def test_a_file_that_would_change_its_meaning_gets_one_error(old, new, reason, opt):
    assert old in OLDEST
    run = opt(OLDEST.replace(old, new), "--mosaic-legalize", "--emit=ptx")
    assert (run.status, run.out, run.err.count("error:")) == (1, "", 1)
    assert f"under JAX 0.10.2, but JAX {releases.INSTALLED} is installed" in run.err
    assert reason in run.err

"""Only a name that the main job needs makes mosaic-opt raise when JAX lacks it."""

import json
import os
import subprocess
import sys

import pytest
from jax.experimental.mosaic.gpu import constraints

import mosaic_opt
from mosaic_opt.jax_internals.hook import hooks
from mosaic_opt.jax_internals.releases import support
from mosaic_opt.jax_internals.releases.names import MOSAIC, PALLAS
from support import programs
from support.kernels import plain
from support.kernels.release_kernels import FIRST_ERRORS
from support.without_names import without

NEEDED = {
    *(f"{MOSAIC}.core:{name}" for name in ("LoweringSemantics", "_launch", "_run_serde_pass")),
    f"{MOSAIC}.utils:_infer_arch",
    *(f"{PALLAS}.core:{name}" for name in ("CompilerParams", "Mesh", "WGxWG_SEMANTICS")),
    f"{PALLAS}.lowering:mosaic_lowering_rules",
    f"{PALLAS}.pallas_call_registration:mpmd_map_mgpu_lowering_rule",
    f"{PALLAS}.primitives:async_store_smem_p",
}


@pytest.fixture(scope="module")
def outcomes():
    run = subprocess.run(
        [sys.executable, "-m", "support.without_names"],
        env=os.environ | {"PYTHONPATH": programs.ENVIRONMENT["PYTHONPATH"]},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_a_needed_name_is_named(outcomes):
    assert {name for name, outcome in outcomes.items() if "raised" in outcome} == NEEDED
    for name in NEEDED:
        assert f"lacks {name.replace(':', '.')}" in outcomes[name]["raised"]


def test_without_any_other_name_the_first_errors_are_still_diagnosed(outcomes):
    expected = [[rule] for rule, _ in FIRST_ERRORS]
    others = {name: outcome["rules"] for name, outcome in outcomes.items() if name not in NEEDED}
    assert len(others) > 80
    assert {name: rules for name, rules in others.items() if rules != expected} == {}


def test_an_optional_patch_drops_out_with_one_warning_that_says_what_is_lost(outcomes):
    patches = [each for each in hooks.PATCHES if each.loss]
    optional = [(name, each.loss) for each in patches for name in set(each.names) - NEEDED]
    assert len(optional) > 20
    for name, loss in optional:
        if name.endswith(".__init__"):  # It cannot be taken away.
            continue
        [warning] = (w for w in outcomes[name]["warnings"] if w.endswith(f", so {loss}"))
        assert f"lacks {name.replace(':', '.')}" in warning


def test_an_optional_patch_drops_out_when_its_function_gains_a_parameter(monkeypatch):
    reduce = constraints._reduce_system_once
    monkeypatch.setattr(constraints, "_reduce_system_once", lambda system, new=0: reduce(system))
    monkeypatch.setattr(support, "_losses", set())
    with pytest.warns(
        mosaic_opt.UntestedJaxWarning, match="former parameters, so layout inference"
    ):
        assert plain.add_one().check().ok


def test_a_name_that_only_simulating_needs_stops_only_that():
    case = plain.add_one()
    with without("jax._src.interpreters.mlir:_get_lowering_rules"):
        assert case.check().ok
        with pytest.raises(mosaic_opt.UnsupportedJaxError, match="_get_lowering_rules"):
            case.simulate(programs.X)

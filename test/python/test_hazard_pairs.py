"""The simulator's checks find each planted hazard at its line, and nothing once it is mended."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from support.hazard_pairs import HAZARDS

each_schedule = pytest.mark.parametrize("lockstep", [True, False], ids=["lockstep", "by-warp"])
# What the checks miss.
OPEN = {
    "smem_never_written": "LLVM folds the loads if nothing writes SMEM",
    "minimum_by_comparison_half_started": "both stand-ins for unwritten memory lose the comparison",
    "mma_operand_in_the_other_operand": "a statement may access any of its buffers",
    "barrier_past_the_end": "barriers have no bounds",
}
FOUND = [
    pytest.param(
        name, marks=pytest.mark.xfail(name in OPEN, reason=OPEN.get(name, ""), strict=True)
    )
    for name in HAZARDS
]


def errors_of(case, **options):
    inputs, _ = case.example(np.random.default_rng(0))
    with pytest.raises(mosaic_opt.KernelError) as raised:
        case.simulate(*inputs, **options)
    return raised.value.diagnostics


@each_schedule
@pytest.mark.parametrize("name", FOUND)
def test_a_hazard_is_reported_at_its_line_with_a_note_at_the_other_side(name, lockstep):
    hazard = HAZARDS[name]
    errors = errors_of(hazard.case(buggy=True), lockstep=lockstep)
    # A hazard may go on to stop the run.
    assert {error.rule for error in errors} <= {hazard.rule, "deadlock", "invalid-access"}
    here, there = hazard.marked("error"), hazard.marked("note")
    sides = [(here, there), (there, here)] if hazard.is_symmetric else [(here, there)]
    found = [
        error
        for error in errors
        for first, second in sides
        if (error.rule, error.severity, (error.file, error.line)) == (hazard.rule, "error", first)
        and second in (None, *((note.file, note.line) for note in error.notes))
    ]
    assert found, errors
    assert any(hazard.says in part.message for part in (found[0], *found[0].notes)), found


@each_schedule
@pytest.mark.parametrize("name", HAZARDS)
def test_a_mended_kernel_is_clean_and_right(name, lockstep):
    assert HAZARDS[name].case(buggy=False).assert_simulates_right(lockstep=lockstep) == []


@pytest.mark.parametrize(
    "name", ["read_before_wait", "tma_store_without_commit_smem", "two_warpgroups_write"]
)
def test_the_checks_hold_under_lane_semantics(name):
    hazard = HAZARDS[name]
    assert errors_of(hazard.case(buggy=True, lane=True))[0].rule == hazard.rule
    assert hazard.case(buggy=False, lane=True).assert_simulates_right() == []


LUCKY_RACE = HAZARDS["read_of_another_warpgroups_write"].case(buggy=True)


@pytest.mark.parametrize("options", [{"rules": {"race": "off"}}, {"checks": False}])
def test_a_race_whose_result_is_right_can_be_ignored(options):
    assert LUCKY_RACE.assert_simulates_right(**options) == []


def test_turning_one_rule_off_leaves_the_others():
    case = HAZARDS["smem_half_written"].case(buggy=True)
    assert errors_of(case, rules={"race": "off"})[0].rule == "uninitialized-memory"


def test_a_deadlock_is_reported_without_the_checks():
    case = HAZARDS["warpgroups_wait_for_each_other"].case(buggy=True)
    assert [error.rule for error in errors_of(case, checks=False)] == ["deadlock"]


def test_the_runs_that_trace_unwritten_memory_print_nothing(capsys):
    x = np.ones(256, np.float32)

    @plgpu.kernel(out_type=x, scratch_types=[plgpu.SMEM(x.shape, jnp.float32)])
    def half_written(x, out, smem):
        pl.debug_print("started")
        smem[:128] = x[:128]
        out[...] = smem[...]

    with pytest.raises(mosaic_opt.KernelError, match="uninitialized-memory"):
        mosaic_opt.simulate(half_written, x)
    assert capsys.readouterr().out == "started\n"

"""A short run of the differential test, and proof that it can fail."""

import dataclasses
import random

import pytest

import mosaic_opt
from mosaic_opt.jax_internals.hook import hooks
from mosaic_opt.toolchain.workers import Worker
from mosaic_passes import Diagnostic
from support import generated
from support.differential import report, truth
from support.differential.__main__ import main
from support.differential.cache import TruthCache
from support.differential.compare import compare, compare_all
from support.generated import Tcgen05, Tma, Wgmma

SOUND = Tcgen05(128, 16, 64, transpose_b=True)
# JAX refuses the first while it lowers, and only ptxas refuses the second.
TOO_WIDE = Tcgen05(128, 384, 64, transpose_b=True)
INTEGER_N = Wgmma(64, 40, 128, "int8", "int32", transpose_b=True, arch="sm_90a")


def test_check_agrees_with_the_toolchain():
    outcomes = list(compare_all(generated.sample(0, 48)))
    details = [report.describe(o) for o in outcomes if report.complaints(o)]
    assert report.passes(outcomes), "\n".join([*details, report.summary(outcomes)])
    for status in (truth.VALID, truth.FAILING):
        assert sum(o.truth.status == status for o in outcomes) >= len(outcomes) // 4


@pytest.mark.parametrize("family", generated.FAMILIES.values())
def test_a_sound_config_compiles(family):
    found = truth.establish(family.sound(random.Random(0)).case())
    assert found.status == truth.VALID, found.message


def test_a_rule_that_is_too_strict_is_a_false_alarm(monkeypatch, capsys):
    planted = Diagnostic("planted", "error", "refuses every kernel")
    monkeypatch.setattr(hooks, "run_pipeline", lambda *_, **__: [planted])
    assert main(["--config", repr(SOUND)]) == 1
    assert f"FALSE ALARM, MISPLACED: {SOUND!r}" in capsys.readouterr().out


def test_a_kernel_that_compiles_and_faults_is_no_false_alarm(monkeypatch):
    aligned = Tma((16, 8), margin=(0, 16), offset=8)
    outcome = compare(dataclasses.replace(aligned, offset=4))
    assert (outcome.truth.status, outcome.rules) == (truth.VALID, {"tma-address"})
    assert not outcome.false_alarm
    planted = Diagnostic("tma-address", "error", "refuses every kernel")
    monkeypatch.setattr(mosaic_opt, "check", lambda *_, **__: mosaic_opt.Report((planted,)))
    assert compare(aligned).false_alarm


def test_without_the_rules_failures_are_unexplained(monkeypatch):
    configs = [TOO_WIDE, INTEGER_N]
    assert report.named_share(list(compare_all(configs))) == 1
    monkeypatch.setattr(hooks, "run_pipeline", lambda *_, **__: [])
    outcomes = list(compare_all(configs))
    assert report.named_share(outcomes) == 0
    assert not report.passes(outcomes)


def test_a_failing_kernel_that_check_passes_is_a_miss(monkeypatch):
    monkeypatch.setattr(mosaic_opt, "check", lambda *_, **__: mosaic_opt.Report(()))
    outcome = compare(TOO_WIDE)
    assert report.complaints(outcome) == ["MISSED"]
    assert not report.passes([outcome])


def test_a_kernel_that_outlasts_the_limit_is_undecided():
    outcome = compare(Tcgen05(64, 128, 64, a_in_tmem=True), time_limit=0.001)
    assert report.complaints(outcome) == ["UNDECIDED"]
    assert not outcome.named


def test_only_an_identical_module_skips_the_assembler(monkeypatch):
    found, assembled, compile_ = truth.establish(SOUND.case()), [], Worker.compile
    monkeypatch.setattr(Worker, "compile", lambda *a: assembled.append(a) or compile_(*a))
    assert not compare(SOUND, found).errors
    assert not assembled
    assert not compare(dataclasses.replace(SOUND, n=32), found).errors
    assert len(assembled) == 1


def test_the_cache_outlives_a_run(tmp_path):
    path, slow = tmp_path / "truth.json", Tma((8, 8))
    [outcome] = compare_all([TOO_WIDE], cache=TruthCache(path, 20))
    TruthCache(path, 20).put(slow, truth.Truth(truth.UNDECIDED))
    assert TruthCache(path, 20).get(TOO_WIDE) == outcome.truth
    assert TruthCache(path, 20).get(SOUND) is None
    assert TruthCache(path, 20).get(slow).status == truth.UNDECIDED
    assert TruthCache(path, 60).get(slow) is None


def test_samples_are_seeded_distinct_and_can_be_pasted_back():
    configs = generated.sample(1, 500)
    assert configs[:100] == generated.sample(1, 100) != generated.sample(2, 100)
    assert len({*configs, *generated.sample(2, 500, exclude=configs)}) == 1000
    assert [generated.parse(repr(config)) for config in configs] == configs
    assert {type(config) for config in configs} == set(generated.FAMILIES.values())
    assert 200 < sum(bool(config.mistake) for config in configs) < 300

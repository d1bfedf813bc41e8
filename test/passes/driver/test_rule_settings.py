"""`rules` and `time_limit` in the Python interface."""

import json

import jax
import pytest

import mosaic_opt
from mosaic_opt.jax_internals.session import current_session
from mosaic_passes.rules import RULES
from support.case import BLACKWELL, Case, array
from support.kernels import dense, sparse

ALL_OFF = {rule.name: "off" for rule in RULES}
NO_KERNEL = Case(lambda x: x + 1, (array((8,), "float32"),))
FAILING = {
    "in_the_ir": sparse.single(swizzle=128),
    "while_tracing": dense.matmul(acc_shape=(64, 64)),
    "under_lane_semantics": sparse.single(swizzle=128, lane=True),
    "short_metadata": sparse.single(metadata_rows=64),
}


@pytest.mark.parametrize("name", FAILING)
def test_with_every_rule_off_a_failing_kernel_still_fails(name):
    report = FAILING[name].check(rules=ALL_OFF, legalize=True, time_limit=10)
    assert not report.ok
    [error] = report.diagnostics
    assert error.rule in ("lowering-failed", "invalid-op")
    assert error.line


def test_a_rule_that_is_off_gives_way_to_the_exception():
    with pytest.raises(mosaic_opt.KernelError) as raised:
        FAILING["while_tracing"].compile(rules={"mma-shape-mismatch": "off"})
    [error] = raised.value.diagnostics
    assert (error.rule, error.message) == (
        "lowering-failed",
        f"ValueError: {raised.value.__cause__}",
    )
    assert "mma-shape-mismatch would explain this" in error.notes[0].message


def test_a_warning_of_check_can_be_raised_or_turned_off():
    assert NO_KERNEL.check().ok
    assert NO_KERNEL.check(rules={"no-kernel": "off"}).diagnostics == ()
    report = NO_KERNEL.check(rules={"no-kernel": "error"})
    assert not report.ok
    assert report.format("github").startswith("::error title=no-kernel::")
    assert json.loads(report.format("json"))["ok"] is False
    assert report.format() == str(report)


def test_no_cache_serves_a_kernel_built_under_other_rules():
    case = FAILING["in_the_ir"]
    jitted = jax.jit(case.fn)

    def lower(rules):
        with mosaic_opt.enable(True, arch=BLACKWELL, rules=rules, on_diagnostic=lambda _: None):
            return jitted.trace(*case.args).lower(lowering_platforms=("cuda",))

    assert "mosaic_gpu" in lower(None).as_text()
    with pytest.raises(mosaic_opt.KernelError):
        lower({"sparse-mma-m": "off"})


@pytest.mark.parametrize("limit", [None, 2.5])
def test_the_time_limit_reaches_the_lowering(limit):
    seen = []
    case = Case(lambda: seen.append(current_session().time_limit), ())
    case.check(time_limit=limit)
    mosaic_opt.compile(case.fn, time_limit=limit)
    with mosaic_opt.enable(time_limit=limit):
        case.fn()
    assert seen == [limit] * 3


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"rules": {"sparse-mma": "off"}}, ValueError, "the nearest is 'sparse-mma-m'"),
        ({"rules": {"no-kernel": "warn"}}, ValueError, "'off' or 'error', but not to 'warn'"),
        ({"rules": {"invalid-op": "off"}}, ValueError, "cannot be turned off"),
        ({"rules": ["no-kernel"]}, TypeError, "expected a mapping"),
        ({"time_limit": 0}, ValueError, "positive number of seconds or None"),
        ({"time_limit": "30"}, ValueError, "positive number of seconds or None"),
    ],
)
def test_a_wrong_setting_is_refused(options, kind, message):
    for call in (NO_KERNEL.check, NO_KERNEL.compile, mosaic_opt.enable):
        with pytest.raises(kind, match=message):
            call(**options)
    assert current_session() is None

"""The options that list, explain and set rules, and that choose the diagnostics' format."""

import importlib
import json
import pathlib
import subprocess
import sys

import pytest

from mosaic_passes import load, run_pipeline
from mosaic_passes.driver.catalog import CATALOG
from mosaic_passes.rules import RULES
from mosaic_passes.rules.rule import Finding, Rule
from mosaic_tools.opt import main

# Its transfer of 120 bytes breaks async-store-size, and can be padded.
STORED = (pathlib.Path(__file__).parent / "Inputs" / "capture-v1.mlir").read_text()
VALID = "func.func @f() { return }"
MISMATCHED = """
!a = memref<128x64xf16, #gpu.address_space<workgroup>>
!b = memref<64x64xf16, #gpu.address_space<workgroup>>
!acc = memref<256x64xf32, #mosaic_gpu.tmem>
func.func @f(%acc: !acc, %a: !a, %b: !b, %p: i1) {
  "mosaic_gpu.tcgen05_mma"(%acc, %a, %b, %p)
    <{collective = false, operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 0, 0>}>
    : (!acc, !a, !b, i1) -> ()
  return
}"""
WARNED = "func.func @f(%x: i32) -> i32 {\n%y = arith.muli %x, %x : i32\nreturn %y : i32 }"
SUSPICIOUS = Rule(
    "suspicious",
    candidates=lambda kernel: kernel.ops("arith.muli", "mosaic_gpu.tcgen05_mma"),
    check=lambda op, kernel: Finding("this may overflow"),
    severity="warning",
    checked_natively=True,
)


@pytest.fixture
def warning_rule(monkeypatch):
    """Leaves the verifier with one rule, a warning."""
    monkeypatch.setattr(
        importlib.import_module("mosaic_passes.driver.verify"), "RULES", [SUSPICIOUS]
    )
    monkeypatch.setitem(CATALOG, SUSPICIOUS.name, SUSPICIOUS)


def reported(run):
    return [(d["rule"], d["severity"]) for d in json.loads(run.out)["diagnostics"]]


def test_every_name_is_listed_and_explained(opt):
    listed = [line.split()[0] for line in opt("", "--list-rules").out.splitlines()]
    assert {rule.name for rule in RULES} | {"lowering-failed", "invalid-input"} <= set(listed)
    for name in listed:
        run = opt("", "--explain", name)
        assert (run.status, run.out.partition("\n")[0]) == (0, name)
    text = opt("", "-explain=sparse-mma-m").out
    for fact in ("128 rows", "Severity: error", "limit of JAX", "Help: ", "--mosaic-pad-m"):
        assert fact in text


@pytest.mark.parametrize("flag", ["--list-rules", "--explain=sparse-mma-m"])
def test_the_reference_does_not_import_jax(flag):
    command = [sys.executable, "-X", "importtime", "-c", "import mosaic_tools.opt as o; o.main()"]
    run = subprocess.run([*command, flag], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "jaxlib" in imported
    assert "jax" not in imported


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--explain", "sparse_mma_m"], "the nearest is 'sparse-mma-m'"),
        (["--disable-rule", "async-store-siz"], "the nearest is 'async-store-size'"),
        (["--error-rule="], "unknown rule ''"),
        (["--disable-rule=lowering-failed"], "cannot be turned off"),
        (["--time-limit=-1"], "0 for no limit"),
        (["--time-limit=nan"], "0 for no limit"),
        (["--time-limit=soon"], "0 for no limit"),
        (["--output-format=xml"], "invalid choice"),
        (["--output-format=json", "-o", "-"], "use -o FILE"),
    ],
)
def test_a_wrong_call(opt, flags, message):
    run = opt(VALID, *flags)
    assert (run.status, run.out) == (2, "")
    assert message in run.err


def test_the_rewrite_of_a_rule_that_is_off_does_not_run(opt):
    unchanged = opt(STORED).out
    for pass_ in ("--mosaic-legalize", "--mosaic-pad-transfers"):
        assert opt(STORED, pass_).out != unchanged
        run = opt(STORED, pass_, "--disable-rule=async-store-size")
        assert (run.status, run.out, run.err) == (0, unchanged, "")


def test_the_last_setting_of_a_rule_wins_and_remarks_stay_remarks(opt):
    flags = ["--disable-rule=async-store-size", "--error-rule=async-store-size"]
    run = opt(STORED, "--mosaic-legalize", "--output-format=json", *flags)
    assert run.status == 0
    assert ("async-store-size", "remark") in reported(run)


def test_with_every_rule_off_a_failure_is_still_reported(opt):
    flags = ["--output-format=json", *(f"--disable-rule={rule.name}" for rule in RULES)]
    run = opt(MISMATCHED, "--mosaic-verify", *flags)
    assert (run.status, reported(run)) == (1, [("invalid-op", "error")])
    run = opt(STORED, "--emit=lowered", *flags)
    assert (run.status, reported(run)) == (1, [("lowering-failed", "error")])


def test_disabled_rules_add_to_rules():
    for options in ({"disabled_rules": ["async-store-size"]}, {"disabled_rules": ["unknown"]}):
        found = run_pipeline(load(STORED), "mosaic-verify", rules={"no-kernel": "off"}, **options)
        names = [d.rule for d in found]
        assert ("async-store-size" in names) == (options["disabled_rules"] == ["unknown"])


@pytest.mark.usefixtures("warning_rule")
def test_a_warning_stops_nothing_and_is_given_once(opt):
    run = opt(WARNED, "--mosaic-verify", "--cse", "--mosaic-legalize")
    assert (run.status, run.out) == (0, opt(WARNED).out)
    assert run.err.count("warning: this may overflow [suspicious]") == 1


@pytest.mark.usefixtures("warning_rule")
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--error-rule=suspicious"], [("suspicious", "error")]),
        (["--warnings-as-errors"], [("suspicious", "error")]),
        (["--disable-rule=suspicious", "--warnings-as-errors"], []),
    ],
)
def test_a_warning_can_be_raised_or_turned_off(opt, flags, expected):
    run = opt(WARNED, "--mosaic-verify", "--output-format=json", *flags)
    assert (run.status, reported(run)) == (len(expected), expected)


@pytest.mark.usefixtures("warning_rule")
def test_a_warning_does_not_hide_the_native_error(opt):
    run = opt(MISMATCHED, "--mosaic-verify", "--output-format=json")
    assert (run.status, reported(run)) == (1, [("suspicious", "warning"), ("invalid-op", "error")])


def test_a_document_takes_standard_output_and_the_ir_goes_to_a_file(opt, tmp_path):
    run = opt(VALID, "--output-format=sarif", "-o", tmp_path / "out.mlir")
    assert (run.status, run.err, json.loads(run.out)["runs"][0]["results"]) == (0, "", [])
    assert "func.func @f" in (tmp_path / "out.mlir").read_text()
    assert opt(VALID, "--output-format=github").out == ""


def test_one_document_covers_every_part_and_undecodable_input(opt):
    run = opt(
        f"oops\n// -----\n{VALID}\n// -----\noops", "--split-input-file", "--output-format=json"
    )
    assert reported(run) == [("invalid-input", "error")] * 2
    assert [d["line"] for d in json.loads(run.out)["diagnostics"]] == [1, 5]
    run = opt(b"\xc3\x28", "--output-format=github")
    assert (run.status, run.err) == (1, "")
    assert run.out.startswith("::error title=invalid-input,file=")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_need_not_be_utf_8(tmp_path, capfd):
    path = tmp_path / "a\udcff\n,b.mlir"
    path.write_text(MISMATCHED)
    assert main([str(path), "--mosaic-verify", "--output-format=github"]) == 1
    assert "a\\xff%0A%2Cb.mlir,line=6," in capfd.readouterr().out

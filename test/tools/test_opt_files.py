"""`mosaic-opt` on many files, and on files as other tools leave them."""

import codecs
import io
import json
import os
import subprocess

import jax
import pytest

from mosaic_passes import load
from mosaic_passes.reading.input_limits import MAX_BYTES, MAX_NESTING
from mosaic_passes.rules import RULES
from mosaic_tools.opt import main
from support import programs
from support.kernels import dense, plain, sparse
from support.kernels.transfers import REPLICATED, Swap


@pytest.fixture(scope="module")
def valid():
    return plain.add_one().capture()


@pytest.fixture(scope="module")
def invalid():
    """The C++ verifier rejects it too."""
    return sparse.single().capture()


@pytest.fixture
def folder(tmp_path, monkeypatch, valid, invalid):
    monkeypatch.chdir(tmp_path)
    texts = {"a.mlir": valid, "zoë 日本.mlir": valid, "bad.mlir": invalid, "sub/a.mlir": valid}
    programs.write(tmp_path, texts)
    return tmp_path


def bytecode_of(operation):
    buffer = io.BytesIO()
    operation.write_bytecode(buffer)
    return buffer.getvalue()


def test_one_document_covers_every_file_and_the_worst_status_wins(folder, capfd):
    files = ["absent.mlir", "--mosaic-verify", "bad.mlir", "--output-format=json", "a.mlir"]
    assert main([*files, "-o", "out/"]) == 2
    absent, bad = json.loads(capfd.readouterr().out)["diagnostics"]
    assert (absent["file"], absent["rule"]) == ("absent.mlir", "invalid-input")
    assert (bad["rule"], bad["notes"][-1]["file"]) == ("sparse-mma-m", "bad.mlir")
    assert os.listdir("out") == ["a.mlir"]
    assert main(files[1:]) == 1


def test_standard_output_names_each_file_and_can_be_split_again(folder, capfd, opt):
    assert main(["a.mlir", "bad.mlir", "zoë 日本.mlir", "--mosaic-verify"]) == 1
    out = capfd.readouterr().out
    comments = [line for line in out.splitlines() if line.startswith("//")]
    assert comments == ["// a.mlir", "// -----", "// zoë 日本.mlir"]
    assert opt(out, "--split-input-file", "--mosaic-verify").out.count("gpu.launch") == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sub/a.mlir", "-o", "out/"], "would overwrite that of a.mlir"),
        (["bad.mlir", "-o", "."], "would overwrite the input a.mlir"),
        (["bad.mlir", "-o", "sub/a.mlir"], "need a folder"),
        (["bad.mlir", "--emit=cubin"], "need a folder"),
    ],
)
def test_outputs_that_would_clash_are_refused_first(folder, capfd, arguments, cause):
    def contents():
        return {path: path.is_dir() or path.read_bytes() for path in folder.rglob("*")}

    before = contents()
    assert main(["a.mlir", *arguments]) == 2
    assert cause in capfd.readouterr().err
    assert contents() == before


def test_a_path_may_be_any_bytes(folder, capfd):
    name = os.fsdecode(b"-caf\xe9.mlir")
    os.rename("bad.mlir", name)
    assert main(["--mosaic-legalize", "-o", "sub", "--", name, "zoë 日本.mlir"]) == 0
    assert {name, "zoë 日本.mlir"} < set(os.listdir("sub"))
    assert r"-caf\xe9.mlir: note: in this input" in capfd.readouterr().err


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF16_BE + text.replace("\n", "\r\n").encode("utf-16-be"),
        lambda text: f"// café\n{text}".encode("utf-16-le"),
        lambda text: f"// café\n{text}\x1a".encode("cp1252"),
        lambda text: bytecode_of(load(text).operation),
    ],
    ids=["utf-16-be", "utf-16-unmarked", "code-page", "bytecode"],
)
def test_a_module_that_the_verifier_rejects_reads_the_same(opt, invalid, encode):
    flags = ["--mosaic-legalize", "--mlir-print-debuginfo"]
    clean = opt(invalid, *flags)
    assert (clean.status, "[sparse-mma-m]" in clean.err) == (0, True)
    assert opt(encode(invalid), *flags) == clean


def test_a_location_may_name_a_path_that_is_not_utf_8(opt, invalid):
    run = opt(invalid.replace("sparse.py", r"\C3\A9sp\E4rse.py"), "--mosaic-verify")
    assert "ésp\ufffdrse.py" in run.err
    assert "[sparse-mma-m]" in run.err


@pytest.mark.parametrize(
    ("case", "rules", "count"),
    [
        (dense.matmul("wgmma"), [], 2),
        (dense.matmul(swizzles=(16, 16)), ["mma-operand-swizzle"], 1),
        (Swap((32,), layout=REPLICATED, tiling=(32,)).case(), ["async-store-size"], 2),
    ],
    ids=["valid", "fails-in-inference", "fails-after-it"],
)
def test_jaxs_dumps_get_the_captures_verdict(opt, tmp_path, monkeypatch, case, rules, count):
    texts = [case.capture()]
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    case.check(rules={rule.name: "off" for rule in RULES})
    texts += [path.read_text() for path in tmp_path.glob("*_layout_inference.txt")]
    assert len(texts) == 1 + count
    for text in texts:
        report = json.loads(opt(text, "--mosaic-verify", "--output-format=json").out)
        assert sorted({diagnostic["rule"] for diagnostic in report["diagnostics"]}) == rules


def stablehlo():
    return jax.jit(jax.numpy.sin).lower(1.0).compiler_ir().operation


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: "", "it is empty"),
        (lambda text: text[: text.index("module")], "cut off before its module"),
        (lambda text: text[: text.index("gpu.launch")], "seems to be cut off"),
        (lambda text: text[: text.rindex("\n#loc")], "seems to be cut off"),
        (lambda text: text.encode("utf-16")[:-1], "UTF-16 text is damaged"),
        (lambda text: bytecode_of(load(text).operation)[:500], "may be cut off or damaged"),
        (lambda text: bytes(len(text)), "holds zero bytes"),
        (lambda text: text.replace("add", "àdd").encode("cp1252"), "holds the byte 0xe0"),
        (lambda text: text.replace("  gpu.", "\xa0gpu."), "U+00A0 NO-BREAK SPACE"),
        (lambda text: str(stablehlo()), "this is StableHLO"),
        (lambda text: bytecode_of(stablehlo()), "this is StableHLO"),
        (lambda text: ".version 9.0\n.target sm_90a\n", "this is PTX"),
        (lambda text: "gpu.module @kernels {}", "already lowered"),
    ],
)
def test_a_file_that_is_no_whole_module_gets_one_message(opt, valid, spoil, cause):
    run = opt(spoil(valid), "--mosaic-verify")
    assert (run.status, run.out, run.err.count("error: ")) == (1, "", 1)
    assert cause in run.err


def test_lowered_ir_is_refused_by_the_passes_alone(opt, valid):
    lowered = opt(valid, "--emit=lowered").out
    without_record = load(lowered).operation
    for name in ("mosaic_opt.capture", "mosaic_opt.lowered"):
        del without_record.attributes[name]
    for text in (lowered, str(without_record)):
        assert "already lowered" in opt(text, "--mosaic-legalize").err
        assert opt(text, "--cse").status == 0
    assert (
        opt(dense.matmul(swizzles=(128, 128), lane=True).capture(), "--mosaic-verify").status == 0
    )


def call_stack(depth):
    calls = (f"#l{i + 1} = loc(callsite(#l{i} at #l0))\n" for i in range(depth))
    return f'#l0 = loc("a.py":1:1)\n{"".join(calls)}"no.op"() : () -> () loc(#l{depth})'


def test_input_past_the_limits_never_reaches_the_parser(tmp_path):
    deep = 100_000
    cases = {
        "regions": ("module {" * deep + "}" * deep, "nested deeper than the limit of 128"),
        "types": (f"!t = {'tuple<' * deep}{'>' * deep}", "nested deeper than the limit of 128"),
        "affine": (f"#m = affine_map<(i) -> ({'-' * deep}i)>", "longer than the limit"),
        "aliases": (call_stack(deep), "nested deeper than the limit of 4096"),
        "fewer aliases": (call_stack(2000), "unknown operation 'no.op'"),
        "large": ("", "larger than the limit of 256 MiB"),
    }
    within = f"// {'(' * deep}\n" + "module {" * MAX_NESTING + "}" * MAX_NESTING
    programs.write(tmp_path, {"within": within} | {name: text for name, (text, _) in cases.items()})
    os.truncate(tmp_path / "large", MAX_BYTES + 1)
    command = [programs.command("mosaic-opt"), "within", *cases, "--mosaic-verify"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    errors = [line for line in run.stderr.splitlines() if "error: " in line]
    for error, (_, cause) in zip(errors, cases.values(), strict=True):
        assert cause in error
    assert (run.returncode, run.stdout.count("module")) == (1, MAX_NESTING)
    assert len(run.stderr) < 5000

"""The command line: its outputs, its exit statuses and its answers to bad input."""

import io
import pathlib
import re
import subprocess
import sys

import pytest

from mosaic_passes import load
from support.kernels import dense, plain, sparse
from support.ptx import kernels_in

STORED = pathlib.Path(__file__).parent / "Inputs" / "capture-v1.mlir"


@pytest.fixture(scope="module")
def captured():
    return dense.matmul(swizzles=(16, 16)).capture()


def without_record(text):
    return re.sub(r", mosaic_opt\.capture = \{[^}]*\}", "", text)


def test_a_stored_file_of_format_version_1_still_compiles(opt):
    run = opt(STORED.read_bytes(), "--mosaic-legalize", "--emit=ptx")
    assert run.status == 0
    assert "remark: padded the transfer from 120 to 512 bytes" in run.err
    assert "st.async" in run.out


def test_every_stage_can_be_stored_and_taken_up_again(opt, captured, tmp_path):
    direct = opt(captured, "--mosaic-legalize", "--emit=ptx").out
    legal = opt(captured, "--mosaic-legalize", "--canonicalize", "--mlir-print-op-generic").out
    lowered = opt(legal, "--emit=lowered").out
    assert '"mosaic_gpu.' not in lowered
    assert kernels_in(opt(lowered, "--emit=ptx").out) == kernels_in(direct) != []
    assert opt(legal, "--emit=cubin", "-o", tmp_path / "out.cubin").status == 0
    assert (tmp_path / "out.cubin").read_bytes().startswith(b"\x7fELF")


def test_arch_retargets_the_module(opt, captured):
    assert (
        ".target sm_103a" in opt(captured, "--mosaic-legalize", "--emit=ptx", "--arch=sm_103a").out
    )
    assert "wgmma" in opt(captured, "--mosaic-legalize", "--emit=ptx", "-arch", "sm_90a").out
    run = opt(captured, "--mosaic-reswizzle", "--emit=ptx", "-arch", "sm_90a")
    assert (run.status, run.out) == (1, "")
    assert "[op-not-on-target]" in run.err


def test_emitting_verifies_first_and_a_failure_keeps_the_output_file(opt, captured, tmp_path):
    output = tmp_path / "out.ptx"
    output.write_text("precious")
    run = opt(captured, "--emit=ptx", "-o", output)
    assert run.status == 1
    assert "[mma-operand-swizzle]" in run.err
    assert output.read_text() == "precious"


def test_a_native_pass_never_gets_invalid_ir(opt):
    run = opt(sparse.single().capture(), "--canonicalize", "--mosaic-legalize")
    assert run.status == 1
    assert "[sparse-mma-m]" in run.err


def test_a_module_without_a_record_is_not_lowered_on_a_guess(opt):
    text = dense.matmul(auto_barriers=False).capture()
    refused = opt(without_record(text), "--emit=ptx")
    assert refused.status == 1
    assert "--auto-barriers=on or =off" in refused.err
    on, off = (
        opt(without_record(text), "--emit=ptx", f"--auto-barriers={s}").out for s in ("on", "off")
    )
    assert kernels_in(off) == kernels_in(opt(text, "--emit=ptx").out) != kernels_in(on)

    run = opt(without_record(dense.inline_copy().capture()), "--emit=ptx", "--auto-barriers=on")
    assert run.status == 1
    assert "its TMA descriptors are unknown" in run.err


def as_bytecode(text):
    buffer = io.BytesIO()
    load(text).operation.write_bytecode(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        as_bytecode,
    ],
    ids=["crlf", "bom", "utf-16", "bytecode"],
)
def test_other_encodings_read_the_same(opt, captured, encode):
    assert opt(encode(captured), "--mosaic-legalize") == opt(captured, "--mosaic-legalize")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[: len(text) // 2], "error: "),
        (lambda text: b"\x80\x81binary", "neither MLIR bytecode nor UTF-8"),
        (
            lambda text: text.replace("format_version = 1", "format_version = 2"),
            "upgrade mosaic-opt",
        ),
        (lambda text: text.replace("auto_barriers = true", "auto_barriers = 3"), "the wrong type"),
        (lambda text: text.replace("tcgen05_mma", "tcgen06_mma"), "mosaic_gpu.tcgen06_mma"),
        (lambda text: text.replace("arith.addi", "nope.addi", 1), "nope"),
        (lambda text: text.replace("offset = 0 : i32", "", 1), "requires attribute 'offset'"),
        (lambda text: "func.func @f() { return }", "names no architecture"),
        (lambda text: text.replace("arch_major = 10", "arch_major = 7"), "sm_70, which is not"),
    ],
)
def test_bad_input_names_its_cause(opt, captured, spoil, cause):
    run = opt(spoil(captured), "--mosaic-legalize", "--emit=ptx")
    assert (run.status, run.out) == (1, "")
    assert cause in run.err
    assert "[invalid-input]" in run.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--mosaic-verfy"], "'mosaic-verfy' to the pipeline: no such pass"),
        (["--pass-pipeline=builtin.module(cse"], "unbalanced brackets"),
        (["--pass-pipeline=func.func(mosaic-verify)"], "runs on the whole module"),
        (["--pass-pipeline=cse", "--cse"], "cannot be combined"),
        (["--arch=sm_75"], "the nearest is sm_80"),
        (["-o", "/no/such/folder/out.mlir"], "cannot write"),
    ],
)
def test_a_wrong_call_exits_with_2(opt, flags, cause):
    run = opt("module {}", *flags)
    assert run.status == 2
    assert cause in run.err


def test_verifying_does_not_import_jax(tmp_path):
    path = tmp_path / "kernel.mlir"
    path.write_text(plain.add_one().capture())
    program = (
        "import sys; from mosaic_tools.opt import main; status = main(sys.argv[1:]);"
        "sys.exit(status or 3 * ('jax' in sys.modules))"
    )
    command = [sys.executable, "-c", program, path, "--mosaic-verify", "-o", tmp_path / "out"]
    assert subprocess.run(command, check=False).returncode == 0

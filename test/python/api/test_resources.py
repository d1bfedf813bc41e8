"""`kernel.resources`, `--emit=resources` and `--max-spill-bytes`."""

import dataclasses
import itertools
import json
import subprocess

import pytest

from mosaic_opt import Limits, Resources, modules
from mosaic_opt.toolchain import assembler
from mosaic_opt.toolchain.packages import find_ptxas
from mosaic_opt.toolchain.ptxas_report import resources_in
from mosaic_opt.toolchain.ptxas_tap import PtxasTap
from mosaic_passes import TARGETS, load, run_pipeline
from support.case import line_of
from support.kernels import demanding, dense, plain, sparse, transfers


@pytest.fixture(scope="module")
def spilling():
    case = demanding.spilling()
    return case.compile().resources, case.capture()


def layout(buffers):
    return [(b.space, b.kind, b.shape, b.dtype, b.offset, b.size) for b in buffers]


def test_every_buffer_is_listed_with_its_line():
    used = dense.matmul().compile().resources
    assert layout(used.buffers) == [
        ("smem", "buffer", (128, 64), "f16", 0, 16384),
        ("smem", "buffer", (64, 64), "f16", 16384, 8192),
        ("smem", "barrier", (1,), "barrier", 24576, 8),
        ("smem", "barrier", (1,), "barrier", 24584, 8),
        ("smem", "tmem-address", (), "i32", 24592, 4),
        ("tmem", "buffer", (128, 64), "f32", 0, 64),
    ]
    assert (used.occupied("smem"), used.occupied("tmem")) == (used.smem_bytes, used.tmem_columns)
    assert (used.threads, used.limits, used.advisories) == (128, Limits(255, 232448, 512), ())
    assert {buffer.file for buffer in used.buffers} == {dense.__file__}
    first_use = line_of(dense.matmul, "copy_gmem_to_smem(a, a_smem")
    assert first_use in [(b.file, b.line) for b in used.buffers if b.kind == "barrier"]
    assert "SMEM: 24,596 of 232,448 bytes (11%)" in str(used)


def test_a_union_counts_once():
    used = demanding.tmem_union().compile().resources
    union, alone = (buffer for buffer in used.buffers if buffer.space == "tmem")
    assert (union.kind, union.size, alone.offset, used.occupied("tmem")) == ("union", 64, 64, 96)
    assert [(m.offset, m.size) for m in union.members] == [(0, 64), (0, 32), (32, 32)]
    used = dense.union_wgmma(128, punned=False).compile().resources
    assert [len(buffer.members) for buffer in used.buffers] == [2, 0, 0]
    assert sum(buffer.size for buffer in used.buffers) == used.smem_bytes


def test_scopes_that_share_memory_count_once():
    used = demanding.successive_scopes().compile().resources
    assert [(b.offset, b.size, (b.file, b.line)) for b in used.buffers] == [
        (0, 2048, line_of(demanding.successive_scopes, "512")),
        (0, 1024, line_of(demanding.successive_scopes, "256")),
    ]
    assert used.occupied("smem") == used.smem_bytes == 2048
    assert "(1,024)" in str(used)


@pytest.mark.parametrize(
    ("case", "kinds"),
    [
        (lambda: sparse.single(staged=True), {"staging"}),
        (transfers.row_maxima, {"staging", "reduction"}),
        (lambda: dense.matmul(n=24, k=72), set()),
    ],
)
def test_a_rewritten_kernel_is_the_same_from_python_and_from_a_file(case, kinds):
    used = case().compile(legalize=True).resources
    module = load(case().capture())
    run_pipeline(module, ["mosaic-legalize"])
    assert modules.to_binary(module).resources == used
    assert kinds <= {buffer.kind for buffer in used.buffers}
    assert not any(a.overlaps(b) for a, b in itertools.combinations(used.buffers, 2))
    assert max(b.end for b in used.buffers if b.space == "smem") == used.smem_bytes


def test_a_lane_kernel_has_totals_and_no_list():
    used = dense.matmul(lane=True, swizzles=(128, 128)).compile().resources
    assert (used.buffers, used.occupied("smem")) == (None, None)
    assert (used.smem_bytes, used.tmem_columns) == (24596, 64)
    assert "no list of buffers" in str(used)


def test_five_figures_still_make_resources():
    assert "registers: 1 per thread\nspills: 2 bytes stored" in str(Resources(1, 2, 3, 4, 5))


def test_more_threads_get_fewer_registers(spilling):
    limits = [Limits.of(TARGETS["sm_90a"], 128 * n).registers for n in (1, 2, 3, 5)]
    assert limits == [255, 255, 168, 96]
    used, _ = spilling
    assert used.registers == used.limits.registers == 64
    assert min(used.spill_store_bytes, used.spill_load_bytes, used.stack_bytes) > 0
    assert used.advisories == ()


def test_a_serialized_wgmma_gets_an_advisory():
    used = demanding.serialized_wgmma().compile().resources
    assert "advisory: wgmma.mma_async instructions are serialized" in str(used)
    assert {advisory.code[:3] for advisory in used.advisories} == {"C75"}


def test_an_ignored_setmaxnreg_gets_an_advisory(tmp_path):
    ptx = ".version 8.0\n.target sm_90a\n.entry k() { setmaxnreg.dec.sync.aligned.u32 40; }"
    command = [find_ptxas(), "-v", "-arch=sm_90a", "--input-as-string", ptx]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    [advisory] = resources_in(log, smem_bytes=0, tmem_columns=0).advisories
    assert advisory.message.startswith("'setmaxnreg' ignored")


def test_one_run_of_ptxas_gives_what_a_second_would(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(assembler, "_assemble")
        first = plain.add_one().compile()
    monkeypatch.setattr(PtxasTap, "take", lambda *_: None)
    second = plain.add_one().compile()
    assert (first.cubin, first.resources) == (second.cubin, second.resources)


def test_resources_are_emitted_as_text_and_as_json(opt, spilling):
    used, text = spilling
    assert opt(text, "--emit=resources").out == f"kernel body, for sm_90a\n{used}\n"
    document = json.loads(opt(text, "--emit=resources-json").out)
    assert document == {"name": "body", **json.loads(json.dumps(dataclasses.asdict(used)))}


@pytest.mark.parametrize("kind", ["ptx", "cubin", "resources"])
def test_too_many_spills_fail_the_build(opt, spilling, tmp_path, kind):
    (used, text), output = spilling, tmp_path / "out"
    output.write_bytes(b"old")
    run = opt(text, f"--emit={kind}", "-o", output, "--max-spill-bytes", used.spill_bytes - 1)
    assert (run.status, output.read_bytes()) == (1, b"old")
    assert "[spill-budget]" in run.err
    run = opt(text, f"--emit={kind}", "-o", output, "--max-spill-bytes", used.spill_bytes)
    assert run.status == 0
    assert output.read_bytes() != b"old"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-spill-bytes=0"], "needs --emit"),
        (["--max-spill-bytes=-1", "--emit=ptx"], "not a number of bytes"),
        (["--emit=resources", "--output-format=json"], "--emit=resources-json"),
    ],
)
def test_a_flag_that_would_do_nothing_is_a_wrong_call(opt, flags, cause):
    run = opt("", *flags)
    assert run.status == 2
    assert cause in run.err.partition("error:")[2]

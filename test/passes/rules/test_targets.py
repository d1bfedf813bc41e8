"""What each target has and lacks, and what is said of a GPU that the tables do not know."""

import dataclasses
import re
import subprocess

import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

import mosaic_opt
from mosaic_opt.toolchain.packages import find_ptxas
from mosaic_passes import TARGETS, load, run_pipeline
from mosaic_passes.core import releases
from mosaic_passes.hardware.instructions import unmet_needs
from mosaic_passes.hardware.targets import Feature, target_named
from support.case import HOPPER, line_of
from support.kernels import dense
from support.kernels import older_gpus as older

pytestmark = pytest.mark.skipif(
    releases.NUMBERS < (0, 12, 1), reason="older releases lower less for these targets"
)

MISSING, CP_ASYNC = "feature-not-on-target", "cp-async"
INSTRUCTIONS = {
    Feature.FP8: "cvt.rn.satfinite.e4m3x2.f32 h, r, r",
    Feature.TMA: "fence.proxy.async",
    Feature.CLUSTERS: "mapa.shared::cluster.u32 r, r, r",
    Feature.SETMAXNREG: "setmaxnreg.inc.sync.aligned.u32 232",
    Feature.STMATRIX: "stmatrix.sync.aligned.m8n8.x1.shared.b16 [r], {r}",
    Feature.DEPENDENT_LAUNCH: "griddepcontrol.wait",
    Feature.WIDE_F64_MMA: "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
    "{d, d, d, d}, {d, d}, {d}, {d, d, d, d}",
    Feature.WIDE_ATOMICS: "red.global.add.noftz.bf16x2 [d], r",
    Feature.INTEGER_PAIRS: "max.s16x2 r, r, r",
    Feature.BF16_MATH: "sub.bf16x2 r, r, r",
    Feature.COUNTED_ARRIVALS: "mbarrier.arrive.shared.b64 _, [r], 4",
    Feature.MULTIMEM: "multimem.red.release.sys.global.add.u32 [d], r",
    Feature.FP4: "cvt.rz.satfinite.ue8m0x2.f32 h, r, r",
    Feature.LAUNCH_CONTROL: "clusterlaunchcontrol.try_cancel.async.shared::cta"
    ".mbarrier::complete_tx::bytes.b128 [r], [r]",
    Feature.TMA_GATHER: "cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group "
    "[d, {r, r, r, r, r}], [r]",
    Feature.INTEGER_TCGEN05: "tcgen05.mma.cta_group::1.kind::i8 [r], d, d, r, p",
    Feature.TMEM_LOAD_REDUCE: "tcgen05.ld.red.sync.aligned.32x32b.x2.max.f32 {r, r}, r, [r]",
    Feature.MORE_SCALES: "cvt.rn.f16x2.ue5m3x2 r, h",
}


@pytest.mark.parametrize("arch", TARGETS)
def test_ptxas_agrees_with_the_table(arch, tmp_path):
    variant = arch + "a" * arch.startswith("sm_12")
    head = f".version 9.4\n.target {variant}\n.address_size 64\n.entry k() {{"
    head += ".reg .b16 h; .reg .b32 r; .reg .b64 d; .reg .pred p;\n"
    (source := tmp_path / "k.ptx").write_text(head + ";\n".join([*INSTRUCTIONS.values(), "}"]))
    command = [find_ptxas(), f"-arch={variant}", source, "-o", tmp_path / "k.cubin"]
    log = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    if "Unsupported .version" in log or "not defined for option" in log:
        pytest.skip("this ptxas is too old")
    refused = {int(line) - head.count("\n") - 1 for line in re.findall(r"line (\d+); error", log)}
    lacking = [feature for feature in INSTRUCTIONS if not TARGETS[arch].has(feature)]
    assert [list(INSTRUCTIONS)[number] for number in sorted(refused)] == lacking


def test_an_instruction_is_known_by_its_opcode_alone():
    text = "// stmatrix.sync\n{ .reg .b32 elect; @p fence.proxy.async; bar.sync 0; }"
    assert unmet_needs(text, TARGETS["sm_80"]) == ((Feature.TMA, "fence.proxy.async"),)


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("sm_122", "sm_121"), ("sm_90", "sm_90a"), ("sm_120a", "sm_120"), ("8.7", "sm_86")],
)
def test_an_unknown_name_gets_the_nearest(name, nearest):
    with pytest.raises(ValueError, match=f"the nearest is {nearest}$"):
        target_named(name)


def test_a_target_that_the_tools_lack_is_their_fault(monkeypatch):
    future = dataclasses.replace(TARGETS["sm_121"], name="sm_199", capability=(19, 9))
    monkeypatch.setitem(TARGETS, future.name, future)
    case = older.elementwise(lambda x: x + 1, "float32", arch=future.name)
    with pytest.raises(mosaic_opt.ToolchainError, match="does not know sm_199"):
        case.compile()


def _quads(x):
    return jnp.maximum(x + x, 1) - x


VALID = {
    "whole rows": lambda: older.window((64, 64), (32, 64), (8, 0)),
    "a swizzled window": lambda: older.window((128, 128), (64, 64), (64, 64), 128),
    "a pipeline": lambda: older.pipelined_matmul(64, 32, 64, dtype="int8", arch="sm_86"),
    "8-bit floats": lambda: older.loaded_matmul(64, 32, 32, "float8_e4m3fn", "sm_89"),
    "8-bit integers": lambda: older.elementwise(_quads, "int8", arch="sm_107a"),
    "TMA": lambda: older.staged_store("sm_121"),
    "tcgen05": lambda: dense.matmul(arch="sm_110a"),
}


@pytest.mark.parametrize("name", VALID)
def test_a_valid_kernel_runs_as_written(name):
    assert VALID[name]().assert_simulates_right(legalize=True) == []


MENDED = {
    "some columns": (lambda: older.window((64, 128), (64, 64)), CP_ASYNC),
    "the same in Lane": (lambda: older.window((64, 128), (64, 64), lane=True), CP_ASYNC),
    "unaligned rows": (lambda: older.window((64, 68), (64, 64), swizzle=128), CP_ASYNC),
    "inside a tile": (lambda: older.window((128, 64), (64, 64), (4, 0), 128), CP_ASYNC),
    "an odd pipeline": (lambda: older.pipelined_matmul(5, 7, 9), CP_ASYNC),
    "a delay": (lambda: older.pipelined_matmul(64, 32, 64, 6, delays=(0, 1), stages=3), CP_ASYNC),
    "a TMA store": (older.staged_store, MISSING),
    "pairs of i16": (lambda: older.elementwise(lambda x: jnp.maximum(x, 1), "int16"), MISSING),
    "i8 to bf16": (
        lambda: older.elementwise(lambda x: x.astype("bfloat16"), "int8"),
        "narrow-cast",
    ),
}


@pytest.mark.parametrize("name", MENDED)
def test_what_ampere_lacks_is_mended(name):
    build, rule = MENDED[name]
    assert rule in {d.rule for d in build().check().diagnostics if d.severity == "error"}
    found = build().assert_simulates_right(legalize=True)
    assert {d.rule for d in found if d.severity != "remark"} <= {"slow-rewrite"}


def _tma_load(x, out, smem, barrier):
    plgpu.copy_gmem_to_smem(x, smem, barrier)  # At fault.


def _bf16_atomic(x, out, smem, barrier):
    plgpu.atomic_add(smem, x[...])  # At fault.


def _warp_arrives(x, out, smem, barrier):
    @plgpu.warp_map
    def _(warp):
        pl.when(warp == 0)(lambda: plgpu.barrier_arrive(barrier))  # At fault.


def _steals_work(x, out, smem, barrier):
    plgpu.dynamic_scheduling_loop(("g",))(lambda _: None)  # At fault.


def _own_ptx(x, out, smem, barrier):
    void, text = "!llvm.void", "{ .reg .b64 d; add.f32x2 d, d, d; }"
    add = lambda _: llvm.inline_asm(ir.Type.parse(void), [], text, "", has_side_effects=True)  # noqa: E731
    plgpu.inline_mgpu()(lambda ctx: (add(ctx), None)[1])()  # At fault.


@pytest.mark.parametrize(
    ("statement", "options"),
    [
        (_tma_load, {}),
        (_bf16_atomic, {"dtype": "bfloat16"}),
        (_bf16_atomic, {"dtype": "bfloat16", "lane": True}),
        (_warp_arrives, {}),
        (_steals_work, {"arch": HOPPER, "grid": (1,), "grid_names": ("g",)}),
        (_own_ptx, {}),
    ],
)
def test_a_missing_instruction_is_named_at_its_line(statement, options):
    with pytest.raises(mosaic_opt.KernelError) as raised:
        older.copying(statement, **options).compile(legalize=True)
    [error] = (d for d in raised.value.diagnostics if d.severity == "error")
    assert (error.rule, error.file, error.line) == (MISSING, *line_of(statement, "At fault"))


@pytest.mark.parametrize(
    "case",
    [
        older.loaded_matmul(64, 32, 32, "float8_e4m3fn"),
        older.copying(lambda *_: None, cluster=(2,), cluster_names=("c",)),
    ],
)
def test_ampere_has_no_8_bit_floats_and_no_clusters(case):
    assert [d.rule for d in case.check().diagnostics] == [MISSING]


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        (dense.matmul(arch=HOPPER), "op-not-on-target"),
        (
            older.copying(lambda *_: None, arch=HOPPER, cluster=(32,), cluster_names=("c",)),
            "cluster-size",
        ),
        (older.window((64, 68), (64, 64), swizzle=128), CP_ASYNC),
    ],
)
def test_no_limit_is_claimed_of_an_unknown_gpu(case, rule):
    def rules_for(text):
        return [d.rule for d in run_pipeline(load(text), "mosaic-verify")]

    text = case.capture()
    assert rules_for(text) == [rule]
    assert rules_for(re.sub(r"arch_major = \d+", "arch_major = 13", text)) == []

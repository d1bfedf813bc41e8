"""Kernels that never become dialect IR get the same rules as those that do."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from support.case import HOPPER, Case, array, line_of
from support.kernels import dense, plain, sparse, transfers
from support.kernels.transfers import REPLICATED, Swap

TCGEN05 = line_of(dense.matmul, "plgpu.tcgen05_mma")
WGMMA = line_of(dense.matmul, "plgpu.wgmma")
SPARSE = line_of(sparse.single, "plgpu.tcgen05_mma")
STORE = line_of(transfers.Swap.case, "plgpu.async_store_smem")
SHAPE, SWIZZLE, TARGET = "mma-shape-mismatch", "mma-operand-swizzle", "op-not-on-target"
BOTH_WAYS = "give the accumulator 128 rows, or the LHS 64 rows"

FAULTS = {
    "tcgen05_m": (dense.matmul(acc_shape=(64, 64)), SHAPE, TCGEN05, BOTH_WAYS),
    "tcgen05_n": (dense.matmul(acc_shape=(128, 32)), SHAPE, TCGEN05, "or the RHS 32 columns"),
    "wgmma_m": (dense.matmul("wgmma", acc_shape=(64, 64)), SHAPE, WGMMA, BOTH_WAYS),
    "mma_m": (
        dense.register_mma((64, 64)),
        SHAPE,
        line_of(dense.register_mma, "plgpu.mma"),
        BOTH_WAYS,
    ),
    "inside_a_pipeline": (
        dense.pipelined_wgmma(128, acc_rows=128),
        SHAPE,
        line_of(dense.pipelined_wgmma, "plgpu.wgmma("),
        "give the accumulator 64 rows",
    ),
    "sparse_lane": (sparse.single(swizzle=128, lane=True), "sparse-mma-m", SPARSE, "128-row tile"),
    "short_metadata": (sparse.single(metadata_rows=64), "sparse-mma-m", SPARSE, "128-row tile"),
    "tcgen05_lane": (
        dense.matmul(swizzles=(16, 16), lane=True),
        SWIZZLE,
        TCGEN05,
        "SwizzleTransform",
    ),
    "wgmma_lane": (dense.matmul("wgmma", lane=True), SWIZZLE, WGMMA, "SwizzleTransform"),
    "narrow": (
        dense.matmul("wgmma", n=8, swizzles=(16, 16)),
        SWIZZLE,
        WGMMA,
        "multiple of 32 bytes",
    ),
    "store_lane": (
        Swap((30,), layout=REPLICATED, lane=True).case(),
        "async-store-size",
        STORE,
        "512",
    ),
    "tcgen05_on_hopper": (dense.matmul(arch=HOPPER), TARGET, TCGEN05, "sm_100a, sm_103a"),
    "on_hopper_lane": (
        dense.matmul(swizzles=(32, 32), arch=HOPPER, lane=True),
        TARGET,
        TCGEN05,
        "wgmma",
    ),
    "wgmma_on_blackwell": (
        dense.matmul("wgmma", arch="sm_103a"),
        TARGET,
        WGMMA,
        "compile for sm_90a",
    ),
}
FIXABLE = ["sparse_lane", "short_metadata", "tcgen05_lane", "wgmma_lane", "narrow", "store_lane"]
FIXABLE += ["wgmma_on_blackwell", "tcgen05_on_hopper", "on_hopper_lane"]


@pytest.mark.parametrize("name", FIXABLE)
def test_what_pallas_refuses_is_let_through_to_the_rewrites(name):
    case, rule, place, _ = FAULTS[name]
    [error] = case.check().diagnostics
    assert "or let --mosaic-legalize" in error.help
    first, *_ = case.assert_simulates_right(legalize=True, lockstep=False)
    assert (first.severity, first.rule, (first.file, first.line)) == ("remark", rule, place)
    assert ("under Warpgroup semantics" in first.message) == name.endswith("lane")


def test_a_lane_kernel_that_no_rewrite_mends_keeps_its_error_and_learns_why():
    [error] = sparse.single(swizzle=128, lane=True, spare_tmem=400).check(legalize=True).diagnostics
    assert (error.rule, error.help) == ("sparse-mma-m", "use a 128-row tile")
    assert "under Warpgroup semantics" in error.notes[-1].message
    assert "24 more than the 512" in error.notes[-1].message


def test_a_valid_lane_kernel_stays_one():
    case = dense.matmul(swizzles=(128, 128), lane=True)
    assert case.compile(legalize=True).diagnostics == ()


def test_pallas_refuses_an_odd_tmem_buffer_unless_it_is_legalized_or_captured(opt):
    def fn(*args):
        return dense.matmul(m=32).fn(*args)

    case = Case(fn, (array((32, 64), "float16"), array((64, 64), "float16")))
    assert case.check(legalize=True).ok
    assert [error.rule for error in case.check().diagnostics] == ["tmem-shape"]
    with pytest.raises(ValueError, match="Unsupported shape"):
        plgpu.TMEM((32, 64), jnp.float32)
    text = case.capture()
    assert re.findall(r"\[([a-z-]+)\]\n", opt(text, "--mosaic-verify").err) == ["mma-m"]
    assert "tcgen05.mma" in opt(text, "--mosaic-legalize", "--emit=ptx").out


def test_an_odd_tmem_buffer_without_an_mma_is_an_error_until_padded():
    def fn(x):
        def body(x, out, parked):
            plgpu.async_store_tmem(parked, x[...])
            out[...] = plgpu.async_load_tmem(parked)

        return plgpu.kernel(body, out_type=x, scratch_types=[plgpu.TMEM(x.shape, x.dtype)])(x)

    x = array((32, 64), "float32")
    [error] = mosaic_opt.check(fn, x).diagnostics
    assert (error.rule, error.help.split(",")[0]) == ("tmem-shape", "make it 64x64")
    [remark] = mosaic_opt.check(fn, x, legalize=True).diagnostics
    assert (remark.rule, remark.severity) == ("tmem-shape", "remark")


@pytest.mark.parametrize(
    ("name", "legalize"),
    [(name, False) for name in FAULTS] + [(name, True) for name in FAULTS if name not in FIXABLE],
)
def test_the_rule_the_line_and_the_help(name, legalize):
    case, rule, place, help_ = FAULTS[name]
    report = case.check(legalize=legalize)
    [error] = report.diagnostics
    assert not report.ok
    assert (error.rule, (error.file, error.line)) == (rule, place)
    assert help_ in error.help

    with pytest.raises(mosaic_opt.KernelError) as compiled:
        case.compile(legalize=legalize)
    with (
        pytest.raises(mosaic_opt.KernelError) as enabled,
        mosaic_opt.enable(legalize, arch=case.arch),
    ):
        jax.jit(case.fn).trace(*case.args).lower(lowering_platforms=("cuda",))
    assert compiled.value.diagnostics == enabled.value.diagnostics == (error,)


def test_a_diagnostic_shows_the_users_line():
    [error] = sparse.single().check().diagnostics
    header, source, caret, allocation, note, help_ = str(error).splitlines()
    assert header == (
        f"{SPARSE[0]}:{SPARSE[1]}:9: error: sparse tcgen05 MMA needs M=128, but the accumulator "
        "is 64x128 [sparse-mma-m]"
    )
    assert source.index("plgpu.tcgen05_mma") == caret.index("^")
    assert allocation.endswith("note: the 64x128 f32 TMEM buffer is allocated here")
    assert note == f"note: this is a limit of JAX {jax.__version__}; the hardware allows M=64"
    assert help_ == (
        "help: use a 128-row tile, or let --mosaic-legalize pad it (in Python, legalize=True)"
    )


def test_every_kernel_of_a_function_is_checked():
    first, second = sparse.single(), dense.matmul(swizzles=(16, 16))
    both = Case(lambda *args: (first.fn(*args[:3]), second.fn(*args[3:])), first.args + second.args)
    assert [d.rule for d in both.check().diagnostics] == ["sparse-mma-m", SWIZZLE]


def test_an_unexplained_failure_keeps_jaxs_words_and_gets_a_line():
    def body(x, out):
        out[...] = x[...] + jnp.ones(3)

    [error] = Case(plgpu.kernel(body, out_type=plain.VECTOR), (plain.VECTOR,)).check().diagnostics
    assert (error.rule, error.file) == ("lowering-failed", __file__)
    assert "incompatible shapes" in error.message


def test_a_python_error_in_the_body_is_a_diagnostic():
    def body(x, out):
        raise KeyError("M mismatch")

    [error] = Case(plgpu.kernel(body, out_type=plain.VECTOR), (plain.VECTOR,)).check().diagnostics
    assert (error.rule, error.message) == ("lowering-failed", "KeyError: 'M mismatch'")
    assert (error.file, error.line) == line_of(body, "raise")


def test_what_only_ptxas_rejects_is_not_ok():
    case = dense.matmul("wgmma", n=40, k=128, dtype="int8")
    [error] = case.check(rules={"mma-n": "off"}).diagnostics
    assert error.rule == "lowering-failed"
    assert "m64n40k32" in error.message
    assert error.file == TCGEN05[0]

"""Each MMA rule names the line, the values and the limit, and its help leads to a valid kernel."""

import dataclasses
import inspect
import linecache
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.mosaic.gpu import layout_inference
from jax.experimental.pallas import mosaic_gpu as plgpu

from mosaic_opt.jax_internals.session import Mode, current_session
from support.case import HOPPER, Case, array
from support.generated import Mma, Scaled, Sparse, Tcgen05, Wgmma
from support.generated.product import E4M3, E5M2
from support.generated.scaled import E8M0, FP4
from support.kernels import dense

INT8 = {"dtype": "int8", "acc_dtype": "int32", "transpose_b": True}
K_MAJOR = {"transpose_b": True}
JAX, HARDWARE = "limit of JAX", "limit of the hardware"


def only_error(config, rule, limit):
    *before, error = config.case().check().diagnostics
    # An N-major RHS of 20 columns has rows that TMA cannot copy, whatever the MMA does.
    is_uncopyable = config == Wgmma(64, 20, 16, arch=HOPPER)
    assert [found.rule for found in before] == ["tma-alignment"] * is_uncopyable
    assert (error.rule, error.severity) == (rule, "error")
    assert error.file == inspect.getsourcefile(type(config))
    assert re.search(r"plgpu\.\w*mma\(", linecache.getline(error.file, error.line))
    assert limit in error.notes[-1].message
    return error


SIZES = [
    (Wgmma(96, 16, 16, arch=HOPPER), "m", HARDWARE, [64, 128]),
    (Wgmma(64, 20, 16, arch=HOPPER, **K_MAJOR), "n", HARDWARE, [16, 24]),
    # An N-major RHS needs rows of 32 bytes, which N=24 lacks.
    (Wgmma(64, 20, 16, arch=HOPPER), "n", HARDWARE, [16, 32]),
    # JAX lowers this one, and ptxas refuses it.
    (Wgmma(64, 40, 32, arch=HOPPER, **INT8), "n", HARDWARE, [32, 48]),
    (Wgmma(64, 16, 24, arch=HOPPER), "k", HARDWARE, [16, 32]),
    (Tcgen05(64, 16 * 2, 32, a_in_tmem=True, **K_MAJOR), "m", JAX, [128]),
    (Tcgen05(128, 264, 16, **K_MAJOR), "n", HARDWARE, [256, 512]),
    (Tcgen05(128, 24, 32, **INT8), "n", JAX, [16, 32]),
    (Tcgen05(256, 48, 16, collective=True, **K_MAJOR), "n", JAX, [32, 64]),
    # Inference gives this RHS the 128-byte swizzle, which K=16 and K=32 cannot fill.
    (Tcgen05(128, 64, 24), "k", HARDWARE, [64]),
    (Sparse(128, 24, 128, **K_MAJOR), "n", JAX, [16, 32]),
    # K=64 is legal, but no copy fills its metadata.
    (Sparse(128, 32, 96, **K_MAJOR), "k", JAX, [128]),
    (Scaled(64, 32, 128, E4M3, **K_MAJOR), "m", HARDWARE, [128]),
    (Mma(72, 8, 16, **K_MAJOR), "m", HARDWARE, [64, 128]),
    (Mma(32, 8, 16, **K_MAJOR), "n", JAX, [16]),
    (Mma(64, 8, 24, **K_MAJOR), "k", JAX, [16, 32]),
]


@pytest.mark.parametrize(("config", "dimension", "limit", "sizes"), SIZES, ids=repr)
def test_the_sizes_in_the_help_compile(config, dimension, limit, sizes):
    error = only_error(config, f"mma-{dimension}", limit)
    assert error.message.endswith(f"but {dimension.upper()} is {getattr(config, dimension)}")
    assert [int(size) for size in re.findall(r"=(\d+)", error.help.partition(";")[0])] == sizes
    for size in sizes:
        assert dataclasses.replace(config, **{dimension: size}).case().check().ok


CHANGES = [
    (
        Tcgen05(128, 64, 24),
        ("mma-k", HARDWARE, "K=32, and give both operands TilingTransform((8, 32))"),
        {"k": 32, "swizzle": 64},
    ),
    (
        Tcgen05(128, 64, 32),
        ("mma-operand-swizzle", JAX, "the RHS TilingTransform((8, 32)) and SwizzleTransform(64)"),
        {"b_swizzle": 64},
    ),
    (Tcgen05(64, 16, 16, **K_MAJOR), ("mma-operand-swizzle", JAX, "use N=32"), {"n": 32}),
    (
        Tcgen05(128, 16, 16, "bfloat16", "float16"),
        ("mma-types", HARDWARE, "an f32 accumulator"),
        {"acc_dtype": "float32"},
    ),
    (
        Tcgen05(128, 16, 16, "float32", **K_MAJOR),
        ("mma-types", JAX, "bf16 operands"),
        {"dtype": "bfloat16"},
    ),
    (
        Tcgen05(128, 16, 32, arch="sm_103a", **INT8),
        ("mma-types", HARDWARE, "bf16 operands, with an f32 accumulator"),
        {"dtype": "bfloat16", "acc_dtype": "float32"},
    ),
    (
        Wgmma(64, 16, 16, b_dtype="bfloat16", arch=HOPPER),
        ("mma-types", HARDWARE, "or the RHS to f16"),
        {"b_dtype": "float16"},
    ),
    (
        Mma(64, 8, 16, acc_dtype="float16", arch="sm_120", **K_MAJOR),
        ("mma-types", JAX, "an f32 accumulator"),
        {"acc_dtype": "float32"},
    ),
    (
        Wgmma(64, 32, 64, E4M3, arch=HOPPER),
        ("mma-operand-order", HARDWARE, "store the RHS as 32x64"),
        K_MAJOR,
    ),
    (
        Scaled(128, 32, 128, E4M3, scale_dtype=E4M3, **K_MAJOR),
        ("mma-scales", HARDWARE, "f8E8M0FNU scales"),
        {"scale_dtype": E8M0},
    ),
    (
        # The dialect's verifier refuses these scales too, in the MMA and in both copies.
        Scaled(128, 32, 128, E4M3, scale_dtype=E5M2, **K_MAJOR),
        ("mma-scales", HARDWARE, "f8E8M0FNU scales"),
        {"scale_dtype": E8M0},
    ),
    (
        Scaled(128, 256, 128, FP4, b_scale_rows=128, **K_MAJOR),
        ("mma-scales", HARDWARE, "128x4 and 256x4"),
        {"b_scale_rows": 256},
    ),
    (
        Tcgen05(256, 32, 16, collective=True, collective_tmem=False, **K_MAJOR),
        ("mma-collective", HARDWARE, "collective=True"),
        {"collective_tmem": True},
    ),
    (
        Tcgen05(128, 16, 16, orders_tensor_core=False),
        ("mma-memory-space", JAX, "orders_tensor_core=True"),
        {"orders_tensor_core": True},
    ),
    (
        Tcgen05(128, 16, 16, a_in_tmem=True, packed_a=False),
        ("mma-tmem-packing", HARDWARE, "the LHS with packed=True"),
        {"packed_a": True},
    ),
    (
        Tcgen05(128, 16, 16, arch="sm_120"),
        (
            "op-not-on-target",
            HARDWARE,
            "compile for sm_100a, sm_103a, sm_107a or sm_110a, or use mma",
        ),
        {"arch": "sm_100a"},
    ),
]


@pytest.mark.parametrize(("config", "expected", "changes"), CHANGES, ids=repr)
def test_the_change_in_the_help_compiles(config, expected, changes):
    rule, limit, help_ = expected
    assert help_ in only_error(config, rule, limit).help
    assert dataclasses.replace(config, **changes).case().check().ok


def test_independent_faults_of_one_op_are_all_reported():
    report = Wgmma(96, 16, 24, "bfloat16", "float16", arch=HOPPER).case().check()
    assert [error.rule for error in report.diagnostics] == ["mma-types", "mma-m", "mma-k"]


def test_the_notes_point_to_the_allocations():
    error = only_error(Tcgen05(128, 20, 16, **K_MAJOR), "mma-n", HARDWARE)
    lines = [linecache.getline(note.file, note.line) for note in error.notes[:-1]]
    assert ["plgpu.TMEM(" in lines[0], '"b_smem": plgpu.SMEM(' in lines[1]] == [True, True]


def test_a_short_lhs_in_tmem_is_found_without_layout_inference(monkeypatch):
    calls = []

    def infer(*args, **_):
        calls.extend([args] * (current_session().mode is not Mode.TRIAL))

    monkeypatch.setattr(layout_inference, "infer_layout", infer)
    only_error(Tcgen05(64, 128, 64, a_in_tmem=True), "mma-m", JAX)
    assert calls == []
    Tcgen05(128, 128, 64, a_in_tmem=True).case().check()
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"op": "wgmma", "m": 32}, "mma-m"),
        ({"op": "wgmma", "dtype": "int8", "transpose_b": False}, "mma-operand-order"),
        ({"n": 264, "transpose_b": True}, "mma-n"),
        ({"dtype": "float32"}, "mma-types"),
    ],
)
def test_lane_semantics_get_the_same_error(options, rule):
    [warpgroup], [lane] = (
        dense.matmul(swizzles=(32, 32), lane=lane, **options).check().diagnostics
        for lane in (False, True)
    )
    assert lane.rule == rule
    assert dataclasses.replace(lane, notes=()) == dataclasses.replace(warpgroup, notes=())


def collective_mma(cluster):
    def body(out, a, b, acc, done):
        plgpu.tcgen05_mma(acc, a, b.T, done, accumulate=False, collective_axis="pair")
        plgpu.barrier_wait(done)

    kernel = plgpu.kernel(
        body,
        out_type=array((128,), "float32"),
        scratch_types=[
            plgpu.SMEM((128, 16), jnp.float16),
            plgpu.SMEM((16, 16), jnp.float16),
            plgpu.TMEM((128, 32), jnp.float32, collective=True),
            plgpu.Barrier(orders_tensor_core=True),
        ],
        cluster=cluster,
        cluster_names=("pairs", "pair"),
    )
    return Case(jax.jit(kernel), ())


def test_a_collective_axis_needs_two_blocks():
    [error] = collective_mma((1, 4)).check().diagnostics
    assert (error.rule, error.file) == ("mma-collective", __file__)
    assert "cluster=(pairs, 2)" in error.help
    assert collective_mma((2, 2)).check().diagnostics == ()


@pytest.mark.parametrize("operand", ["accumulator", "LHS"])
def test_the_operand_that_is_not_collective_is_named(operand):
    def body(out, acc, a, b):
        plgpu.tcgen05_mma(acc, a, b.T, collective_axis="pair")

    scratch = [
        plgpu.TMEM((128, 32), jnp.float32, collective=operand != "accumulator"),
        plgpu.TMEM((128, 16), jnp.float16, packed=True, collective=operand != "LHS"),
        plgpu.SMEM((16, 16), jnp.float16),
    ]
    pair = {"cluster": (2,), "cluster_names": ("pair",)}
    kernel = plgpu.kernel(body, out_type=array((128,), "float32"), scratch_types=scratch, **pair)
    [error] = Case(kernel, ()).check().diagnostics
    assert (error.rule, error.file) == ("mma-collective", __file__)
    assert error.message.endswith(f"tcgen05_mma is collective and its {operand} is not")


def test_an_operand_in_the_wrong_memory_is_named():
    def body(b, out, a, acc):
        plgpu.tcgen05_mma(acc, a, b)

    scratch = [plgpu.SMEM((128, 16), jnp.float16), plgpu.TMEM((128, 16), jnp.float32)]
    kernel = plgpu.kernel(body, out_type=array((128,), "float32"), scratch_types=scratch)
    [error] = Case(kernel, (array((16, 16), "float16"),)).check().diagnostics
    assert (error.rule, error.file) == ("mma-memory-space", __file__)
    assert error.message.endswith("the RHS in SMEM, but it is in GMEM")

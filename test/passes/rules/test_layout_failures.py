"""Failures of layout inference and of register transfers are traced to their op."""

import contextlib
import dataclasses
import functools
import itertools
import types

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from mosaic_opt import modules
from mosaic_opt.jax_internals import dead_ends, inference
from mosaic_tools import opt
from mosaic_tools.opt import processing
from support.case import HOPPER, Case, array, compiler_params, line_of

WGMMA = plgpu.Layout.WGMMA


def case(body, shape, out_shape=None, dtype="float32", scratch=(), lane=False):
    fn = plgpu.kernel(
        body,
        out_type=array(out_shape or shape, dtype),
        scratch_types=scratch,
        compiler_params=compiler_params(lane),
    )
    return Case(fn, (array(shape, dtype),), HOPPER)


def only_error(case, rule, body, text, **options):
    [error] = case.check(**options).diagnostics
    assert (error.rule, error.file, error.line) == (rule, *line_of(body, text)), error
    return error


def assert_compiles(case):
    report = case.check()
    assert report.ok, report.diagnostics


def load(ref):
    return plgpu.load(ref, layout=WGMMA, optimized=False)


def middle_axis(x_ref, o_ref):
    doubled = x_ref[...] * 2
    total = doubled.sum(axis=1)
    o_ref[...] = total + 1


def keepdims(x_ref, o_ref):
    doubled = x_ref[...] * 2
    total = doubled.sum(axis=1, keepdims=True)
    o_ref[...] = total + 1


def test_a_sum_over_a_middle_axis_is_done_slice_by_slice():
    failing = case(middle_axis, (4, 128, 32), (4, 32))
    error = only_error(failing, "layout-inference", middle_axis, ".sum(")
    assert "the sum over axis 1 of the 4x128x32 f32 array" in error.message
    assert "WG_STRIDED" in error.message
    assert "each 128x32 slice" in error.help
    assert "over axis 0" in error.help

    def mended(x_ref, o_ref):
        for i in range(4):
            plgpu.store(o_ref.at[i], (load(x_ref.at[i]) * 2).sum(axis=0) + 1, optimized=False)

    assert_compiles(case(mended, (4, 128, 32), (4, 32)))


def test_a_layout_that_only_the_lowering_refuses_is_explained_too():
    def body(x_ref, o_ref):
        total = load(x_ref).sum(axis=1)
        plgpu.store(o_ref, total, optimized=False)

    error = only_error(case(body, (4, 128, 32), (4, 32)), "layout-inference", body, ".sum(")
    assert "across warps" in error.message


@pytest.mark.parametrize("axis", [0, 1])
def test_keepdims_is_one_error_with_both_remedies(axis):
    def body(x_ref, o_ref):
        total = x_ref[...].sum(axis, keepdims=True)
        o_ref[...] = total

    kept = (64, 1) if axis else (1, 128)
    error = only_error(case(body, (64, 128), kept), "layout-inference", body, ".sum(")
    assert f"to {kept[0]}x{kept[1]}" in error.message
    assert "drop keepdims=True" in error.help
    assert f"({max(kept)},)" in error.help
    assert "plgpu.layout_cast(x, plgpu.Layout.WGMMA)" in error.help

    def mended(x_ref, o_ref):
        o_ref[...] = plgpu.layout_cast(x_ref[...], WGMMA).sum(axis)

    assert_compiles(case(mended, (64, 128), (max(kept),)))


def test_the_help_names_the_transfers_that_a_new_layout_makes_slow():
    def body(x_ref, o_ref):
        x = x_ref[...]
        top = x.max(axis=1)
        o_ref[...] = x - jax.lax.broadcast_in_dim(top, x.shape, (0,))

    error = only_error(case(body, (64, 32), dtype="float16"), "layout-inference", body, ".max(")
    assert "the maximum over axis 1" in error.message
    assert f"the load on line {line_of(body, 'x = x_ref')[1]} " in error.help
    assert f"the store on line {line_of(body, 'o_ref[...]')[1]} " in error.help

    def mended(x_ref, o_ref):
        x = plgpu.load(x_ref, optimized=False)
        top = plgpu.layout_cast(x, WGMMA).max(axis=1)
        plgpu.store(o_ref, x - jax.lax.broadcast_in_dim(top, x.shape, (0,)), optimized=False)

    assert_compiles(case(mended, (64, 32), dtype="float16"))


def test_an_op_whose_layout_comes_from_a_later_one_is_not_blamed():
    def body(x_ref, o_ref):
        x = x_ref[...]
        total = x.sum(axis=1)
        y = plgpu.layout_cast(x, WGMMA) + total[:, None]
        y = y.reshape(128, 64)
        o_ref[...] = y

    error = only_error(case(body, (64, 128), (128, 64)), "layout-inference", body, "reshape")
    assert "the reshape of the 64x128 f32 array to 128x64" in error.message


def test_an_op_inside_a_loop_is_found():
    def body(x_ref, o_ref):
        def step(i, carry):
            return carry + x_ref[pl.ds(64 * i, 64)].sum(axis=1)

        o_ref[...] = jax.lax.fori_loop(0, 4, step, jnp.zeros((64,), jnp.float32))

    error = only_error(case(body, (256, 32), (64,)), "layout-inference", body, ".sum(")
    assert "the sum over axis 1 of the 64x32 f32 array" in error.message


def test_an_array_too_ragged_for_any_layout_gets_the_next_shape():
    def body(x_ref, o_ref):
        x = x_ref[...]
        o_ref[...] = x + 1

    error = only_error(case(body, (4, 50)), "layout-inference", body, "x = ")
    assert "this has 200" in error.message
    assert error.help.startswith("pad the array to 4x64, or let --mosaic-legalize choose the")
    assert_compiles(case(body, (4, 64)))


def test_a_cast_to_a_layout_with_larger_tiles_gets_the_next_shape():
    def body(x_ref, o_ref):
        o_ref[...] = plgpu.layout_cast(x_ref[...], WGMMA)

    error = only_error(case(body, (32, 32)), "layout-inference", body, "layout_cast")
    assert "64x8 tiles" in error.message
    assert error.help.startswith("pad the array to 64x32")
    assert_compiles(case(body, (64, 32)))


def test_an_impossible_conversion_names_both_layouts_and_goes_through_smem():
    def body(x_ref, o_ref):
        x = load(x_ref) + 1
        x = plgpu.layout_cast(x, plgpu.Layout.TCGEN05)
        plgpu.store(o_ref, x, optimized=False)

    error = only_error(case(body, (128, 32)), "layout-inference", body, "layout_cast")
    assert "WGMMA" in error.message
    assert "TCGEN05" in error.message
    assert "SMEM" in error.help

    def mended(x_ref, o_ref, smem):
        smem[...] = load(x_ref) + 1
        plgpu.store(o_ref, plgpu.load(smem, layout=plgpu.Layout.TCGEN05), optimized=False)

    assert_compiles(case(mended, (128, 32), scratch=[plgpu.SMEM((128, 32), jnp.float32)]))


@pytest.mark.parametrize(
    ("body", "shape", "out_shape", "words"),
    [
        (middle_axis, (4, 128, 32), (4, 32), "the sum over axis 1 of the 4x128x32 f32 array"),
        (keepdims, (64, 128), (64, 1), "the broadcast of the 64 f32 array to 64x1"),
    ],
)
def test_a_captured_file_is_explained_alike(body, shape, out_shape, words, tmp_path, capfd):
    path = tmp_path / "kernel.mlir"
    path.write_text(case(body, shape, out_shape).capture())
    assert opt.main([str(path), "--emit=ptx", "-o", str(tmp_path / "kernel.ptx")]) == 1
    file, line = line_of(body, ".sum(")
    [error] = [text for text in capfd.readouterr().err.splitlines() if "error:" in text]
    assert error.startswith(f"{file}:{line}:")
    assert error.endswith("[layout-inference]")
    assert words in error


def test_the_time_limit_ends_the_search_and_names_the_op():
    failing = case(middle_axis, (4, 128, 32), (4, 32))
    error = only_error(failing, "time-limit", middle_axis, ".sum(", time_limit=1e-9)
    assert "limit of 1e-09 s" in error.message
    assert "the sum over axis 1" in error.message
    assert "time_limit=" in error.help
    assert "--time-limit" in error.help


def test_the_command_line_sets_the_time_limit(tmp_path, capfd):
    path = tmp_path / "kernel.mlir"
    path.write_text(case(middle_axis, (4, 128, 32), (4, 32)).capture())
    assert opt.main([str(path), "--emit=ptx", "--time-limit=1e-9"]) == 1
    assert "f32 array [time-limit]" in capfd.readouterr().err


def test_a_valid_kernel_that_runs_out_of_time_has_no_op_at_fault():
    def body(x_ref, o_ref):
        o_ref[...] = x_ref[...] + 1

    [error] = case(body, (128,)).check(time_limit=1e-9).diagnostics
    assert error.rule == "time-limit"
    assert "stuck" not in error.message
    assert case(body, (128,)).check(time_limit=None).ok


@pytest.fixture
def slow_searches(monkeypatch):
    """Each search of layout inference takes 10 s, by a clock that stands still otherwise."""
    watching = dead_ends.watching

    @contextlib.contextmanager
    def ticking():
        with watching() as search:
            monotonic = functools.partial(next, iter([0]), 10)
            monkeypatch.setattr(inference, "time", types.SimpleNamespace(monotonic=monotonic))
            yield search

    monkeypatch.setattr(dead_ends, "watching", ticking)


def in_a_row(count):
    def adding(number):
        def body(x_ref, o_ref):
            o_ref[...] = x_ref[...] + number

        return case(body, (128,)).fn

    def fn(x):
        return functools.reduce(lambda x, number: adding(number)(x), range(count), x)

    return Case(fn, (array((128,), "float32"),), HOPPER)


@pytest.mark.usefixtures("slow_searches")
def test_the_kernels_of_one_call_share_the_time_limit():
    assert in_a_row(2).check(time_limit=25).ok
    [error] = in_a_row(3).check(time_limit=25).diagnostics
    assert "limit of 25 s, of which the function's earlier kernels took 20.0 s" in error.message
    with pytest.raises(mosaic_opt.KernelError, match="time-limit"):
        in_a_row(3).simulate(jnp.zeros(128), time_limit=25)


@pytest.mark.usefixtures("slow_searches")
def test_under_enable_each_kernel_has_the_time_limit_to_itself():
    row = in_a_row(3)
    with mosaic_opt.enable(arch=HOPPER, time_limit=15):
        lowered = jax.jit(row.fn).trace(*row.args).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu") == 3


@pytest.mark.parametrize(("limit", "left"), [(30, 20), (12, 4), (0, None)])
def test_the_second_try_of_the_command_gets_the_time_that_is_left(
    limit, left, tmp_path, monkeypatch
):
    path, limits, lower = tmp_path / "kernel.mlir", [], modules.lower
    path.write_text(case(keepdims, (64, 32), (64, 1)).capture())

    def recording(*args, **settings):
        limits.append(settings["time_limit"])
        lower(*args, **settings)

    clock = types.SimpleNamespace(monotonic=itertools.count(0, 10).__next__)
    monkeypatch.setattr(processing, "time", clock)
    monkeypatch.setattr(modules, "lower", recording)
    flags = ["--mosaic-legalize", "--emit=lowered", f"--time-limit={limit}"]
    assert opt.main([str(path), *flags, "-o", str(tmp_path / "out.mlir")]) == 0
    assert limits == [limit or None, left]


@dataclasses.dataclass(frozen=True)
class Transfer:
    space: str
    lane: bool

    def case(self, slow_load, slow_store):
        def body(x_ref, o_ref, smem):
            source, target = (smem, smem) if self.space == "SMEM" else (x_ref, o_ref)
            x = plgpu.load(source, layout=WGMMA, optimized=not slow_load)
            plgpu.store(target, x + 1, optimized=not slow_store)

        tiled = () if self.lane else (plgpu.TilingTransform((8, 64)),)
        smem = plgpu.SMEM((64, 64), jnp.float16, transforms=tiled)
        return case(body, (64, 64), dtype="float16", scratch=[smem], lane=self.lane)


@pytest.mark.parametrize("lane", [False, True])
@pytest.mark.parametrize("space", ["GMEM", "SMEM"])
def test_a_slow_transfer_is_accepted_on_request(space, lane):
    transfer = Transfer(space, lane)
    first = only_error(transfer.case(False, True), "register-transfer", Transfer.case, ".load(")
    assert f"load from the 64x64 f16 {space} ref" in first.message
    assert "plgpu.load(ref, optimized=False)" in first.help

    second = only_error(transfer.case(True, False), "register-transfer", Transfer.case, ".store(")
    assert "plgpu.store(ref, value, optimized=False)" in second.help
    assert_compiles(transfer.case(True, True))


@pytest.mark.parametrize("lane", [False, True])
def test_a_slow_atomic_is_named_as_the_user_calls_it(lane):
    def build(optimized):
        def body(x_ref, o_ref):
            plgpu.atomic_add(o_ref, load(x_ref), optimized=optimized)

        return case(body, (64, 64), dtype="float16", lane=lane)

    error = only_error(build(True), "register-transfer", build, "atomic_add")
    assert "atomic_add(..., optimized=False)" in error.help
    assert_compiles(build(False))


def test_vectors_that_are_not_aligned_in_memory_do_not_get_optimized_false():
    def body(x_ref, o_ref):
        x = plgpu.load(x_ref.at[:, :32], layout=WGMMA, optimized=False)
        plgpu.store(o_ref, x, optimized=False)

    error = only_error(case(body, (64, 33), (64, 32)), "register-transfer", body, ".load(")
    assert "optimized" not in error.help
    assert "multiple of the layout's vector length" in error.help
    assert_compiles(case(body, (64, 34), (64, 32)))


def test_a_ref_that_is_contiguous_along_the_wrong_axis_is_to_be_transposed():
    def build(transposed):
        def body(x_ref, o_ref):
            layout = plgpu.Layout.WGMMA_TRANSPOSED
            x = plgpu.load(x_ref.T if transposed else x_ref, layout=layout, optimized=False)
            plgpu.store(o_ref.T, x, optimized=False)

        return case(body, (64, 64))

    error = only_error(build(False), "register-transfer", build, ".load(")
    assert "vectors along axis 0, but the ref is contiguous along axis 1" in error.help
    assert_compiles(build(True))


def test_other_failures_are_not_claimed():
    def body(x_ref, o_ref):
        o_ref[...] = jnp.cumsum(x_ref[...])

    [error] = case(body, (128,)).check().diagnostics
    assert error.rule not in ("layout-inference", "register-transfer", "time-limit")

"""`simulate` as an interface: what it takes, what it returns, and how it fails."""

import io
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm

import mosaic_opt
from mosaic_opt import KernelError
from mosaic_opt.launch import simulated_kernel
from mosaic_passes.driver.catalog import CATALOG
from mosaic_sim import SimulationError
from mosaic_sim.checks.findings import Finding
from support.case import array, line_of
from support.kernels import plain, sparse

X = np.arange(128, dtype=np.float32)
add_one = plain.add_one().fn


def kernel(*scratch, out_type=plain.VECTOR, **options):
    return lambda body: plgpu.kernel(body, out_type=out_type, scratch_types=scratch, **options)


def fault_of(fn, *arrays, **options):
    with pytest.raises(KernelError) as caught:
        mosaic_opt.simulate(fn, *arrays, **options)
    [error] = caught.value.diagnostics
    return error


def test_kernels_mix_with_plain_jax_and_pytrees():
    def fn(inputs, scale):
        return {"sum": add_one(add_one(inputs["x"]) * scale).sum(), "plain": inputs["x"] * 2}

    out = mosaic_opt.simulate(fn, {"x": jnp.asarray(X)}, 3.0)
    assert out["sum"] == ((X + 1) * 3 + 1).sum()
    assert isinstance(out["plain"], jax.Array)
    np.testing.assert_array_equal(out["plain"], 2 * X)


@pytest.mark.parametrize(
    ("fn", "added"),
    [
        (lambda x: jax.lax.fori_loop(0, 5, lambda _, y: add_one(y), x), 5),
        (lambda x: jax.lax.while_loop(lambda y: y[0] < 3, add_one, x), 3),
        (lambda x: jax.lax.cond(x[1] > 0, add_one, jnp.negative, x), 1),
        (lambda x: jax.vmap(add_one)(jnp.stack([x, x + 6]))[1], 7),
        (lambda x: jax.jit(add_one)(jax.jit(add_one)(x)), 2),
        (lambda x: jax.lax.platform_dependent(x, cuda=add_one, default=jnp.negative), 1),
        (lambda x: jax.lax.platform_dependent(x, cpu=jnp.negative, default=add_one), 1),
        (lambda x: jax.lax.platform_dependent(x, cuda=lambda y: y + 4), 4),
        (plain.in_place_with_semaphore().fn, 1),
        (plain.without_pallas().fn, 1),
        (lambda x: x + 9, 9),
    ],
    ids=[
        *("fori_loop", "while_loop", "cond", "vmap", "jit", "cuda branch", "default branch"),
        *("only a cuda branch", "aliased", "without Pallas", "no kernel"),
    ],
)
def test_any_jittable_function_runs(fn, added):
    np.testing.assert_array_equal(mosaic_opt.simulate(fn, X), X + added)
    np.testing.assert_array_equal(X, np.arange(128))


def test_jax_is_left_as_it_was():
    jitted = jax.jit(add_one)
    mosaic_opt.simulate(jitted, X)
    with pytest.raises(ValueError, match="Only interpret mode"):
        jitted(X)


def test_an_aliased_output_keeps_what_the_kernel_does_not_write():
    def fn(x):
        reference = jax.new_ref(x)

        def body():
            reference[1] = reference[0] + 1

        plgpu.kernel(body)()
        return reference[...]

    out = mosaic_opt.simulate(fn, np.stack([X, X, -X]))
    np.testing.assert_array_equal(out, [X, X + 1, -X])


def test_in_place_arguments_of_a_kernel_without_pallas():
    def body(context, x, first, second, out, _):
        value = mgpu.FragmentedArray.load_strided(x)
        (mgpu.FragmentedArray.load_strided(first) + value).store_untiled(first)
        (mgpu.FragmentedArray.load_strided(second) * 2.0).store_untiled(out)

    def fn(*arrays):
        shapes = plain.VECTOR, plain.VECTOR, ()
        with mgpu.core.mlir.make_ir_context(), mgpu.core.ir.Location.unknown():
            run = mgpu.as_gpu_kernel(
                body, (1, 1, 1), (128, 1, 1), *shapes, inout_shape=(plain.VECTOR,) * 2
            )
        return run(*arrays)

    np.testing.assert_array_equal(mosaic_opt.simulate(fn, X, 2 * X, 5 * X), [10 * X, 3 * X, 5 * X])


def test_memory_that_nothing_wrote_holds_poison():
    @kernel(plgpu.SMEM((128,), jnp.float32), out_type=array((3, 128), "float32"))
    def fn(x, out, scratch):
        out[0] = x[...]
        out[1] = scratch[...]

    written, from_smem, untouched = mosaic_opt.simulate(fn, X, checks=False)
    np.testing.assert_array_equal(written, X)
    assert np.isnan([from_smem, untouched]).all()


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn", "uint2"])
def test_narrow_elements_are_packed_as_on_the_gpu(dtype):
    per_byte = 8 // jax.dtypes.itemsize_bits(dtype)
    x = np.random.default_rng(0).integers(0, 4, 128 * per_byte).astype(jnp.dtype(dtype))

    @kernel(plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier(), out_type=array(x.shape, dtype))
    def fn(x, out, tile, loaded):
        plgpu.copy_gmem_to_smem(x, tile, loaded)
        plgpu.barrier_wait(loaded)
        plgpu.copy_smem_to_gmem(tile, out)
        plgpu.wait_smem_to_gmem(0)

    assert np.asarray(mosaic_opt.simulate(fn, x)).tobytes() == x.tobytes()


def test_a_kernel_prints(capsys):
    @kernel(grid=(2,), grid_names=("i",))
    def fn(x, out):
        pl.debug_print("block {} sees {}", jax.lax.axis_index("i"), x[3] - 4.5)
        out[...] = x[...]

    mosaic_opt.simulate(fn, X)
    assert capsys.readouterr().out == "block 0 sees -1.500000\nblock 1 sees -1.500000\n"


def test_a_kernel_that_does_not_compile_raises_before_anything_runs():
    case = sparse.single()
    inputs, _ = case.example(np.random.default_rng(0))
    assert fault_of(case.fn, *inputs).rule == "sparse-mma-m"


def test_a_deadlock_names_where_each_warp_waits(capfd):
    def body(x, out, first, second):
        @pl.when(jax.lax.axis_index("wg") == 0)
        def _():
            plgpu.barrier_arrive(second)
            plgpu.barrier_wait(first)

        @pl.when(jax.lax.axis_index("wg") == 1)
        def _():
            plgpu.barrier_wait(second)

        out[...] = x[...]

    barriers = plgpu.Barrier(), plgpu.Barrier(num_arrivals=2)
    error = fault_of(kernel(*barriers, num_threads=2, thread_name="wg")(body), X)
    assert error.rule == "deadlock"
    assert (error.file, error.line) == line_of(body, "wait(first)")
    assert [(note.file, note.line) for note in error.notes] == [
        line_of(body, "wait(first)"),
        line_of(body, "wait(second)"),
    ]
    assert re.match(r"warps 0-3 of block \(0, 0, 0\).* 128 of 128 arrivals", error.notes[0].message)
    assert re.match(r"warps 4-7 of block \(0, 0, 0\).* 128 of 256 arrivals", error.notes[1].message)
    assert capfd.readouterr().err == ""


def test_a_semaphore_that_nobody_signals_is_a_deadlock():
    def body(x, out, semaphore):
        pl.semaphore_wait(semaphore)
        out[...] = x[...]

    error = fault_of(kernel(plgpu.SemaphoreType.REGULAR)(body), X)
    assert (error.rule, error.file, error.line) == ("deadlock", *line_of(body, "semaphore_wait"))


def counting_loop():
    @kernel(plgpu.SMEM((128,), jnp.float32))
    def fn(x, out, total):
        def add(count):
            total[...] += x[...]
            return count + 1

        total[...] = x[...]
        jax.lax.while_loop(lambda count: count != x[0].astype(jnp.int32), add, 0)
        out[...] = total[...]

    return fn


def test_an_endless_kernel_stops_at_the_step_limit():
    np.testing.assert_array_equal(
        mosaic_opt.simulate(counting_loop(), X + 9, step_limit=2000), 10 * (X + 9)
    )
    error = fault_of(counting_loop(), X - 1, step_limit=2000)
    assert error.rule == "step-limit"
    assert "2,000 steps" in error.message


def test_an_access_out_of_bounds_names_the_array_and_the_line():
    def body(x, out):
        value = x[pl.ds(x[1].astype(jnp.int32), 128)]
        out[...] = value

    error = fault_of(kernel()(body), X)
    assert (error.rule, error.file, error.line) == ("invalid-access", *line_of(body, "pl.ds"))
    assert "offset 512 is outside input 0 (float32[128]), which has 512 bytes" in error.message


def test_a_failed_check_is_a_trap():
    @kernel()
    def fn(x, out):
        pl.debug_check(x[0] > 0, "the first element is positive")
        out[...] = x[...]

    with pl.enable_debug_checks(True):
        np.testing.assert_array_equal(mosaic_opt.simulate(fn, X + 1), X + 1)
        assert fault_of(fn, X).rule == "kernel-trap"


def test_an_unknown_instruction_is_named():
    @kernel()
    def fn(x, out):
        @plgpu.inline_mgpu()
        def add_bytes(context):
            text = "{ .reg .b32 a; vadd4.u32.u32.u32 a, a, a, a; }"
            llvm.inline_asm(None, [], text, "", has_side_effects=True)

        add_bytes()
        out[...] = x[...]

    error = fault_of(fn, X)
    assert error.rule == "not-simulated"
    assert "vadd4.u32" in error.message


def test_every_fault_has_a_documented_rule():
    """A `Finding` is given its rule where it is made. The hazards' tests reach each of those."""
    kinds = set(SimulationError.__subclasses__()) - {Finding}
    assert {kind.rule for kind in kinds} <= set(CATALOG)


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: mosaic_opt.simulate(add_one, plain.VECTOR), TypeError, "arrays with data"),
        (lambda: mosaic_opt.simulate(add_one, "x"), TypeError, "but got str"),
        (lambda: mosaic_opt.simulate(add_one, X, step_limit=0), ValueError, "step_limit"),
        (lambda: mosaic_opt.simulate(add_one, X, arch="sm_1"), ValueError, "sm_90a"),
        (lambda: jax.jit(lambda x: mosaic_opt.simulate(add_one, x))(X), TypeError, "be traced"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(call, kind, text):
    with pytest.raises(kind, match=text):
        call()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(simulated_kernel, "_SECONDS_BEFORE_PROGRESS", 0)
    mosaic_opt.simulate(plain.add_one(grid=(7,), grid_names=("i",)).fn, X)
    assert bool(re.search(r"simulating body.*/7 ", stream.getvalue())) == is_terminal


@pytest.mark.parametrize(
    ("algorithm", "dtype"),
    [
        ("F16_F16_F32", "float16"),
        ("TF32_TF32_F32", "float32"),
        ("ANY_F8_ANY_F8_F32", "float8_e4m3fn"),
    ],
)
def test_a_product_outside_the_kernels_may_have_an_algorithm_of_the_gpu(algorithm, dtype):
    def square(x):
        precision = jax.lax.DotAlgorithmPreset[algorithm]
        return jnp.dot(x, x, precision=precision, preferred_element_type=jnp.float32)

    x = np.random.default_rng(0).integers(0, 9, (200, 200))
    result = mosaic_opt.simulate(square, x.astype(jnp.dtype(dtype)), rules={"no-kernel": "off"})
    np.testing.assert_array_equal(result, x @ x)

"""Each way in, from end to end. CI runs this file on every supported release of JAX."""

import inspect
import os
import pathlib
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from mosaic_passes import releases
from support import any_shape, catalog, dense, programs, sparse
from support.case import HOPPER, Case, array, line_of, swizzled
from support.from_file import simulate_text
from support.hazards import HAZARDS
from support.programs import VECTOR
from support.ptx import kernels_in
from support.transfers import REPLICATED, Swap
from support.under_jit import MARKER

pytestmark = pytest.mark.filterwarnings("error::mosaic_opt.UntestedJaxWarning")

INPUTS = pathlib.Path(__file__).parents[1] / "tools" / "Inputs"
VALID = ("tcgen05", "tcgen05_lane", "inline_mgpu_descriptor", "without_pallas")
REWRITTEN = {
    "sparse M": partial(sparse.single, n=64),
    "sparse M, collective": sparse.collective,
    "swizzle": partial(dense.matmul, swizzles=(16, 16)),
    "padded transfer": Swap((30,), layout=REPLICATED, tiling=(30,)).case,
    "exact transfer": Swap((15,), "float16", REPLICATED, (15,)).case,
    "transfer to a tensor core's barrier": Swap((40,), orders_tensor_core=True).case,
    "transfer to tiles": Swap((96,), layout=REPLICATED, tiling=(32,)).case,
    "Lane, no transforms": partial(dense.matmul, lane=True),
    "Lane, small transfer": Swap((30,), lane=True).case,
    "ragged K": partial(any_shape.k_loop, "wgmma", 40, 24, 40, margin=8),
    # LLVM would copy the barrier between the two MMAs into both arms of their condition.
    "ragged K, tall": partial(
        any_shape.k_loop, "tcgen05", 192, 12, 48, 3, "int8", "stages", transpose_b=True, margin=8
    ),
    "split N": partial(any_shape.k_loop, "wgmma", 64, 264, 64, 1, transpose_b=True),
    "operands from registers": partial(any_shape.k_loop, m=20, n=24, k=21, steps=1, feed="stores"),
}


def short_wgmma(make_kernel):
    """M=32, under whichever semantics the release has by default."""
    shapes, out_type = [(32, 64), (64, 64)], array((32, 64), "float32")

    def body(a, b, out, a_smem, b_smem, loaded):
        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)

        def multiply(acc):
            plgpu.wgmma(acc, a_smem, b_smem)
            return acc[...]

        plgpu.store(out, pl.run_scoped(multiply, plgpu.ACC((32, 64), jnp.float32)), optimized=False)

    scratch = [plgpu.SMEM(s, jnp.float16, transforms=swizzled(128, "float16")) for s in shapes]
    fn = make_kernel(body, out_type, [*scratch, plgpu.Barrier(num_arrivals=2)])
    return Case(fn, tuple(array(s, "float16") for s in shapes), HOPPER, product)


def product(rng):
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in [(32, 64), (64, 64)])
    return [a, b], a.astype(np.float32) @ b.astype(np.float32)


def with_kernel(body, out_type, scratch):
    return plgpu.kernel(body, out_type=out_type, scratch_types=scratch)


def with_core_map(body, out_type, scratch):
    def fn(*inputs):
        refs = [jax.new_ref(x) for x in (*inputs, jnp.zeros(out_type.shape, out_type.dtype))]
        pl.core_map(plgpu.Mesh())(lambda: pl.run_scoped(partial(body, *refs), *scratch))
        return refs[-1][...]

    return fn


def with_pallas_call(body, out_type, scratch):
    whole = pl.BlockSpec(memory_space=plgpu.GMEM)
    options = {"scratch_shapes": scratch, "compiler_params": plgpu.CompilerParams()}
    return pl.pallas_call(body, out_type, in_specs=[whole] * 2, out_specs=whole, **options)


# Later releases send `pallas_call` to Triton.
WAYS_TO_WRITE = [with_kernel, with_core_map, *[with_pallas_call] * (releases.NUMBERS < (0, 11))]


def test_valid_kernels_get_the_ptx_of_unmodified_jax(opt):
    run = subprocess.run(
        [sys.executable, "-m", "support.under_jit", *VALID],
        env=os.environ | {"PYTHONPATH": programs.ENVIRONMENT["PYTHONPATH"]},
        capture_output=True,
        text=True,
        check=True,
    )
    for name, part in zip(VALID, run.stdout.split(MARKER)[1:], strict=True):
        case, [expected] = catalog.VALID[name], kernels_in(part.partition("\n")[2])
        kernel = case.compile(legalize=True)
        assert (kernel.diagnostics, kernels_in(kernel.ptx)) == ((), [expected]), name
        assert kernel.resources.tmem_columns == 64 * name.startswith("tcgen05")
        replayed = opt(case.capture(), "--mosaic-legalize", "--emit=ptx")
        assert (replayed.err, kernels_in(replayed.out)) == ("", [expected]), name


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make_kernel", WAYS_TO_WRITE)
def test_a_fault_is_found_at_its_line_and_mended(make_kernel, opt):
    case, where = short_wgmma(make_kernel), line_of(short_wgmma, "plgpu.wgmma(")
    [error] = case.check().diagnostics
    assert (error.rule, (error.file, error.line)) == ("mma-m", where)
    with pytest.raises(mosaic_opt.KernelError, match="mma-m"), mosaic_opt.enable(arch=HOPPER):
        jax.jit(case.fn).trace(*case.args).lower(lowering_platforms=("cuda",))

    assert "from M=32 to M=64" in case.assert_simulates_right(legalize=True)[-1].message
    text = case.capture()
    assert f"{where[0]}:{where[1]}:" in opt(text, "--mosaic-verify").err
    assert "wgmma.mma_async" in opt(text, "--mosaic-legalize", "--emit=ptx").out


def test_a_diagnostic_names_the_allocation_and_the_release():
    # A type that is made during the call knows its own line.
    [error] = mosaic_opt.check(lambda *x: sparse.single().fn(*x), *sparse.single().args).diagnostics
    allocation, limit = error.notes
    assert (allocation.file, allocation.line) == line_of(sparse.single, '"acc": plgpu.TMEM')
    assert f"a limit of JAX {jax.__version__};" in limit.message


@pytest.mark.parametrize("lane", [False, True])
@pytest.mark.parametrize(
    ("rule", "shape", "tmem_columns"),
    [("tma-alignment", (64, 10), 32), ("tma-box", (512, 8), 32), ("tmem-budget", (64, 8), 640)],
)
def test_what_jax_refuses_by_itself_gets_a_rule(rule, shape, tmem_columns, lane):
    def body(x, out, tile, loaded, _):
        plgpu.copy_gmem_to_smem(x.at[:, : shape[1]], tile, loaded)
        plgpu.barrier_wait(loaded)

    tmem = plgpu.TMEM((128, tmem_columns), jnp.float32)
    scratch = [plgpu.SMEM(shape, jnp.float32), plgpu.Barrier(), tmem]
    semantics = plgpu.LoweringSemantics["Lane" if lane else "Warpgroup"]
    options = plgpu.CompilerParams(lowering_semantics=semantics)
    kernel = plgpu.kernel(body, out_type=VECTOR, scratch_types=scratch, compiler_params=options)
    [error] = mosaic_opt.check(kernel, array((shape[0], 16), "float32")).diagnostics
    assert (error.rule, error.file) == (rule, __file__)


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_rewritten_kernel_equals_numpy(name):
    remarks = REWRITTEN[name]().assert_simulates_right(legalize=True)
    assert {remark.severity for remark in remarks} == {"remark"}


@pytest.mark.parametrize(
    ("file", "case"),
    [
        ("capture-v1.mlir", Swap((30,)).case),
        *((f"matmul-{v}.mlir", REWRITTEN["swizzle"]) for v in ("0.10.2", "0.11.2", "0.12.1")),
    ],
)
def test_a_stored_file_of_any_release_equals_numpy(file, case):
    case = case()
    inputs, expected = case.example(np.random.default_rng(0))
    result = jax.eval_shape(case.fn, *case.args)
    case.assert_equal(simulate_text((INPUTS / file).read_text(), inputs, result), expected)


def test_a_hazard_is_found_at_its_line():
    hazard = HAZARDS["read_before_wait"]
    with pytest.raises(mosaic_opt.KernelError) as caught:
        hazard.case(buggy=True).assert_simulates_right()
    error = caught.value.diagnostics[0]
    assert (error.rule, (error.file, error.line)) == (hazard.rule, hazard.marked("error"))
    assert not hazard.case(buggy=False).assert_simulates_right()


SCRIPT = """
    import jax
    from support import programs

    def test_doubling():
        assert jax.devices()[0].compute_capability == "9.0"
        assert programs.double(programs.X)[3] == 6

    def test_hanging():
        programs.hang_if_negative(programs.X - 1)

    if __name__ == "__main__":
        test_doubling()
        print("doubled")
        test_hanging()
"""


def test_mosaic_run_and_the_pytest_plugin(tmp_path):
    programs.write(tmp_path, {"test_script.py": SCRIPT})
    file, line = line_of(inspect.unwrap(programs.hang_if_negative), "barrier_wait")
    run = programs.run(tmp_path, "mosaic-run", "--arch", HOPPER, "test_script.py")
    assert (run.returncode, run.stdout) == (1, "doubled\n")
    assert run.stderr.startswith(f"{file}:{line}:")
    suite = programs.run(tmp_path, "pytest", f"--mosaic-arch={HOPPER}")
    assert "1 failed, 1 passed" in suite.stdout
    assert "[deadlock]" in suite.stdout

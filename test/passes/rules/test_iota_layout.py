"""JAX misnumbers an iota whose registers lie down a column. The rule tells, and it is mended."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from mosaic_tools import opt
from support import examples
from support.case import HOPPER, Case, array

RULE = "iota-layout"
LANE = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
TILES = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)


def stored_transposed(dim, layout=None, **options):
    x = array((64, 64), "float16")

    def body(x, out, smem):
        iota = lax.broadcasted_iota(x.dtype, x.shape, dim)
        smem.T[...] = plgpu.layout_cast(iota, layout) if layout else iota
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, out)
        plgpu.wait_smem_to_gmem(0)

    scratch = [plgpu.SMEM(x.shape, x.dtype, transforms=TILES)]
    kernel = plgpu.kernel(body, out_type=x, scratch_types=scratch, **options)
    expected = np.indices(x.shape)[dim].T
    return Case(kernel, (x,), HOPPER, lambda rng: (examples.like(rng, x), expected))


def product(rhs_of, m, k, n, dtype="float16"):
    """`rhs_of` takes the loaded RHS and its two iotas."""
    args, total = (array((m, k), dtype), array((k, n), dtype)), jnp.float32

    def body(a, b, out, b_smem, loaded):
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)
        iotas = (lax.broadcasted_iota(jnp.int32, (k, n), dim) for dim in range(2))
        lhs, rhs = plgpu.load(a, optimized=False), rhs_of(jnp, b_smem[...], *iotas)
        plgpu.store(out, plgpu.mma(jnp.zeros((m, n), total), lhs, rhs), optimized=False)

    def example(rng):
        a, b = examples.like(rng, *args)
        return [a, b], examples.wide(a) @ rhs_of(np, examples.wide(b), *np.indices((k, n)))

    scratch = [plgpu.SMEM((k, n), args[1].dtype), plgpu.Barrier()]
    kernel = plgpu.kernel(body, out_type=array((m, n), total), scratch_types=scratch)
    return Case(kernel, args, HOPPER, example)


def triangular(np_, b, rows, columns):
    return np_.where(rows <= columns, b, 0)


def shifted(np_, b, *_):
    return b + 1


FAULTY = {
    "rows, stated": lambda: stored_transposed(0, plgpu.Layout.WGMMA_TRANSPOSED),
    "columns, stated": lambda: stored_transposed(1, plgpu.Layout.WGMMA_TRANSPOSED),
    "Lane": lambda: stored_transposed(0, plgpu.Layout.WGMMA_TRANSPOSED, compiler_params=LANE),
    "a mask on the RHS of mma": lambda: product(triangular, 64, 32, 32),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_wrong_iota_is_refused_and_mended(name):
    case = FAULTY[name]()
    assert {d.rule for d in case.check().diagnostics} == {RULE}
    with pytest.raises(AssertionError, match="not equal"):
        case.assert_simulates_right(rules={RULE: "off"})
    assert {d.rule for d in case.assert_simulates_right(legalize=True)} == {RULE}


def test_an_iota_whose_inferred_layout_lies_along_the_rows_is_left_alone():
    assert not stored_transposed(1).assert_simulates_right()


@pytest.mark.parametrize("rhs_of", [shifted, triangular])
def test_the_padding_of_a_computed_rhs_is_zeroed_from_an_odd_k_on(rhs_of):
    product(rhs_of, 24, 21, 20).assert_simulates_right(legalize=True)


def test_a_file_is_refused_when_it_is_lowered_and_mended_if_it_states_the_layout(tmp_path, capfd):
    path = tmp_path / "kernel.mlir"
    path.write_text(FAULTY["a mask on the RHS of mma"]().capture())
    assert opt.main([str(path), "--emit=lowered"]) == 1
    assert f"[{RULE}]" in capfd.readouterr().err
    path.write_text(FAULTY["rows, stated"]().capture())
    assert opt.main([str(path), "--mosaic-mend-iotas", "--emit=lowered"]) == 0

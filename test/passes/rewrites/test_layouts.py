import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.mosaic.gpu import layouts as jax_layouts
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.ir import layouts
from mosaic_passes.rewrites.layouts.spreads import best_deal
from mosaic_tools import opt
from support import examples
from support.case import HOPPER, Case, array
from support.kernels import ordinary
from support.kernels.ordinary import applying
from support.kernels.padded_values import with_epilogue

ORDINARY = {
    "layer norm": (ordinary.layer_norm, (5, 77), (77,), (77,)),
    "group norm": (ordinary.group_norm, (6, 40)),
    "softmax of columns": (lambda x: jax.nn.softmax(x, 0), (50, 24)),
    "rotary": (ordinary.rotary, (7, 74), (7, 37), (7, 37)),
    "cross-entropy": (ordinary.cross_entropy, (3, 101), (3,)),
    "outer product": (lambda a, b: a[:, None] * b[None, :], (37,), (53,)),
    "loop": (ordinary.sinkhorn, (11, 21)),
    "booleans in two layouts": (ordinary.pair_mask, (19, 19), (19,)),
    "two axes": (lambda x: x.sum((0, 2)), (3, 9, 35)),
    "to a scalar": (lambda x: x - x.max(), (3, 9, 35)),
    "an axis of one element": (lambda x: x.sum(0) + x.max(), (1, 130)),
    "one element": (lambda x: x + 1, (1,)),
    "an index": (lambda x: x * x[5], (30,)),
    "a joined constant": (lambda x: jnp.concatenate([x, jnp.zeros((2, 9))]), (7, 9)),
    "branches": (lambda x: lax.cond(x.sum() > 0, lambda: x.sum(0), lambda: x.max(0)), (11, 21)),
}


def legalized(case):
    """The remarks of a kernel that JAX refuses, and that simulates right with no finding."""
    diagnostics = case.assert_simulates_right(legalize=True)
    assert {d.severity for d in diagnostics} == {"remark"}
    assert "layout-inference" in {d.rule for d in diagnostics}
    return " ".join(d.message for d in diagnostics)


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_jnp_is_legalized(name):
    legalized(applying(*ORDINARY[name]))


@pytest.mark.parametrize("option", [{"in_smem": True}, {"in_smem": True, "auto_barriers": False}])
def test_values_in_smem_are_legalized(option):
    legalized(applying(lambda x: x - x.mean(0, keepdims=True), (24, 32), **option))


def test_a_lane_kernel_that_reduces_along_an_axis_is_legalized():
    case = applying(lambda x: x.sum(1, keepdims=True), (8, 128), lane=True)
    assert "under Warpgroup semantics" in legalized(case)


def test_elements_that_stay_in_their_threads_cost_no_smem():
    case = applying(ordinary.rotary, (16, 64), (16, 32), (16, 32))
    assert "cost: 0 SMEM bytes" in legalized(case)


def test_the_remark_says_what_has_grown_and_what_is_slow():
    remark = legalized(applying(*ORDINARY["booleans in two layouts"]))
    assert "from 19 to 32" in remark
    assert "through SMEM for the broadcast" in remark


@pytest.mark.parametrize(("mma", "m"), [("wgmma", 64), ("tcgen05", 128), ("mma", 32)])
def test_the_epilogue_of_a_legal_mma_is_legalized(mma, m):
    def epilogue(x):
        return (x - x.max(1, keepdims=True))[3:23] + x.sum(0)

    legalized(with_epilogue(mma, epilogue, m, 64))


def test_one_mma_takes_the_result_of_another_with_no_trip():
    assert "cost: 0 SMEM bytes" in legalized(ordinary.chained_mmas())


@pytest.mark.parametrize("is_loaded", [True, False])
def test_one_load_or_iota_is_made_in_two_layouts(is_loaded):
    def body(x, out, smem, loaded):
        plgpu.copy_gmem_to_smem(x, smem, loaded)
        plgpu.barrier_wait(loaded)
        value = smem[...] if is_loaded else lax.broadcasted_iota(jnp.float16, x.shape, 1)
        out[...] = plgpu.mma(jnp.zeros(out.shape, out.dtype), value, value)

    def example(rng):
        [data] = examples.like(rng, x)
        value = examples.wide(data if is_loaded else np.indices(x.shape)[1])
        return [data], value @ value

    x = array((64, 64), "float16")
    scratch = [plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()]
    kernel = plgpu.kernel(body, out_type=array(x.shape, "float32"), scratch_types=scratch)
    legalized(Case(kernel, (x,), HOPPER, example))


def test_a_value_is_loaded_from_a_transposed_ref():
    case = ordinary.transposing((32, 16))
    [error] = case.check().diagnostics
    assert error.rule == "register-transfer"
    legalized(case)


def test_a_trip_in_a_loop_is_warned_of():
    case = applying(lambda x: lax.fori_loop(0, 2, lambda _, y: y - y[3:4], x), (8, 16))
    _, warning = case.assert_simulates_right(legalize=True)
    assert (warning.rule, "slice" in warning.message) == ("slow-rewrite", True)


def test_keepdims_is_refused_with_no_long_search_and_with_an_offer():
    case = applying(*ORDINARY["layer norm"])
    errors = case.check().diagnostics
    assert {error.rule for error in errors} == {"layout-inference"}
    assert errors[0].help.endswith("choose the layouts (in Python, legalize=True)")


def test_layouts_that_need_too_much_smem_are_declined_at_the_authors_op():
    case = applying(lambda x: x.reshape(191, 160), (160, 191), in_smem=True)
    [error] = case.check(legalize=True).diagnostics
    assert "160x191" in error.message
    assert "cannot choose the layouts: the kernel would need" in error.notes[-1].message


@pytest.mark.parametrize("passes", [["--mosaic-legalize"], ["--mosaic-pin-layouts"]])
def test_a_file_is_legalized(passes, tmp_path, capfd):
    path = tmp_path / "kernel.mlir"
    path.write_text(applying(*ORDINARY["outer product"]).capture())
    assert opt.main([str(path), *passes, "--emit=lowered"]) == 0
    assert "chose the register layouts" in capfd.readouterr().err


def test_a_kernel_for_which_jax_finds_layouts_is_left_alone():
    case = applying(lambda x: x * x.sum(), (4, 128))
    assert case.compile(legalize=True).ptx == case.compile().ptx


def test_layouts_and_their_reductions_are_in_the_form_that_jax_has():
    shapes = itertools.product([(), (1,), (6,)], [1, 3, 8, 64], [1, 2, 24, 256])
    shapes = [(*first, *last) for first, *last in shapes]
    chosen = [best_deal(shape, shape[-1], 16).spread.layout(shape) for shape in shapes]
    with ir.Context() as context:
        mosaic_gpu.register_dialect(context)
        for layout in (*chosen, layouts.WGMMA_LAYOUT, *layouts.mma_layouts(16, 32, 32)):
            theirs = jax_layouts.from_layout_attr(layout.to_attribute())
            for dim in range(len(layout.tiles[0])):
                ours = jax_layouts.from_layout_attr(layout.without(dim).to_attribute())
                assert ours == theirs.reduce((dim,))

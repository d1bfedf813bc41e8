"""Data that passes between the members of a union arrives in order, or the kernel gets an error."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import HOPPER, Case, array, compiler_params, line_of, swizzled

RULE, TILE = "union-transforms", (64, 64)
SWIZZLED = swizzled(128, "float32")


def reshaping(shape=(32, 128), first=(), second=(), then_reused=False, in_between=False):
    """Stores a tile through one member, and copies the other out."""

    def body(x, out, union):
        matrix, reshaped = union
        tile = plgpu.load(x, layout=plgpu.Layout.WGMMA, optimized=False)
        plgpu.store(matrix, tile, optimized=False)
        if in_between:
            plgpu.store(reshaped, tile, optimized=False)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(reshaped, out)
        plgpu.wait_smem_to_gmem(0)
        if then_reused:
            plgpu.store(reshaped, jnp.zeros(shape), optimized=False)

    def example(rng):
        x = rng.standard_normal(TILE, np.float32)
        return [x], x.reshape(shape)

    union = plgpu.RefUnion(
        plgpu.SMEM(TILE, jnp.float32, transforms=first),
        plgpu.SMEM(shape, jnp.float32, transforms=second),
    )
    out, params = array(shape, "float32"), compiler_params()
    kernel = plgpu.kernel(body, out_type=out, scratch_types=[union], compiler_params=params)
    return Case(kernel, (array(TILE, "float32"),), HOPPER, example)


def operand_filled_through_another_member():
    def body(a, b, out, union, b_smem, loaded):
        filled, operand = union
        plgpu.copy_gmem_to_smem(a, filled, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)

        def multiply(acc):
            plgpu.wgmma(acc, operand, b_smem)
            return acc[...]

        plgpu.store(out, pl.run_scoped(multiply, plgpu.ACC(TILE, jnp.float32)), optimized=False)

    tile, args = plgpu.SMEM(TILE, jnp.float16), (array(TILE, "float16"),) * 2
    scratch = [plgpu.RefUnion(tile, tile), tile, plgpu.Barrier(num_arrivals=2)]
    out, params = array(TILE, "float32"), compiler_params()
    kernel = plgpu.kernel(body, out_type=out, scratch_types=scratch, compiler_params=params)
    return Case(kernel, args, HOPPER, examples.product(*args))


MENDABLE = {
    "reshaped": reshaping(),
    "same_shape": reshaping(TILE),
    "reused_afterwards": reshaping(then_reused=True),
    "one_states_them": reshaping(TILE, first=SWIZZLED),
    "operand": operand_filled_through_another_member(),
}


@pytest.mark.parametrize("name", MENDABLE)
def test_members_that_inference_lays_out_apart_are_an_error_and_are_pinned(name):
    case = MENDABLE[name]
    inputs, expected = case.example(np.random.default_rng(0))
    assert not np.array_equal(case.simulate(*inputs, rules={RULE: "off"}), expected)
    [error] = case.check().diagnostics
    assert error.rule == RULE
    assert "is inferred to have" in error.message
    [remark] = case.assert_simulates_right(legalize=True)
    assert (remark.rule, remark.message.split()[0]) == (RULE, "pinned")


def test_members_that_state_different_transforms_stay_an_error():
    case = reshaping(TILE, first=SWIZZLED, second=swizzled(64, "float32"))
    [error] = case.check(legalize=True).diagnostics
    assert (error.rule, error.line) == (RULE, line_of(reshaping, "copy_smem_to_gmem")[1])
    assert "128-byte swizzle" in error.message
    assert "64-byte swizzle" in error.message


def test_a_stated_tiling_that_does_not_suit_the_other_shape_is_declined():
    [error] = reshaping(first=SWIZZLED).check(legalize=True).diagnostics
    assert error.rule == RULE
    assert "cannot lay them out alike" in error.message


@pytest.mark.parametrize(
    "case",
    [
        reshaping(TILE, first=SWIZZLED, second=SWIZZLED),
        reshaping(TILE, first=SWIZZLED, second=swizzled(64, "float32"), in_between=True),
    ],
    ids=["alike", "one_after_the_other"],
)
def test_a_sound_union_is_left_alone(case):
    assert case.assert_simulates_right(legalize=True) == []


def test_lowering_a_file_finds_what_the_passes_alone_cannot(opt):
    text = reshaping().capture()
    assert opt(text, "--mosaic-verify").status == 0
    assert f"[{RULE}]" in opt(text, "--emit=lowered").err

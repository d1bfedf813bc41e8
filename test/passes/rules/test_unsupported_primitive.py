"""A primitive that JAX cannot lower is named at its line, and what its help offers works."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mosaic_passes.hardware.targets import TARGETS
from mosaic_passes.rules.values import replacements
from support import examples
from support.case import HOPPER, Case, array, compiler_params, line_of, swizzled

RULE = "unsupported-primitive"
X = np.random.default_rng(0).permutation(np.linspace(-0.9, 0.9, 512, dtype="f4")).reshape(64, 8)
X[1], X[2] = abs(X[1]), -abs(X[2])  # So that `mask` has a row that is all true, and one all false.
MODULES = {"jax": jax, "jnp": jnp, "lax": lax, "plgpu": plgpu, "checkpoint_name": checkpoint_name}

# What a user writes, by its key in `replacements`. The code that replaces it sees the same names.
ALONG_ROWS = {
    **{name: f"lax.{name}(x, axis)" for name in ("cumsum", "cumprod", "cummax", "cummin")},
    "argmax": "jnp.argmax(x, axis)",
    "argmin": "jnp.argmin(x, axis)",
    "reduce_or": "mask.any(axis)",
    "reduce_and": "mask.all(axis)",
    "sort": "jnp.sort(x, axis)[:, -2]",
    "top_k": "lax.top_k(x, 2)[0][:, 1]",
    "approx_top_k": "lax.approx_max_k(x, 2)[0][:, 1]",
    "gather": "jnp.take(x, k, axis, mode='clip')",
    "dynamic_slice": "x[:, k]",
    "scatter": "x.at[:, k].set(y)",
    "dynamic_update_slice": "lax.dynamic_update_slice(x, jnp.full((64, 1), y), (0, k))",
    "scatter-sub": "x.at[:, k].subtract(y)",
    **{f"scatter-{name}": f"x.at[:, k].{name}(y)" for name in ("add", "mul", "max", "min")},
    "jax.nn.logsumexp": "jax.nn.logsumexp(x, axis)",
    "jax.nn.log_softmax": "jax.nn.log_softmax(x, axis)",
    "jnp.var": "jnp.var(x, axis)",
    "jnp.std": "jnp.std(x, axis)",
}
ELEMENTWISE = {
    **{
        name: f"lax.{name}(x)"
        for name in ("is_finite", "cbrt", "expm1", "log1p", "tan", "sinh", "cosh", "asinh", "atanh")
    },
    **{f"jax.nn.{name}": f"jax.nn.{name}(x)" for name in ("softplus", "log_sigmoid", "elu")},
    "copy": "jnp.array(x)",
    "stop_gradient": "lax.stop_gradient(x)",
    "name": "checkpoint_name(x, 'x')",
    "empty": "jnp.empty(x.shape)",
    "jnp.logaddexp": "jnp.logaddexp(x, y)",
    ("select_n", "cases"): "lax.select_n(jnp.minimum(i, 2), x, jnp.full_like(x, y), z)",
    ("select_n", "broadcast"): "lax.select(k > 0, x, jnp.full_like(x, y))",
    ("integer_pow", ""): "lax.integer_pow(x, 0)",
    ("convert_element_type", "float types"): "narrow.astype(dtype)",
}
OF_LARGE_VALUES = {
    "floor": "jnp.floor(x)",
    "ceil": "jnp.ceil(x)",
    "jnp.trunc": "jnp.trunc(x)",
    ("rem", ""): "lax.rem(x, jnp.full_like(x, y))",
}
OF_POSITIVE_VALUES = {"pow": "x**y", "acosh": "lax.acosh(x)"}
APPROXIMATED = {
    ("erf", ""): "lax.erf(x)",
    "erfc": "lax.erfc(x)",
    "jax.nn.gelu": "jax.nn.gelu(x, approximate=False)",
}
UNDER_LANE = {
    **{name: f"lax.{name}(x)" for name in ("asin", "acos", "atan")},
    ("atan2", ""): "lax.atan2(x, z)",
}
REARRANGING = {
    "transpose": "x.T",
    "rev": "x[::-1][3]",
    "split": "jnp.split(x, 2)",
    "unstack": "jnp.unstack(x)[:2]",
    "stack": "jnp.stack([x, z]).reshape(-1, x.shape[1])",
    "tile": "jnp.tile(x, (2, 1))",
    "pad": "jnp.pad(x, ((0, size), (0, 0)))",
    ("slice", "Strides"): "lax.slice(x, (0, 0), (size, x.shape[1]), (1, 1))",
    "jnp.roll": "jnp.roll(x, size, 0)",
}


# With the input and the absolute tolerance.
GROUPS = {
    "along_rows": (ALONG_ROWS, X, 1e-5),
    "elementwise": (ELEMENTWISE, X, 1e-5),
    "of_large_values": (OF_LARGE_VALUES, 9 * X, 1e-5),
    "of_positive_values": (OF_POSITIVE_VALUES, X + 2, 1e-5),
    "approximated": (APPROXIMATED, 5 * X, 0.0005),
    "under_lane": (UNDER_LANE, X, 1e-5),
    "rearranging": (REARRANGING, np.arange(128 * 128, dtype="f4").reshape(128, 128), 0),
}
REPLACEMENTS = replacements.MISSING | replacements.PARTLY_LOWERED | replacements.FUNCTIONS


def evaluated(codes, ref, x):
    names = {"ref": ref, "x": x, "y": 0.25, "z": -x, "mask": x > 0, "axis": 1}
    names |= {"k": jnp.where(ref[0, 0] < 99, 3, 0), "size": len(x) // 2}
    names |= {"narrow": x.astype(jnp.float8_e4m3fn), "dtype": jnp.float8_e5m2}
    names |= MODULES
    if any(re.search(r"\bi\b", code) for code in codes):
        exec(replacements.IOTA, names)
    results = [eval(code, dict(names)) for code in codes]
    return [leaf.astype(jnp.float32) for leaf in jax.tree.leaves(results)]


def kernel_of(codes, x, like=None, lane=False):
    """`like` has the shapes of the results."""

    def body(ref, *outs):
        value = plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)
        for result, out in zip(evaluated(codes, ref, value), outs, strict=True):
            plgpu.store(out, result, optimized=False)

    out_type = like or jax.eval_shape(lambda x: evaluated(codes, x, x), x)
    kernel = plgpu.kernel(body, out_type=out_type, compiler_params=compiler_params(lane))
    return Case(kernel, (x,), HOPPER)


def test_every_replacement_is_tried():
    assert {key for table, *_ in GROUPS.values() for key in table} == set(REPLACEMENTS)


@pytest.mark.parametrize("group", GROUPS)
def test_the_help_offers_the_replacement(group):
    table, x, _ = GROUPS[group]
    for key, code in table.items():
        [error] = kernel_of([code], x).check().diagnostics
        replacement, _, _ = error.help.partition(", or let --mosaic-legalize")
        assert (error.rule, replacement) == (RULE, str(REPLACEMENTS[key])), code


@pytest.mark.parametrize("group", GROUPS)
def test_the_replacement_gives_the_same_values(group):
    table, x, tolerance = GROUPS[group]
    expected = jax.jit(lambda x: evaluated(table.values(), x, x))(x)
    codes = [REPLACEMENTS[key].code for key in table]
    actual = kernel_of(codes, x, expected, lane=table is UNDER_LANE).simulate(x)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, 1e-5, tolerance)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", "sm_120"])
def test_a_product_is_told_the_instruction_of_its_target(arch):
    family, shape = TARGETS[arch].mma_family, (128, 128)
    operand = plgpu.SMEM(shape, jnp.float16, transforms=swizzled(128, "float16"))
    scratch = {"a": operand, "b": operand, "loaded": plgpu.Barrier(num_arrivals=2)}
    if family == "wgmma":
        scratch["acc"] = plgpu.ACC(shape, jnp.float32)
    elif family == "tcgen05":
        scratch["acc"] = plgpu.TMEM(shape, jnp.float32)
        scratch["barrier"] = plgpu.Barrier(orders_tensor_core=True)

    def product(code):
        def body(lhs, rhs, out, **names):
            plgpu.copy_gmem_to_smem(lhs, names["a"], names["loaded"])
            plgpu.copy_gmem_to_smem(rhs, names["b"], names["loaded"])
            plgpu.barrier_wait(names["loaded"])
            if family == "mma":
                names = {"a": names["a"][...], "b": names["b"][...], "acc": jnp.zeros(shape)}
            result = eval(code, names | MODULES)
            if family == "tcgen05":
                plgpu.barrier_wait(names["barrier"])
                result = plgpu.async_load_tmem(names["acc"])
            plgpu.store(out, names["acc"][...] if family == "wgmma" else result, optimized=False)

        kernel = plgpu.kernel(body, out_type=array(shape, "float32"), scratch_types=scratch)
        args = (array(shape, "float16"),) * 2
        return Case(kernel, args, arch, examples.product(*args))

    code = replacements.PRODUCTS[family].code
    [error] = product("jnp.dot(a[...], b[...], preferred_element_type='f4')").check().diagnostics
    assert (error.rule, error.message) == (RULE, "Mosaic GPU cannot lower dot_general")
    assert code in error.help
    product(code).assert_simulates_right()


def test_a_product_with_a_vector_is_a_sum():
    [got] = kernel_of([replacements.VECTOR_PRODUCT.code], X).simulate(X)
    np.testing.assert_allclose(got, X @ np.full(8, 0.25), atol=1e-6)


def vector_case(body, lane=False):
    vector = array((128,), "float32")
    kernel = plgpu.kernel(body, out_type=vector, compiler_params=compiler_params(lane))
    return Case(kernel, (vector,), HOPPER)


@pytest.mark.parametrize("lane", [False, True])
def test_one_run_names_each_statement_once(lane):
    def body(x, out):
        y = jnp.cumsum(x[...])

        @pl.loop(0, 2, unroll=True)
        def _(step):
            out[...] = jax.nn.softplus(y)

        out[...] = jax.random.normal(jax.random.key(0), y.shape).at[0].add(1)

    errors = vector_case(body, lane).check().diagnostics
    assert {error.rule for error in errors} == {RULE}
    lines = [line_of(body, text)[1] for text in ("cumsum", "softplus", *["random"] * 3)]
    assert [error.line for error in errors] == lines
    assert errors[1].message == "Mosaic GPU cannot lower log1p of jax.nn.softplus"


def test_what_only_a_warpgroup_can_do_is_moved_out_of_the_warp_map():
    def scaled(in_warp):
        def body(x, out):
            before = jnp.exp(x[0])

            @plgpu.warp_map
            def _(warp):
                out[warp] = jnp.exp(x[0]) if in_warp else before

        return vector_case(body)

    [error] = scaled(True).check().diagnostics
    assert error.message == "Mosaic GPU cannot lower exp in code for a single warp"
    assert (error.file, error.line) == line_of(scaled, "out[warp]")
    assert list(scaled(False).simulate(np.zeros(128, np.float32))[:4]) == [1] * 4


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (jax.checkpoint(jnp.sin), "without jax.checkpoint"),
        (lambda x: lax.scan(lambda total, y: (total + y, None), 0.0, x)[0] + x, "lax.fori_loop"),
        (lax.lgamma, "outside the kernel"),
    ],
    ids=["checkpoint", "scan", "without_replacement"],
)
def test_other_refusals_get_the_rule_too(function, words):
    def body(x, out):
        out[...] = function(x[...])

    [error] = vector_case(body).check().diagnostics
    assert (error.rule, error.file) == (RULE, __file__)
    assert words in str(error)

"""A cast to bool asks whether the value is zero."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, Case, array, compiler_params
from support.kernels import both_semantics

RULE = "cast-to-bool"


def flags(dtype, test=lambda x: x.astype(bool)):
    """Applies `test` to each edge value, as a scalar."""
    values = both_semantics.edge_values(dtype)

    def body(x, out):
        @pl.loop(0, len(values))
        def _(i):
            out[i] = jnp.where(test(x[i]), 1, 0)

    out, params = array(values.shape, "int32"), compiler_params()
    kernel = plgpu.kernel(body, out_type=out, compiler_params=params)
    expected = np.asarray(test(jnp.asarray(values)), np.int32)
    return Case(kernel, (values,), HOPPER, lambda rng: ([values], expected))


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float32"])
def test_jax_keeps_the_lowest_bit_which_is_a_warning_and_is_mended(dtype):
    case = flags(dtype)
    [values] = case.args
    example = 0.5 if dtype == "float32" else 2
    assert list(case.simulate(values, rules={RULE: "off"})[values == example]) == [0]
    assert [(d.rule, d.severity) for d in case.check().diagnostics] == [(RULE, "warning")]
    assert [remark.rule for remark in case.assert_simulates_right(legalize=True)] == [RULE]


@pytest.mark.parametrize(
    "test",
    [lambda x: ~(x > 2), lambda x: (x & 1).astype(bool), lambda x: lax.rem(x, 2).astype(bool)],
    ids=["negation", "lowest_bit", "remainder"],
)
def test_a_cast_that_the_lowest_bit_decides_is_left_alone(test):
    assert flags("int32", test).assert_simulates_right(legalize=True) == []


def test_a_file_is_mended_once(opt):
    mended = opt(flags("float32").capture(), "--mosaic-compare-with-zero")
    assert "comparison with zero" in mended.err
    again = opt(mended.out, "--mosaic-legalize")
    assert (again.status, again.err) == (0, "")

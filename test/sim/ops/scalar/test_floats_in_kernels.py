"""What LLVM and libdevice make of Pallas's float functions, against NumPy in f64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.kernels.elementwise import assert_same_floats, in_kernel

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

_NORMAL = np.random.default_rng(0).standard_normal((2, 256))
# Large angles take the path of libdevice that reduces them with a table.
X = np.append([0, -0.0, 0.5, 2.5, -1.5, 1e6, -3e20, np.inf, np.nan], 3 * _NORMAL[0, 9:])
Y = 2 * _NORMAL[1]

FUNCTIONS = {
    "exp": (jnp.exp, np.exp),
    "exp2": (jnp.exp2, np.exp2),
    "log": (jnp.log, np.log),
    "tanh": (jnp.tanh, np.tanh),
    "sin": (jnp.sin, np.sin),
    "cos": (jnp.cos, np.cos),
    "erf": (jax.lax.erf, np.vectorize(math.erf)),
    "sqrt": (jnp.sqrt, np.sqrt),
    "rsqrt": (jax.lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "logistic": (jax.lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
    "cube": (lambda x: x**3, lambda x: x**3),
}


@pytest.mark.parametrize(("approx_math", "rtol"), [(False, 5e-7), (True, 2e-6)])
def test_functions(approx_math, rtol):
    x = X.astype(np.float32)
    results = in_kernel(
        lambda x: [function(x) for function, _ in FUNCTIONS.values()],
        x,
        approx_math=approx_math,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    for result, (name, (_, model)) in zip(results, FUNCTIONS.items(), strict=True):
        expected = model(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(result, expected, rtol=rtol, err_msg=name)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_exact_operations(dtype):
    def operations(np, x, y):
        selected = np.where(x < y, abs(x), -y)
        return [x + y, x * y, np.maximum(x, y), np.minimum(x, y), selected, np.round(x)]

    x, y = X.astype(dtype), Y.astype(dtype)
    results = in_kernel(lambda x, y: operations(jnp, x, y), x, y)
    for result, expected in zip(results, operations(np, x, y), strict=True):
        assert_same_floats(result, expected)


def test_reductions_across_threads():
    x = np.random.default_rng(0).integers(-99, 99, 256).astype(np.float32)

    def reductions(x):
        return [x - x.sum(), x - x.max(), x - x.min()]

    for values in (x, x.astype(np.int32)):
        np.testing.assert_array_equal(in_kernel(reductions, values), reductions(values))

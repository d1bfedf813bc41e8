"""Pallas kernels with wgmma and mma, from the real lowering to their numbers."""

import numpy as np
import pytest

from support.generated.mma import Mma
from support.generated.product import E4M3, E5M2
from support.generated.wgmma import Wgmma

K_MAJOR = {"transpose_b": True}
CONFIGS = [
    *(
        Wgmma(64, 64, 64, swizzle=swizzle, transpose_a=a, transpose_b=b, arch="sm_90a")
        for swizzle in (32, 64, 128)
        for a, b in ((False, True), (True, False))
    ),
    *(
        Wgmma(*shape, *types, **options, arch="sm_90a")
        for shape, types, options in (
            ((128, 128, 128), ("bfloat16",), {}),
            ((64, 64, 64), ("float16", "float16"), {"a_in_registers": True}),
            ((64, 24, 32), ("float32",), K_MAJOR),
            ((64, 32, 64), (E4M3,), K_MAJOR),
            ((64, 8, 32), (E5M2, "float16"), K_MAJOR),
            ((64, 48, 128), ("int8", "int32"), K_MAJOR),
        )
    ),
    Mma(64, 16, 32, **K_MAJOR, arch="sm_90a"),
    Mma(32, 16, 32, "bfloat16", **K_MAJOR, arch="sm_120"),
    Mma(16, 32, 64, E4M3, **K_MAJOR, arch="sm_120"),
    Mma(64, 8, 64, "int8", "int32", **K_MAJOR),
]


@pytest.mark.parametrize("config", CONFIGS, ids=repr)
def test_small_integers_multiply_exactly(config):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-4, 5, operand.shape) for operand in config.operands())
    got = config.case().simulate(a.astype(config.dtype), b.astype(config.dtype))
    np.testing.assert_array_equal(got, np.matmul(*config.oriented(a, b)))

"""Warp-level MMAs, with all operands in registers."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.generated.base import config, elements
from support.generated.product import E4M3, E5M2, WRONG_TYPES, Product

_TYPES = (
    *[("float16", "float32"), ("bfloat16", "float32")] * 2,
    (E4M3, "float32"),
    (E5M2, "float32"),
    ("int8", "int32"),
)
# The ways to spread four warps over the result.
_TILES = ((64, 8), (32, 16), (16, 32))


@config
class Mma(Product):
    @classmethod
    def sound(cls, rng):
        dtype, acc_dtype = rng.choice(_TYPES)
        m, n = rng.choice(_TILES)
        return cls(
            m * rng.choice((1, 1, 2)),
            n * rng.choice((1, 1, 2, 3)),
            elements(rng.choice((32, 64, 96)), dtype),
            dtype,
            acc_dtype,
            transpose_b=True,
            arch=rng.choice(("sm_90a", "sm_100a", "sm_120")),
        )

    def mistakes(self, rng):
        m, n = rng.choice(((32, 8), (16, 8), (16, 16), (48, 16), (32, 24), (96, 8)))
        dtype, acc_dtype = rng.choice((*WRONG_TYPES, ("float32", "float32")))
        return {
            "m": {"m": rng.choice((8, 24, 40, 72))},
            "n": {"n": rng.choice((4, 12, 20, 36))},
            "warp-tiling": {"m": m, "n": n},
            "k": {"k": elements(rng.choice((8, 16, 48, 80)), self.dtype)},
            "types": self.retyped(dtype, acc_dtype),
            "mixed-types": {"b_dtype": "bfloat16" if self.dtype == "float16" else "float16"},
        }

    def kernel(self):
        def body(a, b, out):
            a, b = self.oriented(a, b)
            lhs = plgpu.load(a, optimized=False)
            rhs = plgpu.load(b, optimized=False)
            result = plgpu.mma(jnp.zeros((self.m, self.n), self.acc_dtype), lhs, rhs)
            plgpu.store(out, result, optimized=False)

        return plgpu.kernel(body, out_type=self.result)

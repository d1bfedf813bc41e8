"""Hopper's warpgroup MMAs."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import bits
from support.generated.base import config, elements
from support.generated.product import E4M3, E5M2, Product, storage

_TYPES = (
    *[("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32")] * 2,
    ("float16", "float16"),
    ("float32", "float32"),
    (E4M3, "float32"),
    (E5M2, "float16"),
)


@config
class Wgmma(Product):
    a_in_registers: bool = False

    @classmethod
    def sound(cls, rng):
        dtype, acc_dtype = rng.choice(_TYPES)
        m = rng.choice((64, 64, 64, 128, 192))
        n = rng.choice((8, 16, 24, 32, 48, 64) + ((80, 256) if m == 64 else ()))
        if dtype != "int8" and rng.random() < 0.2:
            n = rng.choice((40, 56, 72))
        k_bytes = rng.choice((32, 64, 96, 128, 128, 256))
        a_in_registers = bits(dtype) == 16 and rng.random() < 0.35
        return cls(
            m,
            n,
            elements(k_bytes, dtype),
            dtype,
            acc_dtype,
            **storage(rng, dtype, m, n, k_bytes, not a_in_registers),
            a_in_registers=a_in_registers,
            arch="sm_90a",
        )

    def mistakes(self, rng):
        mistakes = self.smem_mistakes(rng) | {
            "m": {"m": rng.choice((8, 16, 32, 56, 72, 96, 160)), "transpose_a": False},
            "n": {"n": rng.choice((1, 4, 7, 12, 20, 100)), "transpose_b": True},
            "large-n": {"m": 64, "n": rng.choice((264, 272, 512)), "transpose_b": True},
            "target": {"arch": rng.choice(("sm_100a", "sm_103a", "sm_120"))},
        }
        if self.dtype == "int8":
            mistakes["int8-n"] = {"n": rng.choice((40, 56, 72))}
        if bits(self.dtype) != 16:
            mistakes["register-a-type"] = {"a_in_registers": True}
        if self.swizzle in (64, 128) and not self.a_in_registers:
            mistakes["mixed-swizzles"] = {"b_swizzle": self.swizzle // 2}
        return mistakes

    def kernel(self):
        def body(a, b, out, a_smem, b_smem, loaded):
            plgpu.copy_gmem_to_smem(a, a_smem, loaded)
            plgpu.copy_gmem_to_smem(b, b_smem, loaded)
            plgpu.barrier_wait(loaded)

            def multiply(acc):
                lhs, rhs = self.oriented(a_smem, b_smem)
                if self.a_in_registers:
                    lhs = plgpu.load(lhs, optimized=False)
                plgpu.wgmma(acc, lhs, rhs)
                return acc[...]

            acc = plgpu.ACC((self.m, self.n), jnp.dtype(self.acc_dtype))
            plgpu.store(out, pl.run_scoped(multiply, acc), optimized=False)

        scratch = self.buffers() | {"loaded": plgpu.Barrier(num_arrivals=2)}
        return plgpu.kernel(body, out_type=self.result, scratch_types=scratch)

"""Dense tcgen05 MMAs."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import bits
from support.generated.base import config, elements
from support.generated.product import E4M3, E5M2, Product, storage

_TYPES = (
    *[("float16", "float32"), ("bfloat16", "float32")] * 2,
    ("float16", "float16"),
    (E4M3, "float32"),
    (E5M2, "float16"),
    ("int8", "int32"),
)


@config
class Tcgen05(Product):
    """With `collective`, m and n span a pair of blocks."""

    a_in_tmem: bool = False
    collective: bool = False
    # These two default to what is right.
    packed_a: bool | None = None
    collective_tmem: bool | None = None
    orders_tensor_core: bool = True

    @classmethod
    def sound(cls, rng):
        dtype, acc_dtype = rng.choice(_TYPES)
        collective, a_in_tmem = rng.random() < 0.3, rng.random() < 0.25
        blocks = 1 + collective
        m = 128 if a_in_tmem else rng.choice((64, 128, 128))
        step = 8 * blocks**2 * (2 if dtype == "int8" else 1)
        # With M=64, each instruction covers half of N, and a swizzle has to divide that.
        parts = blocks * 128 // m
        if m == 64:
            step = max(2 * step, parts * elements(32, dtype))
        n = rng.choice([n for n in (step, step, 2 * step, 3 * step, 128, 256) if n <= 256])
        k_bytes = rng.choice((32, 64, 96, 128, 128, 256))
        order = storage(rng, dtype, m, n // parts, k_bytes, not a_in_tmem, divide_n=m == 64)
        return cls(
            m * blocks,
            n,
            elements(k_bytes, dtype),
            dtype,
            acc_dtype,
            **order,
            a_in_tmem=a_in_tmem,
            collective=collective,
            arch="sm_100a" if dtype == "int8" else rng.choice(("sm_100a",) * 3 + ("sm_103a",)),
        )

    def mistakes(self, rng):
        blocks = 1 + self.collective
        mistakes = self.smem_mistakes(rng) | {
            "m": {"m": blocks * rng.choice((32, 56, 72, 96, 192, 256)), "transpose_a": False},
            "n": {"n": blocks * rng.choice((4, 12, 20, 36, 100)), "transpose_b": True},
            "large-n": {"n": rng.choice((264, 272, 288, 384, 512)), "transpose_b": True},
            "target": {"arch": rng.choice(("sm_90a", "sm_120"))},
            "tf32": self.retyped("float32", "float32"),
            "inferred-swizzle": {"swizzle": None, "transpose_b": False, "k": 32, "n": 128},
            "barrier": {"orders_tensor_core": False},
        }
        if self.collective or self.m == 64 or self.dtype == "int8":
            mistakes["n-step"] = {
                "n": blocks * rng.choice((8, 16, 24, 40, 48)),
                "transpose_b": True,
            }
        if self.dtype == "int8":
            mistakes["int8-target"] = {"arch": "sm_103a"}
            mistakes["int8-n"] = {"n": 16 * blocks * rng.choice((1, 3, 5))}
        if self.collective:
            mistakes["cta-group"] = {"collective_tmem": False}
        if self.a_in_tmem:
            mistakes["tmem-a-m"] = {"m": 64 * blocks}
            if bits(self.dtype) < 32:
                mistakes["tmem-a-packing"] = {"packed_a": False}
        return mistakes

    def kernel(self):
        blocks, axis = (2, "pair") if self.collective else (1, None)
        m, n = self.m // blocks, self.n // blocks

        def body(a, b, out, a_smem, b_smem, loaded, acc, done, a_tmem=None, ready=None):
            if self.collective:
                block = jax.lax.axis_index(axis)
                rows, columns = pl.ds(block * m, m), pl.ds(block * n, n)
                a = a.at[:, rows] if self.transpose_a else a.at[rows]
                b = b.at[columns] if self.transpose_b else b.at[:, columns]
                out = out.at[rows]
            plgpu.copy_gmem_to_smem(a, a_smem, loaded)
            plgpu.copy_gmem_to_smem(b, b_smem, loaded)
            plgpu.barrier_wait(loaded)
            lhs, rhs = self.oriented(a_smem, b_smem)
            if self.a_in_tmem:
                plgpu.async_store_tmem(a_tmem, plgpu.load(lhs, optimized=False))
                plgpu.commit_tmem()
                lhs = a_tmem
            if self.collective:
                plgpu.barrier_arrive(ready)
                plgpu.barrier_wait(ready)
            plgpu.tcgen05_mma(acc, lhs, rhs, done, accumulate=False, collective_axis=axis)
            plgpu.barrier_wait(done)
            plgpu.store(out, plgpu.async_load_tmem(acc), optimized=False)
            plgpu.wait_load_tmem()

        shared = self.collective if self.collective_tmem is None else self.collective_tmem
        packed = bits(self.dtype) < 32 if self.packed_a is None else self.packed_a
        dtype, acc_dtype = jnp.dtype(self.dtype), jnp.dtype(self.acc_dtype)
        scratch = self.buffers(m=m, n=n) | {
            "loaded": plgpu.Barrier(num_arrivals=2),
            "acc": plgpu.TMEM((m, self.n), acc_dtype, packed=False, collective=shared),
            "done": plgpu.Barrier(orders_tensor_core=self.orders_tensor_core),
        }
        if self.a_in_tmem:
            scratch["a_tmem"] = plgpu.TMEM((m, self.k), dtype, packed=packed, collective=shared)
        mesh = {}
        if self.collective:
            scratch["ready"] = plgpu.ClusterBarrier(
                collective_axes=(axis,), orders_tensor_core=True
            )
            mesh = {"cluster": (2,), "cluster_names": (axis,)}
        return plgpu.kernel(body, out_type=self.result, scratch_types=scratch, **mesh)

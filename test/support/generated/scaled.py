"""Block-scaled tcgen05 MMAs."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import array
from support.generated.base import config, size_in_bytes
from support.generated.product import E4M3, E5M2, Product, storage

FP4, E8M0 = "float4_e2m1fn", "float8_e8m0fnu"
# A's type, B's if it differs, the scales' type, and the elements that share a scale.
_KINDS = (
    (E4M3, None, E8M0, 32),
    (E5M2, None, E8M0, 32),
    (E4M3, E5M2, E8M0, 32),
    (FP4, None, E8M0, 32),
    (FP4, None, E8M0, 16),
    (FP4, None, E4M3, 16),
)


@config
class Scaled(Product):
    scale_dtype: str = E8M0
    block: int = 32
    # The operands whose scales the MMA gets.
    scaled: str = "ab"
    # These three default to what is right.
    b_scale_dtype: str | None = None
    b_block: int | None = None
    b_scale_rows: int | None = None

    @classmethod
    def sound(cls, rng):
        dtype, b_dtype, scale_dtype, block = rng.choice(_KINDS)
        n, k = rng.choice((8, 24, 32, 64, 128, 136, 256)), 4 * block * rng.choice((1, 1, 2, 3))
        return cls(
            128,
            n,
            k,
            dtype,
            b_dtype=b_dtype,
            **storage(rng, dtype, 128, n, size_in_bytes(k, dtype)),
            scale_dtype=scale_dtype,
            block=block,
            arch=rng.choice(("sm_100a",) * 2 + ("sm_103a",)),
        )

    def mistakes(self, rng):
        dtype, acc_dtype = rng.choice((("float16", "float32"), ("int8", "int32")))
        mistakes = {
            "m": {"m": 64},
            "n": {"n": rng.choice((4, 12, 20, 132))},
            "k": {"k": self.block * rng.choice((2, 6)), "swizzle": None},
            "operand-type": {"dtype": dtype, "acc_dtype": acc_dtype, "b_dtype": None},
            "acc-type": {"acc_dtype": "float16"},
            "scale-type": {"scale_dtype": rng.choice((E4M3, E5M2))},
            "mixed-scale-types": {"b_scale_dtype": E4M3 if self.scale_dtype == E8M0 else E8M0},
            "block": {"block": rng.choice((8, 16, 64)), "k": 256},
            "mixed-blocks": {"b_block": self.block // 2},
            "scale-rows": {"n": 256, "b_scale_rows": 128},
            "one-scale": {"scaled": rng.choice("ab")},
            "target": {"arch": rng.choice(("sm_90a", "sm_120"))},
        }
        if self.dtype == FP4:
            mistakes["unscaled-fp4"] = {"scaled": ""}
            mistakes["order"] = {"n": 256, "transpose_b": False}
        return mistakes

    @property
    def _scales(self):
        """A's and B's, as TMEM holds them."""
        b_rows = self.b_scale_rows or -(-self.n // 128) * 128
        b_columns = self.k // (self.b_block or self.block)
        return (
            array((128, self.k // self.block), self.scale_dtype),
            array((b_rows, b_columns), self.b_scale_dtype or self.scale_dtype),
        )

    def arguments(self):
        tiles = (
            array((s.shape[0] // 128, -(-s.shape[1] // 4), 32, 16), s.dtype) for s in self._scales
        )
        return *self.operands(), *tiles

    def kernel(self):
        def body(a, b, a_scale, b_scale, out, a_smem, b_smem, staged, scales, loaded, acc, done):
            plgpu.copy_gmem_to_smem(a, a_smem, loaded)
            plgpu.copy_gmem_to_smem(b, b_smem, loaded)
            plgpu.copy_gmem_to_smem(a_scale, staged[0], loaded)
            plgpu.copy_gmem_to_smem(b_scale, staged[1], loaded)
            plgpu.barrier_wait(loaded)
            plgpu.async_copy_scales_to_tmem(staged[0], scales[0])
            plgpu.async_copy_scales_to_tmem(staged[1], scales[1])
            given = {f"{name}_scale": scales["ab".index(name)] for name in self.scaled}
            plgpu.tcgen05_mma(acc, *self.oriented(a_smem, b_smem), done, accumulate=False, **given)
            plgpu.barrier_wait(done)
            plgpu.store(out, plgpu.async_load_tmem(acc), optimized=False)
            plgpu.wait_load_tmem()

        layout = plgpu.TMEMLayout.SCALES_LAYOUT
        scratch = self.buffers() | {
            "staged": [plgpu.SMEM(s.shape, s.dtype) for s in self.arguments()[2:]],
            "scales": [plgpu.TMEM(s.shape, s.dtype, layout=layout) for s in self._scales],
            "loaded": plgpu.Barrier(num_arrivals=4),
            "acc": plgpu.TMEM((self.m, self.n), jnp.dtype(self.acc_dtype), packed=False),
            "done": plgpu.Barrier(orders_tensor_core=True),
        }
        return plgpu.kernel(body, out_type=self.result, scratch_types=scratch)

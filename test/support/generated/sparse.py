"""tcgen05 MMAs with a 2:4-sparse A."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import array, bits
from support.generated.base import config, size_in_bytes
from support.generated.product import E4M3, E5M2, WRONG_TYPES, Product, storage

_TYPES = (
    *[("float16", "float32"), ("bfloat16", "float32")] * 2,
    ("float16", "float16"),
    (E4M3, "float32"),
    (E5M2, "float32"),
    ("int8", "int32"),
)


@config
class Sparse(Product):
    """k is that of the dense B; A stores half of it."""

    a_in_tmem: bool = False
    # These two default to what is right.
    a_columns: int | None = None
    metadata_columns: int | None = None
    metadata_rows: int = 128
    metadata_dtype: str = "uint2"

    @classmethod
    def sound(cls, rng):
        dtype, acc_dtype = rng.choice(_TYPES)
        n, k = rng.choice((16, 16, 32, 48, 64, 128, 256)), rng.choice((128, 128, 256))
        a_in_tmem = rng.random() < 0.2
        order = storage(rng, dtype, 128, n, size_in_bytes(k // 2, dtype), not a_in_tmem)
        if order["transpose_b"] and order["swizzle"] in ((32, None) if a_in_tmem else (32,)):
            order["swizzle"] = 64
        return cls(
            128,
            n,
            k,
            dtype,
            acc_dtype,
            **order,
            a_in_tmem=a_in_tmem,
            arch="sm_100a" if dtype == "int8" else rng.choice(("sm_100a",) * 3 + ("sm_103a",)),
        )

    def mistakes(self, rng):
        dtype, acc_dtype = rng.choice((*WRONG_TYPES, ("float32", "float32")))
        mistakes = {
            "m": {"m": 64},
            "n": {"n": rng.choice((8, 12, 24, 40)), "transpose_b": True},
            "large-n": {"n": 272, "k": 128, "transpose_b": True},
            "k": {"k": rng.choice((32, 64, 96, 192)), "swizzle": None},
            "types": self.retyped(dtype, acc_dtype) | {"k": self.k, "swizzle": None},
            "dense-a": {"a_columns": self.k},
            "metadata-columns": {"metadata_columns": self.k // 2 + 64},
            "metadata-rows": {"metadata_rows": rng.choice((64, 256))},
            "metadata-type": {"metadata_dtype": "uint8"},
            "narrow-swizzle": {"swizzle": 32, "transpose_b": True},
            "no-swizzle": {"swizzle": 16},
            "target": {"arch": rng.choice(("sm_90a", "sm_120"))},
        }
        if bits(self.dtype) == 8:
            mistakes["order"] = {"transpose_b": False}
            mistakes["inferred-swizzle"] = {"k": 128, "a_in_tmem": True, "swizzle": None}
        return mistakes

    @property
    def _metadata_shape(self):
        return self.metadata_rows, self.metadata_columns or self.k // 2

    def arguments(self):
        rows, columns = self._metadata_shape
        tiles = array((-(-rows // 128), -(-columns // 64), 128, 64), self.metadata_dtype)
        return *self.operands(a_k=self.a_columns or self.k // 2), tiles

    def example(self, rng):
        operands = self.arguments()[:2]
        return examples.sparse_product(*operands, self.transpose_a, self.transpose_b)(rng)

    def kernel(self):
        def body(a, b, meta, out, a_smem, b_smem, meta_smem, loaded, acc, meta_tmem, done, **more):
            plgpu.copy_gmem_to_smem(a, a_smem, loaded)
            plgpu.copy_gmem_to_smem(b, b_smem, loaded)
            plgpu.copy_gmem_to_smem(meta, meta_smem, loaded)
            plgpu.barrier_wait(loaded)
            plgpu.async_copy_sparse_metadata_to_tmem(meta_smem, meta_tmem)
            lhs, rhs = self.oriented(a_smem, b_smem)
            if self.a_in_tmem:
                plgpu.async_store_tmem(more["a_tmem"], plgpu.load(lhs, optimized=False))
                plgpu.commit_tmem()
                lhs = more["a_tmem"]
            plgpu.tcgen05_mma(acc, lhs, rhs, done, a_sparse_metadata=meta_tmem, accumulate=False)
            plgpu.barrier_wait(done)
            plgpu.store(out, plgpu.async_load_tmem(acc), optimized=False)
            plgpu.wait_load_tmem()

        a_k, tiles = self.a_columns or self.k // 2, self.arguments()[2]
        layout = plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT
        scratch = self.buffers(a_k=a_k) | {
            "meta_smem": plgpu.SMEM(tiles.shape, tiles.dtype),
            "loaded": plgpu.Barrier(num_arrivals=3),
            "acc": plgpu.TMEM((self.m, self.n), jnp.dtype(self.acc_dtype), packed=False),
            "meta_tmem": plgpu.TMEM(self._metadata_shape, tiles.dtype, layout=layout),
            "done": plgpu.Barrier(orders_tensor_core=True),
        }
        if self.a_in_tmem:
            packed = bits(self.dtype) < 32
            scratch["a_tmem"] = plgpu.TMEM((self.m, a_k), jnp.dtype(self.dtype), packed=packed)
        return plgpu.kernel(body, out_type=self.result, scratch_types=scratch)

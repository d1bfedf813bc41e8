"""Stores into the SMEM of another block of the cluster."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import array, bits
from support.generated.base import (
    SWIZZLES,
    Config,
    config,
    elements,
    fitting_swizzle,
    size_in_bytes,
)
from support.kernels.transfers import REPLICATED

_ATOMICS = ("add", "min", "max", "and", "or", "xor")


@config
class AsyncStore(Config):
    shape: tuple
    dtype: str = "float32"
    # "flat", "strided", "wgmma", "wgmma_row" or "replicated". None leaves it to JAX.
    layout: str | None = None
    # The elements in a register of the flat and the strided layout.
    vector: int = 1
    swizzle: int | None = None
    # With several, the store goes to the last slot of the buffer.
    slots: int = 1
    # These two default to those of the value.
    buffer_shape: tuple | None = None
    buffer_dtype: str | None = None
    atomic: str | None = None
    cluster: int = 2
    # None is the next block.
    peer: int | None = None

    @classmethod
    def sound(cls, rng):
        atomic = rng.choice(_ATOMICS) if rng.random() < 0.3 else None
        dtypes = ("int32", "uint32") if atomic else ("float32", "int32", "float16", "bfloat16")
        dtype = rng.choice(dtypes)
        cluster = rng.choice((2, 2, 4, 8))
        common = {
            "atomic": atomic,
            "slots": rng.choice((1, 1, 2)),
            "cluster": cluster,
            "peer": rng.choice((None, None, cluster - 1)),
            "arch": rng.choice(("sm_90a", "sm_100a")),
        }
        if rng.random() < 0.35:
            columns = rng.choice((16, 32, 64))
            swizzle = fitting_swizzle(rng, size_in_bytes(columns, dtype))
            return cls((64, columns), dtype, "wgmma", swizzle=swizzle, **common)
        vector = rng.choice((32, 64)) // bits(dtype)
        shape = rng.choice(((128 * vector,), (384 * vector,), (2, 128 * vector)))
        return cls(shape, dtype, "flat", vector, rng.choice(SWIZZLES), **common)

    def mistakes(self, rng):
        plain = {"swizzle": None, "vector": 1}
        small = (rng.choice((1, 30, 32, 64, 96, 127, 129, 192)),)
        long = {"layout": "flat", "swizzle": 128, "shape": (1024,)}
        mistakes = {
            "size": {"shape": small, "layout": None, **plain},
            "replicated": {"shape": (rng.choice((8, 30, 32)),), "layout": "replicated", **plain},
            "partly-replicated": {"shape": (64,), "layout": "wgmma_row", **plain},
            "wide-register": long | {"vector": 128 // bits(self.dtype)},
            "untiled-layout": long | {"layout": rng.choice((None, "strided"))},
            "untiled-buffer": long | {"swizzle": None},
            "buffer-shape": {"buffer_shape": (2 * self.shape[0], *self.shape[1:])},
            "buffer-type": {"buffer_dtype": "float32" if self.dtype == "int32" else "int32"},
            "cluster-of-one": {"cluster": 1, "peer": None},
            "peer": {"peer": self.cluster},
        }
        if self.atomic:
            mistakes["atomic-type"] = {"dtype": "float32"}
        else:
            narrow = rng.choice(("float16", "int8"))
            mistakes["narrow-register"] = long | {"dtype": narrow, "vector": 1}
            if self.dtype != "int32":
                mistakes["atomic-type"] = {"atomic": rng.choice(_ATOMICS)}
        return mistakes

    def arguments(self):
        return (array((self.cluster, *self.shape), self.dtype),)

    def _layout(self):
        if self.layout == "flat":
            tiling = plgpu.Tiling(tuple((threads * self.vector,) for threads in (128, 32, 1)))
            return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
        if self.layout == "strided":
            return plgpu.Layout.WG_STRIDED(self.shape, vec_size=self.vector)
        if self.layout == "wgmma_row":
            return plgpu.Layout.WGMMA.reduce(1)
        return {None: None, "wgmma": plgpu.Layout.WGMMA, "replicated": REPLICATED}[self.layout]

    def kernel(self):
        shape, dtype = self.buffer_shape or self.shape, jnp.dtype(self.buffer_dtype or self.dtype)

        def body(x, out, inbox, received):
            me = jax.lax.axis_index("block")
            value = plgpu.load(x.at[me], layout=self._layout(), optimized=False)
            slot = inbox.at[self.slots - 1] if self.slots > 1 else inbox
            peer = (me + 1) % self.cluster if self.peer is None else self.peer
            to = {"cluster_idx": peer, "cluster_dim": "block"}
            plgpu.async_store_smem(value, slot, received, atomic=self.atomic, **to)
            plgpu.barrier_wait(received)
            layout = None if self.buffer_shape else self._layout()
            plgpu.store(
                out.at[me], plgpu.load(slot, layout=layout, optimized=False), optimized=False
            )

        slots = (self.slots,) if self.slots > 1 else ()
        transforms = ()
        if self.swizzle:
            tile = (8,) * (self.layout == "wgmma") + (elements(self.swizzle, dtype),)
            transforms = plgpu.TilingTransform(tile), plgpu.SwizzleTransform(self.swizzle)
        inbox = plgpu.SMEM((*slots, *shape), dtype, transforms=transforms)
        return plgpu.kernel(
            body,
            out_type=array((self.cluster, *shape), dtype),
            scratch_types=[inbox, plgpu.Barrier()],
            cluster=(self.cluster,),
            cluster_names=("block",),
        )

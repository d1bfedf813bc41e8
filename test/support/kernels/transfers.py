"""Kernels that send values to another block of their cluster."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import BLACKWELL, Case, array, compiler_params

REPLICATED = plgpu.Layout.TILED(
    plgpu.Tiling(((1,),)),
    warp_dims=(plgpu.Replicated(4),),
    lane_dims=(plgpu.Replicated(32),),
    vector_dim=-1,
)
ONE_PER_THREAD = plgpu.Layout.TILED(
    plgpu.Tiling(((128,), (32,), (1,))), warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1
)
_COMBINE = {
    None: lambda old, new: new,
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@dataclasses.dataclass(frozen=True)
class Swap:
    """Each block fills a buffer, and then its peer stores a value into a window of it."""

    shape: tuple
    dtype: str = "float32"
    layout: object = None
    tiling: tuple | None = None
    swizzle: int | None = None
    buffer_shape: tuple | None = None
    # Where the window starts.
    corner: tuple | None = None
    atomic: str | None = None
    orders_tensor_core: bool = False
    # The peer is the next block along the first axis.
    cluster: tuple = (2,)
    # With several, each sends its own value to its own slot.
    warpgroups: int = 1
    auto_barriers: bool = True
    lane: bool = False
    arch: str = BLACKWELL

    def case(self):
        names = ("block", "row")[: len(self.cluster)]
        transforms = (plgpu.TilingTransform(self.tiling),) if self.tiling else ()
        transforms += (plgpu.SwizzleTransform(self.swizzle),) if self.swizzle else ()
        slots = (self.warpgroups,) if self.warpgroups > 1 else ()

        def body(x, before, out, inbox, received, ready):
            warpgroup = jax.lax.axis_index("wg")
            me = (*map(jax.lax.axis_index, names), warpgroup)
            if slots:
                inbox, received = inbox.at[warpgroup], received.at[warpgroup]
            plgpu.store(inbox, self._load(before.at[me]), optimized=False)
            plgpu.commit_smem()  # One warp arrives for all four.
            plgpu.barrier_arrive(ready)
            plgpu.barrier_wait(ready)
            window = inbox.at[tuple(map(pl.ds, self.corner, self.shape))] if self.corner else inbox
            peer = {"cluster_idx": (me[0] + 1) % self.cluster[0], "cluster_dim": "block"}
            plgpu.async_store_smem(
                self._load(x.at[me]), window, received, atomic=self.atomic, **peer
            )
            plgpu.barrier_wait(received)
            out[me] = self._load(inbox)

        x, before = (array(a.shape, a.dtype) for a in self.inputs())
        scratch = [
            plgpu.SMEM((*slots, *self._buffer_shape), x.dtype, transforms=transforms),
            plgpu.Barrier(num_barriers=self.warpgroups, orders_tensor_core=self.orders_tensor_core),
            plgpu.ClusterBarrier(collective_axes=("block",), num_arrivals=self.warpgroups),
        ]
        kernel = plgpu.kernel(
            body,
            out_type=before,
            scratch_types=scratch,
            cluster=self.cluster,
            cluster_names=names,
            num_threads=self.warpgroups,
            thread_name="wg",
            compiler_params=compiler_params(self.lane, self.auto_barriers),
        )
        return Case(kernel, (x, before), self.arch, self._example)

    def inputs(self, rng=None):
        """Random bits, so that any two elements differ and half of the integers are negative."""
        rng, dtype = rng or np.random.default_rng(0), jnp.dtype(self.dtype)
        shapes = ((*self.cluster, self.warpgroups, *s) for s in (self.shape, self._buffer_shape))
        return [
            np.frombuffer(rng.bytes(math.prod(s) * dtype.itemsize), dtype).reshape(s)
            for s in shapes
        ]

    def reference(self, x, before):
        corner = self.corner or (0,) * len(self.shape)
        window = (..., *(slice(c, c + size) for c, size in zip(corner, self.shape, strict=True)))
        after = before.copy()
        after[window] = _COMBINE[self.atomic](before[window], np.roll(x, 1, axis=0))
        return after

    def _example(self, rng):
        inputs = self.inputs(rng)
        return inputs, self.reference(*inputs)

    @property
    def _buffer_shape(self):
        return self.buffer_shape or self.shape

    def _load(self, ref):
        if self.layout is None:
            return ref[...]
        return plgpu.load(ref, layout=self.layout, optimized=False)


def row_maxima():
    """Sends the result of a reduction, whose layout only inference knows."""

    def body(x, out, inbox, received):
        me = jax.lax.axis_index("block")
        tile = plgpu.load(x.at[me], layout=plgpu.Layout.WGMMA, optimized=False)

        @pl.loop(0, 2)
        def _(i):
            peer = {"cluster_idx": 1 - me, "cluster_dim": "block"}
            plgpu.async_store_smem(tile.max(axis=1), inbox.at[i], received.at[i], **peer)
            plgpu.barrier_wait(received.at[i])
            out[me, i] = inbox[i]

    kernel = plgpu.kernel(
        body,
        out_type=array((2, 2, 64), "float32"),
        scratch_types=[plgpu.SMEM((2, 64), jnp.float32), plgpu.Barrier(num_barriers=2)],
        cluster=(2,),
        cluster_names=("block",),
    )

    def example(rng):
        x = rng.normal(size=(2, 64, 16)).astype(np.float32)
        return [x], np.stack([x[::-1].max(axis=2)] * 2, axis=1)

    return Case(kernel, (array((2, 64, 16), "float32"),), example=example)

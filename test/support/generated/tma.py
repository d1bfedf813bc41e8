"""TMA copies between a window of a GMEM array and an SMEM buffer."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import array
from support.generated.base import SWIZZLES, Config, config, elements


@config
class Tma(Config):
    window: tuple
    dtype: str = "float16"
    # How much larger than the window the array is, in each dimension. None copies all of it.
    margin: tuple | None = None
    # The window's first column.
    offset: int = 0
    tiling: tuple | None = None
    swizzle: int | None = None
    # From SMEM to GMEM, rather than the other way.
    store: bool = False
    reduction: str | None = None
    # These two default to those of the window.
    buffer_shape: tuple | None = None
    buffer_dtype: str | None = None

    @classmethod
    def sound(cls, rng):
        dtype = rng.choice(("float16", "bfloat16", "float32", "int32", "int8"))
        unit, store = elements(16, dtype), rng.random() < 0.45
        options = {"store": store, "arch": rng.choice(("sm_90a", "sm_100a", "sm_120"))}
        if store and dtype != "int8" and rng.random() < 0.3:
            options["reduction"] = "add"
        kind = rng.choice(("tiled", "tiled", "plain", "plain", "box", "rank"))
        if kind == "tiled":
            swizzle = rng.choice(SWIZZLES)
            tiling = (8, elements(swizzle, dtype))
            window = (rng.choice((8, 24, 64)), tiling[1] * rng.choice((1, 2, 3)))
            margin = rng.choice((None, tiling))
            return cls(window, dtype, margin, tiling=tiling, swizzle=swizzle, **options)
        window = {
            "plain": (*rng.choice(((), (8,), (16,), (2, 8))), unit * rng.choice((1, 3, 8, 16))),
            "box": rng.choice(((256, unit), (8, 256), (256,))),
            "rank": (2,) * rng.choice((3, 4)) + (unit,),
        }[kind]
        if kind == "plain" and rng.random() < 0.4:
            return cls(window, dtype, **options)
        margin = (1,) * (len(window) - 1) + (unit,)
        return cls(window, dtype, margin, rng.choice((0, unit)), **options)

    def mistakes(self, rng):
        unit, rank = elements(16, self.dtype), len(self.window)
        plain = {"tiling": None, "swizzle": None, "offset": 0}
        odd = rng.choice((unit // 2, unit - 1, unit + 1, 3 * unit // 2))
        box = rng.choice(((257, unit), (264, unit), (512, unit), (8, 256 + unit), (8, 512)))
        mistakes = {
            "row-bytes": plain | {"window": (16, odd), "margin": (0, 4 * unit - odd)},
            "stride": plain | {"window": (16, unit), "margin": (0, odd)},
            "narrow-array": plain | {"window": (16, odd), "margin": None},
            "offset": plain | {"window": (16, unit), "margin": (0, 2 * unit), "offset": odd},
            "box": plain | {"window": box, "margin": (8, unit)},
            "rank": plain | {"window": (2,) * 5 + (unit,), "margin": (1,) * 5 + (unit,)},
            "buffer-shape": {"buffer_shape": (2 * self.window[0], *self.window[1:])},
            "buffer-type": {"buffer_dtype": "float32" if self.dtype == "int32" else "int32"},
        }
        if self.tiling:
            (rows, columns), width = self.window, self.tiling[1]
            mistakes |= {
                "tile-rows": {"window": (rows + rng.choice((1, 4)), columns)},
                "tile-columns": {"window": (rows, columns + width // 2)},
                "array-tiles": {"margin": rng.choice(((4, 0), (0, width // 2)))},
                "tile-offset": {"margin": (0, width), "offset": width // 2},
                "swizzle": {"swizzle": rng.choice([s for s in SWIZZLES if s != self.swizzle])},
            }
        elif rank > 1:
            mistakes["untiled-swizzle"] = {"swizzle": rng.choice(SWIZZLES)}
        if self.store:
            mistakes["reduction"] = {"reduction": rng.choice(("and", "min", "inc"))}
        return mistakes

    def arguments(self):
        margin = self.margin or (0,) * len(self.window)
        return (array(tuple(map(sum, zip(self.window, margin, strict=True))), self.dtype),)

    def kernel(self):
        def body(x, out, buffer, loaded):
            gmem = out if self.store else x
            if self.margin:
                starts = (0,) * (len(self.window) - 1) + (self.offset,)
                gmem = gmem.at[tuple(map(pl.ds, starts, self.window))]
            if self.store:
                plgpu.copy_smem_to_gmem(buffer, gmem, reduction_op=self.reduction)
                plgpu.wait_smem_to_gmem(0)
            else:
                plgpu.copy_gmem_to_smem(gmem, buffer, loaded)
                plgpu.barrier_wait(loaded)

        transforms = (plgpu.TilingTransform(self.tiling),) if self.tiling else ()
        transforms += (plgpu.SwizzleTransform(self.swizzle),) if self.swizzle else ()
        shape, dtype = self.buffer_shape or self.window, jnp.dtype(self.buffer_dtype or self.dtype)
        scratch = [plgpu.SMEM(shape, dtype, transforms=transforms), plgpu.Barrier()]
        return plgpu.kernel(body, out_type=self.arguments()[0], scratch_types=scratch)

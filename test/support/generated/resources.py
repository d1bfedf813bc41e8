"""Kernels that do little but allocate: SMEM, TMEM and barriers."""

import itertools

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import array
from support.generated.base import Config, config

_SMEM_KIB = {"sm_90a": 227, "sm_100a": 227, "sm_103a": 227, "sm_120": 99}
_MAX_ARRIVALS = 2**20 - 1


@config
class Resources(Config):
    # The size of each buffer.
    smem_kib: tuple = ()
    # One more buffer, which `run_scoped` allocates.
    scoped_kib: int = 0
    tmem_columns: tuple = ()
    tmem_rows: int = 128
    barriers: int = 1
    arrivals: int = 1

    @classmethod
    def sound(cls, rng):
        arch = rng.choice((*_SMEM_KIB, "sm_100a"))
        # The barriers take a part of the last KiB.
        smem = _split(rng, _SMEM_KIB[arch] - rng.choice((1, 1, 2, 40)))
        scoped = smem[0] if len(smem) > 1 and rng.random() < 0.4 else 0
        tmem = ()
        if arch in ("sm_100a", "sm_103a"):
            tmem = tuple(8 * part for part in _split(rng, rng.choice((4, 33, 63, 64, 64))))
        barriers, arrivals = rng.choice((1, 2, 31, 32)), rng.choice((1, 1, 2, 128))
        return cls(smem[bool(scoped) :], scoped, tmem, 128, barriers, arrivals, arch=arch)

    def mistakes(self, rng):
        spare = _SMEM_KIB[self.arch] - sum(self.smem_kib) - self.scoped_kib
        mistakes = {
            "smem": {"smem_kib": (*self.smem_kib, spare + rng.choice((0, 1, 64)))},
            "scoped-smem": {"scoped_kib": self.scoped_kib + spare + rng.choice((0, 1, 64))},
            "barriers": {"barriers": rng.choice((33, 34, 64))},
            "arrivals": {"arrivals": rng.choice((0, _MAX_ARRIVALS + 1))},
        }
        if self.tmem_columns:
            excess = 512 - sum(self.tmem_columns) + rng.choice((8, 8, 128))
            mistakes["tmem"] = {"tmem_columns": (*self.tmem_columns, excess)}
            mistakes["tmem-rows"] = {"tmem_rows": rng.choice((32, 96, 256))}
        else:
            mistakes["target"] = {"tmem_columns": (32,)}
        return mistakes

    def arguments(self):
        return (array((256,), "float32"),)

    def kernel(self):
        def body(x, out, buffers, tiles, barriers):
            def relay(buffer):
                buffer[0] = x[...]
                out[...] = buffer[0]

            for buffer in buffers:
                relay(buffer)
            if self.scoped_kib:
                pl.run_scoped(relay, plgpu.SMEM((self.scoped_kib, 256), jnp.float32))
            for tile in tiles:
                zeros = jnp.zeros((self.tmem_rows, 8), jnp.float32)
                plgpu.async_store_tmem(tile.at[:, :8], zeros)
                plgpu.commit_tmem()
            plgpu.barrier_arrive(barriers.at[self.barriers - 1])

        scratch = [
            [plgpu.SMEM((kib, 256), jnp.float32) for kib in self.smem_kib],
            [plgpu.TMEM((self.tmem_rows, columns), jnp.float32) for columns in self.tmem_columns],
            plgpu.Barrier(num_arrivals=self.arrivals, num_barriers=self.barriers),
        ]
        return plgpu.kernel(body, out_type=self.arguments()[0], scratch_types=scratch)


def _split(rng, total):
    """One to three positive numbers that add up to `total`."""
    cuts = [0, *sorted(rng.sample(range(1, total), rng.randrange(3))), total]
    return tuple(end - start for start, end in itertools.pairwise(cuts))

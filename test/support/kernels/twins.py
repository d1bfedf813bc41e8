"""Kernels that need a rewrite, each with a twin: the same source, made legal by hand.

The twin takes the same arrays. It pads them tile by tile outside the kernel, and crops its result.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np

from support import examples
from support.case import BLACKWELL, HOPPER, Case, array
from support.kernels import pipelines


def _dense(rng, m, n, k, steps):
    shapes = array((m, steps * k), "float16"), array((n, steps * k), "float16")
    return examples.product(*shapes, transpose_b=True)(rng)


def _n_major(rng, m, n, k, steps):
    return examples.product(array((m, steps * k), "float16"), array((steps * k, n), "float16"))(rng)


def _row_tiles(rng, m, n, k, steps):
    return _dense(rng, steps * m, n, k, 1)


def _ragged(rng, m, n, k, steps):
    """The last step has 24 columns too few."""
    return _dense(rng, m, n, steps * k - 24, 1)


def _weighted(rng, m, n, k, steps):
    (a, b), _ = _dense(rng, m, n, k, steps)
    weights = examples.small_integers(rng, (m, steps * n), np.float32)
    parts = zip(*(np.split(examples.wide(x), steps, 1) for x in (a, b, weights)), strict=True)
    return [a, b, weights], sum(x @ y.T * w for x, y, w in parts)


def _attention(rng, m, n, k, steps):
    shapes = (m, k), (steps * n, k), (steps * n, k)
    arrays = [(rng.standard_normal(shape) / 2).astype(np.float16) for shape in shapes]
    queries, keys, values = map(examples.wide, arrays)
    weights = np.exp2(queries @ keys.T)
    return arrays, weights @ values / weights.sum(axis=1, keepdims=True)


def _sparse(rng, m, n, k, steps):
    """The twin reads all the rows of the metadata, so all are legal."""
    rows = examples.METADATA_ROWS
    shapes = array((rows, steps * k // 2), "float16"), array((n, steps * k), "float16")
    (a, *others), product = examples.sparse_product(*shapes, transpose_b=True)(rng)
    return [a[:m], *others], product[:m]


def _scaled(rng, m, n, k, steps):
    operands, tiles, scaled = [], [], []
    for rows in (m, n):
        operands.append(examples.small_integers(rng, (rows, steps * k), pipelines.E4M3))
        scales = 2.0 ** rng.integers(-1, 2, (128, steps * k // pipelines.SCALE_BLOCK))
        tiled = scales.reshape(4, 32, -1, 4).transpose(2, 1, 0, 3).reshape(1, -1, 32, 16)
        tiles.append(tiled.astype(pipelines.E8M0))
        scaled.append(examples.wide(operands[-1]) * scales[:rows].repeat(pipelines.SCALE_BLOCK, 1))
    return [*operands, *tiles], scaled[0] @ scaled[1].T


def _retiled(x, old, new):
    """Pads each `old` tile of `x` with zeros, or crops it, to the shape `new`."""
    if old == new:
        return x
    tiles = x.reshape(x.shape[0] // old[0], old[0], -1, old[1])[:, : new[0], :, : new[1]]
    rows, columns = (max(after - before, 0) for before, after in zip(old, new, strict=True))
    tiles = jnp.pad(tiles, ((0, 0), (0, rows), (0, 0), (0, columns)))
    return tiles.reshape(len(tiles) * new[0], -1)


@dataclasses.dataclass(frozen=True)
class Twins:
    # One of `pipelines`.
    kernel: Callable
    # M, N and K of a step.
    shape: tuple
    legal_shape: tuple | None = None
    # What else the twin passes to `kernel`.
    by_hand: dict = dataclasses.field(default_factory=dict)
    arch: str = BLACKWELL
    example: Callable = _dense
    tolerance: float = 0
    # For the instructions of the main loop.
    max_loop_ratio: float = 1.1

    def as_written(self, steps):
        return self._case(lambda *arrays: self.kernel(*self.shape, steps)(*arrays), steps)

    def twin(self, steps):
        (m, n, k), legal = self.shape, self.legal_shape or self.shape

        def padded(a, b, *others):
            if legal != self.shape:
                # A sparse A has half of K's columns, which need no padding.
                a_k = (k, legal[2]) if k != legal[2] else (a.shape[1],) * 2
                a = _retiled(a, (m, a_k[0]), (legal[0], a_k[1]))
                b = _retiled(b, (n, k), legal[1:])
            out = self.kernel(*legal, steps, **self.by_hand)(a, b, *others)
            return _retiled(out, legal[:2], (m, n))

        return self._case(padded, steps)

    def _case(self, fn, steps):
        def example(rng):
            return self.example(rng, *self.shape, steps)

        inputs, _ = example(np.random.default_rng(0))
        args = tuple(array(x.shape, x.dtype) for x in inputs)
        return Case(fn, args, self.arch, example, self.tolerance)


class SwappedTwins(Twins):
    """The twin computes the transposed product, whose shape is `legal_shape`."""

    def twin(self, steps):
        m, columns = self.shape[0], self.legal_shape[1]

        def swapped(a, b):
            padded = jnp.pad(a, ((0, columns - m), (0, 0)))
            return self.kernel(*self.legal_shape, steps)(b, padded).T[:m]

        return self._case(swapped, steps)


class HeightenedTwins(Twins):
    """All the twin's arrays but B have more rows."""

    def twin(self, steps):
        m, more = self.shape[0], ((0, self.legal_shape[0] - self.shape[0]), (0, 0))

        def heightened(a, b, c):
            return self.kernel(*self.legal_shape, steps)(jnp.pad(a, more), b, jnp.pad(c, more))[:m]

        return self._case(heightened, steps)


@dataclasses.dataclass(frozen=True)
class WidenedTwins(Twins):
    """The twin's arrays have so many more `columns` at their end."""

    columns: int = 0

    def twin(self, steps):
        width = self.example(np.random.default_rng(0), *self.shape, steps)[1].shape[1]

        def widened(*arrays):
            padded = (jnp.pad(x, ((0, 0), (0, self.columns))) for x in arrays)
            return self.kernel(*self.legal_shape or self.shape, steps)(*padded)[:, :width]

        return self._case(widened, steps)


@dataclasses.dataclass(frozen=True)
class PortedTwins(Twins):
    """The twin is another kernel, written with the target's own MMA."""

    ported: Callable | None = None
    max_loop_ratio: float = 1.25

    def twin(self, steps):
        return self._case(self.ported(*self.shape, steps), steps)


_OnHopper = partial(Twins, arch=HOPPER)
_ToMma = partial(PortedTwins, arch="sm_120", ported=pipelines.mma_like_wgmma)

ALL = {
    "tcgen05 small M": Twins(pipelines.tcgen05, (48, 128, 64), (64, 128, 64)),
    "tcgen05 M=256": Twins(pipelines.tcgen05, (256, 128, 64), by_hand={"row_parts": 2}),
    "tcgen05 odd N": Twins(pipelines.tcgen05, (128, 100, 64), (128, 104, 64)),
    "tcgen05 padded K": Twins(
        partial(pipelines.scores, op="tcgen05"), (128, 64, 72), (128, 64, 80), example=_row_tiles
    ),
    "tcgen05 K tile in a longer K": Twins(pipelines.tcgen05, (128, 128, 56), (128, 128, 64)),
    "tcgen05 A in TMEM": Twins(pipelines.tcgen05_from_tmem, (64, 128, 64), (128, 128, 64)),
    "tcgen05 block-scaled": Twins(
        pipelines.block_scaled, (64, 128, 128), (128, 128, 128), example=_scaled
    ),
    "tcgen05 sparse": Twins(pipelines.sparse, (64, 128, 128), (128, 128, 128), example=_sparse),
    "tcgen05 collective": Twins(
        partial(pipelines.tcgen05, pair=True), (192, 128, 64), (256, 128, 64)
    ),
    "wgmma small M": _OnHopper(pipelines.wgmma, (24, 128, 64), (64, 128, 64)),
    "wgmma odd N": _OnHopper(pipelines.wgmma, (64, 100, 64), (64, 104, 64)),
    "wgmma N above 256": _OnHopper(pipelines.wgmma, (64, 320, 64), by_hand={"column_parts": 2}),
    "wgmma padded K": _OnHopper(
        partial(pipelines.scores, op="wgmma"), (64, 64, 72), (64, 64, 80), example=_row_tiles
    ),
    "wgmma A in registers": _OnHopper(
        partial(pipelines.wgmma, a_in_registers=True), (32, 128, 64), (64, 128, 64)
    ),
    "wgmma A in registers, odd M": _OnHopper(
        partial(pipelines.wgmma, a_in_registers=True),
        (20, 128, 64),
        (64, 128, 64),
        # Its stages start inside the swizzle's pattern, so each step computes its addresses anew.
        max_loop_ratio=1.35,
    ),
    "wgmma, float32 from SMEM": HeightenedTwins(
        pipelines.weighted,
        (40, 64, 64),
        (64, 64, 64),
        arch=HOPPER,
        example=_weighted,
        # Each load has a predicate, besides the selects that both sides have.
        max_loop_ratio=1.15,
    ),
    "mma small M": _OnHopper(pipelines.mma, (8, 64, 64), (16, 64, 64)),
    "re-swizzle": _OnHopper(
        partial(pipelines.wgmma, swizzles=(128, 16)),
        (64, 128, 64),
        by_hand={"swizzles": (128, 128)},
    ),
    "inferred swizzle too wide": Twins(
        partial(pipelines.tcgen05, n_major=True),
        (128, 128, 32),
        by_hand={"swizzle": 64},
        example=_n_major,
    ),
    "attention, head size 72": WidenedTwins(
        pipelines.attention,
        (64, 128, 72),
        (64, 128, 80),
        arch=HOPPER,
        example=_attention,
        tolerance=3e-3,
        columns=8,
    ),
    "tcgen05 ragged K": WidenedTwins(
        pipelines.tcgen05, (128, 128, 64), example=_ragged, columns=24
    ),
    "wgmma ragged K": WidenedTwins(
        pipelines.wgmma, (64, 128, 64), arch=HOPPER, example=_ragged, columns=24
    ),
    "tcgen05 batch 1, padded": Twins(pipelines.tcgen05, (1, 64, 64), (64, 64, 64)),
    "wgmma batch 1, padded": _OnHopper(pipelines.wgmma, (1, 64, 64), (64, 64, 64)),
    "tcgen05 batch 1, swapped": SwappedTwins(pipelines.tcgen05, (1, 128, 64), (128, 8, 64)),
    "wgmma batch 1, swapped": SwappedTwins(
        pipelines.wgmma, (1, 128, 64), (128, 8, 64), arch=HOPPER
    ),
    "tcgen05 to wgmma": PortedTwins(
        pipelines.tcgen05_like_wgmma, (128, 128, 64), arch=HOPPER, ported=pipelines.wgmma
    ),
    "wgmma to tcgen05": PortedTwins(
        pipelines.wgmma, (128, 128, 64), ported=pipelines.tcgen05_like_wgmma
    ),
    "wgmma to tcgen05, M=64": PortedTwins(
        pipelines.wgmma, (64, 256, 64), ported=pipelines.tcgen05_like_wgmma
    ),
    "wgmma to tcgen05, A in registers": PortedTwins(
        partial(pipelines.wgmma, a_in_registers=True),
        (128, 128, 64),
        ported=partial(pipelines.tcgen05_from_tmem, delay_release=1),
    ),
    "wgmma to mma": _ToMma(pipelines.wgmma, (128, 128, 64)),
    "wgmma to mma, M=64": _ToMma(pipelines.wgmma, (64, 256, 32)),
    "wgmma to mma, A in registers": _ToMma(
        partial(pipelines.wgmma, a_in_registers=True), (128, 128, 64)
    ),
}

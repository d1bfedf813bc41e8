"""The arrays in GMEM that operands come from: their data, and their windows in both worlds."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from support.composed.spec import Kernel, Operand, is_integer, size_of


def small_integers(rng, shape, dtype):
    """Sums of their products are exact. Unsigned ones also use the top bit."""
    if np.dtype(jnp.dtype(dtype)).kind == "u":
        return rng.choice((0, 1, 2, 3, 129, 254), shape).astype(dtype)
    return rng.integers(-2, 3, shape).astype(jnp.dtype(dtype))


def junk(shape, dtype):
    return np.full(shape, 111 if is_integer(dtype) else np.nan, jnp.dtype(dtype))


def pitched(columns, dtype):
    return columns + -columns % (16 // size_of(dtype))


def traced(index):
    """`jnp.int32(3)` alone stays a literal, which Pallas cannot lower as the start of a slice."""
    return jnp.int32(index) + 0 if isinstance(index, int) else index


def window(axis, index, size, extent):
    """Pallas refuses a constant slice that leaves the array, so such a start is traced."""
    start = axis.start_of(index, size)
    if isinstance(start, int) and (axis.dynamic or not 0 <= start <= extent - size):
        start = traced(start)
    if axis.hinted and not isinstance(start, int):
        start = pl.multiple_of(start, math.gcd(axis.start, size + axis.gap))
    return pl.ds(start, size)


def positions(axis, index, size):
    return axis.start_of(index, size) + np.arange(size)


def overlap(shape, rows, columns):
    """The part of a window that lies inside an array, as an index into each."""
    inside = [(p >= 0) & (p < n) for p, n in zip((rows, columns), shape, strict=True)]
    return np.ix_(*inside), np.ix_(rows[inside[0]], columns[inside[1]])


@dataclasses.dataclass(frozen=True)
class Source:
    """One operand's array. `side` is "m" for the LHS and "n" for the RHS."""

    kernel: Kernel
    operand: Operand
    side: str

    @property
    def outer_size(self):
        return getattr(self.kernel, self.side)

    @property
    def is_shared(self):
        """Whether all tiles of the result use the same windows."""
        return self.kernel.spread.along != self.side

    @property
    def is_multicast(self):
        return self.kernel.feed.multicast and self.is_shared

    def stored(self, outer, k):
        return (outer, k) if self.operand.k_major else (k, outer)

    @property
    def block(self):
        return self.stored(self.outer_size, self.kernel.k)

    @property
    def shape(self):
        count = 1 if self.is_shared else self.kernel.spread.count
        rows, columns = self.stored(
            self.operand.outer.extent(count, self.outer_size),
            self.operand.k.extent(self.kernel.feed.steps, self.kernel.k),
        )
        return rows, pitched(columns, self.kernel.dtype) if self.operand.pitched else columns

    def data(self, rng):
        """Junk wherever no window lies."""
        array = junk(self.shape, self.kernel.dtype)
        numbers = small_integers(rng, self.shape, self.kernel.dtype)
        for tile in range(self.kernel.spread.count):
            for step in range(self.kernel.feed.steps):
                _, covered = self._overlap(tile, step)
                array[covered] = numbers[covered]
        beside = junk(self.shape, self.kernel.dtype)
        return np.stack([beside, array, beside]) if self.operand.batched else array

    def read(self, data, tile, step):
        """What TMA gives, with K last."""
        in_window, in_array = self._overlap(tile, step)
        block = np.zeros(self.block)
        block[in_window] = (data[1] if self.operand.batched else data)[in_array]
        return block if self.operand.k_major else block.T

    def matrix(self, ref):
        return ref.at[1] if self.operand.batched else ref

    def view(self, ref, tile, step):
        outer_extent, k_extent = self.stored(*self.shape)
        outer = window(self.operand.outer, self.own(tile), self.outer_size, outer_extent)
        k = window(self.operand.k, step, self.kernel.k, k_extent)
        return self.matrix(ref).at[self.stored(outer, k)]

    def oriented(self, block):
        """A block as the MMA takes it: M by K, or K by N."""
        return block if self.operand.k_major == (self.side == "m") else block.transpose((1, 0))

    def own(self, tile):
        return 0 if self.is_shared else tile

    def _overlap(self, tile, step):
        outer = positions(self.operand.outer, self.own(tile), self.outer_size)
        k = positions(self.operand.k, step, self.kernel.k)
        return overlap(self.shape, *self.stored(outer, k))


def sources_of(kernel):
    """The LHS and the RHS of each product in turn."""
    if not kernel.has_rhs_arrays:
        return [Source(kernel, product.a, "m") for product in kernel.products]
    sides = (((product.a, "m"), (product.b, "n")) for product in kernel.products)
    return [Source(kernel, *side) for pair in sides for side in pair]

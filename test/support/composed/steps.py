"""What a kernel does to a value in registers, in Pallas and in NumPy.

NumPy's values have one more leading dimension, for the tiles, so axes count from the end.
"""

import dataclasses
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.composed.arrays import small_integers
from support.composed.engines import first_engine
from support.composed.spec import Kernel, Value, record


def combine(xp, name, x, y):
    """`xp` is `numpy` or `jax.numpy`."""
    named = {"max": xp.maximum, "min": xp.minimum, "and": operator.and_, "or": operator.or_}
    return (named.get(name) or getattr(operator, name))(x, y)


@dataclasses.dataclass(frozen=True)
class Site:
    """What a step can see. In NumPy, `tile` holds all indices, and there is no scratch."""

    kernel: Kernel
    tile: Any
    arrays: Any
    scratch: Any = None
    # The values so far, the step's own operand last.
    earlier: tuple = ()

    @property
    def layout(self):
        return first_engine(self.kernel).layout

    def load(self, ref, layout=None):
        layout = (layout or self.layout) if self.kernel.states_layouts else None
        return plgpu.load(ref, layout=layout, optimized=False)

    def iota(self, xp, shape, axis):
        if xp is np:
            return np.indices(shape, np.int32)[axis]
        if self.kernel.states_layouts:
            return plgpu.broadcasted_iota(jnp.int32, shape, axis % 2, layout=self.layout)
        return lax.broadcasted_iota(jnp.int32, shape, axis % 2)


class Step:
    """A step that reads the same in both worlds defines only `compute`."""

    def result(self, value):
        return value

    def arrays(self, kernel, value, rng):
        return None

    def scratch(self, kernel, value):
        return None

    def trace(self, x, site):
        return self.compute(jnp, x, site)

    def reference(self, x, site):
        return self.compute(np, x, site)


def types_through(steps, value):
    """The type of each step's operand, and then that of the result."""
    values = [value]
    for step in steps:
        values.append(step.result(values[-1]))
    return values


def arrays_of(steps, kernel, value, rng):
    return [
        s.arrays(kernel, v, rng) for s, v in zip(steps, types_through(steps, value), strict=False)
    ]


def scratch_of(steps, kernel, value):
    return [s.scratch(kernel, v) for s, v in zip(steps, types_through(steps, value), strict=False)]


def run_steps(steps, x, site):
    """`site` has a list of arrays, and in a kernel one of scratch, with an entry for each step."""
    values, is_traced = [x], site.scratch is not None
    for index, step in enumerate(steps):
        scratch = site.scratch[index] if is_traced else None
        own = Site(site.kernel, site.tile, site.arrays[index], scratch, tuple(values))
        values.append((step.trace if is_traced else step.reference)(values[-1], own))
    return values[-1]


def _spread_along(xp, vector, axis, shape):
    if xp is np:
        return np.expand_dims(vector, axis)
    return lax.broadcast_in_dim(vector, shape, [1 - axis % 2])


@record
class Scalar(Step):
    op: str
    constant: int

    def compute(self, xp, x, site):
        return combine(xp, self.op, x, x.dtype.type(self.constant))


@record
class Unary(Step):
    op: str

    def compute(self, xp, x, site):
        return getattr(xp, self.op)(x)


@record
class Clip(Step):
    limit: int

    def compute(self, xp, x, site):
        return xp.minimum(xp.maximum(x, -self.limit), self.limit)


@record
class Cast(Step):
    dtype: str

    def result(self, value):
        return Value(value.shape, self.dtype)

    def compute(self, xp, x, site):
        return x.astype(jnp.dtype(self.dtype))


@record
class RoundTrip(Step):
    dtype: str

    def compute(self, xp, x, site):
        return x.astype(jnp.dtype(self.dtype)).astype(x.dtype)


@record
class InBytes(Step):
    """Arithmetic on int8, which wraps around."""

    op: str

    def compute(self, xp, x, site):
        return combine(xp, self.op, x.astype(xp.int8), xp.int8(11)).astype(x.dtype)


@record
class Print(Step):
    """Under a flag in GMEM that is never set."""

    def arrays(self, kernel, value, rng):
        return np.zeros(1, np.int32)

    def trace(self, x, site):
        pl.when(site.arrays[0] != 0)(lambda: pl.debug_print("x {}", x))
        return x

    def reference(self, x, site):
        return x


@record
class Unused(Step):
    """Computes an "iota", a "reduction" or a "product", and drops it."""

    of: str

    def compute(self, xp, x, site):
        match self.of:
            case "iota":
                site.iota(xp, x.shape, -2)
            case "reduction":
                x.max(axis=-1)
            case "product":
                xp.multiply(x, x)
        return x


@record
class Binary(Step):
    """With the value of `back` steps ago."""

    op: str
    back: int = 0

    def compute(self, xp, x, site):
        return combine(xp, self.op, x, site.earlier[-1 - self.back])


@record
class TileIndex(Step):
    """Adds the tile's index, or as a `flag` whether that is not zero."""

    flag: bool = False

    def compute(self, xp, x, site):
        index = xp.int32(site.tile)
        return x + (index.astype(bool) if self.flag else index).astype(x.dtype)


@record
class Iota(Step):
    op: str
    axis: int

    def compute(self, xp, x, site):
        return combine(xp, self.op, x, site.iota(xp, x.shape, self.axis).astype(x.dtype))


@record
class Mask(Step):
    """Keeps the first `limit` "rows" or "columns", a "causal" triangle, or the greater "values"."""

    of: str
    limit: int
    fill: int

    def compute(self, xp, x, site):
        if self.of == "values":
            keep = x > self.limit
        elif self.of == "causal":
            keep = site.iota(xp, x.shape, -1) <= site.iota(xp, x.shape, -2) + self.limit
        else:
            keep = site.iota(xp, x.shape, -2 if self.of == "rows" else -1) < self.limit
        return xp.where(keep, x, x.dtype.type(self.fill))


@record
class Bias(Step):
    """Combines with an array from GMEM: a whole one, or a vector repeated along `axis`."""

    op: str
    axis: int | None = None

    def arrays(self, kernel, value, rng):
        shape = value.shape if self.axis is None else (value.shape[1 - self.axis % 2],)
        return small_integers(rng, shape, value.dtype)

    def trace(self, x, site):
        if self.axis is None:
            return combine(jnp, self.op, x, site.load(site.arrays))
        vector = site.load(site.arrays, site.layout.reduce(self.axis % 2))
        return combine(jnp, self.op, x, _spread_along(jnp, vector, self.axis, x.shape))

    def reference(self, x, site):
        bias = site.arrays if self.axis is None else np.expand_dims(site.arrays, self.axis)
        return combine(np, self.op, x, bias)


@record
class Reduce(Step):
    op: str
    axis: int

    def result(self, value):
        return Value((value.shape[1 - self.axis % 2],), value.dtype)

    def compute(self, xp, x, site):
        return getattr(x, self.op)(axis=self.axis).astype(x.dtype)


@record
class Center(Step):
    """Subtracts a reduction from what it reduced, as a softmax or a norm does."""

    op: str
    axis: int
    keepdims: bool = False

    def compute(self, xp, x, site):
        reduced = getattr(x, self.op)(axis=self.axis, keepdims=self.keepdims).astype(x.dtype)
        return x - (reduced if self.keepdims else _spread_along(xp, reduced, self.axis, x.shape))


def _resized(value, axis, size):
    shape = list(value.shape)
    shape[axis] = size
    return Value(tuple(shape), value.dtype)


@record
class Reshape(Step):
    shape: tuple[int, int]

    def result(self, value):
        return Value(self.shape, value.dtype)

    def compute(self, xp, x, site):
        return x.reshape(*x.shape[:-2], *self.shape)


@record
class Grouped(Step):
    """Splits `axis` into `count` groups, negates them or subtracts their maxima, and joins them."""

    axis: int
    count: int
    centers: bool = False

    def compute(self, xp, x, site):
        axis = self.axis % x.ndim
        sizes = self.count, x.shape[axis] // self.count
        groups = x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])
        groups = groups - groups.max(self.axis, keepdims=True) if self.centers else -groups
        return groups.reshape(x.shape)


@record
class Slice(Step):
    axis: int
    start: int
    size: int

    def result(self, value):
        return _resized(value, self.axis, self.size)

    def compute(self, xp, x, site):
        part = slice(self.start, self.start + self.size)
        return x[..., part] if self.axis == -1 else x[..., part, :]


@record
class Concatenate(Step):
    """With the value of `back` steps ago."""

    axis: int
    back: int = 0

    def result(self, value):
        return _resized(value, self.axis, 2 * value.shape[self.axis])

    def compute(self, xp, x, site):
        return xp.concatenate([x, site.earlier[-1 - self.back]], axis=self.axis)


@record
class Loop(Step):
    """Its body keeps the value's type."""

    count: int
    body: tuple

    def arrays(self, kernel, value, rng):
        return arrays_of(self.body, kernel, value, rng)

    def scratch(self, kernel, value):
        return scratch_of(self.body, kernel, value)

    def trace(self, x, site):
        return lax.fori_loop(0, self.count, lambda _, x: run_steps(self.body, x, site), x)

    def reference(self, x, site):
        for _ in range(self.count):
            x = run_steps(self.body, x, site)
        return x


@record
class Branch(Loop):
    """Only the tiles before `count` run the body."""

    def trace(self, x, site):
        taken = jnp.int32(site.tile) < self.count
        return lax.cond(taken, lambda: run_steps(self.body, x, site), lambda: x)

    def reference(self, x, site):
        return np.where(site.tile < self.count, run_steps(self.body, x, site), x)

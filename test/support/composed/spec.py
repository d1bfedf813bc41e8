"""A kernel as plain data. Its repr leaves out defaults, and evaluates to an equal kernel."""

import dataclasses

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from mosaic_passes.hardware.targets import TARGETS

# The names of the axes.
CLUSTER, WARPGROUP = "cluster", "warpgroup"


def record(cls):
    def without_defaults(self):
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        stated = (f"{field.name}={value!r}" for field, value in values if value != field.default)
        return f"{type(self).__name__}({', '.join(stated)})"

    cls.__repr__ = without_defaults
    return dataclasses.dataclass(frozen=True, repr=False)(cls)


def size_of(dtype):
    return jnp.dtype(dtype).itemsize


def is_integer(dtype):
    return jnp.issubdtype(jnp.dtype(dtype), jnp.integer)


@record
class Axis:
    """Where a row of windows lies along one dimension of an array in GMEM."""

    start: int = 0
    # Between one window and the next. They overlap if it is negative.
    gap: int = 0
    # What the array has beyond the last window. If negative, that window overhangs the array.
    slack: int = 0
    # Whether even a start that is known while tracing is a traced value.
    dynamic: bool = False
    # Whether `pl.multiple_of` says what divides a traced start.
    hinted: bool = False

    def start_of(self, index, size):
        offset = index * (size + self.gap)
        return offset + self.start if self.start else offset

    def extent(self, count, size):
        return max(1, self.start_of(count - 1, size) + size + self.slack)


@record
class Tiles:
    """Stated transforms: tiles of `rows` by `swizzle` bytes. A swizzle of 16 is none."""

    swizzle: int
    rows: int = 8
    # Whether a swizzle of 16 is written out all the same.
    explicit: bool = False


def smem(shape, dtype, tiles):
    return plgpu.SMEM(shape, jnp.dtype(dtype), transforms=transforms(tiles, dtype))


def transforms(tiles, dtype):
    if tiles is None:
        return ()
    tiling = plgpu.TilingTransform((tiles.rows, tiles.swizzle // size_of(dtype)))
    if tiles.swizzle == 16 and not tiles.explicit:
        return (tiling,)
    return tiling, plgpu.SwizzleTransform(tiles.swizzle)


@record
class Operand:
    # Along M for the LHS, and along N for the RHS.
    outer: Axis = Axis()
    k: Axis = Axis()
    k_major: bool = True
    # None leaves the transforms to inference.
    tiles: Tiles | None = None
    # Whether the LHS goes to registers for wgmma, or to TMEM for tcgen05.
    leaves_smem: bool = False
    # Whether the array's rows are rounded up to 16 bytes.
    pitched: bool = True
    # Whether the array is the middle one of a batch of three, between two of junk.
    batched: bool = False
    # Whether the whole array is copied to SMEM once, where the MMAs take slices of it.
    resident: bool = False
    # The array's rows are shuffled, and a table finds them: one by one for a gather, or in pages of
    # this many rows, with a copy for each.
    gathered: bool = False
    page: int = 0


@record
class Product:
    a: Operand = Operand()
    b: Operand = Operand()


@record
class Feed:
    """How the operands of each step along K reach the MMA."""

    # "copies" by hand, "pipeline", "specialized" (by warp), or "loads" from GMEM to registers.
    kind: str = "copies"
    steps: int = 1
    stages: int = 1
    # For copies, the stages are a "dimension", the "rows" or "columns" of a buffer, or "separate".
    staging: str = "dimension"
    rolled: bool = False
    # Whether a cluster loads the operand that its blocks share only once.
    multicast: bool = False


@record
class Spread:
    """How the tiles of the result are shared out."""

    # "unrolled", "loop", "pipeline", "grid", "cluster" or "warpgroups".
    over: str = "unrolled"
    count: int = 1
    along: str = "m"

    @property
    def is_sequential(self):
        return self.over in ("unrolled", "loop", "pipeline") and self.count > 1


@record
class Output:
    dtype: str
    # "assign", "store" (unoptimized), "atomic", "staged" (through SMEM and TMA), or "piped" (the
    # same by `emit_pipeline`).
    kind: str = "assign"
    # How an atomic or a staged result combines with what the array holds.
    combine: str | None = None
    # The tiles lie along a leading "batch" dimension, along "rows" or "columns", or on one "spot".
    arrangement: str = "batch"
    rows: Axis = Axis()
    columns: Axis = Axis()
    tiles: Tiles | None = None
    stages: int = 1
    # The staging buffer shares memory with the "operands", or with a "reshaped" twin that is
    # copied out in its place.
    union: str | None = None
    # Whether the rows of an array that TMA writes are rounded up to 16 bytes.
    pitched: bool = True
    # Whether a table says where each staged row goes.
    scattered: bool = False

    @property
    def is_by_tma(self):
        return self.kind in ("staged", "piped")


@record
class Kernel:
    arch: str
    # "wgmma", "tcgen05", "mma", or "add", which sums the LHS's windows with no MMA.
    op: str
    m: int
    n: int
    k: int
    output: Output
    dtype: str = "float16"
    acc_dtype: str = "float32"
    lane: bool = False
    # Whether loads, iotas and zeros name their layout, as they have to under Lane semantics.
    states_layouts: bool = False
    # All go to one accumulator.
    products: tuple[Product, ...] = (Product(),)
    # Whether each RHS is the transpose of its LHS, in the same buffer.
    gram: bool = False
    # Whether each RHS is the very view that its LHS is.
    squares: bool = False
    # For tcgen05: "sparse" has half of the LHS and its metadata, and "scaled" has block scales.
    form: str = "dense"
    # For tcgen05: the steps along K take turns at the halves of one buffer in TMEM, whose starts
    # are "constant" where the step is, or always "dynamic".
    halves: str | None = None
    # For tcgen05: whether two blocks multiply together, each with half of the RHS's columns.
    paired: bool = False
    # Whether it is written in the dialect's ops for `as_gpu_kernel`, and not in Pallas.
    low_level: bool = False
    # For mma: the function of `jnp` that is written in its place, "dot", "einsum" or "matmul".
    as_jnp: str | None = None
    feed: Feed = Feed()
    spread: Spread = Spread()
    # What happens to the accumulator's value: see `steps`.
    steps: tuple = ()

    @property
    def has_rhs_arrays(self):
        return self.op != "add" and not self.gram and not self.squares

    @property
    def is_ported(self):
        """Whether it is written with an MMA that its target lacks, or with none."""
        is_foreign = self.op in ("wgmma", "tcgen05") and self.op != TARGETS[self.arch].mma_family
        return is_foreign or bool(self.as_jnp)

    @property
    def is_portable(self):
        return self.form == "dense" and not self.paired


@record
class Value:
    """The type of an array in registers."""

    shape: tuple[int, ...]
    dtype: str

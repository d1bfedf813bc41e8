"""Reads JAX's exceptions about buffers and barriers."""

import dataclasses
import math

import jax
from jax._src import dtypes
from jax._src.pallas.mosaic_gpu import core as pallas_core

from mosaic_opt.jax_internals import locations
from mosaic_opt.jax_internals.failures import allocations, slots
from mosaic_opt.jax_internals.failures.failure import Failure, Locals, Readers, Reading
from mosaic_opt.jax_internals.releases import launches, support
from mosaic_opt.jax_internals.releases.clues import Function, Words, functions
from mosaic_opt.jax_internals.releases.names import MOSAIC, PALLAS
from mosaic_opt.jax_internals.session import current_session
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.rules.descriptions import (
    Allocation,
    Barriers,
    SmemBuffer,
    SmemUse,
    TiledSlice,
    TmemBuffer,
    TmemUnion,
    TmemUse,
    UnstatedPacking,
)
from mosaic_passes.rules.memory.allocations import largest_first

_READERS = Readers()
_reads = _READERS.register

_PALLAS_CORE, _TCGEN05 = f"{PALLAS}.core", f"{MOSAIC}.tcgen05"
_MAKES_AVAL = Function(f"{_PALLAS_CORE}:GPUMemoryRef.get_ref_aval")
_MAKES_VIEW = Function(f"{PALLAS}.lowering:_handle_transforms", since=(0, 12, 1))
_RUNS_SCOPED = Function("jax._src.pallas.primitives:run_scoped")
_INFERS_TMEM_LAYOUT = Function(f"{_TCGEN05}:_infer_tmem_layout")
_ESTIMATES_SCOPE = Function(f"{PALLAS}.lowering:_run_scoped_resource_estimator")
_TOO_MUCH_TMEM = Words("Total TMEM allocation exceeds")
_NO_PACKING = Words("require either the packed argument")


def read(failure: Failure) -> list[Reading | None]:
    """A tile of no elements fails inside a generator, which counts as its function."""
    is_inside = failure.frames[0].f_code.co_name == "<genexpr>" and len(failure.frames) > 1
    return _READERS.read(dataclasses.replace(failure, frames=failure.frames[is_inside:]))


def _largest(buffers: list[Allocation]) -> Position | None:
    return next((buffer.where for buffer in largest_first(buffers) if buffer.where.file), None)


# Budgets


@_reads(Function(f"{MOSAIC}.core:_launch"))
def _launch(failure: Failure, names: Locals) -> Reading | None:
    if failure.says(_TOO_MUCH_TMEM):
        return _tmem_budget(failure, names["cols_used"], launches.tmem_columns(names))
    if "max_smem_bytes" not in names:
        return None
    session = current_session()
    gpu = session.target.name if session and session.target else "the GPU"
    staged: set[object] = set()
    with support.optional("the help of smem-budget names no pipeline"):
        staged = slots.staged_refs(failure.jaxpr) if failure.jaxpr else staged
    buffers = allocations.peak(failure.jaxpr, allocations.smem_bytes, staged)
    use = SmemUse(names["smem_bytes"], names["max_smem_bytes"], buffers, gpu)
    return Reading(use, where=_largest(buffers))


@_reads(Function(f"{_TCGEN05}:tmem_alloc_exact_ncols"))
def _tmem_allocation(failure: Failure, names: Locals) -> Reading | None:
    return _tmem_budget(failure, names["ncols"], launches.tmem_columns(names))


def _tmem_budget(failure: Failure, needed: int, available: int) -> Reading | None:
    buffers = allocations.peak(failure.jaxpr, allocations.tmem_columns)
    return Reading(TmemUse(needed, available, buffers), where=_largest(buffers))


# Shapes of buffers


@_reads(
    *functions(_PALLAS_CORE, "TilingTransform.transform_type", "SwizzleTransform.transform_type")
)
def _transforms(failure: Failure, names: Locals) -> Reading | None:
    transform, ref = names["self"], failure.locals_of(_MAKES_AVAL).get("self")
    array, transforms = (ref, ref.transforms) if ref else (names["x"], [transform])
    if use := failure.locals_of(_MAKES_VIEW):  # The buffer was let through, under Lane semantics.
        array, transforms = use["ref_aval"], use["scratch_transforms"]
    if not hasattr(array, "dtype"):
        return None
    tiling = next((t.tiling for t in transforms if isinstance(t, pallas_core.TilingTransform)), ())
    swizzle = next((t.swizzle for t in transforms if hasattr(t, "swizzle")), None)
    element = str(dtypes.dtype(array.dtype)), dtypes.itemsize_bits(array.dtype)
    buffer = SmemBuffer(array.shape, *element, tiling, swizzle, is_pallas_ref=True)
    where = locations.origin_of(ref) if ref else None
    if ref and not where and (scope := failure.locals_of(_RUNS_SCOPED)):
        types = jax.tree.leaves((scope["types"], scope["kw_types"]))
        where = locations.origin_among(ref, types, scope["f"])
    return Reading(buffer, where=where)


@_reads(Function(f"{_PALLAS_CORE}:UntilingTransform.commute_ndindexer"))
def _tiled_slice(failure: Failure, names: Locals) -> Reading | None:
    start, size = names.get("start"), names.get("size")
    if not isinstance(size, int) or not isinstance(failure.error, ValueError):
        return _view_of_tiles(failure, names)
    return Reading(TiledSlice([(start if type(start) is int else None, size, names["tile"])]))


@_reads(
    *(
        Function(f"{_PALLAS_CORE}:{name}", since=(0, 12, 1))
        for name in (
            "UntilingTransform.commute_reshape",
            "UnswizzleRef.commute_ndindexer",
            "UnswizzleRef.commute_reshape",
        )
    )
)
def _view_of_tiles(failure: Failure, names: Locals) -> Reading | None:
    message = f"Pallas cannot take this view of a tiled or swizzled buffer: {failure.error}"
    return Reading(rule="tiling-shape", message=message)


@_reads(
    Function(f"{_PALLAS_CORE}:SwizzleTransform.__post_init__"),
    Function(f"{PALLAS}.helpers:find_swizzle"),
)
def _no_such_swizzle(failure: Failure, names: Locals) -> Reading | None:
    return Reading(rule="tiling-shape")


@_reads(Function(f"{_PALLAS_CORE}:MemorySpace.__call__"))
def _memory_ref(failure: Failure, names: Locals) -> Reading | None:
    if not failure.says(_NO_PACKING):
        return None
    dtype = dtypes.dtype(names["dtype"])
    return Reading(UnstatedPacking(str(dtype), dtypes.itemsize_bits(dtype)))


@_reads(
    _INFERS_TMEM_LAYOUT, *functions(_TCGEN05, "tmem_half_lane_layout", "tmem_m64_collective_layout")
)
def _tmem_shape(failure: Failure, names: Locals) -> Reading | None:
    names = failure.locals_of(_INFERS_TMEM_LAYOUT)
    return Reading(TmemBuffer(names["shape"], names["packing"])) if names else None


@_reads(Function(f"{_PALLAS_CORE}:flatten_ref_union", before=(0, 12, 2)))
def _tmem_union(failure: Failure, names: Locals) -> Reading | None:
    if "union_cols" not in names or not isinstance(failure.error, AssertionError):
        return None
    return Reading(TmemUnion(names["union_cols"], pallas_core.TMEM_COL_ALIGNMENT))


@_reads(Function(f"{_TCGEN05}:TMEMLayout.check_type"))
def _tmem_layout(failure: Failure, names: Locals) -> Reading | None:
    variable = failure.locals_of(_ESTIMATES_SCOPE).get("v")
    refs = allocations.scoped_refs(failure.jaxpr)
    where = next((ref.where for ref in refs if ref.variable is variable), None)
    return Reading(TmemBuffer(names["shape"], tile=names["self"].base_tile_shape), where=where)


# Barriers


@_reads(Function(f"{MOSAIC}.core:_smem_tree_size"))
def _misplaced_barrier(failure: Failure, names: Locals) -> Reading | None:
    if not isinstance(failure.error, NotImplementedError):
        return None
    message = f"a barrier must start at a multiple of 8 bytes, not at {names['size']}"
    return Reading(rule="scratch-alignment", message=message)


@_reads(*functions(f"{MOSAIC}.utils", "BarrierRef.initialize", "DialectBarrierRef.initialize"))
def _barrier_group(failure: Failure, names: Locals) -> Reading | None:
    count = names.get("num_barriers", 0)
    refs = (ref for ref in allocations.scoped_refs(failure.jaxpr) if locations.is_barrier(ref.aval))
    places = (ref.where for ref in refs if math.prod(ref.aval.shape) == count)
    return Reading(Barriers(group=count), where=next(places, None))


@_reads(*functions(_PALLAS_CORE, "Barrier.__post_init__", "ClusterBarrier.__post_init__"))
def _arrivals(failure: Failure, names: Locals) -> Reading | None:
    arrivals = names["self"].num_arrivals
    return Reading(Barriers(arrivals)) if isinstance(arrivals, int) else None

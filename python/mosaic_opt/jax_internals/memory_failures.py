"""Explains JAX's exceptions about buffers, copies and barriers.

Each explanation belongs to the JAX function that raised, and reads the facts from its locals.
"""

import dataclasses
import math
import traceback
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from jax._src import dtypes
from jax._src.pallas.mosaic_gpu import core as pallas_core
from jax._src.pallas.mosaic_gpu import primitives
from jax.experimental.mosaic.gpu import core, fragmented_array, launch_context, tcgen05, utils
from jaxlib.mlir import ir

from mosaic_opt.jax_internals import allocations
from mosaic_opt.jax_internals.failure import Failure
from mosaic_opt.jax_internals.session import current_session
from mosaic_opt.jax_internals.user_lines import is_users
from mosaic_passes import Diagnostic
from mosaic_passes.analysis.layouts import Transforms
from mosaic_passes.analysis.ops import element_bits, strides_of
from mosaic_passes.analysis.tma import SQUEEZED, TmaCopy
from mosaic_passes.diagnostics import Note, Position
from mosaic_passes.rules.memory import (
    async_store_atomic,
    barrier_count,
    copy_mismatch,
    smem_budget,
    tiling_shape,
    tma_alignment,
    tma_box,
    tma_contiguity,
    tma_types,
    tmem_budget,
    tmem_copy,
    tmem_shape,
)
from mosaic_passes.rules.memory.allocations import Allocation, largest_first
from mosaic_passes.rules.rule import Finding, Rule
from mosaic_passes.targets import SWIZZLES

Locals = Mapping[str, Any]
Explainer = Callable[[Failure, Locals], Diagnostic | None]

# By file and name, since a session wraps some of these functions.
_EXPLAINERS: dict[tuple[str, str], Explainer] = {}


def explain(failure: Failure) -> list[Diagnostic]:
    raiser = failure.frames[0]
    explainer = _EXPLAINERS.get((raiser.f_code.co_filename, raiser.f_code.co_qualname))
    diagnostic = explainer(failure, raiser.f_locals) if explainer else None
    return [diagnostic] if diagnostic else []


def _explains(module: Any, *functions: str) -> Callable[[Explainer], Explainer]:
    def register(explainer: Explainer) -> Explainer:
        _EXPLAINERS.update({(module.__file__, name): explainer for name in functions})
        return explainer

    return register


def _caller(failure: Failure, *functions: str) -> Locals:
    """The locals of the innermost of JAX's `functions` on the stack; empty if none is."""
    frames = (f for f in failure.frames if not is_users(f.f_code.co_filename))
    return next((f.f_locals for f in frames if f.f_code.co_qualname in functions), {})


def _report(
    rule: Rule, finding: Finding | None, failure: Failure, where: Position | None = None
) -> Diagnostic | None:
    if not finding:
        return None
    return rule.diagnose(finding, where if where and where.file else failure.where)


def _largest(buffers: list[Allocation]) -> Position | None:
    return next((buffer.where for buffer in largest_first(buffers) if buffer.where.file), None)


# Budgets


@_explains(core, "_launch")
def _launch(failure: Failure, names: Locals) -> Diagnostic | None:
    if "max_cols" in names:
        return _tmem_budget(failure, names["cols_used"], names["max_cols"])
    if "max_smem_bytes" not in names:
        return None
    session = current_session()
    gpu = session.target.name if session and session.target else "the GPU"
    buffers = allocations.smem_peak(failure.jaxpr) if failure.jaxpr else []
    finding = smem_budget.check_budget(names["smem_bytes"], names["max_smem_bytes"], gpu, buffers)
    return _report(smem_budget.RULE, finding, failure, _largest(buffers))


@_explains(tcgen05, "tmem_alloc_exact_ncols")
def _tmem_allocation(failure: Failure, names: Locals) -> Diagnostic | None:
    return _tmem_budget(failure, names["ncols"], names["max_cols"])


def _tmem_budget(failure: Failure, needed: int, available: int) -> Diagnostic | None:
    buffers = allocations.tmem_peak(failure.jaxpr) if failure.jaxpr else []
    finding = tmem_budget.check_budget(needed, available, buffers)
    return _report(tmem_budget.RULE, finding, failure, _largest(buffers))


# Shapes of buffers


@_explains(pallas_core, "TilingTransform.transform_type", "SwizzleTransform.transform_type")
def _transforms(failure: Failure, names: Locals) -> Diagnostic | None:
    transform, ref = names["self"], _caller(failure, "GPUMemoryRef.get_ref_aval").get("self")
    array, transforms = (ref, ref.transforms) if ref else (names["x"], [transform])
    if not hasattr(array, "dtype"):
        return None
    tiling = next((t.tiling for t in transforms if isinstance(t, pallas_core.TilingTransform)), ())
    swizzle = next((t.swizzle for t in transforms if hasattr(t, "swizzle")), None)
    element = str(dtypes.dtype(array.dtype)), dtypes.itemsize_bits(array.dtype)
    finding = tiling_shape.check_tiling(array.shape, *element, tiling, swizzle)
    if not finding and swizzle:
        finding = tiling_shape.check_swizzle(array.shape, *element, tiling, swizzle)
    origin = getattr(ref.get_ref_transforms(), "origin", None) if ref else None
    return _report(tiling_shape.RULE, finding, failure, origin)


@_explains(pallas_core, "UntilingTransform.commute_ndindexer")
def _tiled_slice(failure: Failure, names: Locals) -> Diagnostic | None:
    start, size = names.get("start"), names.get("size")
    if not isinstance(size, int):
        return None
    finding = tiling_shape.check_slice(start if type(start) is int else None, size, names["tile"])
    return _report(tiling_shape.RULE, finding, failure)


@_explains(pallas_core, "MemorySpace.__call__")
def _memory_ref(failure: Failure, names: Locals) -> Diagnostic | None:
    if "require either the packed argument" not in str(failure.error):
        return None
    dtype = dtypes.dtype(names["dtype"])
    finding = tmem_shape.missing_packing(str(dtype), dtypes.itemsize_bits(dtype))
    return _report(tmem_shape.RULE, finding, failure)


@_explains(tcgen05, "_infer_tmem_layout", "tmem_half_lane_layout", "tmem_m64_collective_layout")
def _tmem_shape(failure: Failure, names: Locals) -> Diagnostic | None:
    names = _caller(failure, "_infer_tmem_layout")
    finding = tmem_shape.check_shape(names["shape"], names["packing"]) if names else None
    return _report(tmem_shape.RULE, finding, failure)


@_explains(tcgen05, "TMEMLayout.check_type")
def _tmem_layout(failure: Failure, names: Locals) -> Diagnostic | None:
    finding = tmem_shape.check_layout(names["shape"], names["self"].base_tile_shape)
    variable = _caller(failure, "_run_scoped_resource_estimator").get("v")
    refs = allocations.scoped_refs(failure.jaxpr) if failure.jaxpr else ()
    where = next((ref.where for ref in refs if ref.variable is variable), None)
    return _report(tmem_shape.RULE, finding, failure, where)


# Copies between GMEM and SMEM


def _tma_copy(failure: Failure) -> TmaCopy | None:
    names = _caller(failure, "LaunchContext._prepare_async_copy", "LaunchContext.async_copy")
    if "untransformed_slice_shape" not in names or names["gather_indices"] is not None:
        return None
    tiling: tuple[int, ...] = ()
    # JAX moves the squeezed dimensions to the front; the copy's model has no other transpose.
    for transform in names["gmem_transform"][bool(names["squeezed_dims"]) :]:
        if isinstance(transform, launch_context.TransposeTransform):
            return None
        if isinstance(transform, launch_context.TileTransform):
            tiling = transform.tiling
    gmem, swizzle = names["untransformed_gmem_ref"].type, names.get("swizzle")
    lengths = tuple(
        SQUEEZED if axis in names["squeezed_dims"] else length
        for axis, length in enumerate(names["untransformed_slice_shape"])
    )
    return TmaCopy(
        tuple(gmem.shape),
        lengths,
        str(gmem.element_type),
        element_bits(gmem),
        Transforms(tiling, int(swizzle) if swizzle in SWIZZLES else None),
        is_collective=bool(names["collective"]),
    )


def _report_copy(
    rule: Rule, check: Callable[[TmaCopy], Finding | None], failure: Failure
) -> Diagnostic | None:
    """Falls back on JAX's own words for the copies that `TmaCopy` does not describe."""
    copy = _tma_copy(failure)
    finding = (check(copy) if copy else None) or Finding(str(failure.error))
    if copy and copy.tiles:
        layout = Note(f"the SMEM buffer has {copy.transforms}")
        finding = dataclasses.replace(finding, notes=(*finding.notes, layout))
    return _report(rule, finding, failure)


@_explains(
    launch_context,
    "LaunchContext._check_tma_strides_and_swizzle",
    "TileTransform.apply",
    "TileTransform.transform_gmem_shape",
    "SubBytePackingTransform.transform_shape",
    "SubBytePackingTransform.transform_strides",
)
def _tma_alignment(failure: Failure, names: Locals) -> Diagnostic | None:
    if not _caller(failure, "LaunchContext.async_copy", "LaunchContext.async_prefetch"):
        return None
    if "with swizzle=" in str(failure.error):
        return _report(tiling_shape.RULE, Finding(str(failure.error)), failure)
    return _report_copy(tma_alignment.RULE, tma_alignment.check_alignment, failure)


@_explains(primitives, "_copy_gmem_to_smem_lowering")
def _load_size(failure: Failure, names: Locals) -> Diagnostic | None:
    if "divisible by the warpgroup size" not in str(failure.error):
        return None
    return _report(tma_alignment.RULE, tma_alignment.check_load_size(names["bytes"]), failure)


@_explains(launch_context, "LaunchContext._prepare_tma")
def _tma_rank(failure: Failure, names: Locals) -> Diagnostic | None:
    if "up to 5 dimensions" not in str(failure.error):
        return None
    return _report_copy(tma_box.RULE, tma_box.check_rank, failure)


@_explains(launch_context, "LaunchContext.async_copy")
def _async_copy(failure: Failure, names: Locals) -> Diagnostic | None:
    text = str(failure.error)
    if "<=256 elements" in text or "more than 256 columns" in text:
        return _report_copy(tma_box.RULE, tma_box.check_size, failure)
    if "SMEM reference to be contiguous" in text:
        smem = names["smem_ref_ty"]
        finding = tma_contiguity.check_smem(smem.shape, strides_of(smem))
        return _report(tma_contiguity.RULE, finding, failure)
    if text.startswith("Reduction op"):
        finding = tma_types.unsupported_reduction(names["reduction_op"], str(names["element_type"]))
        return _report(tma_types.RULE, finding, failure)
    return None


@_explains(launch_context, "_tma_dma_type")
def _tma_type(failure: Failure, names: Locals) -> Diagnostic | None:
    element = names["element_type"]
    finding = tma_types.unsupported_element(str(element), utils.bitwidth(element))
    return _report(tma_types.RULE, finding, failure)


# Copies from SMEM to TMEM


@_explains(tcgen05, "async_copy_smem_to_tmem")
def _data_copy(failure: Failure, names: Locals) -> Diagnostic | None:
    tmem = names["tmem_ref"]
    finding = tmem_copy.check_data(tmem.shape, utils.bitwidth(tmem.dtype), tmem.packing)
    return _report(tmem_copy.RULE, finding or Finding(str(failure.error)), failure)


@_explains(tcgen05, "async_copy_scales_smem_to_tmem", "async_copy_sparse_metadata_smem_to_tmem")
def _tile_copy(failure: Failure, names: Locals) -> Diagnostic | None:
    is_scales = "scales" in failure.frames[0].f_code.co_name
    check = tmem_copy.check_scales if is_scales else tmem_copy.check_metadata
    finding = check(names["smem_ref"].type.shape, names["tmem_ref"].shape)
    return _report(tmem_copy.RULE, finding or Finding(str(failure.error)), failure)


# Copies between unlike buffers


def _mismatch(
    failure: Failure, copy: str, source: Any, destination: Any, wanted: Any = None
) -> Diagnostic | None:
    if source is None or destination is None:
        return None
    finding = copy_mismatch.check_elements(copy, str(source.dtype), str(destination.dtype))
    finding = finding or copy_mismatch.check_shapes(copy, source.shape, wanted or destination.shape)
    return _report(copy_mismatch.RULE, finding, failure)


@_explains(primitives, "_copy_gmem_to_smem_abstract_eval", "_copy_smem_to_gmem_abstract_eval")
def _tma_mismatch(failure: Failure, names: Locals) -> Diagnostic | None:
    if isinstance(failure.error, NotImplementedError):
        return None
    refs = names.get("src_ref"), names.get("dst_ref")
    return _mismatch(failure, "a TMA copy", *refs, names.get("expected_src_shape"))


@_explains(primitives, "_async_copy_smem_to_tmem_abstract_eval")
def _tmem_mismatch(failure: Failure, names: Locals) -> Diagnostic | None:
    return _mismatch(failure, "a copy to TMEM", names.get("smem_aval"), names.get("tmem_aval"))


@_explains(primitives, "_async_store_smem_abstract_eval")
def _store_mismatch(failure: Failure, names: Locals) -> Diagnostic | None:
    return _mismatch(failure, "async_store_smem", names["src"], names.get("transformed_ref"))


# Barriers and stores to other blocks


@_explains(utils, "BarrierRef.initialize", "DialectBarrierRef.initialize")
def _barrier_group(failure: Failure, names: Locals) -> Diagnostic | None:
    count = names.get("num_barriers", 0)
    refs = allocations.scoped_refs(failure.jaxpr) if failure.jaxpr else ()
    places = (ref.where for ref in refs if ref.is_barrier and math.prod(ref.aval.shape) == count)
    finding = barrier_count.check_group(count)
    return _report(barrier_count.RULE, finding, failure, next(places, None))


@_explains(pallas_core, "Barrier.__post_init__", "ClusterBarrier.__post_init__")
def _arrivals(failure: Failure, names: Locals) -> Diagnostic | None:
    barrier = names["self"]
    if not isinstance(barrier.num_arrivals, int):
        return None
    finding = barrier_count.check_arrivals(barrier.num_arrivals)
    # The frame in between is the dataclass's generated constructor.
    caller = failure.frames[2]
    where = Position(caller.f_code.co_filename, _line_in(failure, caller))
    return _report(barrier_count.RULE, finding, failure, where)


def _line_in(failure: Failure, frame: FrameType) -> int:
    return dict(traceback.walk_tb(failure.error.__traceback__))[frame]


@_explains(fragmented_array, "FragmentedArray._store_register_atomic")
def _atomic(failure: Failure, names: Locals) -> Diagnostic | None:
    if names["cluster_barrier_ptr"] is None:
        return None
    element = names["self"].mlir_dtype
    finding = async_store_atomic.check_type(
        names["atomic"], str(element), utils.bitwidth(element), isinstance(element, ir.IntegerType)
    )
    return _report(async_store_atomic.RULE, finding, failure)

"""Explains JAX's exceptions about asynchronous copies and stores."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.experimental.mosaic.gpu import launch_context, utils
from jaxlib.mlir import ir

from mosaic_opt.jax_internals.failures.failure import Failure, Locals
from mosaic_opt.jax_internals.failures.raisers import Raisers, report
from mosaic_opt.jax_internals.releases.clues import Function, Words, functions, words
from mosaic_opt.jax_internals.releases.launches import newest_copy_locals
from mosaic_opt.jax_internals.releases.names import MOSAIC, PALLAS
from mosaic_passes import Diagnostic
from mosaic_passes.analysis.tma import SQUEEZED, TmaCopy
from mosaic_passes.core.diagnostics import Note
from mosaic_passes.hardware.targets import SWIZZLES
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import element_bits, strides_of
from mosaic_passes.rules.async_store import atomic_type
from mosaic_passes.rules.copies import (
    copy_mismatch,
    tma_alignment,
    tma_box,
    tma_contiguity,
    tma_types,
    tmem_copy,
)
from mosaic_passes.rules.memory import tiling_shape
from mosaic_passes.rules.rule import Finding, Rule

_RAISERS = Raisers()
explain, _explains = _RAISERS.explain, _RAISERS.explains

_LAUNCH, _TCGEN05 = f"{MOSAIC}.launch_context", f"{MOSAIC}.tcgen05"
_PRIMITIVES = f"{PALLAS}.primitives"
_COPIES, _PREPARES, _PREFETCHES = functions(
    _LAUNCH,
    "LaunchContext.async_copy",
    "LaunchContext._prepare_async_copy",
    "LaunchContext.async_prefetch",
)
_COPIES_SCALES = Function(f"{_TCGEN05}:async_copy_scales_smem_to_tmem")
_WRONG_SWIZZLE = Words("with swizzle=")
_MISALIGNED = (*words("multiple of 16 bytes", "divisible by 128"), _WRONG_SWIZZLE)
_LOAD_SIZE = Words("divisible by the warpgroup size")
_TOO_MANY_DIMENSIONS = Words("up to 5 dimensions")
_TOO_LARGE = Words("<=256 elements"), Words("more than 256 columns", since=(0, 11, 2))
_NOT_CONTIGUOUS = Words("SMEM reference to be contiguous")
_UNLIKE = words("^Expected the SMEM reference to have the same", "^Expected same element")
_NO_SUCH_REDUCTION = Words("^Reduction op")

# Copies between GMEM and SMEM


def _tma_copy(failure: Failure) -> TmaCopy | None:
    names = failure.locals_of(_PREPARES, _COPIES)
    if "untransformed_gmem_ref" not in names:
        names = newest_copy_locals(failure.locals_of(_COPIES))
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
    return report(rule, finding, failure)


@_explains(
    Function(f"{_LAUNCH}:LaunchContext._check_tma_strides_and_swizzle", since=(0, 12)),
    Function(f"{_LAUNCH}:TileTransform.apply"),
    Function(f"{_LAUNCH}:TileTransform.transform_gmem_shape"),
    Function(f"{_LAUNCH}:SubBytePackingTransform.transform_shape", since=(0, 12, 1)),
    Function(f"{_LAUNCH}:SubBytePackingTransform.transform_strides", since=(0, 12, 1)),
)
def _tma_alignment(failure: Failure, names: Locals) -> Diagnostic | None:
    if not failure.locals_of(_COPIES, _PREFETCHES):
        return None
    if failure.says(_WRONG_SWIZZLE):
        return report(tiling_shape.RULE, Finding(str(failure.error)), failure)
    return _report_copy(tma_alignment.RULE, tma_alignment.check_alignment, failure)


@_explains(Function(f"{_PRIMITIVES}:_copy_gmem_to_smem_lowering"))
def _load_size(failure: Failure, names: Locals) -> Diagnostic | None:
    if not failure.says(_LOAD_SIZE):
        return None
    return report(tma_alignment.RULE, tma_alignment.check_load_size(names["bytes"]), failure)


@_explains(Function(f"{_LAUNCH}:LaunchContext._prepare_tma"))
def _prepare_tma(failure: Failure, names: Locals) -> Diagnostic | None:
    if failure.says(_TOO_MANY_DIMENSIONS):
        return _report_copy(tma_box.RULE, tma_box.check_rank, failure)
    # Before 0.12, it also checks the strides and the swizzle.
    return _tma_alignment(failure, names) if failure.says(*_MISALIGNED) else None


@_explains(_COPIES)
def _async_copy(failure: Failure, names: Locals) -> Diagnostic | None:
    if failure.says(*_TOO_LARGE):
        return _report_copy(tma_box.RULE, tma_box.check_size, failure)
    if failure.says(_NOT_CONTIGUOUS):
        smem = names["smem_ref_ty"]
        finding = tma_contiguity.check_smem(smem.shape, strides_of(smem))
        return report(tma_contiguity.RULE, finding, failure)
    if failure.says(*_UNLIKE):
        return report(copy_mismatch.RULE, Finding(str(failure.error)), failure)
    if failure.says(_NO_SUCH_REDUCTION):
        finding = tma_types.unsupported_reduction(names["reduction_op"], str(names["element_type"]))
        return report(tma_types.RULE, finding, failure)
    return None


@_explains(Function(f"{_LAUNCH}:_tma_dma_type"))
def _tma_type(failure: Failure, names: Locals) -> Diagnostic | None:
    element = names["element_type"]
    finding = tma_types.unsupported_element(str(element), utils.bitwidth(element))
    return report(tma_types.RULE, finding, failure)


# Copies from SMEM to TMEM


@_explains(Function(f"{_TCGEN05}:async_copy_smem_to_tmem"))
def _data_copy(failure: Failure, names: Locals) -> Diagnostic | None:
    tmem = names["tmem_ref"]
    finding = tmem_copy.check_data(tmem.shape, utils.bitwidth(tmem.dtype), tmem.packing)
    return report(tmem_copy.RULE, finding or Finding(str(failure.error)), failure)


@_explains(_COPIES_SCALES, Function(f"{_TCGEN05}:async_copy_sparse_metadata_smem_to_tmem"))
def _tile_copy(failure: Failure, names: Locals) -> Diagnostic | None:
    is_scales = _COPIES_SCALES.runs_in(failure.frames[0])
    check = tmem_copy.check_scales if is_scales else tmem_copy.check_metadata
    finding = check(names["smem_ref"].type.shape, names["tmem_ref"].shape)
    return report(tmem_copy.RULE, finding or Finding(str(failure.error)), failure)


# Copies between unlike buffers


def _mismatch(
    failure: Failure, copy: str, source: Any, destination: Any, wanted: Any = None
) -> Diagnostic | None:
    if source is None or destination is None:
        return None
    finding = copy_mismatch.check_elements(copy, str(source.dtype), str(destination.dtype))
    finding = finding or copy_mismatch.check_shapes(copy, source.shape, wanted or destination.shape)
    return report(copy_mismatch.RULE, finding, failure)


@_explains(
    *functions(_PRIMITIVES, "_copy_gmem_to_smem_abstract_eval", "_copy_smem_to_gmem_abstract_eval")
)
def _tma_mismatch(failure: Failure, names: Locals) -> Diagnostic | None:
    if isinstance(failure.error, NotImplementedError):
        return None
    refs = names.get("src_ref"), names.get("dst_ref")
    return _mismatch(failure, "a TMA copy", *refs, names.get("expected_src_shape"))


@_explains(Function(f"{_PRIMITIVES}:_async_copy_smem_to_tmem_abstract_eval"))
def _tmem_mismatch(failure: Failure, names: Locals) -> Diagnostic | None:
    return _mismatch(failure, "a copy to TMEM", names.get("smem_aval"), names.get("tmem_aval"))


@_explains(Function(f"{_PRIMITIVES}:_async_store_smem_abstract_eval"))
def _store_mismatch(failure: Failure, names: Locals) -> Diagnostic | None:
    return _mismatch(failure, "async_store_smem", names["src"], names.get("transformed_ref"))


# Stores to other blocks


@_explains(Function(f"{MOSAIC}.fragmented_array:FragmentedArray._store_register_atomic"))
def _atomic(failure: Failure, names: Locals) -> Diagnostic | None:
    if names["cluster_barrier_ptr"] is None:
        return None
    element = names["self"].mlir_dtype
    finding = atomic_type.check_type(
        names["atomic"], str(element), utils.bitwidth(element), isinstance(element, ir.IntegerType)
    )
    return report(atomic_type.RULE, finding, failure)

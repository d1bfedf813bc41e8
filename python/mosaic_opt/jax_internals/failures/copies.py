"""Explains JAX's exceptions about asynchronous copies and stores."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from jax._src.pallas.mosaic_gpu import primitives
from jax.experimental.mosaic.gpu import fragmented_array, launch_context, tcgen05, utils
from jaxlib.mlir import ir

from mosaic_opt.jax_internals.failures.failure import Failure
from mosaic_opt.jax_internals.failures.raisers import Locals, explains, locals_of, report
from mosaic_opt.jax_internals.releases.launches import newest_copy_locals
from mosaic_passes import Diagnostic
from mosaic_passes.analysis.layouts import Transforms
from mosaic_passes.analysis.ops import element_bits, strides_of
from mosaic_passes.analysis.tma import SQUEEZED, TmaCopy
from mosaic_passes.diagnostics import Note
from mosaic_passes.rules.memory import (
    async_store_atomic,
    copy_mismatch,
    tiling_shape,
    tma_alignment,
    tma_box,
    tma_contiguity,
    tma_types,
    tmem_copy,
)
from mosaic_passes.rules.rule import Finding, Rule
from mosaic_passes.targets import SWIZZLES

_MISALIGNED = re.compile("multiple of 16 bytes|divisible by 128|with swizzle=")

# Copies between GMEM and SMEM


def _tma_copy(failure: Failure) -> TmaCopy | None:
    names = locals_of(failure, "LaunchContext._prepare_async_copy", "LaunchContext.async_copy")
    if "untransformed_gmem_ref" not in names:
        names = newest_copy_locals(locals_of(failure, "LaunchContext.async_copy"))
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


@explains(
    launch_context,
    "LaunchContext._check_tma_strides_and_swizzle",
    "TileTransform.apply",
    "TileTransform.transform_gmem_shape",
    "SubBytePackingTransform.transform_shape",
    "SubBytePackingTransform.transform_strides",
)
def _tma_alignment(failure: Failure, names: Locals) -> Diagnostic | None:
    if not locals_of(failure, "LaunchContext.async_copy", "LaunchContext.async_prefetch"):
        return None
    if "with swizzle=" in str(failure.error):
        return report(tiling_shape.RULE, Finding(str(failure.error)), failure)
    return _report_copy(tma_alignment.RULE, tma_alignment.check_alignment, failure)


@explains(primitives, "_copy_gmem_to_smem_lowering")
def _load_size(failure: Failure, names: Locals) -> Diagnostic | None:
    if "divisible by the warpgroup size" not in str(failure.error):
        return None
    return report(tma_alignment.RULE, tma_alignment.check_load_size(names["bytes"]), failure)


@explains(launch_context, "LaunchContext._prepare_tma")
def _prepare_tma(failure: Failure, names: Locals) -> Diagnostic | None:
    if "up to 5 dimensions" in str(failure.error):
        return _report_copy(tma_box.RULE, tma_box.check_rank, failure)
    # Before 0.12, it also checks the strides and the swizzle.
    return _tma_alignment(failure, names) if _MISALIGNED.search(str(failure.error)) else None


@explains(launch_context, "LaunchContext.async_copy")
def _async_copy(failure: Failure, names: Locals) -> Diagnostic | None:
    text = str(failure.error)
    if "<=256 elements" in text or "more than 256 columns" in text:
        return _report_copy(tma_box.RULE, tma_box.check_size, failure)
    if "SMEM reference to be contiguous" in text:
        smem = names["smem_ref_ty"]
        finding = tma_contiguity.check_smem(smem.shape, strides_of(smem))
        return report(tma_contiguity.RULE, finding, failure)
    if text.startswith(("Expected the SMEM reference to have the same", "Expected same element")):
        return report(copy_mismatch.RULE, Finding(text), failure)
    if text.startswith("Reduction op"):
        finding = tma_types.unsupported_reduction(names["reduction_op"], str(names["element_type"]))
        return report(tma_types.RULE, finding, failure)
    return None


@explains(launch_context, "_tma_dma_type")
def _tma_type(failure: Failure, names: Locals) -> Diagnostic | None:
    element = names["element_type"]
    finding = tma_types.unsupported_element(str(element), utils.bitwidth(element))
    return report(tma_types.RULE, finding, failure)


# Copies from SMEM to TMEM


@explains(tcgen05, "async_copy_smem_to_tmem")
def _data_copy(failure: Failure, names: Locals) -> Diagnostic | None:
    tmem = names["tmem_ref"]
    finding = tmem_copy.check_data(tmem.shape, utils.bitwidth(tmem.dtype), tmem.packing)
    return report(tmem_copy.RULE, finding or Finding(str(failure.error)), failure)


@explains(tcgen05, "async_copy_scales_smem_to_tmem", "async_copy_sparse_metadata_smem_to_tmem")
def _tile_copy(failure: Failure, names: Locals) -> Diagnostic | None:
    is_scales = "scales" in failure.frames[0].f_code.co_name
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


@explains(primitives, "_copy_gmem_to_smem_abstract_eval", "_copy_smem_to_gmem_abstract_eval")
def _tma_mismatch(failure: Failure, names: Locals) -> Diagnostic | None:
    if isinstance(failure.error, NotImplementedError):
        return None
    refs = names.get("src_ref"), names.get("dst_ref")
    return _mismatch(failure, "a TMA copy", *refs, names.get("expected_src_shape"))


@explains(primitives, "_async_copy_smem_to_tmem_abstract_eval")
def _tmem_mismatch(failure: Failure, names: Locals) -> Diagnostic | None:
    return _mismatch(failure, "a copy to TMEM", names.get("smem_aval"), names.get("tmem_aval"))


@explains(primitives, "_async_store_smem_abstract_eval")
def _store_mismatch(failure: Failure, names: Locals) -> Diagnostic | None:
    return _mismatch(failure, "async_store_smem", names["src"], names.get("transformed_ref"))


# Stores to other blocks


@explains(fragmented_array, "FragmentedArray._store_register_atomic")
def _atomic(failure: Failure, names: Locals) -> Diagnostic | None:
    if names["cluster_barrier_ptr"] is None:
        return None
    element = names["self"].mlir_dtype
    finding = async_store_atomic.check_type(
        names["atomic"], str(element), utils.bitwidth(element), isinstance(element, ir.IntegerType)
    )
    return report(async_store_atomic.RULE, finding, failure)

"""Reads JAX's exceptions about asynchronous copies and stores."""

from typing import Any

from jax.experimental.mosaic.gpu import launch_context, utils

from mosaic_opt.jax_internals.failures.failure import Failure, Locals, Readers, Reading
from mosaic_opt.jax_internals.releases.clues import Function, Words, functions, words
from mosaic_opt.jax_internals.releases.launches import newest_copy_locals
from mosaic_opt.jax_internals.releases.names import MOSAIC, PALLAS
from mosaic_passes.analysis.tma import SQUEEZED, TmaCopy
from mosaic_passes.core.diagnostics import Note
from mosaic_passes.hardware.targets import SWIZZLES
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import element_bits, strides_of
from mosaic_passes.rules.descriptions import (
    Cargo,
    CopyEnds,
    LaneLoad,
    RemoteAtomic,
    TmaBox,
    TmaElements,
    TmaSmemView,
    TmemCopy,
)

_READERS = Readers()
read, _reads = _READERS.read, _READERS.register

_LAUNCH, _TCGEN05 = f"{MOSAIC}.launch_context", f"{MOSAIC}.tcgen05"
_PRIMITIVES = f"{PALLAS}.primitives"
_COPIES, _PREPARES, _PREFETCHES = functions(
    _LAUNCH,
    "LaunchContext.async_copy",
    "LaunchContext._prepare_async_copy",
    "LaunchContext.async_prefetch",
)
_TMEM_COPIES: dict[Function, Cargo] = {
    Function(f"{_TCGEN05}:async_copy_smem_to_tmem"): "data",
    Function(f"{_TCGEN05}:async_copy_scales_smem_to_tmem"): "scales",
    Function(f"{_TCGEN05}:async_copy_sparse_metadata_smem_to_tmem"): "sparse metadata",
}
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


def _read_copy(failure: Failure, rule: str, *, is_too_large: bool = False) -> Reading:
    """`rule` is for the copies that `TmaCopy` does not describe."""
    copy = _tma_copy(failure)
    notes = (Note(f"the SMEM buffer has {copy.transforms}"),) if copy and copy.tiles else ()
    return Reading(TmaBox(copy) if copy and is_too_large else copy, rule, notes=notes)


@_reads(
    Function(f"{_LAUNCH}:LaunchContext._check_tma_strides_and_swizzle", since=(0, 12)),
    Function(f"{_LAUNCH}:TileTransform.apply"),
    Function(f"{_LAUNCH}:TileTransform.transform_gmem_shape"),
    Function(f"{_LAUNCH}:SubBytePackingTransform.transform_shape", since=(0, 12, 1)),
    Function(f"{_LAUNCH}:SubBytePackingTransform.transform_strides", since=(0, 12, 1)),
)
def _tma_alignment(failure: Failure, names: Locals) -> Reading | None:
    if not failure.locals_of(_COPIES, _PREFETCHES):
        return None
    if failure.says(_WRONG_SWIZZLE):
        return Reading(rule="tiling-shape")
    return _read_copy(failure, "tma-alignment")


@_reads(Function(f"{_PRIMITIVES}:_copy_gmem_to_smem_lowering"))
def _load_size(failure: Failure, names: Locals) -> Reading | None:
    return Reading(LaneLoad(names["bytes"])) if failure.says(_LOAD_SIZE) else None


@_reads(Function(f"{_LAUNCH}:LaunchContext._prepare_tma"))
def _prepare_tma(failure: Failure, names: Locals) -> Reading | None:
    if failure.says(_TOO_MANY_DIMENSIONS):
        return _read_copy(failure, "tma-box")
    # Before 0.12, it also checks the strides and the swizzle.
    return _tma_alignment(failure, names) if failure.says(*_MISALIGNED) else None


@_reads(_COPIES)
def _async_copy(failure: Failure, names: Locals) -> Reading | None:
    if failure.says(*_TOO_LARGE):
        return _read_copy(failure, "tma-box", is_too_large=True)
    if failure.says(_NOT_CONTIGUOUS):
        smem = names["smem_ref_ty"]
        return Reading(TmaSmemView(smem.shape, strides_of(smem)))
    if failure.says(*_UNLIKE):
        return Reading(rule="copy-mismatch")
    return _tma_elements(failure, names) if failure.says(_NO_SUCH_REDUCTION) else None


@_reads(Function(f"{_LAUNCH}:_tma_dma_type"))
def _tma_elements(failure: Failure, names: Locals) -> Reading | None:
    element, reduction = names["element_type"], names["reduction_op"]
    return Reading(TmaElements(str(element), utils.bitwidth(element), reduction, True), "tma-types")


# Copies from SMEM to TMEM


@_reads(*_TMEM_COPIES)
def _tmem_copy(failure: Failure, names: Locals) -> Reading | None:
    [cargo] = (cargo for copies, cargo in _TMEM_COPIES.items() if copies.runs_in(failure.frames[0]))
    smem, tmem = names["smem_ref"].type, names["tmem_ref"]
    element = str(tmem.dtype), utils.bitwidth(tmem.dtype)
    return Reading(TmemCopy(cargo, smem.shape, tmem.shape, *element, tmem.packing), "tmem-copy")


# Copies between unlike buffers


def _ends(copy: str, source: Any, destination: Any, wanted: Any = None) -> Reading | None:
    if source is None or destination is None:
        return None
    elements = str(source.dtype), str(destination.dtype)
    return Reading(CopyEnds(copy, *elements, source.shape, wanted or destination.shape))


@_reads(
    *functions(_PRIMITIVES, "_copy_gmem_to_smem_abstract_eval", "_copy_smem_to_gmem_abstract_eval")
)
def _tma_mismatch(failure: Failure, names: Locals) -> Reading | None:
    if isinstance(failure.error, NotImplementedError):
        return None
    refs = names.get("src_ref"), names.get("dst_ref")
    return _ends("a TMA copy", *refs, names.get("expected_src_shape"))


@_reads(Function(f"{_PRIMITIVES}:_async_copy_smem_to_tmem_abstract_eval"))
def _tmem_mismatch(failure: Failure, names: Locals) -> Reading | None:
    return _ends("a copy to TMEM", names.get("smem_aval"), names.get("tmem_aval"))


@_reads(Function(f"{_PRIMITIVES}:_async_store_smem_abstract_eval"))
def _store_mismatch(failure: Failure, names: Locals) -> Reading | None:
    return _ends("async_store_smem", names["src"], names.get("transformed_ref"))


# Stores to other blocks


@_reads(Function(f"{MOSAIC}.fragmented_array:FragmentedArray._store_register_atomic"))
def _atomic(failure: Failure, names: Locals) -> Reading | None:
    if names["cluster_barrier_ptr"] is None:
        return None
    return Reading(RemoteAtomic(names["atomic"], str(names["self"].mlir_dtype)))

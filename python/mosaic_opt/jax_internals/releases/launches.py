"""A launch's state, and the steps that lower its module."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

from jax.experimental.mosaic.gpu import core, dialect_lowering, layout_inference, tcgen05, utils
from jax.experimental.mosaic.gpu import fragmented_array as fa
from jax.experimental.mosaic.gpu import launch_context as launch
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from mosaic_opt.jax_internals.releases.clues import Function, Words
from mosaic_opt.jax_internals.releases.names import MOSAIC
from mosaic_passes.core.capture_record import CaptureRecord

# The module with `_infer_arch`, which moved in 0.11.2.
ARCH_MODULE = core if hasattr(core, "_infer_arch") else utils

_LOWERING_STEPS = (
    Function(f"{MOSAIC}.core:lower_mgpu_module", since=(0, 11, 1)),
    Function(f"{MOSAIC}.layout_inference:infer_layout"),
    Function(f"{MOSAIC}.dialect_lowering:lower_mgpu_dialect"),
    Function(f"{MOSAIC}.launch_context:Scratch.finalize_size"),
)
_FROM_GMEM = Words("Only optimized transfers to SMEM")
# By their names in `LaunchContext`, the fields of a record. Older releases lack some.
_RECORDED_FIELDS = {
    "num_peers": "num_peers",
    "num_params": "num_params",
    "use_barrier_semaphore": "barrier_semaphore",
    "is_device_collective": "device_collective",
    "multihost_kernel": "multihost",
}


def lower_module(module: ir.Module, context: Any, record: CaptureRecord) -> None:
    if hasattr(core, "lower_mgpu_module"):
        semantics = core.LoweringSemantics["Warpgroup" if record.warpgroup_semantics else "Lane"]
        core.lower_mgpu_module(module, context, semantics, auto_barriers=record.auto_barriers)
        return
    # Before 0.11.1 these steps are inline, in Pallas and in `as_gpu_kernel`, which runs no CSE.
    if record.warpgroup_semantics:
        passes = "canonicalize,cse" if record.num_inputs else "canonicalize"
        PassManager.parse(f"builtin.module({passes})", module.context).run(module.operation)
        layout_inference.infer_layout(module, arch=ARCH_MODULE._infer_arch())
        dialect_lowering.lower_mgpu_dialect(module, context, auto_barriers=record.auto_barriers)
    context.scratch.finalize_size()
    module.operation.verify()


def is_lowering_step(frame: FrameType) -> bool:
    """Whether the frame works on a finished module, which the passes have seen."""
    return any(step.runs_in(frame) for step in _LOWERING_STEPS)


def is_slow_transfer(error: BaseException) -> bool:
    """Before 0.12, no transfer from GMEM counts as optimized."""
    return bool(_FROM_GMEM.found_in(error)) or isinstance(error, fa.TransferPlanDerivationError)


def is_impossible_transfer(error: BaseException) -> bool:
    """0.10 has no class of its own for that."""
    return isinstance(error, getattr(fa, "UnsupportedTransferError", ValueError))


def tmem_columns(names: Mapping[str, Any]) -> int:
    """The limit that a function with these locals has applied. Before 0.12 it is a constant."""
    return names.get("max_cols") or tcgen05.TMEM_MAX_COLS


def recorded_fields(context: Any) -> dict[str, Any]:
    """The fields of a `CaptureRecord` that come from a launch context and its descriptors."""
    scratch = context.scratch
    # 0.10 prefetches no descriptor, and 0.11 all that it lists.
    listed = getattr(scratch, "descriptor_offsets", [])
    wanted = getattr(scratch, "descriptor_prefetch", [True] * len(listed))
    offsets = listed or range(0, scratch.next_offset, launch.TMA_DESCRIPTOR_BYTES)
    fields = {
        field: getattr(context, name)
        for name, field in _RECORDED_FIELDS.items()
        if hasattr(context, name)
    }
    return fields | {
        "descriptor_bytes": scratch.next_offset,
        "descriptor_offsets": tuple(offsets),
        "prefetched_descriptors": tuple(o for o, yes in zip(listed, wanted, strict=True) if yes),
    }


def restored_context(
    module: ir.Module, launch_op: ir.Operation, cluster: Sequence[int], record: CaptureRecord
) -> Any:
    """The inverse of `recorded_fields`."""
    scratch = launch.Scratch(launch_op.opview)
    scratch.next_offset = record.descriptor_bytes
    scratch.descriptor_offsets = list(record.prefetched_descriptors)
    scratch.descriptor_prefetch = [True] * len(record.prefetched_descriptors)
    known = {field.name for field in dataclasses.fields(launch.LaunchContext)}
    fields = {name: getattr(record, f) for name, f in _RECORDED_FIELDS.items() if name in known}
    return launch.LaunchContext(module, scratch, cluster, launch_op.block.arguments[1], **fields)


def full_descriptor_key(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """JAX's cache key for a TMA descriptor. The windows of im2col came with 0.12."""
    return (*key[:2], None, None, *key[2:]) if len(key) == 6 else key


def newest_copy_locals(names: Mapping[str, Any]) -> Mapping[str, Any]:
    """For the locals of an older `async_copy`, what 0.12 has there. Empty if that is unknown."""
    if "gmem_ref" not in names or names["leader_tracked"] is not None:
        return {}
    array, transforms = names["gmem_ref"], names["gmem_transform"]
    if "gmem_slice" in names:  # It has not yet been prepared, and deleted.
        window = names["gmem_slice"]
        if any(isinstance(index, fa.FragmentedArray) for index in window):
            return {}
        _, lengths, is_squeezed = utils.parse_indices(window, array.type.shape, check_oob=False)
        squeezed = tuple(axis for axis, yes in enumerate(is_squeezed) if yes)
        # Preparing a squeezed copy puts a transpose before the other transforms.
        transforms = (None,) * bool(squeezed) + tuple(transforms)
    else:
        squeezed = names["squeezed_dims"]
        smem = names["src_ref" if array is names["dst_ref"] else "dst_ref"]
        sizes = iter(_untiled(smem.type.shape, transforms))
        lengths = [1 if axis in squeezed else next(sizes) for axis in range(array.type.rank)]
    return {
        "gather_indices": None,
        **names,
        "untransformed_gmem_ref": array,
        "untransformed_slice_shape": lengths,
        "squeezed_dims": squeezed,
        "gmem_transform": transforms,
    }


def _untiled(shape: Sequence[int], transforms: Sequence[Any]) -> list[int]:
    rank = next((len(t.tiling) for t in transforms if isinstance(t, launch.TileTransform)), 0)
    if not rank:
        return list(shape)
    return [*shape[: -2 * rank], *map(operator.mul, shape[-2 * rank : -rank], shape[-rank:])]

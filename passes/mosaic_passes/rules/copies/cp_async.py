"""A copy to SMEM without a barrier, as GPUs before Hopper make it, must suit JAX's `cp.async`.

| Buffer | The copy must have |
|---|---|
| Untiled | One contiguous run in GMEM and in SMEM, of a multiple of 128 elements and of 512 bytes |
| Swizzled | Two dimensions, tiles of 8 rows, a multiple of 4 tiles, and a start between tiles |

Each thread moves 4, 8 or 16 bytes at a time, and every row must start at a multiple of that. The
copy takes no predicate, no gather and no `oob_mode` but `PROMISE_IN_BOUNDS`.

JAX does not check that an untiled copy is contiguous. Given some columns of a wider array, it
copies the elements that follow the first, and the result is wrong. The waits of an `emit_pipeline`
ignore `delay_release`, so with one a step may read its blocks before they have arrived.
"""

import math
from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.analysis import inferred, tma
from mosaic_passes.analysis.addresses import Offset, view_offset
from mosaic_passes.analysis.tiling import foreseen_transforms
from mosaic_passes.hardware.memory_limits import CP_ASYNC_BYTES, MMA_RULES
from mosaic_passes.hardware.targets import SWIZZLE_ROWS, WARPGROUP_THREADS
from mosaic_passes.ir.buffers import ASYNC_LOAD
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import element_bits, format_shape, integers_attribute, strides_of
from mosaic_passes.ir.vectors import is_vector
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX, JAX_LIMIT, Finding, Rule

WAIT = "nvvm.cp.async.wait.group"
# On a wait that lets too many groups of copies stay under way: how many may.
SAFE_GROUPS = "mosaic_opt.safe_groups"

_FAULT = f"this is a fault of {JAX}"
# The most bytes that a thread moves at once into an untiled buffer.
_UNTILED_BYTES = 8


def _is_one_run(shape: Sequence[int], strides: Sequence[int]) -> bool:
    dense = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return all(n == 1 or have == want for n, have, want in zip(shape, strides, dense, strict=True))


def _transforms(op: ir.Operation, kernel: Kernel) -> Transforms | None:
    buffer = tma.smem_buffer(op, kernel)
    if buffer.pins:
        return tma.known_transforms(buffer, tma.smem_view(op).type)
    if inferred.is_stand_in():  # Lane semantics infers none.
        return Transforms()
    foreseen = foreseen_transforms(buffer, kernel)
    return inferred.transforms_at(kernel, op) if foreseen is None else foreseen


def _check_untiled(op: ir.Operation, kernel: Kernel) -> Finding | None:
    array, view = tma.gmem_array(op).type, tma.smem_view(op).type
    lengths, count = integers_attribute(op, "slice_lengths"), math.prod(view.shape)
    if not _is_one_run(list(map(abs, lengths)), strides_of(array)):
        return Finding(
            f"JAX copies one run of elements into an untiled buffer, but this "
            f"{format_shape(view.shape)} window of the {format_shape(array.shape)} array is none",
            hint="copy whole rows, or give the buffer a tiling and a swizzle",
            limit=_FAULT,
        )
    if not _is_one_run(view.shape, strides_of(view)):
        return Finding(
            "JAX copies into one run of an untiled buffer, but this view of it is none",
            hint="give the buffer a leading dimension with one entry for each part, and index that",
            limit=_FAULT,
        )
    each = math.gcd(count // WARPGROUP_THREADS * element_bits(view), 8 * _UNTILED_BYTES) // 8
    if count % WARPGROUP_THREADS or each not in CP_ASYNC_BYTES:
        return Finding(
            f"cp.async gives each of {WARPGROUP_THREADS} threads equal runs of at least "
            f"{CP_ASYNC_BYTES[0]} bytes, but this copy has {count} {view.element_type} elements",
            hint=f"copy a multiple of {WARPGROUP_THREADS * CP_ASYNC_BYTES[0]} bytes",
        )
    buffer = tma.smem_buffer(op, kernel)
    in_smem = view_offset(buffer, buffer.views[tma.smem_view(op)], may_be_tiled=False)
    offsets = {"GMEM": tma.gmem_offset(op), "SMEM": in_smem or Offset()}
    return _check_starts(op, kernel, offsets, each)


def _check_tiled(op: ir.Operation, kernel: Kernel, transforms: Transforms) -> Finding | None:
    array, view = tma.gmem_array(op).type, tma.smem_view(op).type
    bits, swizzle = element_bits(view), transforms.swizzle
    if view.rank != 2 or not swizzle or transforms.tiling != (SWIZZLE_ROWS, 8 * swizzle // bits):
        return Finding(
            f"cp.async fills a tiled buffer only as a swizzled matrix with tiles of {SWIZZLE_ROWS} "
            f"rows, but this is {format_shape(view.shape)} with {transforms}",
            hint="copy one matrix at a time, into a buffer with the default tiling",
        )
    if not (each := _tiled_run(view.shape, bits, swizzle)):
        return Finding(
            f"JAX cannot share out {format_shape(view.shape)} elements with {transforms} among "
            f"the threads of a cp.async",
            hint="copy a multiple of 32 rows",
        )
    axes = [axis for axis, n in enumerate(integers_attribute(op, "slice_lengths")) if n > 0]
    rows, columns = (strides_of(array)[axis] * bits for axis in axes)
    if columns != bits or rows % (8 * each):
        return Finding(
            f"cp.async moves {each} aligned bytes at a time, but the rows of the "
            f"{format_shape(array.shape)} {array.element_type} array do not consist of such",
            hint=f"pad the array's rows to a multiple of {each} bytes",
            limit=HARDWARE_LIMIT,
        )
    for axis, tile in zip(axes, transforms.tiling, strict=True):
        # With one byte for each element.
        if excess := Offset(0, ((tma.gmem_starts(op)[axis], 8),)).misalignment(tile, op, kernel):
            return Finding(
                f"cp.async must start between the buffer's tiles of {tile}, but this one starts "
                f"{excess:g} into a tile along dimension {axis}",
                hint=f"start at a multiple of {tile}",
            )
    return _check_starts(op, kernel, {"GMEM": tma.gmem_offset(op)}, each)


def _tiled_run(shape: Sequence[int], bits: int, swizzle: int) -> int | None:
    """The bytes that a thread moves at once. The four warps take whole tiles, as many each."""
    tiles = shape[0] // SWIZZLE_ROWS * (shape[1] * bits // 8 // swizzle)
    if not tiles or tiles % 4:
        return None
    return math.gcd(CP_ASYNC_BYTES[-1], tiles * SWIZZLE_ROWS * swizzle // WARPGROUP_THREADS)


def _check_starts(
    op: ir.Operation, kernel: Kernel, offsets: dict[str, Offset], each: int
) -> Finding | None:
    for space, offset in offsets.items():
        if excess := offset.misalignment(each, op, kernel):
            return Finding(
                f"this cp.async must start at a multiple of {each} bytes in {space}, but starts "
                f"{excess:g} bytes past one",
                hint=f"start at a multiple of {each} bytes",
                limit=HARDWARE_LIMIT,
            )
    return None


def early_waits(kernel: Kernel) -> list[ir.Operation]:
    return [op for op in kernel.ops(WAIT) if SAFE_GROUPS in op.attributes]


def _check_wait(op: ir.Operation) -> Finding | None:
    if SAFE_GROUPS not in op.attributes:
        return None
    return Finding(
        "a pipeline with delay_release does not wait for its cp.async copies long enough",
        hint="drop delay_release",
        limit=_FAULT,
    )


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if op.name == WAIT:
        return _check_wait(op)
    if not tma.uses_cp_async(op):
        return None
    if any(map(is_vector, op.operands)):
        return Finding("JAX has no gather by cp.async", hint="copy the rows one by one, in a loop")
    window = [n for n in integers_attribute(op, "slice_lengths") if n != tma.SQUEEZED]
    if window != tma.smem_view(op).type.shape or (transforms := _transforms(op, kernel)) is None:
        return None
    found = (
        _check_tiled(op, kernel, transforms) if transforms.tiling else _check_untiled(op, kernel)
    )
    return found and found.about(tma.smem_buffer(op, kernel))


RULE = Rule(
    "cp-async",
    candidates=lambda kernel: [*kernel.ops(ASYNC_LOAD), *early_waits(kernel)[:1]],
    check=_check,
    help="give the copy a form that cp.async has, or load the values with plgpu.load",
    note=JAX_LIMIT,
    fix="make the copy another way",
    doc=__doc__,
    follows=(*MMA_RULES, "tiling-shape", "copy-mismatch"),
)

"""Stands in for the functions of JAX's run time that a kernel's host code calls for TMA.

Each takes `read` and then the C function's arguments after the descriptor's own address. JAX lists
dimensions from the outermost, and counts strides in elements.
"""

from collections.abc import Callable

from mosaic_sim import TensorMap, UndefinedBehavior
from mosaic_sim.machine.tensor_map import ELEMENT_BYTES, Traversal

# Gives the signed integers in host memory, from their address, count and width in bits.
Read = Callable[[int, int, int], list[int]]

# By JAX's number for a type: TMA's type, and how many of JAX's elements one of those holds.
_ELEMENTS = {
    0: ("u8", 2),
    1: ("u8", 1),
    2: ("u16", 1),
    3: ("u32", 1),
    4: ("u64", 1),
    5: ("f16", 1),
    6: ("f32", 1),
    7: ("bf16", 1),
    8: ("u8", 4),
    9: ("s32", 1),
    10: ("s64", 1),
}


def _tiled(
    read: Read, base: int, type_: int, rank: int, sizes: int, strides: int, swizzle: int, box: int
) -> TensorMap:
    arrays = [read(pointer, rank, 64)[::-1] for pointer in (sizes, strides, box)]
    return _tensor_map(base, type_, arrays, swizzle)


def _im2col(read: Read, *arguments: int) -> TensorMap:
    base, type_, rank, sizes, strides, swizzle, lower, upper, channels, pixels, steps = arguments
    if not 3 <= rank <= 5:
        raise UndefinedBehavior(f"an im2col tensor map needs 3 to 5 dimensions, but has {rank}")
    arrays = [read(pointer, rank, 64)[::-1] for pointer in (sizes, strides)]
    spatial = [read(pointer, rank - 2, 32)[::-1] for pointer in (lower, upper, steps)]
    traversals = tuple(map(Traversal, *spatial))
    return _tensor_map(base, type_, [*arrays, [channels, pixels]], swizzle, traversals)


def _tensor_map(
    base: int,
    type_: int,
    arrays: list[list[int]],
    swizzle: int,
    traversals: tuple[Traversal, ...] = (),
) -> TensorMap:
    """`arrays` are the sizes, the strides and the box, in JAX's elements and from the innermost."""
    if type_ not in _ELEMENTS:
        raise UndefinedBehavior(f"JAX's run time has no TMA element type number {type_}")
    element, packing = _ELEMENTS[type_]
    sizes, strides, box = arrays
    if packing > 1:
        if any(count % packing for count in (sizes[0], box[0], *strides[1:])):
            raise UndefinedBehavior(
                f"a tensor map needs rows of whole bytes, {packing} elements each, but has rows of "
                f"{sizes[0]}, box rows of {box[0]} and strides of {tuple(strides[1:])} elements"
            )
        sizes, box = [sizes[0] // packing, *sizes[1:]], [box[0] // packing, *box[1:]]
        strides = [strides[0], *(stride // packing for stride in strides[1:])]
    in_bytes = tuple(stride * ELEMENT_BYTES[element] for stride in strides)
    return TensorMap(base, element, tuple(sizes), in_bytes, tuple(box), swizzle, traversals)


BUILDERS: dict[str, Callable[..., TensorMap]] = {
    "mosaic_gpu_init_tma_desc": _tiled,
    "mosaic_gpu_init_tma_im2col_desc": _im2col,
}

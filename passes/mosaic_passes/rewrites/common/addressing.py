"""Computes the addresses of elements, inside the body of a `custom_primitive`."""

import math
from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, builtin, llvm

from mosaic_passes.analysis.addresses import view_offset
from mosaic_passes.hardware.targets import SWIZZLE_ROWS
from mosaic_passes.ir.dialect import constant
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.ops import is_smem
from mosaic_passes.rewrites.common import emit

_SMEM_SPACE = 3
_DYNAMIC_INDEX = -(1 << 31)


def smem_pointer() -> ir.Type:
    return llvm.PointerType.get(_SMEM_SPACE)


def starts_in_phase(kernel: Kernel, memref: ir.Value, transforms: Transforms) -> bool:
    """Whether `memref` is known to start where the pattern of its swizzle does."""
    if not transforms.swizzle:
        return True
    buffer = kernel.buffer(memref)
    offset = view_offset(buffer, buffer.views[memref])
    return bool(
        buffer.slices and offset and offset.is_aligned(SWIZZLE_ROWS * transforms.swizzle, kernel)
    )


class Addressing:
    """Finds an element of a view, by the strides that JAX's lowering gives the tiled memref."""

    def __init__(
        self, view: ir.Value, transforms: Transforms, bits: int, *, is_in_phase: bool = True
    ) -> None:
        """`is_in_phase` says that the view surely starts where the swizzle's pattern does."""
        in_smem, i64 = is_smem(view.type), emit.integer(64)
        self._pointer = smem_pointer() if in_smem else llvm.PointerType.get()
        self._type = emit.integer(32) if in_smem else i64
        tiles = [t for t in transforms.to_attribute(view.type) if hasattr(t, "tiling")]
        self._tiling = list(tiles[0].tiling) if tiles else []
        self._swizzle, self._bits = transforms.swizzle, bits
        rank = view.type.rank + len(self._tiling)
        array = llvm.ArrayType.get(i64, rank)
        layout = llvm.StructType.get_literal([self._pointer, self._pointer, i64, array, array])
        descriptor = builtin.unrealized_conversion_cast([layout], [view])

        def field(*path: int) -> ir.Value:
            value = llvm.extractvalue(i64, descriptor, path)
            return arith.trunci(self._type, value) if in_smem else value

        base = llvm.extractvalue(self._pointer, descriptor, [1])
        self._base = self._moved(base, self._in_bytes(llvm.extractvalue(i64, descriptor, [2])))
        self._strides = [field(4, dim) for dim in range(rank)]
        self._phase: ir.Value | None = None
        if self._swizzle and not is_in_phase:
            period = emit.i32(SWIZZLE_ROWS * self._swizzle)
            self._phase = arith.remui(llvm.ptrtoint(self._type, self._base), period)
            self._base = self._moved(self._base, arith.subi(emit.i32(0), self._phase))

    def pointer(self, index: Sequence[ir.Value]) -> ir.Value:
        """`index` is of i32."""
        offset = self._unswizzled(index)
        if self._phase is not None:
            offset = arith.addi(offset, self._phase)
        if self._swizzle:
            # The number of the 128-byte line is XORed into that of the 16-byte chunk.
            line = arith.andi(arith.shrui(offset, emit.i32(7)), emit.i32(self._swizzle // 16 - 1))
            offset = arith.xori(offset, arith.shli(line, emit.i32(4)))
        return self._moved(self._base, offset)

    def address(self, index: Sequence[ir.Value]) -> ir.Value:
        """Of i32 in SMEM, and of i64 in GMEM."""
        return llvm.ptrtoint(self._type, self.pointer(index))

    def whole_tiles(self, index: Sequence[int]) -> list[int]:
        """The part of `index` by which an element can move and keep its place in the swizzle."""
        tile_bytes = math.prod(self._tiling) * self._bits // 8
        if self._swizzle and (not self._tiling or tile_bytes % (SWIZZLE_ROWS * self._swizzle)):
            return [0] * len(index)
        tile = [1] * (len(index) - len(self._tiling)) + self._tiling
        return [i - i % size for i, size in zip(index, tile, strict=True)]

    def shifted(self, pointer: ir.Value, whole_tiles: Sequence[int]) -> ir.Value:
        """The offset is a constant, which LLVM folds into the access."""
        forward, back = (
            self._unswizzled([emit.i32(max(sign * i, 0)) for i in whole_tiles]) for sign in (1, -1)
        )
        return self._moved(pointer, arith.subi(forward, back))

    def _moved(self, pointer: ir.Value, offset: ir.Value) -> ir.Value:
        return llvm.getelementptr(
            self._pointer,
            pointer,
            [offset],
            [_DYNAMIC_INDEX],
            emit.integer(8),
            llvm.GEPNoWrapFlags.none,
        )

    def _unswizzled(self, index: Sequence[ir.Value]) -> ir.Value:
        untiled = len(index) - len(self._tiling)
        tiled = list(zip(index[untiled:], map(emit.i32, self._tiling), strict=True))
        index = [
            *index[:untiled],
            *(arith.divui(i, size) for i, size in tiled),
            *(arith.remui(i, size) for i, size in tiled),
        ]
        offset = constant(self._type, 0)
        for i, stride in zip(index, self._strides, strict=True):
            wide = i if i.type == self._type else arith.extui(self._type, i)
            offset = arith.addi(offset, arith.muli(wide, stride))
        return self._in_bytes(offset)

    def _in_bytes(self, elements: ir.Value) -> ir.Value:
        if self._bits < 8:
            return arith.divui(elements, constant(elements.type, 8 // self._bits))
        return arith.muli(elements, constant(elements.type, self._bits // 8))

"""The instructions that take the place of one `wgmma`, whose shape and swizzles are legal.

They stand in a `custom_primitive`. JAX's own `mma` takes whole operands from registers, and no view
can cut K finer than the swizzle does, so that a large accumulator would spill.
"""

from jaxlib.mlir import ir

from mosaic_passes.hardware.mma_limits import K_STEP_BYTES
from mosaic_passes.hardware.product import ACCUMULATOR, LHS, RHS
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import WGMMA_LAYOUT
from mosaic_passes.ir.mma import Mma
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import Addressing, starts_in_phase
from mosaic_passes.rewrites.element_types import mma_sync
from mosaic_passes.rewrites.element_types.operand_transforms import transforms_of
from mosaic_passes.rewrites.fit.values.assembly import Fragments
from mosaic_passes.rewrites.retarget.to_mma.operands import InRegisters, InSmem, lhs_layout

_ROWS, _COLUMNS = WGMMA_LAYOUT.tiles[0]


class Multiplication:
    """Creating one only plans."""

    def __init__(self, mma: Mma, kernel: Kernel) -> None:
        self._mma, self._product = mma, mma.product
        self._transforms = {n: transforms_of(kernel, mma, n) for n in mma.smem_operands}
        self._is_in_phase = {
            number: starts_in_phase(kernel, mma.operand(number), transforms)
            for number, transforms in self._transforms.items()
        }

    def emit(self) -> ir.Value:
        op, product, transforms = self._mma.op, self._product, self._transforms
        layouts = [WGMMA_LAYOUT] if LHS in transforms else [WGMMA_LAYOUT, lhs_layout(product)]
        results = [(op.result.type, WGMMA_LAYOUT)]
        # A constant has a layout of its own, which only a cast changes.
        operands = [*map(emit.layout_cast, op.operands, layouts), *[*op.operands][len(layouts) :]]
        primitive = emit.custom_primitive(operands, [*transforms.values()], layouts, results)
        with primitive as (given, out):
            accumulator = Fragments(given[ACCUMULATOR], WGMMA_LAYOUT)
            lhs = (
                self._in_smem(given, LHS) if LHS in transforms else InRegisters(given[LHS], product)
            )
            rhs = self._in_smem(given, RHS)
            for k in range(0, product.k, product.lhs.elements_in(K_STEP_BYTES)):
                self._step(accumulator, lhs, rhs, k)
            out.append(accumulator.matrix())
        return out[0]

    def _in_smem(self, views: list[ir.Value], number: int) -> InSmem:
        transforms, is_in_phase = self._transforms[number], self._is_in_phase[number]
        bits = self._product.lhs.bits
        addressing = Addressing(views[number], transforms, bits, is_in_phase=is_in_phase)
        return InSmem(addressing, self._product, number)

    def _step(self, accumulator: Fragments, lhs: InSmem | InRegisters, rhs: InSmem, k: int) -> None:
        """Each load of the RHS serves all rows, and its registers are free again at once."""
        instruction = mma_sync.instruction_for(self._mma)
        lefts = {m: lhs.lhs(m, k) for m in range(0, self._product.m, _ROWS)}
        columns = range(0, self._product.n, _COLUMNS)
        for pair in (columns[first : first + 2] for first in range(0, len(columns), 2)):
            for n, right in zip(pair, rhs.rhs(pair, k), strict=True):
                for m, left in lefts.items():
                    mma_sync.accumulate(instruction, accumulator, (m, n), left, right)

"""Prints the author's elements of a padded value, each once, and as JAX would."""

import dataclasses

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu

from mosaic_passes.ir.ops import element_bits, string_attribute
from mosaic_passes.ir.vectors import with_element
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.fit.values.placement import Placement
from mosaic_passes.rewrites.fit.values.steps import Stage, Step
from mosaic_passes.rewrites.fit.values.transfers import Masking


@dataclasses.dataclass(frozen=True)
class MaskedPrint(Step):
    masking: Masking
    stage = Stage.MASKED_STORES

    def apply(self) -> None:
        value = self.masking.before_store(self.op.operands[0])
        bits, layout = element_bits(value.type), self.masking.layout
        is_float = isinstance(value.type.element_type, ir.FloatType)
        if is_float and bits < 32:
            value = arith.extf(with_element(value, ir.F32Type.get()), value)
        place = ", ".join(["%u"] * value.type.rank)
        text = string_attribute(self.op, "format").format(
            f"[{place}]: %{'f' if is_float else 'llu'}"
        )
        with emit.custom_primitive([value], [], [layout]) as ([whole], _):
            for held in Placement(self.masking.paddings, layout).held(whole, 1, once=True):
                part, index = held.part, held.place.indices
                if is_float:
                    part = arith.bitcast(value.type.element_type, part)
                elif bits < 64:
                    part = arith.extui(emit.integer(64), part)
                gpu.PrintfOp(text + "\n", [*(i.value for i in index), part])
        self.op.erase()

"""The rewrite that chooses all layouts of a kernel."""

import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import TMA_COPIES
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import MMAS
from mosaic_passes.ir.ops import element_bits
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Cost, Declined, Outcome, Rewrite
from mosaic_passes.rewrites.fit import foresight
from mosaic_passes.rewrites.layouts import memory, padding, reductions
from mosaic_passes.rewrites.layouts.crossings import Trips
from mosaic_passes.rewrites.layouts.flow import Flow, erase_unused
from mosaic_passes.rewrites.layouts.pinning import Pinning
from mosaic_passes.rules.layout import layout_inference
from mosaic_passes.rules.memory import vector_alignment
from mosaic_passes.rules.values import bool_array


def _choose_layouts(_: ir.Operation, kernel: Kernel) -> Outcome:
    """Each step keeps the kernel's meaning, so a later one may still decline."""
    reductions.split_by_axis(kernel)
    erase_unused(kernel)
    memory.pin_transforms(kernel)
    padded = padding.pad_odd_shapes(kernel)
    pinning = Pinning(Flow(kernel), allocator := Allocator(kernel))
    allocator.require_fit()
    trips, cost = (
        Trips.of(pinning.slow),
        Cost(padded.cost.smem_bytes + allocator.commit().smem_bytes),
    )
    pinning.apply()
    if layout_inference.REFUSED in kernel.root.attributes:
        del kernel.root.attributes[layout_inference.REFUSED]
    description = "chose the register layouts of the kernel's values"
    if padded.grown:
        description += f", and padded their dimensions from {' and from '.join(padded.grown)}"
    if names := dict.fromkeys((*padded.trips.names, *trips.names)):
        description += f"; values pass through SMEM for {' and '.join(names)}"
    return Outcome(description, cost, slow=padded.trips.in_loop or trips.in_loop)


def _move_as_bytes(op: ir.Operation, kernel: Kernel) -> Outcome:
    """Once its layout is known, a value of booleans is loaded and stored a byte for each."""
    if any(map(_copies_booleans, kernel.ops(*TMA_COPIES))):
        raise Declined("TMA copies the booleans")
    if any(foresight.has_stated_fault(mma, kernel) for mma in kernel.ops(*MMAS)):
        raise Declined("an MMA cannot be fitted")
    outcome = _choose_layouts(kernel.root, kernel)
    return dataclasses.replace(
        outcome, description=f"gave each bool a byte, and {outcome.description}"
    )


def _copies_booleans(copy: ir.Operation) -> bool:
    return element_bits(copy.operands[0].type) == 1


REWRITE = Rewrite("mosaic-pin-layouts", layout_inference.RULE, _choose_layouts, erases_others=True)
_ONCE = dataclasses.replace(REWRITE, outlived_because="only JAX's own op can make this access")
FOR_BOOLEANS = dataclasses.replace(_ONCE, rule=bool_array.RULE, apply=_move_as_bytes)
# Only an access in a tiled layout can be made element by element.
FOR_ALIGNMENT = dataclasses.replace(_ONCE, rule=vector_alignment.RULE)

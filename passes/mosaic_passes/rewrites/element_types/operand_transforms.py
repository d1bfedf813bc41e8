"""The transforms that a `custom_primitive` states for the operands of the MMA that it replaces."""

from mosaic_passes.hardware import swizzles
from mosaic_passes.hardware.targets import SWIZZLES
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.rewrites.common import tiles
from mosaic_passes.rewrites.fit import groups


def transforms_of(kernel: Kernel, mma: Mma, number: int) -> Transforms:
    buffer = kernel.buffer(mma.operand(number))
    return Transforms.for_mma(_swizzle(kernel, buffer), buffer.bits)


@derived
def _swizzle(kernel: Kernel, operand: Buffer) -> int:
    """Like layout inference, this takes the widest."""
    buffers, _ = groups.sharing_a_swizzle(kernel, operand)
    if pinned := next((b.transforms.swizzle for b in buffers if b.transforms), None):
        return pinned
    fitting = (s for s in SWIZZLES if all(_can_take(buffer, s) for buffer in buffers))
    return max(fitting, default=min(SWIZZLES))


def _can_take(buffer: Buffer, swizzle: int) -> bool:
    if (tiles.obstacle if buffer.is_traced else tiles.misplacement)(buffer, swizzle):
        return False
    mmas = ((mma, access.operand) for access in buffer.accesses if (mma := Mma.of(access.op)))
    return not any(swizzles.swizzle_obstacle(mma.product, number, swizzle) for mma, number in mmas)

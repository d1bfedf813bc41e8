"""Ranks the ways to fit one MMA."""

from mosaic_passes.hardware.product import Product
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.rewrites.common import copies
from mosaic_passes.rewrites.fit.choose.arrangement import Arrangement
from mosaic_passes.rewrites.fit.choose.choice import Fit

# What issuing an instruction, or a copy, is taken to cost: as much as this many columns of N.
_INSTRUCTION_COLUMNS, _COPY_COLUMNS = 16, 8
# So many copies of an operand hide behind the MMA, and only break ties.
_FREE_COPIES = 8


def cost_of(
    product: Product, fit: Fit, buffers: dict[int, Buffer], arranged: dict[int, Arrangement]
) -> tuple[int, ...]:
    """`buffers` and `arranged` are by operand. The earlier figures decide."""
    m, n, k = fit.shape
    padded = product.resized("m", m).resized("n", n).resized("k", k)
    copy_counts, changes, narrow = [], 0, 0
    is_as_written = fit.shape == (product.m, product.n, product.k) and fit.count == 1
    for number, arrangement in arranged.items():
        buffer = buffers[number]
        is_wider = padded.operand(number).row_bytes > product.operand(number).row_bytes
        if buffer.is_traced:
            copy_counts.append(_copy_count(buffer, arrangement, is_wider))
        if buffer.transforms and buffer.transforms != arrangement.transforms(buffer):
            changes += 1
            # The narrowest swizzle is the least change to a buffer that is otherwise in order.
            narrow += arrangement.swizzle * (is_as_written or not buffer.transforms.swizzle)
    excess = sum(max(0, count - _FREE_COPIES) for count in copy_counts)
    work = m * k * (n + _INSTRUCTION_COLUMNS * len(fit.n) + _COPY_COLUMNS * excess)
    panels = sum(arrangement.in_panels for arrangement in arranged.values())
    swizzle = sum(arrangement.swizzle for arrangement in arranged.values())
    return work, m * n * k, sum(copy_counts), fit.count, changes, panels, narrow, -swizzle


def least_work(shape: tuple[int, ...]) -> int:
    """No way to fit an MMA to this M, N and K has a lower first figure."""
    m, n, k = shape
    return m * k * (n + _INSTRUCTION_COLUMNS)


@derived
def _copy_count(buffer: Buffer, arrangement: Arrangement, is_wider: bool) -> int:
    copying = filter(copies.is_copy, buffer.accesses)
    return max((arrangement.copy_count(buffer, copy, is_wider) for copy in copying), default=0)

"""Sets of threads within one warpgroup, which is the width of every register."""

import functools

import numpy as np

from mosaic_sim.ptx.types import Array

WARP = 32
WARPGROUP = 128
WARPS = WARPGROUP // WARP
# Each thread's index in its warpgroup, and in its warp.
THREAD = np.arange(WARPGROUP)
LANE = THREAD % WARP


class Mask:
    """Immutable. Get one from `mask_of` or `mask_from_bits`, which cache them."""

    __slots__ = ("array", "bits", "digest", "index", "is_full", "lanes", "warps")

    def __init__(self, bits: int) -> None:
        self.bits = bits
        packed = np.frombuffer(bits.to_bytes(WARPGROUP // 8, "little"), np.uint8)
        # Python's hash of a wide integer repeats every 61 bits.
        self.digest = hash(packed.tobytes())
        self.array: Array = np.unpackbits(packed, bitorder="little").view(bool)
        # The indices of the threads, from 0 to 127.
        self.lanes: Array = np.flatnonzero(self.array)
        # The warps, from 0 to 3, with at least one thread.
        self.warps: tuple[int, ...] = tuple(np.flatnonzero(packed.view(np.uint32)).tolist())
        self.is_full = len(self.lanes) == WARPGROUP
        # Selects as `lanes` does. A slice is several times cheaper.
        span = slice((bits & -bits).bit_length() - 1, bits.bit_length())
        self.index = span if span.stop - span.start == len(self.lanes) else self.lanes


mask_from_bits = functools.lru_cache(maxsize=4096)(Mask)


def mask_of(array: Array) -> Mask:
    return _mask_from_bytes(array.tobytes())


@functools.lru_cache(maxsize=4096)
def _mask_from_bytes(flags: bytes) -> Mask:
    packed = np.packbits(np.frombuffer(flags, np.uint8), bitorder="little")
    return mask_from_bits(int.from_bytes(packed.tobytes(), "little"))


def by_value(mask: Mask, values: Array) -> list[tuple[int, Mask]]:
    """The threads of `mask`, grouped by their value."""
    chosen = values[mask.index]
    if len(chosen) and is_uniform(chosen):
        return [(chosen.item(0), mask)]
    distinct = sorted(set(chosen.tolist()))
    return [(value, mask_of(mask.array & (values == value))) for value in distinct]


def is_uniform(values: Array) -> bool:
    """Bytes compare several times faster than small arrays do."""
    raw = values.tobytes()
    return raw == raw[: values.itemsize] * len(values)


def warp_bits(warp: int) -> int:
    return (1 << WARP) - 1 << WARP * warp


def whole_groups(present: int, live: int, width: int) -> int:
    """Those of `present` whose warp or warpgroup has no live thread elsewhere."""
    absent = live & ~present
    for first in range(0, WARPGROUP, width):
        group = (1 << width) - 1 << first
        if absent & group:
            present &= ~group
    return present

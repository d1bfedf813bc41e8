"""What a `tcgen05.mma` computes, once it runs."""

from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.tensor_memory import Columns
from mosaic_sim.ops.mma.products import accumulate, expand_sparse, multiply
from mosaic_sim.ops.tcgen05.data_paths import DataPath, Source
from mosaic_sim.ops.tcgen05.instruction_descriptor import Factor, Mma
from mosaic_sim.ptx.elements import values_of
from mosaic_sim.ptx.types import DTYPES, Array, bits_of, container


class Share(NamedTuple):
    """One block's operands. It computes its own rows of D, from the parts of B of all blocks."""

    d: Columns
    a: Source
    b: Source
    metadata: Source | None
    # A's and B's, or none.
    scales: list[Source]
    # For each lane of the data path: whether it gets its result.
    is_enabled: Array | slice


def execute(mma: Mma, path: DataPath, shares: list[Share], d_factor: float | None) -> None:
    """D = A B + d_factor D. Without a factor, D is not read."""
    b = _values(np.concatenate([share.b() for share in shares]), mma.b)
    dtype, code = DTYPES[mma.result_type], container(bits_of(mma.result_type))
    for share in shares:
        result = path.fold(_product(mma, share, b))[share.is_enabled]
        lanes = path.lanes[share.is_enabled]
        if d_factor is not None:
            d = share.d.read(lanes, is_update=True).astype(code, copy=False).view(dtype)
            scaled = d if d_factor == 1 else d * np.float64(d_factor)
            result = accumulate(scaled, result, mma.saturates)
        share.d.write(lanes, result.astype(dtype, copy=False).view(code))


def _product(mma: Mma, share: Share, b: Array) -> Array:
    a, selected = _values(share.a(), mma.a), None
    if share.metadata:
        a, selected = expand_sparse(a, share.metadata(), is_ordered=True)
    if share.scales:
        a, b = (_scaled(x, read(), mma) for x, read in zip((a, b), share.scales, strict=True))
    return multiply(a, b, mma.result_type == "s32", selected)


def _values(codes: Array, factor: Factor) -> Array:
    values = values_of(codes, factor.type)
    return -values if factor.is_negated else values


def _scaled(values: Array, codes: Array, mma: Mma) -> Array:
    """As float64, because one operand's scale may overflow float32 and the other's undo that."""
    scales = values_of(codes, mma.scale_type).astype(np.float64)
    return values * scales.repeat(mma.k // mma.scale_count, axis=1)

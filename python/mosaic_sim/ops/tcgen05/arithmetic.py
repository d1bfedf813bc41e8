"""What a `tcgen05.mma` computes, once it runs."""

from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.tensor_memory import ALL_LANES, LANES, Columns
from mosaic_sim.ops.mma.exact_products import Multiplicand, Unit, multiply_exactly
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


def execute(
    mma: Mma, path: DataPath, shares: list[Share], d_factor: float | None, exact: Unit | None
) -> None:
    """D = A B + d_factor D. Without a factor, D is not read. `exact` is for `exact_mma`."""
    b_values = _values(_stacked([share.b() for share in shares]), mma.b)
    dtype, code = DTYPES[mma.result_type], container(bits_of(mma.result_type))
    for share in shares:
        a_values, selected = _values(share.a(), mma.a), None
        if share.metadata:
            a_values, selected = expand_sparse(a_values, share.metadata(), is_ordered=True)
        a_scales, b_scales = [_scales(read(), mma) for read in share.scales] or (None, None)
        a = Multiplicand(a_values, mma.a.type, a_scales)
        b = Multiplicand(b_values, mma.b.type, b_scales)
        enabled, d = path.lanes[share.is_enabled], None
        lanes = ALL_LANES if len(enabled) == LANES else enabled
        if d_factor is not None:
            d = share.d.read(lanes, is_update=True).astype(code, copy=False).view(dtype)
            d = d if d_factor == 1 else d * np.float64(d_factor)
        if exact:
            c = np.zeros((len(path.lanes), mma.n // path.folds))
            c[share.is_enabled] = 0 if d is None else d
            result = multiply_exactly(exact, a, b, path.unfold(c), selected)
            result = path.fold(result)[share.is_enabled]
        else:
            result = multiply(_scaled(a), _scaled(b), mma.result_type == "s32", selected)
            result = path.fold(result)[share.is_enabled]
            if d is not None and d.dtype == np.float32:
                result = np.add(d, result, out=d)  # In tensor memory itself, if `d` is a view.
            elif d is not None:
                result = accumulate(d, result, mma.saturates)
        share.d.write(lanes, result.astype(dtype, copy=False).view(code))


def _stacked(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _values(codes: Array, factor: Factor) -> Array:
    values = values_of(codes, factor.type)
    return -values if factor.is_negated else values


def _scales(codes: Array, mma: Mma) -> Multiplicand:
    """As float64, because one operand's scale may overflow float32 and the other's undo that."""
    scales = values_of(codes, mma.scale_type).astype(np.float64)
    return Multiplicand(scales.repeat(mma.k // mma.scale_count, axis=1), mma.scale_type)


def _scaled(factor: Multiplicand) -> Array:
    return factor.values if factor.scales is None else factor.values * factor.scales.values

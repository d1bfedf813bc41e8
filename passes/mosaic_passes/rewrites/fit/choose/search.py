"""Finds shapes and swizzles that suit all the MMAs of a group, cheapest first."""

import collections
from collections.abc import Hashable, Iterator

from mosaic_passes.hardware.product import Matrix
from mosaic_passes.ir.mma import Mma
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rewrites.fit.choose.choice import Choice
from mosaic_passes.rewrites.fit.choose.options import Options, accumulator_of
from mosaic_passes.rewrites.fit.ties import Ties

_MAX_TRIES = 2000


def choices(mmas: list[Mma], ties: Ties, kind: type[Options]) -> Iterator[Choice]:
    """The choices that suit every MMA, cheapest for the earliest first. Ends by declining."""
    accumulators = [accumulator_of(mma, ties) for mma in mmas]
    forms: dict[Hashable, set[tuple[Matrix, Matrix]]] = collections.defaultdict(set)
    for mma, accumulator in zip(mmas, accumulators, strict=True):
        forms[accumulator].add((mma.product.lhs, mma.product.rhs))
    options = [
        kind(mma, ties, accumulator is not None and len(forms[accumulator]) > 1)
        for mma, accumulator in zip(mmas, accumulators, strict=True)
    ]
    pending, unchecked = [options[0].given(Choice())], iter(options)
    for _ in range(_MAX_TRIES + len(mmas)):
        if not pending:
            break
        if (choice := next(pending[-1], None)) is None:
            pending.pop()
            # An MMA with no choice even alone would end every other attempt too.
            for option in unchecked:
                if next(option.given(Choice()), None) is None:
                    raise option.why_none()
        elif len(pending) == len(mmas):
            yield choice
        else:
            pending.append(options[len(pending)].given(choice))
    obstacles = (op for option in options for axis in option.axes for op in axis.obstacles)
    raise Declined("MMAs that share operands have no legal shape in common", obstacles)

"""Finds shapes and swizzles that suit all the MMAs of a group, cheapest first."""

from collections.abc import Iterator

from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.analysis.mma import Mma
from mosaic_passes.rewrites.fit_mma.choice import Choice
from mosaic_passes.rewrites.fit_mma.options import Options
from mosaic_passes.rewrites.fit_mma.ties import Ties
from mosaic_passes.rewrites.rewrite import Declined

_MAX_TRIES = 2000


def choices(mmas: list[Mma], ties: Ties, kernel: Kernel) -> Iterator[Choice]:
    """The choices that suit every MMA, cheapest for the earliest first. Ends by declining."""
    options = [Options(mma, ties, kernel) for mma in mmas]
    pending = [options[0].given(Choice())]
    for _ in range(_MAX_TRIES + len(mmas)):
        if not pending:
            break
        if (choice := next(pending[-1], None)) is None:
            pending.pop()
        elif len(pending) == len(mmas):
            yield choice
        else:
            pending.append(options[len(pending)].given(choice))
    for option in options:
        if next(option.given(Choice()), None) is None:
            raise Declined(option.why_none())
    raise Declined("MMAs that share operands have no legal shape in common")

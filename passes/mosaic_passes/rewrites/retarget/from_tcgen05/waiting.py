"""Gives each wait the number of groups that may still run, or drops it if it is needless."""

from collections.abc import Hashable

from jaxlib.mlir import ir

from mosaic_passes.ir.ops import BRANCHES
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.retarget.from_tcgen05.marks import Mark, Nest, Start, Wait

# For each thing that MMAs may still be using, the fewest groups that have been committed since.
_Ages = dict[Hashable, int]
# A smaller number only waits longer, and this bounds the work on an unrolled loop.
_OLDEST = 7


def place_waits(marks: list[Mark]) -> None:
    groups: dict[Mark, int | None] = {}
    _through(marks, {}, groups)
    for mark, running in groups.items():
        if running is not None:
            with ir.InsertionPoint(mark.op), mark.op.location:
                emit.ptx(f"wgmma.wait_group.sync.aligned {running};", convergent=True)
        mark.op.erase()


def _through(marks: list[Mark], ages: _Ages, groups: dict[Mark, int | None]) -> _Ages:
    """A wait that one visit has needed stays, so that the visits to a loop come to an end."""
    for mark in marks:
        if isinstance(mark, Nest):
            ages = _through_nest(mark, ages, groups)
        elif isinstance(mark, Start):
            groups[mark] = None
            ages = {key: min(age + mark.groups, _OLDEST) for key, age in ages.items()}
            ages |= dict.fromkeys(mark.used, 0)
        elif isinstance(mark, Wait):
            found = (groups.get(mark), *map(ages.get, ages if mark.needed is None else mark.needed))
            running = groups[mark] = min((age for age in found if age is not None), default=None)
            ages = {key: age for key, age in ages.items() if running is None or age < running}
    return ages


def _through_nest(nest: Nest, ages: _Ages, groups: dict[Mark, int | None]) -> _Ages:
    if nest.op.name in BRANCHES:
        return _merged(*(_through(region, ages, groups) for region in nest.regions))
    test, body = [[], *nest.regions][-2:]
    while True:
        at_test = _through(test, ages, groups)
        if (wider := _merged(ages, _through(body, at_test, groups))) == ages:
            return at_test
        ages = wider


def _merged(*paths: _Ages) -> _Ages:
    keys = {key for path in paths for key in path}
    return {key: min(path[key] for path in paths if key in path) for key in keys}

"""Finds the values that can be one accumulator in TMEM, and where registers meet it.

A `wgmma` makes a new value, but a `tcgen05_mma` updates its accumulator in place. A web is the set
of values that stand for one accumulator at different times:

    zeros -> for (acc) { acc -> wgmma -> yield } -> astype
          ^ store                                ^ load

A link passes a value on within a web. If its source may have been overwritten by then, as when two
`wgmma`s start from one value, the link is cut, and the value goes through registers.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.ir import vectors
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import WGMMA_LAYOUT, TiledLayout
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import (
    BRANCHES,
    LOOPS,
    ancestors,
    integers_attribute,
    owner,
    producer,
    runs_with,
    uses,
    walk,
)
from mosaic_passes.rewrites.fit.axes import Partition

BARRIER = "mosaic_gpu.optimization_barrier"
_ByBlock = dict[ir.Block, set[ir.Operation]]


class Use(NamedTuple):
    op: ir.Operation
    number: int

    @property
    def value(self) -> ir.Value:
        return self.op.operands[self.number]


@dataclasses.dataclass(eq=False)
class Link:
    """Its targets are whichever source came last, or what its MMA makes of that."""

    op: ir.Operation
    targets: list[ir.Value]
    sources: list[Use]
    mma: Mma | None = None
    # Where the MMA's rows and columns begin in the accumulator.
    corner: tuple[int, int] = (0, 0)


@dataclasses.dataclass
class Load:
    before: ir.Operation
    users: list[Use]


@dataclasses.dataclass(eq=False)
class Web:
    links: list[Link] = dataclasses.field(default_factory=list)
    loads: list[Load] = dataclasses.field(default_factory=list)
    # The sources of its links that come from registers.
    stores: list[Use] = dataclasses.field(default_factory=list)
    # The places in the kernel's text between which it holds a value.
    first: int = 0
    last: int = 0

    @property
    def type(self) -> ir.VectorType:
        return self.links[0].targets[0].type

    @property
    def updates(self) -> list[tuple[Mma, Link]]:
        return [(link.mma, link) for link in self.links if link.mma]


def find_webs(kernel: Kernel, mmas: list[Mma]) -> list[Web]:
    """In the order in which they begin."""
    updates = list(map(_update, mmas))
    passing = kernel.ops(*vectors.PASSING_ON, vectors.LAYOUT_CAST)
    links, cut = [*updates, *(link for op in passing for link in _links(op))], set[Use]()
    while conflict := (attempt := _Attempt(links, cut)).conflict():
        cut.add(conflict)
    return attempt.finish(kernel)


def _update(mma: Mma) -> Link:
    """Pallas multiplies into a part of an accumulator by cutting that out and putting it back."""
    op, part = mma.op, producer(mma.operand(0))
    whole = Link(op, [op.result], [Use(op, 0)], mma)
    if not part or part.name != vectors.SLICE or len(uses(part.result)) != 1:
        return whole
    insert, *others = [user for user, _ in uses(op.result)] or [op]
    if others or insert.name != vectors.INSERT or insert.operands[0] != op.result:
        return whole
    in_block = [each.operation for each in op.block]
    place = in_block.index(op)
    if in_block[place - 1 : place + 2] != [part, op, insert]:
        return whole
    corner = integers_attribute(insert, "offsets")
    is_same_place = integers_attribute(part, "offsets") == corner
    if not is_same_place or insert.operands[1] != part.operands[0]:
        return whole
    if not all(
        map(WGMMA_LAYOUT.tiles_shape, (corner, op.result.type.shape, insert.result.type.shape))
    ):
        return whole
    return Link(insert, [insert.result], [Use(part, 0)], mma, (corner[0], corner[1]))


def _links(op: ir.Operation) -> Iterator[Link]:
    blocks = [block for region in op.regions for block in region]
    ends = [block.operations[len(block.operations) - 1].operation for block in blocks]
    for number, result in enumerate(op.results):
        if op.name == "scf.for":
            sources = [Use(op, vectors.FOR_BOUNDS + number), Use(ends[0], number)]
            yield Link(op, [blocks[0].arguments[1 + number], result], sources)
        elif op.name == "scf.while":
            yield Link(op, [blocks[1].arguments[number], result], [Use(ends[0], 1 + number)])
        elif op.name in BRANCHES:
            yield Link(op, [result], [Use(end, number) for end in ends])
        elif op.name == BARRIER or is_cast_to_wgmma(op):
            yield Link(op, [result], [Use(op, number)])
    if op.name == "scf.while":
        for number, argument in enumerate(blocks[0].arguments):
            yield Link(op, [argument], [Use(op, number), Use(ends[1], number)])


def is_cast_to_wgmma(op: ir.Operation) -> bool:
    is_cast = op.name == vectors.LAYOUT_CAST
    return is_cast and TiledLayout.from_attribute(op.attributes["new_layout"]) == WGMMA_LAYOUT


class _Attempt:
    """The webs that follow if only the sources in `cut` go through registers."""

    def __init__(self, links: list[Link], cut: set[Use]) -> None:
        takers = {use: link for link in links for use in link.sources if use not in cut}
        held = dict.fromkeys(link for link in links if link.mma)
        joined, pending = Partition[Link](), list(held)
        # The uses by which a value stays in TMEM.
        self._passed: dict[Use, Link] = {}
        while pending:
            link = pending.pop()
            for use in _uses_of(link):
                if taker := takers.get(use):
                    self._passed[use] = taker
                    joined.join(link, taker)
                    pending += [taker] * (taker not in held)
                    held[taker] = None
        webs = collections.defaultdict[Link, Web](Web)
        self._web_of = {link: webs[joined.find(link)] for link in held}
        for link, web in self._web_of.items():
            web.links.append(link)
            web.stores += [use for use in link.sources if use not in self._passed]
        self._webs = list(webs.values())

    def conflict(self) -> Use | None:
        """A use that would find its value overwritten."""
        for web in self._webs:
            # One op cannot pass two values on in one place.
            alike = collections.defaultdict(list)
            for use in (use for link in web.links for use in link.sources):
                alike[use.op].append(use)
            for link in reversed(web.links):
                if any(alike[use.op][1:] for use in link.sources):
                    return next(use for use in link.sources if use in self._passed)
        for use, link in self._passed.items():
            writers, before = self._writers[self._web_of[link]], self._latest(use, link)
            if before != use.op and before in writers[before.block]:
                return use
        return None

    def finish(self, kernel: Kernel) -> list[Web]:
        ops = walk(kernel.root)
        places = {op: place for place, op in enumerate(ops)}
        for web in self._webs:
            touching = [use.op for use in web.stores]
            for link in web.links:
                touching.append(link.op)
                for value in link.targets:
                    taken = [(self._latest(use, link), use) for use in _uses_of(link, value)]
                    taken.sort(key=lambda each: places[each[0]])
                    touching += [before for before, use in taken if use in self._passed]
                    read = [each for each in taken if not self._stays_in_tmem(each[1])]
                    web.loads += _shared_loads(read)
            starts = [places[op] for op in (*touching, *(load.before for load in web.loads))]
            ends = [places[walk(op)[-1]] for op in dict.fromkeys(touching)]
            web.first, web.last = min(starts), max(*starts, *ends)
        return sorted(self._webs, key=lambda web: web.first)

    def _stays_in_tmem(self, use: Use) -> bool:
        """The rest of an accumulator is passed on together with the part that an MMA updates."""
        is_rest = use.op.name == vectors.INSERT and use.op in self._inserts
        return use in self._passed or is_rest

    @functools.cached_property
    def _inserts(self) -> set[ir.Operation]:
        return {link.op for link in self._web_of if link.mma}

    @functools.cached_property
    def _writers(self) -> dict[Web, _ByBlock]:
        """For each block, its ops that overwrite the web's TMEM, or hold an op that does."""
        found: dict[Web, _ByBlock] = {web: collections.defaultdict(set) for web in self._webs}
        for web, by_block in found.items():
            for op in (*(mma.op for mma, _ in web.updates), *(use.op for use in web.stores)):
                for outer in ancestors(op):
                    if outer.parent is not None:
                        by_block[outer.block].add(outer)
        return found

    def _latest(self, use: Use, link: Link) -> ir.Operation:
        """The op before which the use's value is in TMEM for the last time, outside any loop."""
        value, writers = use.value, self._writers[self._web_of[link]]
        maker, home = producer(value), _block_of(value)
        path = []
        for outer in ancestors(use.op):
            path.append(outer)
            if outer.block == home:
                break
        for step in reversed(path):
            between = [
                op
                for op in writers[step.block]
                if op.is_before_in_block(step) and (not maker or maker.is_before_in_block(op))
            ]
            if between:
                return functools.reduce(lambda a, b: a if a.is_before_in_block(b) else b, between)
            if step.name in LOOPS:
                break
            maker = None
        return step


def _uses_of(link: Link, *values: ir.Value) -> list[Use]:
    return [Use(*use) for value in values or link.targets for use in uses(value)]


def _block_of(value: ir.Value) -> ir.Block:
    return owner(value).block if producer(value) else ir.BlockArgument(value).owner


def _shared_loads(reads: list[tuple[ir.Operation, Use]]) -> list[Load]:
    """One load serves all later reads of its value that cannot be reached without it."""
    loads: list[Load] = []
    for before, use in reads:
        if earlier := next((each for each in loads if runs_with(each.before, before)), None):
            earlier.users.append(use)
        else:
            loads.append(Load(before, [use]))
    return loads

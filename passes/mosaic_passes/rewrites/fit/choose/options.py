"""The legal shapes and swizzles of one MMA, from the tables that the rules read."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator

from mosaic_passes.hardware import mma_limits, swizzles
from mosaic_passes.hardware.product import ACCUMULATOR, LHS, RHS, Product
from mosaic_passes.hardware.targets import SWIZZLE_ROWS, SWIZZLES, TMEM_LANES
from mosaic_passes.ir.buffers import SMEM_COPY, TMA_COPIES, Access, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import MMA, Mma
from mosaic_passes.ir.ops import round_up
from mosaic_passes.ir.views import View
from mosaic_passes.rewrites.common import copies, tiles
from mosaic_passes.rewrites.common.rewrite import (
    Declined,
    require_allocated_here,
    require_sole_owner,
)
from mosaic_passes.rewrites.fit.axes import Axis, Padding
from mosaic_passes.rewrites.fit.choose import side_limits
from mosaic_passes.rewrites.fit.choose.arrangement import Arrangement
from mosaic_passes.rewrites.fit.choose.choice import Choice, Fit, starts_of
from mosaic_passes.rewrites.fit.choose.cost import cost_of, least_work
from mosaic_passes.rewrites.fit.ties import Ties

_GRANULES = (1, 4, 8, 16, 32, 64, 128, 256)
# Every width that a panel can have, alone or in a pair of blocks.
_PANEL_WIDTHS = (256, 128, 64, 32, 16, 8)


def accumulator_of(mma: Mma, ties: Ties) -> Hashable:
    """Equal for the MMAs that may add to the same elements with no wait between them."""
    value = mma.operand(ACCUMULATOR)
    if mma.op.name == MMA:  # It is synchronous.
        return None
    holder = ties.kernel.buffer(value) if mma.is_tcgen05 else ties.layouts.of(mma.op.result)
    return holder, *value.type.shape


def axes_of(mma: Mma, ties: Ties) -> tuple[Axis, Axis, Axis, Axis]:
    """M, N, K, and the RHS's own N, which is half of a collective MMA's."""
    accumulator, rhs = mma.operand(ACCUMULATOR), mma.operand(RHS)
    return (
        ties.axis(accumulator, 0),
        ties.axis(accumulator, 1),
        ties.axis(rhs, 0),
        ties.axis(rhs, 1),
    )


class Options:
    def __init__(self, mma: Mma, ties: Ties, has_unlike_partner: bool) -> None:
        """`has_unlike_partner`: an MMA on the same accumulator may need narrower pieces."""
        self._accumulator = accumulator_of(mma, ties)
        self._kernel = ties.kernel
        self._narrower = _PANEL_WIDTHS if has_unlike_partner else ()
        self._product, self.axes = mma.product, axes_of(mma, ties)
        self._buffers = {n: ties.kernel.buffer(mma.operand(n)) for n in mma.smem_operands}
        self._views = {n: ties.view(mma.operand(n)) for n in mma.smem_operands}
        self._ignoring: Axis | None = None
        self._refusal: str | None = None

    def given(self, earlier: Choice) -> Iterator[Choice]:
        """The choices that extend `earlier`, cheapest first."""
        sizes = (self._sizes(axis, earlier) for axis in self.axes[:3])
        waiting: list[tuple[tuple[int, ...], tuple[int, ...], int, Choice]] = []
        # The cheapest usually does, so a shape is tried only once it might come next.
        for shape in sorted(itertools.product(*sizes), key=least_work):
            while waiting and waiting[0][0][0] < least_work(shape):
                yield earlier | heapq.heappop(waiting)[-1]
            for number, (cost, choice) in enumerate(self._in_shape(shape, earlier)):
                heapq.heappush(waiting, (cost, shape, number, choice))
        yield from (earlier | choice for *_, choice in sorted(waiting))

    def _in_shape(
        self, shape: tuple[int, ...], earlier: Choice
    ) -> Iterator[tuple[tuple[int, ...], Choice]]:
        m, n, k = shape
        if not self._may_fit(m, n, k):
            return
        for chosen in itertools.product(*(self._arrangements(i, earlier) for i in self._buffers)):
            arranged = dict(zip(self._buffers, chosen, strict=True))
            for fit in self._fits(m, n, k, arranged):
                if choice := self._addition(earlier, fit, arranged):
                    yield cost_of(self._product, fit, self._buffers, arranged), choice

    def why_none(self) -> Declined:
        for name, axis in zip("MNKN", self.axes, strict=True):
            self._ignoring = axis
            if (why := axis.blocker or axis.in_order_because) and next(self.given(Choice()), None):
                return Declined(f"{name} cannot be padded, because {why}", axis.obstacles)
        blocked = (
            f"{n} cannot be padded, because {a.blocker}"
            for n, a in zip("MNK", self.axes, strict=False)
            if a.blocker
        )
        why = self._refusal or next(blocked, f"no larger or split shape suits this {self._product}")
        return Declined(why, (op for axis in self.axes for op in axis.obstacles))

    def _sizes(self, axis: Axis, earlier: Choice) -> list[int]:
        if axis in earlier.paddings:
            return [earlier.paddings[axis].padded]
        if axis.blocker and axis is not self._ignoring:
            return [axis.size]
        return sorted({round_up(axis.size, granule) for granule in _GRANULES})

    def _may_fit(self, m: int, n: int, k: int) -> bool:
        """A quick test, before the swizzles multiply the options."""
        resized = _resized(
            self._product, min(m, TMEM_LANES) if self._product.is_tcgen05 else m, n, k
        )
        return (
            resized.m in mma_limits.m_limit(resized).jax
            and n % SWIZZLE_ROWS == 0
            and k in mma_limits.k_limit(resized).jax
        )

    def _arrangements(self, number: int, earlier: Choice) -> list[Arrangement]:
        buffer, view = self._buffers[number], self._views[number]
        everything = [Arrangement(s, in_panels) for s in SWIZZLES for in_panels in (False, True)]
        if _can_taper(buffer):
            everything += [Arrangement(s, True, True) for s in SWIZZLES if s > min(SWIZZLES)]
        options = [earlier.arrangements[buffer]] if buffer in earlier.arrangements else everything
        if not buffer.is_traced:
            self._refusal = f"{buffer} is used through a reshaped or strided view"
            return [
                a for a in options if not a.in_panels and a.transforms(buffer) == buffer.transforms
            ]
        # Every view must start at the edge of a tile, and all but a buffer's last end at one.
        options = [a for a in options if _suits(buffer, view, a) and _suits_accesses(buffer, a)]
        if not options:
            self._refusal = (
                f"a view of {buffer} is not known to start and end at the edge of a tile"
            )
        return options

    def _fits(self, m: int, n: int, k: int, arranged: dict[int, Arrangement]) -> list[Fit]:
        product, blocks = self._product, 1 + self._product.collective
        # The largest piece that panels and the hardware allow.
        most = {"m": TMEM_LANES if product.is_tcgen05 else m, "n": n, "k": k}
        k_edges, tapered_n = {0, k}, None
        for number, arrangement in arranged.items():
            if arrangement.is_tapered:
                is_along_k = product.is_k_major(number)
                panels = arrangement.panels(self._buffers[number], k if is_along_k else n)
                # Anything else is another arrangement's double.
                if not panels[-1].swizzle < panels[0].swizzle == arrangement.swizzle:
                    return []
                if is_along_k:
                    k_edges.update(panel.start for panel in panels)
                elif panels[-1].end == n:
                    tapered_n = tuple(panel.width for panel in panels)
                else:
                    return []
            elif arrangement.in_panels:
                width = arrangement.width(self._buffers[number])
                if product.is_k_major(number):
                    most["k"] = min(most["k"], width * (1 + (product.sparse and number == LHS)))
                elif number == LHS:
                    most["m"] = min(most["m"], width)
                elif not _can_span_panels(product, self._kernel):
                    most["n"] = width * blocks
        widths = [min(n, most["n"])]
        if most["n"] == n > mma_limits.MAX_N:
            share = math.ceil(n / math.ceil(n / mma_limits.MAX_N))
            widths += [round_up(share, granule) for granule in _GRANULES[2:]]
        k_edges.update(range(0, k, most["k"]))
        depths = tuple(end - start for start, end in itertools.pairwise(sorted(k_edges)))
        if tapered_n:
            fit = Fit(_cut(m, most["m"]), tapered_n, depths)
            return [fit] if self._is_legal(fit, arranged) else []
        fits = (Fit(_cut(m, most["m"]), _cut(n, width), depths) for width in widths)
        widest = itertools.islice((fit for fit in fits if self._is_legal(fit, arranged)), 1)
        narrower = (
            Fit(_cut(m, most["m"]), _cut(n, width), depths)
            for width in self._narrower
            if width < widths[0] and self._cuts_between_tiles(width // blocks, arranged[RHS])
        )
        return [*widest, *(fit for fit in narrower if self._is_legal(fit, arranged))]

    def _cuts_between_tiles(self, columns: int, rhs: Arrangement) -> bool:
        return self._product.is_k_major(RHS) or columns % rhs.width(self._buffers[RHS]) == 0

    def _is_legal(self, fit: Fit, arranged: dict[int, Arrangement]) -> bool:
        product = self._product
        steps = self._pieces(fit, arranged)
        if swizzles.must_match(product) and any(used[LHS] != used[RHS] for *_, used in steps):
            return False
        if product.is_tcgen05:
            is_sliced = len(fit.m) * len(fit.n) > 1 or self.axes[0].has_column_slices
            if is_sliced and set(fit.m) != {TMEM_LANES}:
                return False
            if product.collective and len(set(fit.n)) > 1:
                return False
        if why := side_limits.obstacle(product, fit):
            self._refusal = why
            return False
        for m, (n, k, used) in itertools.product(set(fit.m), steps):
            piece = _resized(product, *(shape := (m, n, k)))
            limits = mma_limits.m_limit, mma_limits.n_limit, mma_limits.k_limit
            if not all(size in limit(piece).jax for size, limit in zip(shape, limits, strict=True)):
                return False
            if any(swizzles.swizzle_obstacle(piece, i, swizzle) for i, swizzle in used.items()):
                return False
        return True

    def _pieces(
        self, fit: Fit, arranged: dict[int, Arrangement]
    ) -> list[tuple[int, int, dict[int, int]]]:
        """Each distinct N and K of a piece, with the swizzles of its operands."""

        def swizzle_at(number: int, n_start: int, k_start: int) -> int:
            if not (arrangement := arranged[number]).is_tapered:
                return arrangement.swizzle
            is_along_k = self._product.is_k_major(number)
            start, sizes = (k_start, fit.k) if is_along_k else (n_start, fit.n)
            panels = arrangement.panels(self._buffers[number], sum(sizes))
            return next(panel.swizzle for panel in panels if start < panel.end)

        pieces = []
        for (n_start, n), (k_start, k) in itertools.product(starts_of(fit.n), starts_of(fit.k)):
            used = {number: swizzle_at(number, n_start, k_start) for number in arranged}
            if (n, k, used) not in pieces:
                pieces.append((n, k, used))
        return pieces

    def _addition(
        self, earlier: Choice, fit: Fit, arranged: dict[int, Arrangement]
    ) -> Choice | None:
        """This MMA's part of a choice; None if it contradicts `earlier` or itself."""
        product, (m, n, k) = self._product, fit.shape
        # The ISA orders two MMAs on one accumulator only if they have the same shape.
        if self._accumulator and earlier.cuts.get(self._accumulator, fit.cuts) != fit.cuts:
            return None
        is_mixed = product.collective and (n != product.n or len(fit.n) > 1)
        sizes = (m, 0), (n, fit.n[0] * is_mixed), (k, 0), (n // (1 + product.collective), 0)
        paddings: dict[Axis, Padding] = {}
        arrangements: dict[Buffer, Arrangement] = {}
        for axis, (padded, interleave) in zip(self.axes, sizes, strict=True):
            padding = Padding(axis.size, padded, interleave)
            is_barred = (padding.changes and axis.blocker) or (interleave and axis.in_order_because)
            if paddings.setdefault(axis, earlier.paddings.get(axis, padding)) != padding or (
                is_barred and axis is not self._ignoring
            ):
                return None
        for number, arrangement in arranged.items():
            buffer = self._buffers[number]
            chosen = earlier.arrangements.get(buffer, arrangement)
            if arrangements.setdefault(buffer, chosen) != arrangement:
                return None
        return Choice(paddings, arrangements, (fit,), {self._accumulator: fit.cuts})


class SwizzlesOnly(Options):
    """Keeps the MMA's shape, legal or not, and the place of every operand."""

    def _sizes(self, axis: Axis, earlier: Choice) -> list[int]:
        return [axis.size]

    def _may_fit(self, m: int, n: int, k: int) -> bool:
        return True

    def _arrangements(self, number: int, earlier: Choice) -> list[Arrangement]:
        buffer = self._buffers[number]
        obstacles = {s: _obstacle_in_place(buffer, self._kernel, s) for s in SWIZZLES}
        if all(obstacles.values()):
            self._refusal = self._refusal or obstacles[min(SWIZZLES)]
        return [Arrangement(swizzle, False) for swizzle, why in obstacles.items() if not why]

    def _fits(self, m: int, n: int, k: int, arranged: dict[int, Arrangement]) -> list[Fit]:
        if swizzles.must_match(self._product) and arranged[LHS] != arranged[RHS]:
            self._refusal = "its operands have no usable swizzle in common"
            return []
        return [Fit((m,), (n,), (k,))]


@derived
def _can_taper(buffer: Buffer) -> bool:
    """Whether only copies and dense MMAs use the buffer, by whole rows that lie along K or N."""

    def suits(access: Access) -> bool:
        if access.view.extents[-1].size != buffer.type.shape[-1]:
            return False
        if not (mma := Mma.of(access.op)):
            return copies.is_copy(access)
        product, number = mma.product, access.operand
        can_be_cut = product.is_k_major(number) or (number == RHS and not product.collective)
        return can_be_cut and not product.sparse

    return buffer.is_traced and all(map(suits, buffer.accesses))


@derived
def _suits_accesses(buffer: Buffer, arrangement: Arrangement) -> bool:
    def suits(access: Access) -> bool:
        if access.op.name not in (*TMA_COPIES, SMEM_COPY):
            return _suits(buffer, access.view, arrangement)
        # Threads can copy any part, a panel at a time.
        columns = access.view.extents[-1]
        is_whole = columns.size == buffer.type.shape[-1]
        at_edge = is_whole or tiles.starts_between(columns, arrangement.width(buffer))
        return at_edge or not arrangement.in_panels

    return all(map(suits, buffer.accesses))


def _suits(buffer: Buffer, view: View, arrangement: Arrangement) -> bool:
    return tiles.is_whole_tiles(buffer, view, arrangement.swizzle, may_grow=True)


@derived
def _obstacle_in_place(buffer: Buffer, kernel: Kernel, swizzle: int) -> str | None:
    """Why the buffer cannot take the swizzle with its shape, its copies and its MMAs unchanged."""
    for access in buffer.accesses:
        mma = Mma.of(access.op)
        if mma and (why := swizzles.swizzle_obstacle(mma.product, access.operand, swizzle)):
            return f"{buffer} cannot take the {swizzle}-byte swizzle: {why}"
    if buffer.pinned == [Transforms.for_mma(swizzle, buffer.bits)]:
        return None
    if buffer.pins:
        try:
            require_allocated_here(buffer)
            require_sole_owner(kernel, buffer)
        except Declined as reason:
            return str(reason)
    return (tiles.obstacle if buffer.is_traced else tiles.misplacement)(buffer, swizzle)


def _can_span_panels(product: Product, kernel: Kernel) -> bool:
    """Whether `spanning` has the instruction, and the target too."""
    if kernel.target and kernel.target.mma_family != "wgmma":
        return False
    sums, lhs, rhs = product.accumulator, product.lhs, product.rhs
    is_plain = lhs.element == rhs.element in ("f16", "bf16") and sums.element == "f32"
    return is_plain and product.instruction == "wgmma" and lhs.space == "registers"


def _resized(product: Product, m: int, n: int, k: int) -> Product:
    return product.resized("m", m).resized("n", n).resized("k", k)


def _cut(size: int, most: int) -> tuple[int, ...]:
    return tuple(min(most, size - start) for start in range(0, size, most))

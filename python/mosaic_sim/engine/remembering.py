"""Lets a fused stretch recall its results, in place of computing them again.

Counters, addresses, descriptors and parities take the same few values in every tile. Registers are
never changed in place, so once equal values are one array, its id can stand for them.
"""

from collections.abc import Sequence

from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.decoding import Step
from mosaic_sim.ops.operands import getter
from mosaic_sim.ptx.types import Array

# A miss costs one, and a hit earns one. With none left, a stretch gives up.
_CREDIT = 2048
_MOST_RESULTS = 1 << 15


class Memo:
    """That of one kernel. It starts again when it is full."""

    def __init__(self) -> None:
        self._arrays: dict[bytes, Array] = {}
        # The values keep the arrays alive whose ids are in the keys.
        self._results: dict[tuple[object, ...], tuple[Sequence[Array], object]] = {}

    def remembering(self, compute: Step, sources: list[int], targets: list[int]) -> Step:
        """`compute` sets the registers `targets` from `sources`, and does nothing else."""
        # The threads that do not execute keep what the targets held.
        slots = sorted({*sources, *targets})
        in_full, in_part = getter(sources), getter(slots)
        known, credit = self._results, _CREDIT

        def run(t: Threads) -> None:
            nonlocal credit
            if not credit:
                compute(t)
                return
            registers, mask = t.registers, t.mask
            select = in_full if mask.is_full else in_part
            found = known.get((compute, mask, *map(id, select(registers))))
            if found is None:
                self._unify(registers, sources if mask.is_full else slots)
                key = (compute, mask, *map(id, inputs := select(registers)))
                if (found := known.get(key)) is None:
                    compute(t)
                    self._unify(registers, targets)
                    known[key], credit = ([registers[slot] for slot in targets], inputs), credit - 1
                    return
            credit += credit < _CREDIT
            for slot, values in zip(targets, found[0]):  # noqa: B905
                registers[slot] = values

        return run

    def _unify(self, registers: list[Array], slots: list[int]) -> None:
        if max(len(self._results), len(self._arrays)) > _MOST_RESULTS:
            self._results.clear()
            self._arrays.clear()
        for slot in slots:
            registers[slot] = self._arrays.setdefault(registers[slot].tobytes(), registers[slot])

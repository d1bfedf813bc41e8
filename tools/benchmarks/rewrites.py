"""Sets each rewrite beside a twin that was made legal by hand, and prints a table of counts.

Instructions are PTX instructions in the simulator, counted once for each warp. None of this is time
on a GPU. Exits with 1 if a row misses a target.
"""

import argparse
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from mosaic_opt.results.kernels import Resources
from mosaic_sim.engine.counting import InstructionCounts
from support.counting import count, counting
from support.kernels import twins

# What the longer run executes beyond the shorter one is the main loop alone. A loop of 8 steps
# would compile to other code.
_FEWER_STEPS, _STEPS = 16, 32
_TENSOR_CORE_OPCODES = ("tcgen05.mma", "wgmma.mma_async", "mma.")
_TMEM_TRANSFERS = ("tcgen05.ld", "tcgen05.st")
_COLUMNS = (
    "Rewrite",
    "M, N, K",
    "MMAs",
    "Loop instructions per step",
    "Ratio",
    "TMEM loads and stores per step",
    "Bank conflicts per step",
    "SMEM bytes",
    "TMEM columns",
    "Registers",
    "Spill bytes",
    "Targets",
)


@dataclasses.dataclass(frozen=True)
class Cost:
    mmas: int
    instructions_per_step: float
    tmem_transfers_per_step: float
    conflicts_per_step: float
    resources: Resources

    @property
    def spill_bytes(self) -> int:
        return self.resources.spill_store_bytes + self.resources.spill_load_bytes

    @property
    def memory(self) -> tuple[int, int, int, int]:
        used = self.resources
        return used.smem_bytes, used.tmem_columns, used.registers, self.spill_bytes


@dataclasses.dataclass(frozen=True)
class Comparison:
    rewritten: Cost
    twin: Cost
    max_loop_ratio: float

    @property
    def loop_ratio(self) -> float:
        return self.rewritten.instructions_per_step / self.twin.instructions_per_step

    @property
    def missed_targets(self) -> list[str]:
        is_met = {
            "MMAs": self.rewritten.mmas == self.twin.mmas,
            "loop": self.loop_ratio <= self.max_loop_ratio,
            "TMEM": self.rewritten.tmem_transfers_per_step <= self.twin.tmem_transfers_per_step,
            "conflicts": self.rewritten.conflicts_per_step <= self.twin.conflicts_per_step,
            "spills": self.rewritten.spill_bytes <= self.twin.spill_bytes,
        }
        return [target for target, met in is_met.items() if not met]


def _measure(case_with: Callable[[int], Any], legalize: bool) -> Cost:
    with counting() as runs:
        for steps in (_FEWER_STEPS, _STEPS):
            # The checks run a kernel that reads unwritten padding again, which would count twice.
            remarks = case_with(steps).assert_simulates_right(legalize=legalize, checks=False)
            assert remarks or not legalize, "the kernel needed no rewrite"
    shorter, longer = runs
    in_loop = longer.issued - shorter.issued
    return Cost(
        count(longer.executed, *_TENSOR_CORE_OPCODES),
        (longer.issued.total() - shorter.issued.total()) / (_STEPS - _FEWER_STEPS),
        count(in_loop, *_TMEM_TRANSFERS) / (_STEPS - _FEWER_STEPS),
        (_conflicts(longer) - _conflicts(shorter)) / (_STEPS - _FEWER_STEPS),
        case_with(_STEPS).compile(legalize=legalize).resources,
    )


def _conflicts(counts: InstructionCounts) -> int:
    return sum(work.bank_conflicts for work in counts.by_pc.values())


def compare(name: str) -> Comparison:
    """Raises unless both sides equal NumPy."""
    pair = twins.ALL[name]
    costs = _measure(pair.as_written, legalize=True), _measure(pair.twin, legalize=False)
    return Comparison(*costs, pair.max_loop_ratio)


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _report(name: str) -> list[str]:
    """Prints a row, and returns the targets that it misses."""
    shape = ", ".join(map(str, twins.ALL[name].shape))
    try:
        both = compare(name)
    except Exception as error:
        print(f"{name}: {type(error).__name__}: {error}", file=sys.stderr)
        _print_row(name, shape, *[""] * (len(_COLUMNS) - 3), "failed")
        return ["result"]
    ours, theirs, missed = both.rewritten, both.twin, both.missed_targets
    verdicts = [f"misses {target}" for target in missed]
    _print_row(
        name,
        shape,
        f"{ours.mmas} / {theirs.mmas}",
        f"{ours.instructions_per_step:.0f} / {theirs.instructions_per_step:.0f}",
        f"{both.loop_ratio:.2f}",
        f"{ours.tmem_transfers_per_step:.0f} / {theirs.tmem_transfers_per_step:.0f}",
        f"{ours.conflicts_per_step:.0f} / {theirs.conflicts_per_step:.0f}",
        *(f"{a} / {b}" for a, b in zip(ours.memory, theirs.memory, strict=True)),
        ", ".join(verdicts) or "met",
    )
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows whose names contain one of these")
    words = parser.parse_args().words or [""]
    names = [name for name in twins.ALL if any(word in name for word in words)]
    if not names:
        parser.error(f"no such row; there are: {', '.join(twins.ALL)}")
    print(f"Each cell is rewritten / by hand. MMAs are those of {_STEPS} steps.\n")
    _print_row(*_COLUMNS)
    _print_row(*["---"] * len(_COLUMNS))
    misses = [target for name in names for target in _report(name)]
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()

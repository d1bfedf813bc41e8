"""Counts the PTX instructions that the simulator executes."""

import contextlib

from mosaic_sim import Program


@contextlib.contextmanager
def counting():
    """Gives the counts of each kernel that is simulated meanwhile."""
    runs, run = [], Program.run

    def counted_run(self, *args, **options):
        runs.append(self.count_instructions())
        return run(self, *args, **options)

    Program.run = counted_run
    try:
        yield runs
    finally:
        Program.run = run


def count(counts, *opcodes):
    """Of the instructions whose opcodes begin with one of these."""
    return sum(n for opcode, n in counts.items() if opcode.startswith(opcodes))

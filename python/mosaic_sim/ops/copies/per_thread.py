"""`cp.async`, with which each thread copies a few bytes from global to shared memory."""

import numpy as np

from mosaic_sim.machine import mbarrier, spaces
from mosaic_sim.machine.state import Threads
from mosaic_sim.ops.copies.groups import defer_in_group
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.operands import Reader, address_reader, constant, reader
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.syntax import Immediate, Negated, Operand, Register
from mosaic_sim.ptx.types import Array


def _source_size_reader(operand: Operand, size: int) -> Reader:
    """From `src-size` or `ignore-src`."""
    match operand:
        case Register(bits=1) | Negated():
            ignores = reader(operand, "pred")
            return lambda t: np.where(ignores(t), 0, size)
    return reader(operand, "u32")


def _load_prefixes(t: Threads, addresses: Array, counts: Array, size: int) -> Array:
    """Rows of `size` bytes, of which only the first `counts` come from memory."""
    if counts.min() == size:
        return spaces.load(t, "global", addresses, size)
    data = np.zeros((len(addresses), size), np.uint8)
    rows, columns = np.nonzero(np.arange(size) < counts[:, None])
    if len(rows):
        if excess := (addresses[rows] % size).max():
            raise UndefinedBehavior(
                f"the source must be aligned to {size} bytes, but is {excess} bytes past that"
            )
        data[rows, columns] = spaces.load(t, "global", addresses[rows] + columns, 1).ravel()
    return data


@instruction("cp.async")
def _copy(op: Op) -> Step:
    op.choice("ca", "cg")
    op.match(r"L2::\d+B")
    if (op.space(), op.space()) != ("shared", "global"):
        raise op.unsupported()
    destination, source, width, *rest = op.operands[: -1 if op.flag("L2::cache_hint") else None]
    size = constant(width)
    source_size = _source_size_reader(rest[0] if rest else Immediate(size), size)
    readers = address_reader(destination), address_reader(source), source_size

    def step(t: Threads) -> None:
        targets, sources, counts = (read(t)[t.mask.lanes] for read in readers)
        if (most := counts.max()) > size:
            raise UndefinedBehavior(f"a copy of {size} bytes cannot read {most}")
        defer_in_group(
            t, lambda: spaces.store(t, "shared", targets, _load_prefixes(t, sources, counts, size))
        )

    return step


@instruction("cp.async.mbarrier.arrive")
def _arrive_after_copies(op: Op) -> Step:
    op.choice("b64")
    increments, space = not op.flag("noinc"), op.space()
    address = address_reader(op.operands[0], space)

    def step(t: Threads) -> None:
        addresses = address(t)[t.mask.lanes].tolist()
        found = {a: mbarrier.mbarrier_in(*spaces.locate_shared(t, a, space)) for a in {*addresses}}
        barriers = [found[a] for a in addresses]
        for barrier in barriers:
            barrier.pending += increments

        def arrive() -> None:
            for barrier in barriers:
                barrier.arrive()

        t.defer(arrive)  # Behind every copy that is in flight.

    return step

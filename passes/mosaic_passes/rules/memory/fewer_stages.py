"""Says which pipeline would free enough SMEM, and with how many stages."""

import os
from collections.abc import Iterator, Sequence

from mosaic_passes.hardware.memory_limits import SMEM_ALIGNMENT
from mosaic_passes.ir.ops import round_up
from mosaic_passes.rules.descriptions import Allocation

_FRACTIONS = {2: "half", 4: "a quarter", 8: "an eighth"}


def fewer_stages(allocations: Sequence[Allocation], excess: int) -> str | None:
    """Buffers with equally many stages count as one pipeline, and lose stages together."""
    counts = sorted({each.stages for each in allocations} - {1}, reverse=True)
    pipelines = ([each for each in allocations if each.stages == count] for count in counts)
    ways = [way for buffers in pipelines for way in _ways(buffers, excess)]
    return max(ways)[1] if ways else None


def _ways(buffers: list[Allocation], excess: int) -> Iterator[tuple[float, str]]:
    """With the share of the pipeline that it keeps."""
    had, where = buffers[0].stages, _named(buffers)

    def is_enough(share: float) -> bool:
        return _freed(buffers, share) >= excess

    if kept := next((n for n in range(had - 1, 1, -1) if is_enough(n / had)), None):
        yield kept / had, f"use {kept} stages in place of {had} in {where}"
        return
    # A pipeline of one stage overlaps nothing, and with `delay_release` it cannot run.
    single = "1 stage of the present size, if the pipeline can run with one"
    if divisor := next((d for d in _FRACTIONS if is_enough(2 / had / d)), None):
        stages = f"use 2 stages in place of {had}" if had > 2 else "keep 2 stages"
        way = f"{stages} in {where}, with tiles that make each {_FRACTIONS[divisor]} as large"
        yield 2 / had / divisor, way + f"; or use {single}" * is_enough(1 / had)
    elif is_enough(1 / had):
        yield 1 / had, f"give {where} {single}"


def _freed(buffers: list[Allocation], share: float) -> int:
    """Of buffers that share memory, only the first counts."""
    freed = end = 0
    for each in sorted(buffers, key=lambda each: each.offset or 0):
        if each.offset is None or each.offset >= end:
            before, after = (round_up(round(each.size * s), SMEM_ALIGNMENT) for s in (1, share))
            freed, end = freed + before - after, (each.offset or 0) + each.size
    return freed


def _named(buffers: list[Allocation]) -> str:
    noun = "the buffers" if len(buffers) > 1 else "the buffer"
    files = {each.where.file for each in buffers}
    if len(files) > 1 or not all(each.where.line for each in buffers):
        return f"{noun} of {_listed([each.description for each in buffers])}"
    lines = [str(line) for line in sorted({each.where.line or 0 for each in buffers})]
    file = os.path.basename(files.pop() or "")
    return f"{noun} on line{'s' * (len(lines) > 1)} {_listed(lines)} of {file}"


def _listed(items: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))

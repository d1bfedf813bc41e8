"""Why a mutant may survive, from reading the PTX. One that fits no entry is a new miss."""

import re
from typing import NamedTuple

# The instructions that access memory or order it.
_RELEVANT = re.compile(
    r"(?<![\w.$])(?:mbarrier|bar|barrier|fence|wgmma|cp|tcgen05|stmatrix|ldmatrix|(?:ld|st)\.shared"
    r"|clusterlaunchcontrol\.try_cancel|ret)\b[\w.:]*"
)
_NEIGHBORS = 14


class Reading(NamedTuple):
    # Searched for in the opcodes around the mutant, which itself is in brackets.
    pattern: str
    reason: str


# What may lie between two barriers without an access to shared memory.
_NO_ACCESS = (
    r"(?:(?:fence|tcgen05\.(?:ld|wait|fence|relinquish)|cp\.async\.bulk\.wait|mbarrier\.try_wait)"
    r"\S* )*"
)
_BARRIER = r"(?:bar\.sync|barrier\.cluster\.wait)\S*"
_BULK_WAIT, _BULK_COMMIT = r"cp\.async\.bulk\.wait_group\S*", r"cp\.async\.bulk\.commit_group"

# The first that fits holds.
READINGS = (
    Reading(
        r"\[tcgen05\.fence::after_thread_sync\] mbarrier\.arrive",
        "the warp only starts TMA copies",
    ),
    Reading(r"\[bar\.sync\] ret", "nothing follows"),
    Reading(
        r"\[fence\.mbarrier_init\S* (?!barrier\.cluster)",
        "without a cluster, the barrier after it is enough",
    ),
    Reading(
        rf"{_BARRIER} {_NO_ACCESS}\[bar\.sync|\[bar\.sync\] {_NO_ACCESS}{_BARRIER}",
        "there is a second barrier, with no access to SMEM in between",
    ),
    Reading(
        r"expect_tx\S* \[bar\.sync\] cp\.async\.bulk",
        "a copy's bytes may come before they are expected, as the phase still lacks arrivals",
    ),
    Reading(
        r"\[bar\.sync\] mbarrier\.try_wait|tcgen05\.commit\S* \[bar\.sync",
        "the warps around it work apart, and meet through mbarriers",
    ),
    Reading(rf"{_BULK_COMMIT} \[wgmma\.wait_group", "the last step of the loop has waited for all"),
    Reading(
        rf"mbarrier\.arrive\S* \[{_BULK_COMMIT}",
        "the group is empty, and the wait at the start of a tile covers the stores",
    ),
    Reading(
        rf"\[{_BULK_WAIT} bar\.sync (?:{_BULK_WAIT}|mbarrier\.try_wait|tcgen05\.wait)"
        rf"|{_BULK_WAIT} bar\.sync \[{_BULK_WAIT}"
        # After the first store of a tile.
        rf"|(?:{_BULK_WAIT} bar\.sync {_BULK_WAIT}|tcgen05\.fence\S*)"
        rf"(?: (?!{_BULK_WAIT})\S+)+ \[{_BULK_WAIT}",
        "at the turn of a tile, two waits cover the same store",
    ),
    Reading(
        r"bulk\.tensor\S* \[mbarrier\.try_wait\S* tcgen05\.fence\S* mbarrier\.try_wait",
        "the scheduler's barrier already shows that the accumulator has been stored",
    ),
    Reading(
        r"\[mbarrier\.try_wait\S* bar\.sync (?:tcgen05\.dealloc|barrier\.cluster)",
        "the barrier of the whole block follows",
    ),
    Reading(
        r"try_wait\S* (?:\[bar\.sync\] (?:barrier\S* )*|bar\.sync barrier\S* \[barrier\S* )"
        r"tcgen05\.dealloc",
        "the wait before it is for every warpgroup's last arrival",
    ),
)


def surroundings(ptx, mutant):
    start, _ = mutant.span
    before = _RELEVANT.findall(ptx, 0, start)[-_NEIGHBORS:]
    own, *after = _RELEVANT.findall(ptx, start)[:_NEIGHBORS]
    return " ".join([*before, f"[{own}]", *after])


def reading_of(ptx, mutant):
    text = surroundings(ptx, mutant)
    return next((reading for reading in READINGS if re.search(reading.pattern, text)), None)

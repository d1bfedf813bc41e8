"""How the tensor cores of each architecture sum products of floats. The ISA leaves that open.

docs/exact-mma.md gives the source of each number, and says which have been held against a GPU.
"""

import functools
import string
from typing import NamedTuple

from mosaic_sim.ptx.errors import Unsupported


class Summation(NamedTuple):
    # The bytes of a row of A that one step takes. A sparse A's omitted zeros take none.
    step_bytes: int = 32
    # The bits that a term keeps below the exponent to which a step aligns all terms.
    aligned_bits: int = 25
    # The least such exponent, for each type of result.
    least_f32_exponent: int = -133
    least_f16_exponent: int = -21
    # The fraction bits that an f32 result keeps.
    f32_bits: int = 23
    # How many neighbouring products are summed exactly, to make one term.
    group: int = 1
    # Whether ptxas has no such instruction, and builds it from two on f16 and an addition.
    is_built_from_f16: bool = False


_USUAL = Summation()
_FOUR_BITS = Summation(aligned_bits=35, group=16)
_WARP_MMA = {
    ("mma", 32): _USUAL,
    ("mma", 16): _USUAL,
    ("mma", 8): Summation(is_built_from_f16=True),
    ("wmma", 32): Summation(step_bytes=16),
    ("wmma", 16): _USUAL,
}
_BLACKWELL = {
    **_WARP_MMA,
    ("tcgen05", 32): _USUAL,
    ("tcgen05", 16): _USUAL,
    ("tcgen05", 8): _USUAL,
    ("tcgen05", 4): _FOUR_BITS,
}
# By architecture, and then by the instruction and the bits of room that an element takes.
_SUMMATIONS = {
    "sm_90": {
        **_WARP_MMA,
        ("wgmma", 32): _USUAL,
        ("wgmma", 16): _USUAL,
        ("wgmma", 8): Summation(aligned_bits=13, f32_bits=13),
    },
    "sm_100": _BLACKWELL,
    "sm_103": {**_BLACKWELL, ("tcgen05", 4): _FOUR_BITS._replace(step_bytes=48)},
    **{name: {**_WARP_MMA, ("mma", 8): _USUAL} for name in ("sm_120", "sm_121")},
}


@functools.cache
def summation_of(target: str, instruction: str, bits: int) -> Summation:
    known = _SUMMATIONS.get(target.rstrip(string.ascii_lowercase), {})
    if (instruction, bits) not in known:
        error = Unsupported(
            f"the simulator does not know how {instruction} rounds {bits}-bit floats on {target}"
        )
        error.help = "simulate it without exact_mma"
        raise error
    return known[instruction, bits]

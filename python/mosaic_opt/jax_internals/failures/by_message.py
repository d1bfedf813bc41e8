"""Names the rule behind an exception by its words alone, for which it needs nothing of JAX's."""

from mosaic_opt.jax_internals.failures.failure import Failure, Reading
from mosaic_opt.jax_internals.releases.clues import Words, words

# JAX finds out that these layouts do not fit only when it uses them.
MISFIT_LAYOUT = words(
    "^Tiling .* does not apply to shape",
    "must have a number of elements that is a multiple of",
    "^Arrays with the splat layout can only be stored",
)
NOT_COLLECTIVE = Words("must be collective if collective_axis")
_WORDS = {
    "sparse-mma-m": words("Sparse MMA not supported for M="),
    "mma-shape-mismatch": words(
        "^[MNK] mismatch",
        "Accumulator shape mismatch",
        "same contraction dim",
        "and [LR]HS have incompatible shapes",
        "^Incompatible shapes for matrix multiplication",
    ),
    "mma-operand-swizzle": words("No swizzle is not supported", "^Swizzle 16 is not supported"),
    "mma-collective": (
        NOT_COLLECTIVE,
        *words(
            "^Can't mix collective and non-collective TMEM",
            "^Collective TMEM allocations are only",
            "collective MMA along minormost",
            "^Collective attributes are inconsistent",
        ),
        Words("^Collective arrivals require the minormost", since=(0, 11, 2)),
    ),
    "mma-scales": words("^a_scale and b_scale must both"),
    "async-store-size": words(
        r"^Transfer (of \d+ (bytes|bits) )?is not (a multiple of|divisible by) \d"
    ),
}


def read_message(failure: Failure) -> list[Reading]:
    said = (rule for rule, clues in _WORDS.items() if failure.says(*clues))
    return [] if failure.is_the_users else [Reading(rule=rule) for rule in said]

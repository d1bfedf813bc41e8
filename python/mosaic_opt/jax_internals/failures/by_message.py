"""Names the rule behind an exception by its words alone, for which it needs nothing of JAX's."""

from mosaic_opt.jax_internals.failures.failure import Failure
from mosaic_opt.jax_internals.releases.clues import Words, words
from mosaic_passes import Diagnostic
from mosaic_passes.rules.async_store import transfer_size
from mosaic_passes.rules.mma import (
    collective,
    operand_swizzle,
    scales,
    shape_mismatch,
    sparse_m,
)
from mosaic_passes.rules.rule import Finding

# JAX finds out that these layouts do not fit only when it uses them.
MISFIT_LAYOUT = words(
    "^Tiling .* does not apply to shape",
    "must have a number of elements that is a multiple of",
    "^Arrays with the splat layout can only be stored",
)
_RULES = (
    (sparse_m.RULE, words("Sparse MMA not supported for M=")),
    (
        shape_mismatch.RULE,
        words(
            "^[MNK] mismatch",
            "Accumulator shape mismatch",
            "same contraction dim",
            "and [LR]HS have incompatible shapes",
            "^Incompatible shapes for matrix multiplication",
        ),
    ),
    (
        operand_swizzle.RULE,
        words("No swizzle is not supported", "^Swizzle 16 is not supported"),
    ),
    (
        collective.RULE,
        (
            *words(
                "must be collective if collective_axis",
                "^Can't mix collective and non-collective TMEM",
                "^Collective TMEM allocations are only",
                "collective MMA along minormost",
                "^Collective attributes are inconsistent",
            ),
            Words("^Collective arrivals require the minormost", since=(0, 11, 2)),
        ),
    ),
    (scales.RULE, words("^a_scale and b_scale must both")),
    (
        transfer_size.RULE,
        words(r"^Transfer (of \d+ (bytes|bits) )?is not (a multiple of|divisible by) \d"),
    ),
)


def explain(failure: Failure) -> list[Diagnostic]:
    rules = (rule for rule, clues in _RULES if not failure.is_the_users and failure.says(*clues))
    rule = next(rules, None)
    return [rule.diagnose(Finding(str(failure.error)), failure.where)] if rule else []

"""Reads JAX's exceptions about what one generation of GPUs has and another lacks."""

from mosaic_opt.jax_internals.devices import current_target
from mosaic_opt.jax_internals.failures.failure import Failure, Reading
from mosaic_opt.jax_internals.releases.clues import Words
from mosaic_passes.hardware.targets import Feature
from mosaic_passes.rules.descriptions import FeatureUse


def _words(pattern: str) -> Words:
    return Words(pattern, since=(0, 12, 1))


_FEATURES = {
    _words("^copy_gmem_to_smem with a barrier is only"): (
        Feature.TMA,
        "a TMA copy with a barrier",
    ),
    _words("^im2col copies are only supported on Hopper"): (Feature.TMA, "an im2col copy"),
    _words("^Only the TMA implementation supports"): (Feature.TMA, "a collective TMA copy"),
    _words("_tx is only supported on Hopper"): (Feature.TMA, "a barrier that counts bytes"),
    _words("GPUs only supports input-only pipelines"): (
        Feature.TMA,
        "TMA for a pipeline's out_specs",
    ),
    _words("^Only single-thread arrival is supported"): (
        Feature.COUNTED_ARRIVALS,
        "an arrival of a warp for its warpgroup",
    ),
    _words("^f64 MMA is only supported on Hopper"): (Feature.WIDE_F64_MMA, "mma on f64"),
    _words("only supported on sm_107f"): (Feature.MORE_SCALES, "a new form of scales"),
}
_CP_ASYNC = tuple(
    map(
        _words,
        (
            "^The cp.async implementation",
            "CP_ASYNC",
            "is only supported on pre-Hopper",
            "^emit_pipeline on pre-Hopper GPUs requires",
        ),
    )
)


def read(failure: Failure) -> list[Reading]:
    if failure.is_the_users:
        return []
    needs = (need for clue, need in _FEATURES.items() if failure.says(clue))
    found = [
        Reading(FeatureUse(*need, current_target()), "feature-not-on-target") for need in needs
    ]
    return found + [Reading(rule="cp-async")] * failure.says(*_CP_ASYNC)

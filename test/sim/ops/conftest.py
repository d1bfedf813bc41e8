import numpy as np
import pytest

from mosaic_sim.engine.kernel import Kernel
from mosaic_sim.ptx.types import DTYPES, FLOATS

# By their form, the first that any test has met.
FORMULAS = {}
RNG = np.random.default_rng(0)


def values(type_):
    """Floats are ordinary numbers, since NumPy may choose between two NaNs by their position."""
    dtype = DTYPES[type_]
    if type_ in FLOATS or type_ == "pred":
        return RNG.normal(size=128).clip(0 if type_ == "pred" else None, None).astype(dtype)
    return RNG.integers(0, 0x38, 128 * dtype.itemsize, np.uint8).view(dtype)


@pytest.fixture(autouse=True)
def formulas_can_be_fused(monkeypatch):
    """Holds every formula that a test decodes to what the engine relies on."""
    decoded, met = Kernel.decoded, []

    def noting(self, pc):
        met.extend(each for each in decoded(self, pc).formulas if each.function)
        return decoded(self, pc)

    monkeypatch.setattr(Kernel, "decoded", noting)
    yield
    for formula in {each.form: each for each in met}.values():
        first = FORMULAS.setdefault(formula.form, formula)
        halves = [[values(type_) for _, type_ in formula.sources] for _ in range(2)]
        with np.errstate(all="ignore"):
            apart = [formula.function(*half).tobytes() for half in halves]
            together = first.function(*map(np.concatenate, zip(*halves, strict=True)))
        assert together.tobytes() == b"".join(apart), formula.form

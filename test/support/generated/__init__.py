"""Seeded random kernels: half of them sound, half with one mistake, many at a limit's edge."""

import random

from support.generated.async_store import AsyncStore
from support.generated.mma import Mma
from support.generated.resources import Resources
from support.generated.scaled import Scaled
from support.generated.sparse import Sparse
from support.generated.tcgen05 import Tcgen05
from support.generated.tma import Tma
from support.generated.wgmma import Wgmma

FAMILIES = {
    "tcgen05": Tcgen05,
    "wgmma": Wgmma,
    "mma": Mma,
    "sparse": Sparse,
    "scaled": Scaled,
    "async_store": AsyncStore,
    "tma": Tma,
    "resources": Resources,
}
_WEIGHTS = {"tcgen05": 5, "wgmma": 3, "tma": 3, "resources": 1.5}
_DEFAULT_WEIGHT = 2
_ATTEMPTS_PER_CONFIG = 100


def sample(seed, count, families=tuple(FAMILIES), exclude=()):
    """`count` distinct configs that are not in `exclude`. A longer sample extends a shorter one."""
    rng, seen, configs = random.Random(seed), set(exclude), []
    weights = [_WEIGHTS.get(name, _DEFAULT_WEIGHT) for name in families]
    while len(configs) < count:
        [name], spoil = rng.choices(families, weights), rng.random() < 0.5
        # Drawing the family again after a repeat would favour the families with more configs.
        for _ in range(_ATTEMPTS_PER_CONFIG):
            config = FAMILIES[name].sound(rng)
            config = config.spoiled(rng) if spoil else config
            if config not in seen:
                seen.add(config)
                configs.append(config)
                break
        else:
            if spoil:
                raise ValueError(f"the {name} family has too few kernels for a sample of {count}")
    return configs


def parse(text):
    """The config whose repr is `text`."""
    return eval(text, {family.__name__: family for family in FAMILIES.values()})

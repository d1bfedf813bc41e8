"""JAX's names as text, such as "jax._src.util:_caches", so that a missing one stops no import."""

import pkgutil
from typing import Any

MOSAIC = "jax.experimental.mosaic.gpu"
PALLAS = "jax._src.pallas.mosaic_gpu"
DIALECT_RULES = f"{MOSAIC}.dialect_lowering:_lowerings"
PALLAS_RULES = f"{PALLAS}.lowering:mosaic_lowering_rules"


class MissingName(LookupError):
    def __init__(self, name: str) -> None:
        super().__init__(name.replace(":", "."))


def resolve(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise MissingName(name) from error


def pallas_rules(semantics: str) -> Any:
    return resolve(PALLAS_RULES)[resolve(f"{PALLAS}.core:{semantics}_SEMANTICS")]


def owner_and_key(name: str) -> tuple[Any, str]:
    """The module or the class that holds `name`, and what it is called there."""
    resolve(name)
    module, _, path = name.partition(":")
    outer, _, key = path.rpartition(".")
    return resolve(f"{module}:{outer}"), key

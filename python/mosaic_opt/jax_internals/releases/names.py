"""JAX's names as text, such as "jax._src.util:_caches", so that a missing one stops no import."""

import importlib
import operator
import sys
from typing import Any

MOSAIC = "jax.experimental.mosaic.gpu"
PALLAS = "jax._src.pallas.mosaic_gpu"
DIALECT_RULES = f"{MOSAIC}.dialect_lowering:_lowerings"
PALLAS_RULES = f"{PALLAS}.lowering:mosaic_lowering_rules"


class MissingName(LookupError):
    def __init__(self, name: str) -> None:
        super().__init__(name.replace(":", "."))


def resolve(name: str) -> Any:
    """Faster than `pkgutil.resolve_name`, which counts: each `enable` resolves hundreds."""
    module, _, path = name.partition(":")
    try:
        found = sys.modules.get(module) or importlib.import_module(module)
        return operator.attrgetter(path)(found) if path else found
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

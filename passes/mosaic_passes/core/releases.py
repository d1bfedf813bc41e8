"""The JAX releases that are supported, and the one that is installed."""

import re

import jaxlib.version

TESTED = ("0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.12.0", "0.12.0.1", "0.12.1", "0.12.2")
SUPPORTED = f"{TESTED[0]} to {TESTED[-1]}"

# jax and jaxlib are released together, under one number.
INSTALLED: str = jaxlib.version.__version__


class UnsupportedRelease(RuntimeError):
    """For callers that have to catch it from `import mosaic_opt` itself."""


def numbers_of(version: str) -> tuple[int, ...]:
    """(0, 11, 2) for "0.11.2", also with a suffix. Empty for what is no version."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", version)
    return tuple(map(int, match.groups())) if match else ()


def is_tested(version: str) -> bool:
    """A nightly build is not, and a release that someone has built again is."""
    return version.partition("+")[0] in TESTED


NUMBERS = numbers_of(INSTALLED)

"""The JAX releases that are supported, and the one that is installed."""

import re

import jaxlib.version

SUPPORTED = "0.12.x, 0.11.2 and 0.10.2"
_TESTED = ((0, 12), (0, 11, 2), (0, 10, 2))

# jax and jaxlib are released together, under one number.
INSTALLED: str = jaxlib.version.__version__


class UnsupportedRelease(RuntimeError):
    """For callers that have to catch it from `import mosaic_opt` itself."""


def numbers_of(version: str) -> tuple[int, ...]:
    """(0, 11, 2) for "0.11.2", also with a suffix. Empty for what is no version."""
    match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", version)
    return tuple(map(int, match.groups())) if match else ()


def is_tested(version: str) -> bool:
    numbers = numbers_of(version)
    return any(numbers[: len(tested)] == tested for tested in _TESTED)


NUMBERS = numbers_of(INSTALLED)

"""What happens on an untested release, and on one that lacks a name."""

import contextlib
import functools
import traceback
import types
import warnings
from collections.abc import Iterator

import jax

from mosaic_opt.jax_internals.releases.names import MissingName
from mosaic_opt.results.errors import UnsupportedJaxError, UntestedJaxWarning
from mosaic_passes.core import releases

_JAX_PACKAGES = ("jax", "jaxlib")

# What the user has been told is lost.
_losses: set[str] = set()


def is_tested() -> bool:
    return releases.is_tested(jax.__version__) and releases.is_tested(releases.INSTALLED)


def warn_if_untested() -> None:
    _warn_once(jax.__version__)


@functools.cache
def _warn_once(version: str) -> None:
    if not releases.is_tested(version):
        message = f"mosaic-opt is not tested with JAX {version}; it supports {releases.SUPPORTED}"
        warnings.warn(message, UntestedJaxWarning, stacklevel=1)


def unsupported(fault: str) -> UnsupportedJaxError:
    """`fault` follows the release's name, as in "lacks X"."""
    return UnsupportedJaxError(
        f"JAX {jax.__version__} {fault}, which mosaic-opt needs; "
        f"the supported releases are {releases.SUPPORTED}"
    )


def missing_name(error: BaseException) -> str | None:
    """The name of JAX's that `error` is about, if it came from this package's own use of one."""
    if isinstance(error, MissingName):
        return str(error)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not (frames and frames[-1].f_globals.get("__name__", "").startswith("mosaic_")):
        return None
    if isinstance(error, AttributeError) and _is_jaxs(_name_of(error.obj)):
        return f"{_name_of(error.obj)}.{error.name}"
    if isinstance(error, ImportError) and _is_jaxs(error.name or ""):
        # Only the message says which name `from module import name` has missed.
        wanted = str(error).split("'")[1] if str(error).startswith("cannot import name") else None
        return ".".join(filter(None, [error.name, wanted]))
    return None


def raise_if_name_is_missing(error: BaseException) -> None:
    if name := missing_name(error):
        raise unsupported(f"lacks {name}") from error


@contextlib.contextmanager
def naming_what_is_missing() -> Iterator[None]:
    """For code that the job cannot do without."""
    try:
        yield
    except Exception as error:
        raise_if_name_is_missing(error)
        raise


@contextlib.contextmanager
def optional(loss: str) -> Iterator[None]:
    """For code that only adds something. It ends at a missing name, and `loss` says with what."""
    try:
        yield
    except Exception as error:
        if not (name := missing_name(error)):
            raise
        if loss not in _losses:
            _losses.add(loss)
            message = f"JAX {jax.__version__} lacks {name}, so {loss}"
            warnings.warn(message, UntestedJaxWarning, stacklevel=1)


def _name_of(owner: object) -> str:
    if isinstance(owner, types.ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_jaxs(name: str) -> bool:
    return name.partition(".")[0] in _JAX_PACKAGES

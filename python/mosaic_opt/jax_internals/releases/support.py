"""The warning for an untested release, and the error for one that lacks a hook."""

import contextlib
import functools
import traceback
import types
import warnings
from collections.abc import Iterator

import jax

from mosaic_opt.errors import UnsupportedJaxError, UntestedJaxWarning
from mosaic_passes import releases

_JAX_PACKAGES = ("jax", "jaxlib")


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


def missing(owner: object, key: object) -> UnsupportedJaxError:
    if isinstance(owner, dict):
        return unsupported(f"lacks the lowering rule of {key}")
    return unsupported(f"lacks {_name_of(owner)}.{key}")


def raise_if_name_is_missing(error: BaseException) -> None:
    """Does nothing unless `error` came from this package's own use of a name of JAX's."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not (frames and frames[-1].f_globals.get("__name__", "").startswith("mosaic_")):
        return
    if isinstance(error, AttributeError) and _is_jaxs(_name_of(error.obj)):
        raise missing(error.obj, error.name) from error
    if isinstance(error, ImportError) and _is_jaxs(error.name or ""):
        # Only the message says which name `from module import name` has missed.
        wanted = str(error).split("'")[1] if str(error).startswith("cannot import name") else None
        raise unsupported(f"lacks {'.'.join(filter(None, [error.name, wanted]))}") from error


@contextlib.contextmanager
def naming_what_is_missing() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise_if_name_is_missing(error)
        raise


def _name_of(owner: object) -> str:
    if isinstance(owner, types.ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_jaxs(name: str) -> bool:
    return name.partition(".")[0] in _JAX_PACKAGES

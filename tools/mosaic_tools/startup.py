"""Starts `mosaic-opt` without loading what verifying does not need, which halves its time."""

import atexit
import contextlib
import gc
import importlib
import os
import sys
from types import ModuleType
from typing import Any, NoReturn


class _DeferredNumPy(ModuleType):
    """`importlib.util.LazyLoader` would not do: an `import` statement loads its module."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get("numpy") is self:
            del sys.modules["numpy"]
        return getattr(importlib.import_module("numpy"), name)


def main() -> NoReturn:
    # JAX sets this as it is imported, but jaxlib reads it as it loads.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    gc.disable()  # Nothing that an import makes is garbage.
    _import_bindings()
    from mosaic_tools import opt

    gc.freeze()
    gc.enable()
    _exit_at_once(opt.main())


def _exit_at_once(status: int) -> NoReturn:
    """Unloading MLIR and freeing every object would take a tenth of the run."""
    atexit._run_exitfuncs()
    with contextlib.suppress(OSError):
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(status)
    sys.exit(status)  # Python reports the stream's fault.


def _import_bindings() -> None:
    """They import NumPy, but use it only to build dense attributes."""
    stand_in = sys.modules.setdefault("numpy", _DeferredNumPy("numpy"))
    importlib.import_module("jaxlib.mlir.ir")
    if isinstance(stand_in, _DeferredNumPy) and sys.modules.get("numpy") is stand_in:
        del sys.modules["numpy"]

"""Pickles the user's functions and values for a process that has not run the user's program."""

import contextlib
import functools
import io
import itertools
import marshal
import os
import pickle
import sys
import threading
import types
from typing import Any

import cloudpickle
import jax

from mosaic_opt.jax_internals.releases import support
from mosaic_opt.jax_internals.releases.names import resolve

# cloudpickle has one list of the modules that go by value, for all threads.
_lock = threading.RLock()


class Pickler:
    """Remembers which modules can be imported, so keep it only while `sys.path` stays the same."""

    def __init__(self) -> None:
        self._is_importable = functools.cache(_is_importable)

    def dumps(self, value: object) -> bytes:
        file = io.BytesIO()
        with _lock, contextlib.ExitStack() as undo:
            pickler = _Pickler(file, self._is_importable, undo)
            pickler.dump(value)
            # A class that goes by value arrives without its registration as a pytree.
            nodes = _pytree_nodes()
            pickler.dump([(kind, *nodes[kind]) for kind in pickler.copied if kind in nodes])
        return file.getvalue()


def loads(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value = unpickler.load()
    for kind, flatten, unflatten in unpickler.load():
        if kind not in _pytree_nodes():
            jax.tree_util.register_pytree_node(kind, flatten, unflatten)
    return value


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, is_importable: Any, undo: contextlib.ExitStack) -> None:
        super().__init__(file)
        self._is_importable, self._undo = is_importable, undo
        # The classes that have gone by value.
        self.copied: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, jax.Device):
            return _device, (value.id,)
        if isinstance(value, types.CodeType):
            # cloudpickle drops the name of the file, which a diagnostic needs.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType):
            self._copy_unless_importable(value.__name__)
        elif isinstance(value, type | types.FunctionType):
            self._copy_unless_importable(value.__module__)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.copied.append(value)
        return reduced

    def _copy_unless_importable(self, name: str) -> None:
        if not (self._is_importable(name) or name in cloudpickle.list_registry_pickle_by_value()):
            cloudpickle.register_pickle_by_value(module := sys.modules[name])
            self._undo.callback(cloudpickle.unregister_pickle_by_value, module)


def _is_importable(name: str) -> bool:
    """False for a module that was loaded from a path, as pytest may load a file of tests."""
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None) or ""
    if name == "__main__" or not file.endswith(".py") or getattr(module, "__name__", "") != name:
        return True  # cloudpickle knows best.
    spec = folders = None
    for prefix in itertools.accumulate(name.split("."), "{}.{}".format):
        specs = (finder.find_spec(prefix, folders) for finder in list(sys.meta_path))
        if not (spec := next(filter(None, specs), None)):
            return False
        folders = spec.submodule_search_locations or []
    # Another file of that name may come first.
    origin = spec.origin if spec and spec.has_location else None
    return os.path.realpath(origin or file) == os.path.realpath(file)


def _device(number: int) -> Any:
    """A mesh holds devices. Nothing runs on them, so the CPU's will do."""
    devices = jax.devices("cpu")
    return devices[number % len(devices)]


def _pytree_nodes() -> Any:
    with support.optional("a sweep's arguments cannot be pytrees of the script's own classes"):
        return resolve("jax._src.tree_util:_registry")
    return {}

"""Keeps truths between runs, one JSON object a line, so that runs can share a file."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import inspect
import json
import pathlib

from support import case
from support.differential import truth
from support.kernels import transfers


class TruthCache:
    def __init__(self, path, time_limit):
        self._path, self._time_limit = pathlib.Path(path), time_limit
        lines = self._path.read_text().splitlines() if self._path.exists() else []
        self._entries = {entry.pop("key"): entry for entry in map(json.loads, lines)}

    def get(self, config):
        entry = self._entries.get(_key(config))
        if not entry or (
            entry["truth"]["status"] == truth.UNDECIDED and entry["limit"] < self._time_limit
        ):
            return None
        return truth.Truth(**entry["truth"])

    def put(self, config, found):
        entry = {"limit": self._time_limit, "truth": dataclasses.asdict(found)}
        self._entries[_key(config)] = entry
        with self._path.open("a") as file:
            file.write(json.dumps({"key": _key(config), **entry}) + "\n")


def _key(config):
    return f"{config!r} {_digest(type(config))}"


@functools.cache
def _digest(family):
    """Covers all that a family's truths depend on."""
    ours = [inspect.getmodule(c) for c in family.__mro__ if c.__module__.startswith("support.")]
    sources = map(inspect.getsource, [*ours, case, transfers, truth])
    versions = map(importlib.metadata.version, ("jax", "jaxlib", "nvidia-cuda-nvcc"))
    return hashlib.sha256("\n".join([*sources, *versions]).encode()).hexdigest()[:16]

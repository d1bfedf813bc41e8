"""Keeps JAX's caches from growing with each call of `check` and its kind.

Each call traces under a session of its own, so that nothing it leaves there is ever found again.
"""

import collections
import itertools
import weakref
from typing import Any

from mosaic_opt.jax_internals.releases import support
from mosaic_opt.jax_internals.releases.names import MOSAIC, resolve
from mosaic_opt.jax_internals.session import Session

CALLS_PER_SWEEP = 32

_calls = itertools.count(1)


@support.optional("JAX's caches grow with each kernel that is checked")
def count_call() -> None:
    if next(_calls) % CALLS_PER_SWEEP:
        return
    for cache in list(resolve("jax._src.util:_caches")):
        if hasattr(cache, "evict_weakref") and hasattr(cache, "cache_keys"):
            _drop_stale_entries(cache)
    # It holds the bytecode of every kernel, only to notice a collision of SHA-256.
    resolve(f"{MOSAIC}.core:KNOWN_KERNELS").clear()


def _drop_stale_entries(cache: Any) -> None:
    """JAX drops a function's entries only all at once, so the user's own must be outnumbered."""
    subjects = {}
    stale, own = collections.Counter[int](), collections.Counter[int]()
    for key in cache.cache_keys():
        match key:
            case (weakref.ref() as held, tuple(context), *_) if (subject := held()) is not None:
                subjects[id(subject)] = subject
                is_stale = any(isinstance(part, Session) and part.call for part in context)
                (stale if is_stale else own)[id(subject)] += 1
    for identity, count in stale.items():
        if count > CALLS_PER_SWEEP * own[identity]:
            cache.evict_weakref(subjects[identity])

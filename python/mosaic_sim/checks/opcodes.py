"""What an opcode says of the accesses that it makes."""

import enum
import functools


class Stream(enum.IntEnum):
    WARP = 0
    # Not a stream: what is known of a warp as of a proxy fence.
    FENCED = 1
    TENSOR_CORE = 2
    BULK_STORE = 3
    COPY = 4
    WGMMA = 5
    TMEM_LOAD = 6
    TMEM_STORE = 7
    # Not a stream: a warp's epoch at its last tcgen05.fence::before_thread_sync.
    TENSOR_FENCED = 8
    # Not a stream: a warp's epoch when another of its warpgroup arrived in the name of all.
    REPRESENTED = 9
    # Not a stream: what is known of a warp as of the releasing half of a proxy fence.
    RELEASED = 10
    # Not a stream: a warp's last store into another block, as far as the scopes of the barriers
    # on the way make it visible.
    IN_SCOPE = 11
    # Not a stream: the same, if the barriers that JAX puts between blocks had the cluster's scope.
    IN_JAX_SCOPE = 12


# By the start of the opcode. The first match holds.
_STREAMS = {
    "tcgen05.ld": Stream.TMEM_LOAD,
    "tcgen05.st": Stream.TMEM_STORE,
    "tcgen05.wait::ld": Stream.TMEM_LOAD,
    "tcgen05.wait::st": Stream.TMEM_STORE,
    "tcgen05.alloc": Stream.WARP,
    "tcgen05.dealloc": Stream.WARP,
    "tcgen05": Stream.TENSOR_CORE,
    "wgmma": Stream.WGMMA,
    "cp.async.bulk": Stream.BULK_STORE,
    "cp.reduce": Stream.BULK_STORE,
    "cp.async": Stream.COPY,
}
_SYNCHRONIZING = {"volatile", "relaxed", "acquire", "release", "acq_rel"}


@functools.cache
def stream_of(opcode: str) -> Stream | None:
    """None for an operation that completes on an mbarrier."""
    if "mbarrier::complete_tx" in opcode:
        return None
    return next((s for start, s in _STREAMS.items() if opcode.startswith(start)), Stream.WARP)


@functools.cache
def is_atomic(opcode: str) -> bool:
    name, *modifiers = opcode.split(".")
    is_marked = name in ("ld", "st") and "async" not in modifiers and _SYNCHRONIZING & {*modifiers}
    return name in ("atom", "red") or modifiers[:1] == ["reduce"] or bool(is_marked)


@functools.cache
def has_cluster_scope(opcode: str) -> bool:
    """For an mbarrier instruction. `.shared::cluster` says only where the mbarrier is."""
    return "cluster" in opcode.split(".")


@functools.cache
def is_async_proxy(opcode: str) -> bool:
    return opcode.startswith(("cp.async.bulk", "cp.reduce", "wgmma", "tcgen05.mma", "tcgen05.cp"))

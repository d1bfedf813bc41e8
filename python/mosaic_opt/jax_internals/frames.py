"""Makes deep calls cheaper, by giving their frames one large piece of memory.

CPython keeps frames in chunks of 16 KiB, and frees a chunk as soon as it is empty. A hot loop at
the end of one maps and unmaps the next for each call. JAX's lowering is deep enough to lose a tenth
of its time that way, and more with the frames of the wrappers.
"""

from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
# A chunk is a power of two, so about as many again are left over behind such a frame.
_WORDS = 1 << 16


def with_room(function: Callable[[], _Result]) -> _Result:
    return function()


with_room.__code__ = with_room.__code__.replace(co_stacksize=_WORDS)

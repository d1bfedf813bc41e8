"""The PTX that JAX 0.10's LLVM prints."""

import re

_INLINE_ASM = re.compile(r"// begin inline asm\n.*?// end inline asm", re.DOTALL)
_LOCATION = re.compile(r"^[ \t]*\.loc[ \t].*", re.MULTILINE)


def with_true_locations(ptx: str) -> str:
    """It counts the lines of inline assembly as further lines of the user's source.

    Their directives become empty lines, so that the PTX's own lines keep their numbers.
    """
    return _INLINE_ASM.sub(lambda block: _LOCATION.sub("", block[0]), ptx)

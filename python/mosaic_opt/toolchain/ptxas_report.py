"""Reads what `ptxas --verbose` prints."""

import re
from typing import NamedTuple

from mosaic_opt.results.resources import Advisory

_LINE = re.compile(r"^ptxas .*?\b(info|warning|advisory) *: (?:\((C\d+)\) )?(.*)", re.MULTILINE)
# A report is about one kernel, so its name tells nothing.
_FUNCTION = re.compile(r" (?:in|for) (?:the )?(?:function|entry) '[^']*'")
_LOSS = "Potential Performance Loss: "
_SPILL_WARNING = "Registers are spilled"


class PtxasReport(NamedTuple):
    """Each figure is that of the function with the most."""

    registers: int
    spill_store_bytes: int
    spill_load_bytes: int
    stack_bytes: int
    advisories: tuple[Advisory, ...]

    @classmethod
    def parse(cls, log: str) -> "PtxasReport":
        def most(pattern: str) -> int:
            return max(map(int, re.findall(pattern, log)), default=0)

        advisories = (
            Advisory(code or None, _FUNCTION.sub("", text.removeprefix(_LOSS)).rstrip(". "))
            for level, code, text in _LINE.findall(log)
            if (level != "info" or code or _LOSS in text) and _SPILL_WARNING not in text
        )
        return cls(
            most(r"Used (\d+) registers"),
            most(r"(\d+) bytes spill stores"),
            most(r"(\d+) bytes spill loads"),
            most(r"(\d+) bytes stack frame"),
            tuple(dict.fromkeys(advisories)),
        )

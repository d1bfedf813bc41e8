"""Reads what `ptxas --verbose` prints."""

import re
from typing import Any

from mosaic_opt.results.resources import Advisory, Resources

_LINE = re.compile(r"^ptxas .*?\b(info|warning|advisory) *: (?:\((C\d+)\) )?(.*)", re.MULTILINE)
# A report is about one kernel, so its name tells nothing.
_FUNCTION = re.compile(r" (?:in|for) (?:the )?(?:function|entry) '[^']*'")
_LOSS = "Potential Performance Loss: "
_SPILL_WARNING = "Registers are spilled"


def resources_in(log: str, **others: Any) -> Resources:
    """Each figure is that of the function with the most. `others` are those that ptxas lacks."""

    def most(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    advisories = (
        Advisory(code or None, _FUNCTION.sub("", text.removeprefix(_LOSS)).rstrip(". "))
        for level, code, text in _LINE.findall(log)
        if (level != "info" or code or _LOSS in text) and _SPILL_WARNING not in text
    )
    return Resources(
        registers=most(r"Used (\d+) registers"),
        spill_store_bytes=most(r"(\d+) bytes spill stores"),
        spill_load_bytes=most(r"(\d+) bytes spill loads"),
        stack_bytes=most(r"(\d+) bytes stack frame"),
        advisories=tuple(dict.fromkeys(advisories)),
        **others,
    )

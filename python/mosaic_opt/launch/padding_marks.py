"""Carries each MMA's share of padding through LLVM, from its location to its lines of PTX.

Only a file, a line and a column get that far, and one line of Python may make MMAs of several
shapes. So the share travels as a suffix of the file's name.
"""

import re
from fractions import Fraction

from jaxlib.mlir import ir

from mosaic_opt.launch.run_faults import NO_FILE
from mosaic_passes.core.diagnostics import position_of
from mosaic_passes.ir.ops import walk
from mosaic_passes.ir.padding_share import padding_share

_SUFFIX = re.compile(r"\.padding-(\d+)-of-(\d+)")
_MARKED_FILE = re.compile(rf'\.file\s+(\d+)\s.*{_SUFFIX.pattern}"')
_LOCATION = re.compile(r"\s*\.loc\s+(\d+)")


def mark(module: ir.Operation) -> None:
    """`module` is serialized, and about to go to LLVM."""
    for op in walk(module):
        if share := padding_share(op.location):
            where = position_of(op.location)
            name = f"{where.file or NO_FILE}.padding-{share.numerator}-of-{share.denominator}"
            op.location = ir.Location.file(name, where.line or 1, where.offset, module.context)


def shares_by_line(ptx: str) -> dict[int, Fraction]:
    """For the lines of `ptx` that come from a padded MMA, counted from 1."""
    by_file = {file: Fraction(int(a), int(b)) for file, a, b in _MARKED_FILE.findall(ptx)}
    shares, share = {}, None
    for number, line in enumerate(ptx.split("\n") if by_file else (), 1):
        if location := _LOCATION.match(line):
            share = by_file.get(location[1])
        elif share:
            shares[number] = share
    return shares


def unmarked(ptx: str) -> str:
    return _SUFFIX.sub("", ptx)

"""Two edits of MLIR bytecode, which together show a module that the verifier rejects.

They hold from version 5 of the format, which is described at
https://mlir.llvm.org/docs/BytecodeFormat/.
"""

import io
import itertools
from collections.abc import Callable

_MAGIC_BYTES = 4
_DIALECT_SECTION, _IR_SECTION, _PROPERTIES_SECTION = 1, 4, 8
_IS_ALIGNED = 0x80
_HAS_REGIONS = 0x10
_HAS_VERSION = 0x01


def inside_an_invalid_op(data: bytes) -> bytes:
    """Nests the module in a twin with two regions, which the verifier prints as it rejects it."""

    def nested(block: bytes) -> bytes:
        stream = io.BytesIO(block)
        _read_number(stream)  # How many ops the block has.
        name, _mask, location = _read_number(stream), stream.read(1), _read_number(stream)
        one_op, two_regions, blocks, values = 1 << 1, 2 << 1, 1, 0
        twin = _numbers(one_op, name) + bytes([_HAS_REGIONS]) + _numbers(location, two_regions)
        return twin + _numbers(blocks, values) + block + _numbers(0)

    return _edited(data, _IR_SECTION, nested)


def with_unknown_ops(data: bytes) -> bytes:
    """Moves all ops to a dialect that does not exist, and so has no verifier."""

    def renamed(section: bytes) -> bytes:
        stream = io.BytesIO(section)
        count, start = _read_number(stream), stream.tell()
        for _ in range(count):
            if _read_number(stream) & _HAS_VERSION:
                stream.read(1)  # The header of a nested section.
                stream.read(_read_number(stream))
        dialects, names = section[start : stream.tell()], list[int]()
        total = _read_number(stream)
        while len(names) < total:
            _dialect, size = _read_number(stream), _read_number(stream)
            names += [_read_number(stream) for _ in range(size)]
        # Any name will do for the new dialect, so it takes that of the first op.
        added = names[0] & ~_HAS_VERSION
        return _numbers(count + 1) + dialects + _numbers(added, total, count, total, *names)

    def replaced(section: bytes) -> bytes:
        """The properties of an unknown op are one attribute, and the first will do."""
        count = _read_number(io.BytesIO(section))
        return _numbers(count) + _numbers(1, 0) * count

    return _edited(_edited(data, _DIALECT_SECTION, renamed), _PROPERTIES_SECTION, replaced)


def _edited(data: bytes, wanted: int, edit: Callable[[bytes], bytes]) -> bytes:
    stream = io.BytesIO(data)
    stream.seek(_MAGIC_BYTES)
    _read_number(stream)  # The version. The producer's name follows it.
    stream.seek(data.index(b"\0", stream.tell()) + 1)
    result = bytearray(data[: stream.tell()])
    while header := stream.read(1):
        length = _read_number(stream)
        alignment = _read_number(stream) if header[0] & _IS_ALIGNED else 1
        stream.read(-stream.tell() % alignment)
        section = stream.read(length)
        if header[0] & ~_IS_ALIGNED == wanted:
            section = edit(section)
        result += header + _numbers(len(section))
        if header[0] & _IS_ALIGNED:
            result += _numbers(alignment)
        result += b"\xcb" * (-len(result) % alignment) + section
    return bytes(result)


def _read_number(stream: io.BytesIO) -> int:
    """The first byte's trailing zeros count the bytes that follow."""
    first = stream.read(1)
    more = (first[0] & -first[0]).bit_length() - 1
    return int.from_bytes(first + stream.read(more), "little") >> more + 1


def _numbers(*numbers: int) -> bytes:
    def encoded(number: int) -> bytes:
        size = next(size for size in itertools.count(1) if number < 1 << 7 * size)
        return ((number << 1 | 1) << size - 1).to_bytes(size, "little")

    return b"".join(map(encoded, numbers))

"""Runs the straight-line LLVM IR that prepares a kernel's launch.

This is the code that JAX would compile for the host, so the kernel's parameters and TMA descriptors
are the real ones, in the order that only the native pipeline knows.
"""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mosaic_passes.ir.ops import round_up
from mosaic_sim import Unsupported

# Neither the C wrapper, nor the function that loads the kernel's binary.
_FUNCTION = re.compile(
    r'^define [^@]*@(?!"?_mlir_ciface)(?![^\n(]*_init"?\()[^\n]*?\((.*)\)[^\n]*\{\n([\s\S]*?)^\}',
    re.M,
)
_STATEMENT = re.compile(
    r"\s*(?:(%\S+) = )?(\w+) (?:(?:inbounds|nuw|nusw|nsw|exact|nneg|disjoint) )*(.*?)(?:, !.*)?"
)
_POINTER_BYTES = 8
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "ashr": operator.rshift,
}
# Equal for signed and unsigned operands, as long as neither is negative.
_DIVISIONS: dict[str, Callable[[int, int], int]] = {
    "sdiv": operator.floordiv,
    "udiv": operator.floordiv,
    "srem": operator.mod,
    "urem": operator.mod,
    "lshr": operator.rshift,
}
_CASTS = ("ptrtoint", "inttoptr", "bitcast", "trunc", "sext", "zext")


class HostMemory:
    def __init__(self) -> None:
        self._bytes = bytearray(_POINTER_BYTES)  # No allocation is at the null address.

    def allocate(self, size: int, alignment: int = _POINTER_BYTES) -> int:
        address = round_up(len(self._bytes), alignment)
        self._bytes += bytes(address + size - len(self._bytes))
        return address

    def read(self, address: int, size: int) -> bytes:
        return bytes(self._bytes[self._span(address, size)])

    def write(self, address: int, data: bytes) -> None:
        self._bytes[self._span(address, len(data))] = data

    def integers(self, address: int, count: int, bits: int) -> list[int]:
        size = bits // 8
        items = (self.read(address + i * size, size) for i in range(count))
        return [int.from_bytes(item, "little", signed=True) for item in items]

    def _span(self, address: int, size: int) -> slice:
        if not _POINTER_BYTES <= address <= len(self._bytes) - size:
            raise Unsupported("the kernel's host code accesses memory that is not its own")
        return slice(address, address + size)


class _Type(NamedTuple):
    size: int
    alignment: int
    # Of a struct or an array: each member's offset and type.
    members: tuple[tuple[int, "_Type"], ...] = ()


def run_host_function(
    text: str,
    buffers: int,
    memory: HostMemory,
    externals: Mapping[str, Callable[..., None]],
) -> None:
    """Runs the function that `text` defines. Its calls go to `externals`, with integers.

    `buffers` is its last argument. The others are handles, which it only passes on.
    """
    function = _FUNCTION.search(text)
    if not function:
        raise Unsupported("JAX's native pipeline printed no host code")
    names = [parameter.split()[-1] for parameter in _split(function[1])]
    frame = _Frame(dict.fromkeys(names, 0) | {names[-1]: buffers}, memory, externals)
    for line in function[2].splitlines():
        statement = _STATEMENT.fullmatch(line)
        if not statement:
            raise _unsupported(line)
        frame.values[statement[1]] = frame.execute(statement[2], statement[3])


@dataclasses.dataclass
class _Frame:
    """A value is a signed integer, the bytes of an aggregate, or its members by their path."""

    values: dict[str, Any]
    memory: HostMemory
    externals: Mapping[str, Callable[..., None]]

    def execute(self, opcode: str, text: str) -> Any:
        if opcode == "call":
            return self._call(text)
        parts, value = _split(text), self._value
        match opcode:
            case "alloca":
                count = next((value(part) for part in parts[1:] if part.startswith("i")), 1)
                return self.memory.allocate(_type(parts[0]).size * count, value(parts[-1]))
            case "load":
                type_ = _type(parts[0])
                data = self.memory.read(value(parts[1]), type_.size)
                return data if type_.members else int.from_bytes(data, "little", signed=True)
            case "store" if not isinstance(stored := value(parts[0]), dict):
                if isinstance(stored, int):
                    size = _type(parts[0].rpartition(" ")[0]).size
                    stored = (stored % 256**size).to_bytes(size, "little")
                return self.memory.write(value(parts[1]), stored)
            case "getelementptr":
                return _element_address(_type(parts[0]), *map(value, parts[1:]))
            case "insertvalue":
                return {**value(parts[0]), tuple(parts[2:]): value(parts[1])}
            case "extractvalue" if tuple(parts[1:]) in value(parts[0]):
                return value(parts[0])[tuple(parts[1:])]
            case "ret":
                return None
        if opcode in _CASTS:
            source, _, target = text.partition(" to ")
            kept = 256 ** _type(source.split()[0]).size if opcode == "zext" else 0
            return _wrapped(value(source) % kept if kept else value(source), target)
        function = _ARITHMETIC.get(opcode)
        if opcode in _DIVISIONS and min(map(value, parts)) >= 0:
            function = _DIVISIONS[opcode]
        if not function:
            raise _unsupported(f"{opcode} {text}")
        return _wrapped(function(*map(value, parts)), text.split()[0])

    def _call(self, text: str) -> int:
        """Gives the status for success."""
        call = re.fullmatch(r"(?:void|i32) @(\w+)\((.*)\)", text)
        if not call or call[1] not in self.externals:
            raise _unsupported(f"call {text}")
        self.externals[call[1]](*map(self._value, _split(call[2])))
        return 0

    def _value(self, typed: str) -> Any:
        token = typed.rpartition(" ")[2]
        if token in self.values:
            return self.values[token]
        if token in ("undef", "poison"):
            return {}
        if token == "null":
            return 0
        if not re.fullmatch(r"-?\d+", token):
            raise _unsupported(typed)
        return int(token)


def _element_address(type_: _Type, address: int, first: int, *path: int) -> int:
    address += first * type_.size
    for index in path:
        offset, type_ = type_.members[index]
        address += offset
    return address


@functools.cache
def _type(text: str) -> _Type:
    if text == "ptr" or text.startswith("ptr "):
        return _Type(_POINTER_BYTES, _POINTER_BYTES)
    if integer := re.fullmatch(r"i(\d+)", text):
        size = -(-int(integer[1]) // 8)
        return _Type(size, size)
    if array := re.fullmatch(r"\[(\d+) x (.*)\]", text):
        types = [_type(array[2])] * int(array[1])
    elif text.startswith("{"):
        types = list(map(_type, _split(text[1:-1])))
    else:
        raise _unsupported(text)
    members, end, alignment = [], 0, max((t.alignment for t in types), default=1)
    for member in types:
        members.append((round_up(end, member.alignment), member))
        end = members[-1][0] + member.size
    return _Type(round_up(end, alignment), alignment, tuple(members))


def _split(text: str) -> list[str]:
    """At the commas that are outside all brackets."""
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"[][{}(),]", text):
        depth += (mark[0] in "[{(") - (mark[0] in "]})")
        if mark[0] == "," and depth == 0:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text.strip() else []


def _wrapped(value: int, type_: str) -> int:
    half = 256 ** _type(type_).size // 2
    return (value + half) % (2 * half) - half


def _unsupported(text: str) -> Unsupported:
    return Unsupported(f"the simulator does not model this in a kernel's host code: {text.strip()}")

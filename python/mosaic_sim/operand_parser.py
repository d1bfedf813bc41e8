"""Reads the operands of one instruction."""

import re
from collections.abc import Callable

from mosaic_sim.errors import Unsupported
from mosaic_sim.syntax import Address, Immediate, Negated, Operand, Sink, Symbol, Vector

_TOKEN = re.compile(r"\d+\.\d*(?:[eE][-+]?\d+)?|[\w$%.]+|\S")
_CLOSERS = {"{": "}", "(": ")", "[": "]"}
_MAX_NESTING = 4

Resolver = Callable[[str], Operand]


def parse_operands(text: str, resolve: Resolver) -> tuple[Operand, ...]:
    return _Reader(text, resolve).items("", 0)


def parse_number(token: str) -> Immediate:
    prefix = token[:2].lower()
    try:
        if prefix in ("0f", "0d"):
            return Immediate(int(token[2:], 16), 32 if prefix == "0f" else 64)
        if "." in token:
            return Immediate(float(token))
        digits = token.removesuffix("U")
        return Immediate(int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0))
    except ValueError:
        raise Unsupported(f"cannot read the number {token!r}") from None


class _Reader:
    def __init__(self, text: str, resolve: Resolver) -> None:
        # Reversed, so that the next token is the last. "" marks the end.
        self._tokens = ["", *reversed(_TOKEN.findall(text))]
        self._resolve = resolve

    def items(self, closer: str, depth: int) -> tuple[Operand, ...]:
        items: list[Operand] = []
        while not self._accept(closer):
            if items and not self._accept(","):
                raise self._unexpected()
            item = self._sum(depth)
            items.append(Vector((item, self._sum(depth))) if self._accept("|") else item)
        return tuple(items)

    def _accept(self, token: str) -> bool:
        if self._tokens[-1] != token:
            return False
        self._tokens.pop()
        return True

    def _unexpected(self) -> Unsupported:
        found = self._tokens[-1]
        return Unsupported(f"did not expect {found!r}" if found else "the operands end too soon")

    def _sum(self, depth: int) -> Operand:
        operand = self._term(depth)
        while self._accept("+") or self._tokens[-1] == "-":
            match operand, self._term(depth):
                case Immediate(int(value), None), Immediate(int(offset), None):
                    operand = Immediate(value + offset)
                case Symbol(variable, value), Immediate(int(offset), None):
                    operand = Symbol(variable, value + offset)
                case Address(base, value), Immediate(int(offset), None):
                    operand = Address(base, value + offset)
                case base, Immediate(int(offset), None):
                    operand = Address(base, offset)
                case _:
                    raise Unsupported("only a constant can be added to an operand")
        return operand

    def _term(self, depth: int) -> Operand:
        token = self._tokens[-1]
        if not token or depth > _MAX_NESTING:
            raise self._unexpected()
        self._tokens.pop()
        if token[0].isdigit():
            return parse_number(token)
        if token in _CLOSERS:
            items = self.items(_CLOSERS[token], depth + 1)
            return _address(items) if token == "[" else Vector(items)
        if token == "!":
            return Negated(self._term(depth + 1))
        if token == "-":
            match self._term(depth + 1):
                case Immediate(value, None):
                    return Immediate(-value)
                case Immediate(int(pattern), int(bits)):
                    return Immediate(pattern ^ 1 << bits - 1, bits)
            raise Unsupported("only a constant can be negated")
        return Sink() if token == "_" else self._resolve(token)


def _address(items: tuple[Operand, ...]) -> Address:
    match items:
        case (Address() as address,):
            return address
        case (base,):
            return Address(base)
        case (Address(base, offset), Vector(coordinates)):
            return Address(base, offset, coordinates)
        case (base, Vector(coordinates)):
            return Address(base, 0, coordinates)
    raise Unsupported("cannot read the address")

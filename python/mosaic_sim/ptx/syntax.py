"""A parsed PTX module, with every name resolved."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mosaic_sim.ptx.errors import Site


@dataclasses.dataclass(eq=False)
class Variable:
    name: str
    # A function's own parameters, and the arguments of its calls, are "local".
    space: str
    size: int
    alignment: int
    # From the start of its space. Dynamic shared memory has size 0 and comes last.
    offset: int = 0
    initial: bytes = b""
    # The parts of `initial` that only the machine can fill in.
    pointers: list["Pointer"] = dataclasses.field(default_factory=list)


class Pointer(NamedTuple):
    """Some bytes of an address, at `offset` in a variable's initial value."""

    offset: int
    target: "Symbol | Function"
    is_generic: bool
    first_byte: int
    size: int


@dataclasses.dataclass(eq=False)
class Function:
    name: str
    # What a pointer to it holds.
    address: int
    # Each is a register or the symbol of a variable.
    inputs: tuple["Operand", ...] = ()
    outputs: tuple["Operand", ...] = ()
    # The index of its first instruction; None if it is only declared.
    start: int | None = None
    # Where each thread returns to. None for the kernel, which ends instead.
    return_address: "Register | None" = None

    @property
    def parameters(self) -> list[Variable]:
        return [operand.variable for operand in self.inputs if isinstance(operand, Symbol)]


@dataclasses.dataclass(frozen=True, slots=True)
class Register:
    slot: int
    # 1 for a predicate.
    bits: int


@dataclasses.dataclass(frozen=True, slots=True)
class Immediate:
    value: int | float
    # For 0f and 0d literals: their width. `value` is then the exact bit pattern.
    float_bits: int | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Special:
    """A special register, such as `%tid.x`."""

    name: str


@dataclasses.dataclass(frozen=True, slots=True)
class Symbol:
    """The address of a variable in its own state space."""

    variable: Variable
    offset: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Label:
    target: int


@dataclasses.dataclass(frozen=True, slots=True)
class Sink:
    """`_`, for a result that nobody wants."""


@dataclasses.dataclass(frozen=True, slots=True)
class Negated:
    predicate: "Operand"


@dataclasses.dataclass(frozen=True, slots=True)
class Vector:
    """`{a, b}`, `(a, b)` or `a|b`."""

    items: tuple["Operand", ...]


@dataclasses.dataclass(frozen=True, slots=True)
class Address:
    """`[base + offset]`, or `[base, {coordinates}]` for a tensor."""

    base: "Operand"
    offset: int = 0
    coordinates: tuple["Operand", ...] = ()


Operand = (
    Register | Immediate | Special | Symbol | Label | Function | Sink | Negated | Vector | Address
)


def register_slots(operands: Iterable[Operand]) -> Iterator[int]:
    for operand in operands:
        if isinstance(operand, Register):
            yield operand.slot
        elif isinstance(operand, Vector):
            yield from register_slots(operand.items)
        elif isinstance(operand, Address):
            yield from register_slots((operand.base, *operand.coordinates))
        elif isinstance(operand, Negated):
            yield from register_slots((operand.predicate,))


class Instruction(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: Operand | None
    site: Site
    function: Function
    # One bit for each byte of a load that is used. LLVM widens loads over bytes that are not.
    used_bytes: int = -1

    def registers(self) -> Iterator[int]:
        """The slot of each register that it names, as often as it does."""
        return register_slots((*self.operands, self.guard) if self.guard else self.operands)


@dataclasses.dataclass(eq=False)
class Module:
    """One kernel, with the functions that it calls in the same list of instructions."""

    target: str
    kernel: Function
    instructions: list[Instruction]
    # By slot.
    register_bits: list[int]
    variables: list[Variable]
    functions: list[Function]
    # The local memory that `alloca` hands out. It is empty if the module has none.
    stack: Variable

    def bytes_in(self, space: str) -> int:
        return max((v.offset + v.size for v in self.variables if v.space == space), default=0)

    @functools.cached_property
    def mentions(self) -> collections.Counter[int]:
        """By slot: how often an instruction, or a function's signature, names the register."""
        named = [slot for instruction in self.instructions for slot in instruction.registers()]
        for function in self.functions:
            named += register_slots((*function.inputs, *function.outputs))
        return collections.Counter(named)

    @functools.cached_property
    def branch_targets(self) -> set[int]:
        operands = (operand for each in self.instructions for operand in each.operands)
        items = (i for o in operands for i in (o.items if isinstance(o, Vector) else [o]))
        return {item.target for item in items if isinstance(item, Label)}

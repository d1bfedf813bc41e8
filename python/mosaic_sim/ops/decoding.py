"""Turns an instruction, once, into what it does. `engine.execution` decides who does it, and when.

A decoder takes from its `Op` every modifier that it understands. One that is left over makes the
instruction unsupported, so none is ever ignored by accident.
"""

import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from mosaic_sim.machine.state import Outcome, Threads
from mosaic_sim.ops.operands import Reader, reader, writer
from mosaic_sim.ptx.errors import MISMATCHES, Unsupported
from mosaic_sim.ptx.syntax import Module, Operand
from mosaic_sim.ptx.types import DTYPES, Array

# Does what an instruction does, for the threads of the mask.
Step = Callable[[Threads], Outcome]

# Every schedule that the simulator runs is sequentially consistent, so these change no result.
ORDERING = "weak|relaxed|acquire|release|acq_rel|sc|cta|cluster|gpu|sys"
# PTX's other names for the state spaces.
_ALIASES = {"shared::cta": "shared", "param::entry": "param", "param::func": "local"}
_SPACES = ("global", "shared", "shared::cluster", "local", "param", "const", *_ALIASES)


class Formula(NamedTuple):
    """How one result follows from the same thread's operands, which is all that is done."""

    # Takes arrays of any length. None for a plain copy.
    function: Callable[..., Array] | None
    # Each with its type.
    target: tuple[Operand, str]
    sources: tuple[tuple[Operand, str], ...]
    # Equal for formulas whose functions do the same.
    form: Hashable


class Op:
    """An instruction while it is being decoded."""

    def __init__(self, module: Module, pc: int, name: str) -> None:
        self.module, self.pc = module, pc
        self.instruction = instruction = module.instructions[pc]
        # As registered, such as "tcgen05.ld".
        self.name = name
        self.operands = instruction.operands
        # Those that the decoder has not taken yet.
        self.modifiers = instruction.opcode[len(name) :].split(".")[1:]
        self.converges: int | None = None
        # If any, they say all that the instruction does, and the engine may use them instead.
        self.formulas: list[Formula] = []

    def option(self, *names: str) -> str | None:
        """Takes the first modifier that is one of `names`."""
        found = next((modifier for modifier in self.modifiers if modifier in names), None)
        if found:
            self.modifiers.remove(found)
        return found

    def choice(self, *names: str) -> str:
        """Like `option`, for a modifier that must be there."""
        if found := self.option(*names):
            return found
        raise self.unsupported()

    def flag(self, name: str) -> bool:
        return self.option(name) is not None

    def match(self, pattern: str) -> re.Match[str] | None:
        """Takes the first modifier that matches all of `pattern`."""
        found = next(filter(None, (re.fullmatch(pattern, m) for m in self.modifiers)), None)
        if found:
            self.modifiers.remove(found[0])
        return found

    def type(self) -> str:
        return self.choice(*DTYPES)

    def space(self) -> str:
        """Takes the first state space, under its name in `spaces`."""
        space = self.option(*_SPACES) or "generic"
        return _ALIASES.get(space, space)

    def ignore(self, *patterns: str) -> None:
        """Takes every modifier that matches all of one of `patterns`."""
        is_ignored = re.compile("|".join(patterns)).fullmatch
        self.modifiers = [modifier for modifier in self.modifiers if not is_ignored(modifier)]

    def unsupported(self, why: str = "") -> Unsupported:
        reason = f": {why}" if why else ""
        return Unsupported(f"the simulator does not model {self.instruction.opcode}{reason}")


class Decoded(NamedTuple):
    step: Step
    guard: Reader | None
    # WARP or WARPGROUP, if that many threads must execute it together.
    converges: int | None
    formulas: Sequence[Formula]


Decoder = Callable[[Op], Step]
_FLOAT_TYPE = re.compile(r"\.(f16|bf16|f32|f64)(x2)?(\.|$)")
# By name, and by whether the opcode has a float type.
_DECODERS: dict[str, dict[bool, tuple[Decoder, int | None]]] = {}


def instruction(
    *names: str, converges: int | None = None, floats: bool | None = None
) -> Callable[[Decoder], Decoder]:
    """Registers a decoder. An opcode goes to the longest name that it starts with.

    With `floats`, the decoder gets only the float forms of those opcodes, or only the others.
    """

    def register(decoder: Decoder) -> Decoder:
        for name, form in itertools.product(names, (False, True) if floats is None else (floats,)):
            assert form not in _DECODERS.setdefault(name, {}), f"{name} is registered twice"
            _DECODERS[name][form] = decoder, converges
        return decoder

    return register


def without_effect(*names: str, ignores: Sequence[str] = (), converges: int | None = None) -> None:
    """Registers instructions that affect only timing or ordering, with any of these modifiers."""

    @instruction(*names, converges=converges)
    def decoder(op: Op) -> Step:
        op.ignore(*ignores)
        return nothing


def decode(module: Module, pc: int) -> Decoded:
    instruction = module.instructions[pc]
    name = instruction.opcode
    while name and name not in _DECODERS:
        name = name.rpartition(".")[0]
    op = Op(module, pc, name)
    has_floats = bool(_FLOAT_TYPE.search(instruction.opcode))
    if has_floats not in _DECODERS.get(name, ()):
        raise op.unsupported()
    decoder, op.converges = _DECODERS[name][has_floats]
    try:
        step = decoder(op)
    except MISMATCHES as error:
        raise op.unsupported("its operands are not as expected") from error
    if op.modifiers:
        raise op.unsupported(f".{op.modifiers[0]} is unknown here")
    guard = reader(instruction.guard, "pred") if instruction.guard else None
    return Decoded(step, guard, op.converges, () if guard else op.formulas)


def elementwise(
    op: Op, function: Callable[..., Array], result: str, *sources: str, variant: Hashable = None
) -> Step:
    """`d = function(a, b, ...)`, for operands of these types.

    It sees all 128 threads, of one instruction or of many. `variant` is whatever else than the
    opcode it depends on.
    """
    typed = tuple(zip(op.operands[1:], sources, strict=True))
    return computing(op, function, (op.operands[0], result), typed, variant)


def computing(
    op: Op,
    function: Callable[..., Array],
    target: tuple[Operand, str],
    sources: tuple[tuple[Operand, str], ...],
    variant: Hashable = None,
) -> Step:
    """Like `elementwise`, for any operands. Each comes with its type."""
    form = op.instruction.opcode, len(sources), variant
    op.formulas.append(Formula(function, target, sources, form))
    write, readers = writer(*target), [reader(*source) for source in sources]
    match readers:
        case [a]:
            return lambda t: write(t, function(a(t)))
        case [a, b]:
            return lambda t: write(t, function(a(t), b(t)))
        case [a, b, c]:
            return lambda t: write(t, function(a(t), b(t), c(t)))
    return lambda t: write(t, function(*[read(t) for read in readers]))


def for_each_thread(action: Callable[[Threads, int], None]) -> Step:
    """`action` gets the index of each executing thread in turn."""

    def step(t: Threads) -> None:
        for lane in t.mask.lanes.tolist():
            action(t, lane)

    return step


def nothing(t: Threads) -> None:
    """The step of an instruction that affects only timing or ordering."""

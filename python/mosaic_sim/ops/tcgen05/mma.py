"""`tcgen05.mma`: finds and checks its operands at issue."""

import functools
from typing import NamedTuple

import numpy as np

from mosaic_sim.machine.state import Block, Multiplied, Threads
from mosaic_sim.machine.tensor_memory import LANES, MmaRunning, split_address
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.mma import chains
from mosaic_sim.ops.mma.exact_products import Unit
from mosaic_sim.ops.operands import (
    constant,
    items_of,
    lane_address_reader,
    lane_reader,
    reader,
    recalled,
)
from mosaic_sim.ops.tcgen05 import data_paths
from mosaic_sim.ops.tcgen05.arithmetic import Share, execute
from mosaic_sim.ops.tcgen05.data_paths import DataPath, Source
from mosaic_sim.ops.tcgen05.instruction_descriptor import (
    KINDS,
    SCALE_COUNTS,
    Factor,
    Form,
    Mma,
    decode_descriptor,
)
from mosaic_sim.ops.tcgen05.issue import group_size, running_group_of
from mosaic_sim.ops.tcgen05.shared_operands import SharedOperand, read_operand, shared_operand
from mosaic_sim.ptx.elements import BITS, CHUNK, unpack, unpad
from mosaic_sim.ptx.errors import UndefinedBehavior, Unsupported
from mosaic_sim.ptx.syntax import Address, Vector
from mosaic_sim.ptx.types import Array

_MAX_D_SHIFT = 15


class _Issued(NamedTuple):
    """One thread's operands."""

    thread: int
    mma: Mma
    d: int
    a: int
    b: int
    uses_d: bool


class _Postponed(list[_Issued]):
    """A warpgroup's chain so far."""


@instruction("tcgen05.mma")
def _mma(op: Op) -> Step:
    form = _form(op)
    operands = _Operands(op, form)
    is_continued = operands.are_plain and chains.is_continued(op.module, op.pc)

    read = recalled(op.operands, lambda t: [operands.of(t, i) for i in t.mask.lanes.tolist()])

    def step(t: Threads) -> None:
        device, chain = t.block.device, t.warpgroup.unit(_Postponed)
        for issued in (threads := read(t)):
            mma = issued.mma
            if Multiplied in device.events:
                device.events.emit(Multiplied(mma.m, mma.n, mma.k))
            if chain and not (issued.uses_d and mma == chain[0].mma):
                _start(t, form, operands, chain)
            chain.append(issued)
            # Other accumulators round or saturate after each step.
            can_wait = is_continued and mma.result_type == "f32" and len(threads) == 1
            if not can_wait or device.exact_mma:
                _start(t, form, operands, chain)

    return step


def _start(t: Threads, form: Form, operands: "_Operands", chain: _Postponed) -> None:
    """Starts all of `chain` as one operation, and empties it."""
    (thread, mma, d, _, _, uses_d), (_, _, _, a, b, _) = chain[0], zip(*chain, strict=True)
    chain.clear()
    path, stored = data_paths.data_path(mma, form, d), mma.k // (1 + form.is_sparse)
    disabled = [read(t).item(thread) for read in operands.disabled_lanes]
    shares = [
        Share(
            path.columns(block, d, mma.n // path.folds, "the accumulator"),
            data_paths.matrix_a(block, a[0], mma, path, stored)
            if operands.is_a_in_tmem
            else _in_shared(block, a, mma, mma.a, path.rows, stored),
            _in_shared(block, b, mma, mma.b, mma.n // form.blocks, mma.k),
            data_paths.metadata(block, operands.metadata(t, thread), mma, path)
            if operands.metadata
            else None,
            [
                data_paths.scales(block, read(t, thread), mma, path, factor)
                for read, factor in zip(operands.scales, (mma.a, mma.b), strict=False)
            ],
            _enabled_lanes(disabled, index, path),
        )
        for index, block in enumerate(running_group_of(t.block, form.blocks))
    ]
    d_factor = operands.d_factor if uses_d else None
    is_exact = t.block.device.exact_mma and mma.result_type != "s32"
    exact = Unit(form.target, "tcgen05", mma.bits, mma.result_type) if is_exact else None

    def complete() -> None:
        if events := t.block.cluster.events:
            events.emit(MmaRunning(form.blocks, mma.m, mma.n, *split_address(d)))
        execute(mma, path, shares, d_factor, exact)

    t.defer(complete, can_end_waits=False)


def _form(op: Op) -> Form:
    if op.option("ws", "ashift"):
        raise op.unsupported()
    op.match(r"collector::a::(fill|use|lastuse|discard)")  # Only saves loading A again.
    kind, scale_count = op.choice(*(f"kind::{kind}" for kind in KINDS)).removeprefix("kind::"), 0
    if counts := SCALE_COUNTS.get(kind):
        op.flag("block_scale")
        size = op.option(*filter(None, counts))
        if size not in counts:
            raise op.unsupported("it does not say how many scales it has")
        scale_count = counts[size]
    return Form(kind, group_size(op), op.flag("sp"), scale_count, op.module.target)


class _Operands:
    def __init__(self, op: Op, form: Form) -> None:
        self._form, (d, a, b, *rest) = form, op.operands
        self.is_a_in_tmem = isinstance(a, Address)
        self._d, self._b = lane_address_reader(d), reader(b, "u64")
        self._a = lane_address_reader(a) if self.is_a_in_tmem else lane_reader(a, "u64")
        self.metadata = lane_address_reader(rest.pop(0)) if form.is_sparse else None
        self._descriptor = reader(rest.pop(0), "u32")
        self.scales = [lane_address_reader(rest.pop(0)) for _ in "ab" if form.scale_count]
        words = items_of(rest.pop(0)) if isinstance(rest[0], Vector) else ()
        self.disabled_lanes = [reader(word, "u32") for word in words]
        self._uses_d = reader(rest.pop(0), "pred")
        shift = constant(rest.pop(0)) if rest and form.kind in ("f16", "tf32") else 0
        if rest or len(words) not in (0, 4 * form.blocks):
            raise op.unsupported("its operands are not as expected")
        if not 0 <= shift <= _MAX_D_SHIFT:
            raise UndefinedBehavior(f"scale-input-d must be 0 to {_MAX_D_SHIFT}, but is {shift}")
        self.d_factor = 2.0**-shift
        self.are_plain = not (self.is_a_in_tmem or self.metadata or self.scales or words or shift)

    def of(self, t: Threads, thread: int) -> _Issued:
        return _Issued(
            thread,
            decode_descriptor(self._descriptor(t).item(thread), self._form),
            self._d(t, thread),
            self._a(t, thread),
            self._b(t).item(thread),
            self._uses_d(t).item(thread),
        )


def _enabled_lanes(disabled: list[int], index: int, path: DataPath) -> Array | slice:
    """`disabled` has one bit for each lane of each block, and `index` chooses the block."""
    if not any(disabled):
        return slice(None)
    flags = unpack(np.array(disabled, np.uint32).view(np.uint8), 1).reshape(-1, LANES)
    return flags[index, path.lanes] == 0


def _in_shared(
    block: Block, descriptors: tuple[int, ...], mma: Mma, factor: Factor, rows: int, k: int
) -> Source:
    parts, bits = _checked(descriptors, factor, block.device.module.target), BITS[factor.type]

    def read() -> Array:
        block.device.factor = factor.name
        codes = read_operand(block.shared, parts, rows, k, mma.bits, factor.is_k_major)
        block.device.factor = None
        return codes if bits == mma.bits else unpad(codes, bits)

    return read


@functools.lru_cache(maxsize=1024)
def _checked(descriptors: tuple[int, ...], factor: Factor, target: str) -> list[SharedOperand]:
    parts = [shared_operand(descriptor, target) for descriptor in descriptors]
    for part in parts:
        _check_layout(part, factor)
    return parts


def _check_layout(operand: SharedOperand, factor: Factor) -> None:
    has_wide_atoms, bits = operand.layout.atom > CHUNK, BITS[factor.type]
    if factor.is_k_major:
        if has_wide_atoms:
            raise Unsupported("the simulator does not model a K-major matrix with 32-byte atoms")
    elif bits < 8:
        raise Unsupported(f"the simulator does not model a transposed matrix of {factor.type}")
    elif operand.wraps:
        raise UndefinedBehavior(f"a transposed {factor.name} cannot have an absolute address")
    elif has_wide_atoms != (bits == 32):
        raise UndefinedBehavior(
            f"a transposed {factor.name} of {factor.type} {'cannot' if has_wide_atoms else 'must'} "
            "have the 128-byte swizzle with 32-byte atoms"
        )

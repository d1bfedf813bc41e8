"""`tcgen05.mma`: finds and checks its operands at issue."""

import numpy as np

from mosaic_sim.machine.state import Block, Multiplied, Threads
from mosaic_sim.machine.tensor_memory import LANES, MmaRunning, split_address
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.mma.exact_products import Unit
from mosaic_sim.ops.operands import Reader, address_reader, constant, items_of, reader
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
from mosaic_sim.ops.tcgen05.issue import Completion, asynchronous, group_size
from mosaic_sim.ops.tcgen05.shared_operands import shared_operand
from mosaic_sim.ptx.elements import BITS, CHUNK, unpack, unpad
from mosaic_sim.ptx.errors import UndefinedBehavior, Unsupported
from mosaic_sim.ptx.syntax import Address, Vector
from mosaic_sim.ptx.types import Array

_MAX_D_SHIFT = 15


@instruction("tcgen05.mma")
def _mma(op: Op) -> Step:
    form = _form(op)
    operands = _Operands(op, form)

    def issue(t: Threads, thread: int, blocks: list[Block]) -> Completion:
        def value(read: Reader) -> int:
            return int(read(t)[thread])

        mma = decode_descriptor(value(operands.descriptor), form)
        t.block.device.events.emit(Multiplied(mma.m, mma.n, mma.k))
        d, a, b = value(operands.d), value(operands.a), value(operands.b)
        path, stored = data_paths.data_path(mma, form, d), mma.k // (1 + form.is_sparse)
        disabled = [value(read) for read in operands.disabled_lanes]
        shares = [
            Share(
                path.columns(block, d, mma.n // path.folds, "the accumulator"),
                data_paths.matrix_a(block, a, mma, path, stored)
                if operands.is_a_in_tmem
                else _in_shared(block, a, mma, mma.a, path.rows, stored),
                _in_shared(block, b, mma, mma.b, mma.n // form.blocks, mma.k),
                data_paths.metadata(block, value(operands.metadata), mma, path)
                if operands.metadata
                else None,
                [
                    data_paths.scales(block, value(read), mma, path, factor)
                    for read, factor in zip(operands.scales, (mma.a, mma.b), strict=False)
                ],
                _enabled_lanes(disabled, index, path),
            )
            for index, block in enumerate(blocks)
        ]
        d_factor = operands.d_factor if value(operands.uses_d) else None
        is_exact = t.block.device.exact_mma and mma.result_type != "s32"
        exact = Unit(form.target, "tcgen05", mma.bits, mma.result_type) if is_exact else None

        def complete() -> None:
            if events := t.block.cluster.events:
                events.emit(MmaRunning(form.blocks, mma.m, mma.n, *split_address(d)))
            execute(mma, path, shares, d_factor, exact)

        return complete

    return asynchronous(form.blocks, issue)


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
        d, a, b, *rest = op.operands
        self.is_a_in_tmem = isinstance(a, Address)
        self.d, self.b = address_reader(d), reader(b, "u64")
        self.a = address_reader(a) if self.is_a_in_tmem else reader(a, "u64")
        self.metadata = address_reader(rest.pop(0)) if form.is_sparse else None
        self.descriptor = reader(rest.pop(0), "u32")
        self.scales = [address_reader(rest.pop(0)) for _ in "ab" if form.scale_count]
        words = items_of(rest.pop(0)) if isinstance(rest[0], Vector) else ()
        self.disabled_lanes = [reader(word, "u32") for word in words]
        self.uses_d = reader(rest.pop(0), "pred")
        shift = constant(rest.pop(0)) if rest and form.kind in ("f16", "tf32") else 0
        if rest or len(words) not in (0, 4 * form.blocks):
            raise op.unsupported("its operands are not as expected")
        if not 0 <= shift <= _MAX_D_SHIFT:
            raise UndefinedBehavior(f"scale-input-d must be 0 to {_MAX_D_SHIFT}, but is {shift}")
        self.d_factor = 2.0**-shift


def _enabled_lanes(disabled: list[int], index: int, path: DataPath) -> Array | slice:
    """`disabled` has one bit for each lane of each block, and `index` chooses the block."""
    if not any(disabled):
        return slice(None)
    flags = unpack(np.array(disabled, np.uint32).view(np.uint8), 1).reshape(-1, LANES)
    return flags[index, path.lanes] == 0


def _in_shared(
    block: Block, descriptor: int, mma: Mma, factor: Factor, rows: int, k: int
) -> Source:
    operand = shared_operand(descriptor, block.device.module.target)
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

    def read() -> Array:
        block.device.factor = factor.name
        codes = operand.read(block.shared, rows, k, mma.bits, factor.is_k_major)
        block.device.factor = None
        return codes if bits == mma.bits else unpad(codes, bits)

    return read

"""`tcgen05.cp` and `tcgen05.shift`."""

import numpy as np

from mosaic_sim.machine.state import Block, Threads
from mosaic_sim.machine.tensor_memory import CELL_BYTES, LANES, QUARTER, split_address
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.operands import address_reader, reader
from mosaic_sim.ops.tcgen05.issue import Completion, asynchronous, group_size
from mosaic_sim.ops.tcgen05.shared_operands import read_operand, shared_operand
from mosaic_sim.ptx.elements import CONTAINER_SHIFTS, PADDED_BITS, unpad

_LANE = np.arange(LANES)
# By shape and multicast: the row of the source that each written lane gets.
_SOURCE_ROWS = {
    ("128x256b", None): _LANE,
    ("128x128b", None): _LANE,
    ("64x128b", "warpx2::02_13"): _LANE % 64,
    ("64x128b", "warpx2::01_23"): _LANE // 64 * QUARTER + _LANE % QUARTER,
    ("32x128b", "warpx4"): _LANE % QUARTER,
    ("4x256b", None): np.arange(4),
}
_SHIFTED_COLUMNS = 8


@instruction("tcgen05.cp")
def _copy(op: Op) -> Step:
    """Each block of a pair copies from its own shared memory."""
    shape = op.choice(*(shape for shape, _ in _SOURCE_ROWS))
    source_rows = _SOURCE_ROWS.get((shape, op.option("warpx2::02_13", "warpx2::01_23", "warpx4")))
    if source_rows is None:
        raise op.unsupported("its shape takes another multicast")
    rows, row_bits = map(int, shape.removesuffix("b").split("x"))
    row_bytes = row_bits // 8
    bits = PADDED_BITS[op.choice(*PADDED_BITS)] if op.flag("b8x16") else None
    # As in CuTe's traits, the four rows of 4x256b go to the same lane of each quarter.
    first_lanes = (0,) if len(source_rows) == LANES else tuple(range(QUARTER))
    destination, descriptor = address_reader(op.operands[0]), reader(op.operands[1], "u64")

    def issue(t: Threads, thread: int, blocks: list[Block]) -> Completion:
        source = shared_operand(int(descriptor(t)[thread]), op.module.target)
        address = int(destination(t)[thread])
        lanes = slice(split_address(address)[0], None, LANES // len(source_rows))
        targets = [
            block.tensor.columns_at(address, row_bytes // CELL_BYTES, op.name, first_lanes)
            for block in blocks
        ]

        def complete() -> None:
            for block, columns in zip(blocks, targets, strict=True):
                data = read_operand(block.shared, [source], rows, row_bytes, 8, True)
                if bits:
                    data = unpad(data, bits) << CONTAINER_SHIFTS[bits]
                columns.write(lanes, data[source_rows].view(np.uint32))

        return complete

    return asynchronous(group_size(op), issue)


@instruction("tcgen05.shift")
def _shift(op: Op) -> Step:
    """Each lane of one quarter but the last gets the next lane's cells, as with `shfl.down`."""
    op.choice("down")
    read_address, first_lanes = address_reader(op.operands[0]), tuple(range(0, LANES, QUARTER))

    def issue(t: Threads, thread: int, blocks: list[Block]) -> Completion:
        address = int(read_address(t)[thread])
        lanes = split_address(address)[0] + np.arange(QUARTER - 1)
        targets = [
            b.tensor.columns_at(address, _SHIFTED_COLUMNS, op.name, first_lanes) for b in blocks
        ]

        def complete() -> None:
            for columns in targets:
                columns.write(lanes, columns.read(lanes + 1))

        return complete

    return asynchronous(group_size(op), issue)

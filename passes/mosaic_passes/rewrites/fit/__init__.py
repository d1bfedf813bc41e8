"""Pads and splits an MMA of any shape into legal ones, and chooses the swizzles of its operands.

Padding a dimension pads its whole axis: every value and operand buffer that shares it.

    GMEM --copy--> SMEM operand --MMA--> accumulator --arithmetic--> masked store --> GMEM, SMEM
                   [------------------ all of these grow ------------------]

Along M and N the padding is junk, since no element of a product depends on another row or column.
Along K it is zero in both operands. It is dropped where values leave the registers, and replaced
by a neutral element where they are reduced.
"""

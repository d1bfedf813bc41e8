"""`async_store_smem` needs a cluster of several blocks, and the index of one of them.

JAX compiles the store regardless. The ISA leaves `st.async` and `red.async` undefined in a
cluster of one block. An index past the end of its axis reaches some other block, or none.
"""

import math

from jaxlib.mlir import ir

from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM
from mosaic_passes.ir.indices import constant_index
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import attribute_value
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Finding, Rule

_INDEX_OPERAND = 3


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    cluster, axis = kernel.cluster, attribute_value(op, "cluster_dim")
    if not cluster or axis is None or axis not in range(len(cluster)):
        return None
    if math.prod(cluster) == 1:
        return Finding(
            "async_store_smem is undefined in a cluster of one block",
            help="launch a cluster of 2 or more blocks, or store to the buffer directly",
        )
    index, size = constant_index(op.operands[_INDEX_OPERAND]), cluster[axis]
    if index is None or 0 <= index < size:
        return None
    return Finding(
        f"async_store_smem sends to block {index} of a cluster axis that has {size}",
        help=f"use a cluster_idx from 0 to {size - 1}",
    )


RULE = Rule(
    "async-store-cluster",
    candidates=lambda kernel: kernel.ops(ASYNC_STORE_SMEM),
    check=_check,
    help="send to another block of the cluster",
    note=HARDWARE_LIMIT,
    severity="warning",
    doc=__doc__,
)

"""A kernel's tcgen05 instructions all run on one block, or all on a pair of blocks.

The ISA wants one `cta_group` throughout a kernel. In Pallas that means `collective=True` on every
TMEM buffer and `collective_axis` on every tcgen05 operation, or neither anywhere. The axis is the
last one of the cluster, and has size 2.
"""

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Note
from mosaic_passes.ir.buffers import COPY_DATA, COPY_METADATA, COPY_SCALES, TMEM_ALLOC
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA
from mosaic_passes.ir.ops import attribute_value, position
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Finding, Rule

_COMMIT = "mosaic_gpu.tcgen05_commit_arrive"
# The first of these that a kernel has sets the standard for the others.
_OPS = (TMEM_ALLOC, TCGEN05_MMA, COPY_METADATA, COPY_SCALES, COPY_DATA, _COMMIT)


@derived
def _candidates(kernel: Kernel) -> list[ir.Operation]:
    ops = [op for op in kernel.ops(*_OPS) if "collective" in op.attributes]
    groups = {attribute_value(op, "collective") for op in ops}
    lacks_pair = any(groups) and kernel.cluster and kernel.cluster[0] != 2
    return ops if len(groups) > 1 or lacks_pair else []


def _check_pair(op: ir.Operation, kernel: Kernel) -> Finding | None:
    size = kernel.cluster[0] if kernel.cluster else 2
    if size == 2 or op.name != _COMMIT or not attribute_value(op, "collective"):
        return None
    return Finding(
        f"collective tcgen05 operations need a last cluster axis of size 2, but it has {size}",
        help="make the collective axis the cluster's last, of size 2, as in cluster=(pairs, 2)",
        limit=f"{JAX_LIMIT}; the hardware pairs up the blocks of any cluster of even size",
    )


def _describe(op: ir.Operation) -> str:
    name = "the TMEM allocation" if op.name == TMEM_ALLOC else op.name.removeprefix("mosaic_gpu.")
    return f"{name} is {'' if attribute_value(op, 'collective') else 'not '}collective"


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    first = _candidates(kernel)[0]
    if attribute_value(op, "collective") == attribute_value(first, "collective"):
        return _check_pair(op, kernel)
    return Finding(
        f"a kernel needs one cta_group, but {_describe(op)} and {_describe(first)}",
        notes=(Note(_describe(first), *position(first)),) * (first.name != TMEM_ALLOC),
    )


RULE = Rule(
    "mma-collective",
    candidates=_candidates,
    check=_check,
    help=(
        "give every TMEM buffer collective=True and every tcgen05 operation the cluster's last "
        "axis, of size 2, as its collective_axis; or drop both everywhere"
    ),
    note=HARDWARE_LIMIT,
    once_per_kernel=True,
    doc=__doc__,
    follows=("op-not-on-target",),
)

"""The `mosaic-mend-iotas` pass: an iota gives each element its own index, in any layout.

Inference has yet to choose the layouts. So the iotas get a mark, which the lowering follows.
"""

from jaxlib.mlir import ir

from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.vectors import IOTA
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rules.values.iota_layout import RULE


def _mark(_: ir.Operation, kernel: Kernel) -> Outcome:
    for op in kernel.ops(IOTA):  # All of them, so that CSE merges the same ones as before.
        emit.keep_index(op.result)
    return Outcome("made the kernel's iotas number their elements by their layouts")


REWRITE = Rewrite("mosaic-mend-iotas", RULE, _mark)

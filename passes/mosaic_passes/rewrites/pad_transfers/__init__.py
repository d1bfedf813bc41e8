"""The `mosaic-pad-transfers` pass: sends a value that JAX's `async_store_smem` cannot.

The value first goes to staging memory in the sender's block. JAX can store any layout there,
and afterwards any thread can fetch any element, so neither strategy depends on the layout.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.rewrites.allocator import Allocator
from mosaic_passes.rewrites.pad_transfers.exact import ExactTransfer
from mosaic_passes.rewrites.pad_transfers.padded import PaddedTransfer, can_pad
from mosaic_passes.rewrites.pad_transfers.small_values import help_small_values
from mosaic_passes.rewrites.pad_transfers.transfer import Transfer
from mosaic_passes.rewrites.rewrite import Outcome, Rewrite
from mosaic_passes.rules import async_store_size
from mosaic_passes.state import PassState


def _pad_or_store_exactly(op: ir.Operation, kernel: Kernel, state: PassState) -> Outcome:
    transfer = Transfer(op, kernel)
    allocator = Allocator(kernel)
    strategy = PaddedTransfer if can_pad(transfer, allocator) else ExactTransfer
    plan = strategy(transfer, allocator, state)
    allocator.require_fit()

    cost = allocator.commit()
    with ir.InsertionPoint(op):
        description = plan.apply() + transfer.caveat
    op.erase()
    kernel.refresh()
    if helped := help_small_values(kernel, state):
        description += f"; {helped} load(s) and store(s) of small values are now unoptimized"
    return Outcome(description, cost)


REWRITE = Rewrite("mosaic-pad-transfers", async_store_size.RULE, _pad_or_store_exactly)

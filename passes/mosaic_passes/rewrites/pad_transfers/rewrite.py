"""The `mosaic-pad-transfers` pass: sends a value that JAX's `async_store_smem` cannot.

The value first goes to staging memory in the sender's block. JAX can store any layout there,
and afterwards any thread can fetch any element, so neither strategy depends on the layout.
"""

from jaxlib.mlir import ir

from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.batches import plan_and_allocate
from mosaic_passes.rewrites.common.remote_stores import Transfer
from mosaic_passes.rewrites.common.rewrite import Outcome, Rewrite
from mosaic_passes.rewrites.pad_transfers.exact import ExactTransfer
from mosaic_passes.rewrites.pad_transfers.padded import PaddedTransfer, can_pad
from mosaic_passes.rewrites.pad_transfers.small_values import help_small_values
from mosaic_passes.rules.async_store import atomic_type, transfer_size

_RULES = transfer_size.RULE, atomic_type.RULE


def _plan(
    op: ir.Operation, allocator: Allocator
) -> tuple[Transfer, PaddedTransfer | ExactTransfer]:
    transfer = Transfer(op, allocator.kernel)
    strategy = PaddedTransfer if can_pad(transfer, allocator) else ExactTransfer
    return transfer, strategy(transfer, allocator)


def _pad_or_store_exactly(op: ir.Operation, kernel: Kernel) -> Outcome:
    """Takes the kernel's later faulty transfers too, so that it is analyzed only once."""
    ops = kernel.ops(op.name)
    later = ops[ops.index(op) + 1 :]
    faulty = [op, *(each for each in later if any(rule.check(each, kernel) for rule in _RULES))]
    plans = plan_and_allocate(faulty, kernel, _plan)
    outcomes = []
    for (transfer, plan), cost in plans:
        with ir.InsertionPoint(transfer.op), transfer.op.location:
            outcomes.append((position(transfer.op), Outcome(plan.apply() + transfer.caveat, cost)))
    for (transfer, _), _ in plans:
        transfer.op.erase()
    kernel.refresh()
    (_, first), *others = outcomes
    description = first.description
    if helped := help_small_values(kernel):
        description += f"; {helped} load(s) and store(s) of small values are now unoptimized"
    return Outcome(description, first.cost, tuple(others))


REWRITES = tuple(
    Rewrite("mosaic-pad-transfers", rule, _pad_or_store_exactly, erases_others=True)
    for rule in _RULES
)

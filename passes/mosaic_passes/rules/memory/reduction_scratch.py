"""Warpgroups must not share the scratch memory of a reduction across warps.

Warps exchange their partial results in SMEM when a value is reduced along its rows, or to a scalar.
JAX gives all warpgroups of a block the same bytes for that, so two that reduce at once spoil each
other's result. It compiles such a kernel without complaint. If barriers keep the warpgroups'
reductions apart, turn this rule off.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis import reductions
from mosaic_passes.analysis.caching import derived
from mosaic_passes.analysis.kernel import Kernel
from mosaic_passes.analysis.ops import attribute_value
from mosaic_passes.analysis.sampling import warpgroups_running
from mosaic_passes.rules.memory.limits import MMA_RULES
from mosaic_passes.rules.rule import JAX, Finding, Rule


@derived
def clashing(kernel: Kernel) -> dict[ir.Operation, list[int]]:
    """The reductions whose scratch several warpgroups use, each with those that run it."""
    if (kernel.warpgroups or 1) == 1:
        return {}
    by_offset: dict[int | None, dict[ir.Operation, list[int]]] = {}
    for op in kernel.ops(reductions.TO_SCALAR, reductions.ALONG_AXIS):
        if "offset" in op.attributes and reductions.uses_scratch(op, kernel):
            users = by_offset.setdefault(attribute_value(op, "offset"), {})
            users[op] = warpgroups_running(kernel, op)
    return {
        op: warpgroups
        for users in by_offset.values()
        if len(set().union(*users.values())) > 1
        for op, warpgroups in users.items()
        if warpgroups
    }


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if op not in (ops := clashing(kernel)):
        return None
    warpgroups = " and ".join(map(str, sorted(set().union(*ops.values()))))
    return Finding(f"warpgroups {warpgroups} reduce across their warps in the same scratch memory")


RULE = Rule(
    "reduction-scratch",
    candidates=lambda kernel: list(clashing(kernel)),
    check=_check,
    help="reduce in one warpgroup only, or along the last dimension",
    note=f"this is a fault of {JAX}",
    fix="give each its own",
    once_per_kernel=True,
    doc=__doc__,
    follows=MMA_RULES,
)

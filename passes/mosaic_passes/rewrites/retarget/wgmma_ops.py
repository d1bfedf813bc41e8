"""The instructions that go with a `wgmma`: its fences, commits and waits."""

import re
from typing import Literal, NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.hardware.product import ACCUMULATOR, LHS, RHS
from mosaic_passes.ir.buffers import CUSTOM_PRIMITIVE
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import WGMMA, Mma
from mosaic_passes.ir.ops import INLINE_PTX, enclosing, integer_attribute, ptx_of
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rules.mma.op_not_on_target import family_of

Kind = Literal["fence", "commit", "wait"]

_IN_PTX = re.compile(r"\s*wgmma\.(fence|commit|wait)(?:_group)?\.sync\.aligned\s*(\d*);\s*")
_IN_NVVM = re.compile(r"nvvm\.wgmma\.(fence|commit|wait)\..*()")


class Sync(NamedTuple):
    op: ir.Operation
    kind: Kind
    # For a wait: how many of the latest groups may still be running after it.
    running: int = 0


def syncs_of(kernel: Kernel) -> list[Sync]:
    """Declines if the kernel has `wgmma` instructions that are neither these nor dialect ops."""
    names = [name for name in kernel.op_names if name.startswith("nvvm.wgmma")]
    found = []
    for op in (op for op in kernel.ops(*names, INLINE_PTX) if family_of(op) == "wgmma"):
        is_ptx = op.name == INLINE_PTX
        match = _IN_PTX.fullmatch(ptx_of(op)) if is_ptx else _IN_NVVM.fullmatch(op.name)
        if not match or enclosing(op, CUSTOM_PRIMITIVE):
            raise Declined("its wgmma instructions come from inline_mgpu or from Lane semantics")
        running = integer_attribute(op, "group") if "group" in op.attributes else int(match[2] or 0)
        found.append(Sync(op, match[1], running))  # type: ignore[arg-type]
    return found


def empty_commits(syncs: list[Sync]) -> list[ir.Operation]:
    """Those that may end a group which has no `wgmma`."""
    commits = {sync.op for sync in syncs if sync.kind == "commit"}
    found = []
    for block in dict.fromkeys(sync.op.block for sync in syncs):
        has_mma = False
        for op in (each.operation for each in block):
            found += [op] * (op in commits and not has_mma)
            has_mma = op.name == WGMMA or (has_mma and not op.regions and op not in commits)
    return found


def copy_marks(old: ir.Operation, new: ir.Operation) -> None:
    """Such as that of unsigned operands."""
    for name in old.attributes:
        if name.startswith("mosaic_opt."):
            new.attributes[name] = old.attributes[name]


def wgmmas_of(kernel: Kernel) -> list[Mma]:
    """Declines if one of them has no meaning."""
    mmas = list(map(Mma, kernel.ops(WGMMA)))
    for mma in mmas:
        if not Mma.of(mma.op):
            raise Declined("an operand of a wgmma is no matrix")
        (m, n), (rows, k), (depth, columns) = (
            mma.operand(number).type.shape for number in (ACCUMULATOR, LHS, RHS)
        )
        if (m, n, k) != (rows, columns, depth):
            raise Declined("the shapes of a wgmma's operands do not match")
    return mmas

"""Waits on a barrier, and widens the kernel's own waits to the cluster's scope.

JAX waits at the block's scope. That is enough for bytes that complete a transaction, but does not
acquire what another block has stored plainly and then released.
"""

import re

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, builtin, llvm

from mosaic_passes.analysis.signals import WAITS, group_of
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import string_attribute
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.addressing import smem_pointer

_TEST = "nvvm.mbarrier.test.wait"
# From 0.12.2 on, JAX waits in inline assembly.
_ASSEMBLY = "llvm.inline_asm"
_NARROW_WAIT = re.compile(
    r"(mbarrier\.(?:try|test)_wait(?:\.parity)?)(?:\.acquire\.cta)?(?=\.shared)"
)
_WAIT_PTX = """{{
.reg .pred done;
WAIT:
mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64 done, [$0], $1;
@!done bra WAIT;
}}"""
_TEST_PTX = "mbarrier.test_wait.parity.acquire.cluster.shared::cta.b64 $0, [$1], $2;"


def wait(barrier: ir.Value, parity: ir.Value, scope: str = "cta") -> None:
    """`barrier` is a pointer."""
    emit.ptx(_WAIT_PTX.format(scope=scope), llvm.ptrtoint(emit.integer(32), barrier), parity)


def widen_waits(kernel: Kernel, barrier: ir.Value) -> None:
    """A wait whose barrier cannot be told is widened too, which does no harm."""
    group, waits = group_of(barrier), _waits_by_group(kernel)
    for key in list(waits) if group is None else (group, None):
        for op in waits.pop(key, ()):
            _widen(op)


@derived
def _waits_by_group(kernel: Kernel) -> dict[int | None, list[ir.Operation]]:
    found: dict[int | None, list[ir.Operation]] = {}
    for op in kernel.ops(*WAITS, _TEST):
        found.setdefault(group_of(op.operands[0]), []).append(op)
    for op in kernel.ops(_ASSEMBLY):
        if _NARROW_WAIT.search(string_attribute(op, "asm_string")):
            found.setdefault(group_of(op.operands[0]) if op.operands else None, []).append(op)
    return found


def _widen(op: ir.Operation) -> None:
    if op.name == _ASSEMBLY:
        widened = _NARROW_WAIT.sub(r"\1.acquire.cluster", string_attribute(op, "asm_string"))
        op.attributes["asm_string"] = ir.StringAttr.get(widened)
        return
    barrier, parity = op.operands[0], op.operands[1]
    with ir.InsertionPoint(op), op.location:
        if isinstance(barrier.type, ir.MemRefType):
            barrier = builtin.unrealized_conversion_cast([smem_pointer()], [barrier])
        if parity.type.width == 1:
            parity = arith.extui(emit.integer(32), parity)
        if op.name == _TEST:
            operands = [llvm.ptrtoint(emit.integer(32), barrier), parity]
            done = llvm.inline_asm(
                op.result.type, operands, _TEST_PTX, "=b,r,r", has_side_effects=True
            )
            op.result.replace_all_uses_with(done)
        else:
            wait(barrier, parity, "cluster")
    op.erase()

"""A kernel may use only the tensor-core family of its target.

The ISA has wgmma on sm_90a alone, and tcgen05 on the sm_100 and sm_110 families. LLVM aborts
the whole process on some of these instructions, so they must not reach it.
"""

import re

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import position_of
from mosaic_passes.hardware.instructions import without_comments
from mosaic_passes.hardware.targets import TARGETS, any_of
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import TCGEN05_MMA, WGMMA
from mosaic_passes.ir.ops import INLINE_PTX, ptx_of, string_attribute
from mosaic_passes.rules.rule import HARDWARE_LIMIT, Finding, Rule

# On a kernel whose wgmmas become `mma` once they are fitted: all of them, or those of integers.
BY_MMA, ALL, INTEGERS = "mosaic_opt.by_mma", "all", "integers"

_FAMILY_IN_NAME = re.compile(r"^(?:nvvm|mosaic_gpu)\.(?:(wgmma)|.*(?:tcgen05|tmem))")
_FAMILY_IN_PTX = re.compile(r"(?:^|[\s;{])(?:(wgmma)|tcgen05)\.\w", re.MULTILINE)


def _text(op: ir.Operation) -> str:
    if op.name == INLINE_PTX:
        return without_comments(ptx_of(op))
    return op.name


def _family(match: re.Match[str]) -> str:
    return match[1] or "tcgen05"


def _candidates(kernel: Kernel) -> list[ir.Operation]:
    if not kernel.target:
        return []
    matches = filter(None, map(_FAMILY_IN_NAME.match, kernel.op_names))
    names = [match.string for match in matches if _family(match) != kernel.target.mma_family]
    own = None, kernel.target.mma_family
    ops = (op for op in kernel.ops(*names, INLINE_PTX) if family_of(op) not in own)
    return sorted(ops, key=_obscurity)


def _obscurity(op: ir.Operation) -> tuple[bool, bool]:
    """The author will recognise the multiplication, or else an op with a line of its own."""
    multiplies = op.name in (TCGEN05_MMA, WGMMA) or ".mma" in _text(op)
    return not multiplies, not position_of(op.location).file


def family_of(op: ir.Operation) -> str | None:
    """ "wgmma" or "tcgen05", if only targets with that family have the op."""
    match = (_FAMILY_IN_PTX if op.name == INLINE_PTX else _FAMILY_IN_NAME).search(_text(op))
    return _family(match) if match else None


def is_left_for_mma(op: ir.Operation, kernel: Kernel) -> bool:
    """Whether `mosaic-retarget` has taken the op on, and only waits for the other rewrites."""
    if BY_MMA not in kernel.root.attributes or family_of(op) != "wgmma":
        return False
    is_of_integers = op.name == WGMMA and isinstance(op.result.type.element_type, ir.IntegerType)
    return is_of_integers or string_attribute(kernel.root, BY_MMA) == ALL


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if not (family := family_of(op)) or not kernel.target:
        return None
    if family == (available := kernel.target.mma_family):
        return None
    capable = any_of(target for target in TARGETS.values() if target.mma_family == family)
    return Finding(
        f"the kernel uses {family} instructions, which {kernel.target.name} does not have",
        hint=f"compile for {capable}, or use {available}",
        stands_alone=is_left_for_mma(op, kernel),
    )


RULE = Rule(
    "op-not-on-target",
    candidates=_candidates,
    check=_check,
    help="compile for a target that has the instruction",
    note=HARDWARE_LIMIT,
    fix="replace them by the target's own",
    once_per_kernel=True,
    doc=__doc__,
)

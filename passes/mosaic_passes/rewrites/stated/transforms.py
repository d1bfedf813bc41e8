"""Replaces the transforms that a kernel states for a buffer, where they do not fit it.

A tiling and a swizzle say only where a buffer's elements lie. No op can tell, except inlined code
and another member of a union, so any others keep the kernel's meaning.
"""

import contextlib
import dataclasses
import functools
import itertools

from jaxlib.mlir import ir

from mosaic_passes.analysis import tma, unions
from mosaic_passes.analysis.aliasing import entangled_with
from mosaic_passes.analysis.tiling import sure_transforms
from mosaic_passes.hardware import swizzles
from mosaic_passes.hardware.targets import SWIZZLES
from mosaic_passes.ir import buffers
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import position
from mosaic_passes.rewrites.common import emit, tiles
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, Rewrite
from mosaic_passes.rewrites.fit.groups import sharing_a_swizzle
from mosaic_passes.rules.layout.wording import pallas_name
from mosaic_passes.rules.memory import swizzle_phase, tiling_shape
from mosaic_passes.rules.mma import size_k, size_m, size_n, sparse_m
from mosaic_passes.rules.rule import Finding, Rule

# None leaves the buffer like one that states nothing, to fitting or to layout inference.
_Choice = dict[Buffer, Transforms | None]

_SHAPE_RULES = (size_m.RULE, sparse_m.RULE, size_n.RULE, size_k.RULE)
_SCALAR_ACCESSES = ("memref.load", "memref.store")
_NEED_NO_TILES = {*_SCALAR_ACCESSES, buffers.COPY_METADATA, buffers.COPY_SCALES}


def _replace(rule: Rule, op: ir.Operation, kernel: Kernel) -> Outcome:
    """For all buffers that break the rule, since each rewrite is followed by a new analysis."""
    findings = (rule.check(each, kernel) for each in (op, *rule.candidates(kernel)))
    own, *faulty = dict.fromkeys(finding.buffers[0] for finding in findings if finding)
    chosen = _choose(own, kernel)
    for buffer in faulty:
        with contextlib.suppress(Declined):  # It is reported when its own turn comes.
            chosen |= {} if buffer in chosen else _choose(buffer, kernel)
    remarks = dict.fromkeys(
        (position(buffer.slices[0]), Outcome(_described(buffer, transforms)))
        for buffer, transforms in chosen.items()
    )
    for buffer, transforms in chosen.items():
        _restate(buffer, transforms)
    (_, first), *others = remarks
    return dataclasses.replace(first, others=tuple(others))


def _choose(buffer: Buffer, kernel: Kernel) -> _Choice:
    members = _laid_out_alike(buffer, kernel)
    if why := next(filter(None, map(_why_fixed, members)), None):
        raise Declined(why)
    if len(members) > 1:
        fitting = (choice for choice in _swizzled(members, kernel) if _agree(choice))
        return {**next(fitting, dict.fromkeys(members, Transforms()))}
    if _mmas_of(buffer):
        return _for_operand(buffer, kernel)
    if not (widest := next(iter(_swizzled([buffer], kernel)), None)):
        # Inference might choose tiles of fewer rows than the pattern of their swizzle has.
        return {buffer: None if buffers.COPY_DATA in buffer.accessed_by else Transforms()}
    foreseen = sure_transforms(buffer, kernel)
    return {buffer: widest[buffer] if foreseen and foreseen.tiling else None}


def _for_operand(buffer: Buffer, kernel: Kernel) -> _Choice:
    """The other operands of its wgmmas have to follow it, if they state a swizzle."""
    partners = sharing_a_swizzle(kernel, buffer)[0]
    for choice in _swizzled(partners, kernel):
        changed = [b for b in partners if b is buffer or set(b.pinned) - {choice[b]}]
        if not any(_why_fixed(b) or _laid_out_alike(b, kernel)[1:] for b in changed):
            return {each: choice[each] for each in changed}
    return {buffer: None}


def _swizzled(group: list[Buffer], kernel: Kernel) -> list[dict[Buffer, Transforms]]:
    """For each swizzle that all can take with their shapes as they are, widest first."""
    operands = [operand for buffer in group for operand in _mmas_of(buffer)]
    if any(rule.check(mma.op, kernel) for mma, _ in operands for rule in _SHAPE_RULES) or not all(
        buffer.is_traced and buffer.type.rank > 1 and buffer.accessed_by.isdisjoint(_NEED_NO_TILES)
        for buffer in group
    ):
        return []
    return [
        {buffer: Transforms.for_mma(swizzle, buffer.bits) for buffer in group}
        for swizzle in reversed(SWIZZLES)
        if not any(tiles.obstacle(buffer, swizzle) for buffer in group)
        and not any(swizzles.swizzle_obstacle(mma.product, n, swizzle) for mma, n in operands)
    ]


def _mmas_of(buffer: Buffer) -> list[tuple[Mma, int]]:
    return [(mma, access.operand) for access in buffer.accesses if (mma := Mma.of(access.op))]


def _laid_out_alike(buffer: Buffer, kernel: Kernel) -> list[Buffer]:
    """`buffer`, and the members of its union to or from which data may pass unpermuted."""
    found = [buffer]
    for member in found:
        found += [
            other
            for other in entangled_with(kernel, member)
            if other not in found and _agree({b: _stated(b) for b in (member, other)})
        ]
    return found


def _stated(buffer: Buffer) -> Transforms:
    return buffer.transforms or Transforms()


def _agree(choice: dict[Buffer, Transforms]) -> bool:
    return all(unions.agree(*a, *b) for a, b in itertools.combinations(choice.items(), 2))


def _why_fixed(buffer: Buffer) -> str | None:
    if not buffer.slices:
        return f"the kernel does not allocate {buffer} itself"
    for op in (access.op for access in buffer.accesses if access.is_opaque):
        is_inlined = op.name == buffers.CUSTOM_PRIMITIVE or not op.name.startswith("mosaic_gpu.")
        if is_inlined and op.name not in _SCALAR_ACCESSES:
            return f"{buffer} is an operand of {pallas_name(op)}, which may rely on its layout"
    return None


def _described(buffer: Buffer, transforms: Transforms | None) -> str:
    stated = tiling_shape.as_stated(buffer)
    if transforms is None:
        return f"let {buffer} be laid out as if it stated no transforms, in place of {stated}"
    return f"gave {buffer} {transforms}, in place of {stated}"


def _restate(buffer: Buffer, transforms: Transforms | None) -> None:
    for pin in buffer.pins:
        pin.op.result.replace_all_uses_with(pin.op.operands[0])
        pin.op.erase()
    if transforms is None:
        return
    for root in buffer.roots:
        emit.wrap_uses(root, functools.partial(emit.with_transforms, transforms=transforms))
    for access in buffer.accesses if transforms == Transforms() else ():
        emit.drop_optimized(access.op)


def _of_the_author(rule: Rule) -> Rule:
    """Fitting leaves odd views of its own buffers to the copies that threads are yet to make."""

    def check(op: ir.Operation, kernel: Kernel) -> Finding | None:
        finding = rule.check(op, kernel)
        return finding if finding and not _awaits_threads(finding.buffers[0]) else None

    return dataclasses.replace(rule, check=check, follows=())


@derived
def _awaits_threads(buffer: Buffer) -> bool:
    return any(tma.is_for_threads(access.op) for access in buffer.accesses)


# They go before the rewrites of the MMAs, which would hold a buffer to what it states.
REWRITES = tuple(
    Rewrite("mosaic-fit-transforms", rule, functools.partial(_replace, rule), erases_others=True)
    for rule in map(_of_the_author, (tiling_shape.RULE, swizzle_phase.RULE))
)

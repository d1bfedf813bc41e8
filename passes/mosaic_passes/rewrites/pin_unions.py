"""The `mosaic-pin-unions` pass: takes the members of a union that pass data from layout inference.

Their author stated no transforms, so they are pinned to none. If an op needs one of them tiled, all
get its transforms instead, provided that these move the same bytes to the same places in each.
"""

import functools
import itertools
from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis import aliasing, inferred, unions
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.ir.mma import MMAS
from mosaic_passes.ir.ops import owner
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.rewrite import Declined, Outcome, Rewrite
from mosaic_passes.rules.layout.layout_inference import REFUSED
from mosaic_passes.rules.memory import union_transforms

_Choice = dict[Buffer, Transforms]


def _pin_members(op: ir.Operation, kernel: Kernel) -> Outcome:
    passage = union_transforms.faulty_passage(op, kernel)
    assert passage
    group = _group_of(kernel, passage.source, passage.reader)
    choices = list(_tiled_alike(kernel, group))
    stated = {member: inferred.stated_transforms(member) for member in group}
    if inferred.is_written_for_lane() or _agree(stated):
        choices.insert(0, stated)
    if not choices:
        raise Declined("the transforms that one of them states do not suit the other")
    choice = next((each for each in choices if _can_be_inferred(kernel, each)), None)
    if choice is None:
        if choices[0] is not stated or any(set(MMAS) & set(m.accessed_by) for m in group):
            raise Declined("no transforms suit all the ops that use them")
        # `mosaic-pin-layouts` can load and store buffers that have any transforms.
        choice, kernel.root.attributes[REFUSED] = stated, ir.UnitAttr.get()
    _pin(free := _unpinned(choice))
    return Outcome("pinned " + ", and ".join(f"{m} to {t}" for m, t in free.items()))


def _unpinned(choice: _Choice) -> _Choice:
    return {member: transforms for member, transforms in choice.items() if not member.pins}


def _can_be_inferred(kernel: Kernel, choice: _Choice) -> bool:
    pins = _pin(_unpinned(choice))
    can_be_inferred = inferred.can_be_inferred(Kernel(kernel.root))
    for pin in pins:
        emit.replace(pin, pin.operands[0])
    return can_be_inferred


def _group_of(kernel: Kernel, *members: Buffer) -> list[Buffer]:
    """With all the buffers that may exchange data with them, also by way of others."""
    group = list(members)
    for member in group:
        group += [b for b in aliasing.not_proven_apart(kernel, member) if b not in group]
    return group


def _tiled_alike(kernel: Kernel, group: list[Buffer]) -> Iterator[_Choice]:
    """For each member that ends up tiled or swizzled, its transforms on the whole group."""
    if inferred.is_written_for_lane() and any(member.pins for member in group):
        return
    if any(access.is_opaque for member in group for access in member.accesses):
        return
    for model in group:
        transforms = inferred.final_transforms(kernel, model)
        if not transforms or transforms == Transforms():
            continue
        choice = {m: m.transforms or _in_elements_of(m, model, transforms) for m in group}
        if _agree(choice):
            yield choice


def _agree(choice: _Choice) -> bool:
    return all(unions.agree(*a, *b) for a, b in itertools.combinations(choice.items(), 2))


def _in_elements_of(member: Buffer, model: Buffer, transforms: Transforms) -> Transforms:
    """Tiles of as many bytes as the model's."""
    if not 0 < len(transforms.tiling) <= member.type.rank:
        return Transforms((), transforms.swizzle)
    *rows, width = transforms.tiling
    return Transforms((*rows, width * model.bits // member.bits), transforms.swizzle)


def _pin(choice: _Choice) -> list[ir.Operation]:
    return [
        owner(emit.wrap_uses(root, functools.partial(emit.with_transforms, transforms=transforms)))
        for member, transforms in choice.items()
        for root in member.roots
    ]


REWRITE = Rewrite("mosaic-pin-unions", union_transforms.RULE, _pin_members)

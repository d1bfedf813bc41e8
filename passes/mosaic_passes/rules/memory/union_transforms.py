"""Data that passes between two members of a `RefUnion` needs both to be laid out alike.

JAX does not promise that what is written through one member can be read through another. It works
where both have the same tiling and swizzle; otherwise the elements arrive permuted. Under Warpgroup
semantics, layout inference chooses transforms for each member that states none, and does not know
that they share data.

The rule reports only data that is sure to pass. Members that are used one after the other may have
any transforms.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis import inferred, unions
from mosaic_passes.analysis.aliasing import Passage
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import Transforms
from mosaic_passes.rules.rule import JAX, Finding, Rule


def _describe(member: Buffer, transforms: Transforms) -> str:
    return f"{member}, which {'has' if member.pins else 'is inferred to have'} {transforms}"


def _check_passage(passage: Passage, kernel: Kernel) -> Finding | None:
    source, reader = passage.source, passage.reader
    written, read = (inferred.final_transforms(kernel, member) for member in (source, reader))
    is_for_lane = inferred.is_written_for_lane()
    if not (written and read):
        message = f"data may pass from {source} to {reader}, whose transforms are left to inference"
        return Finding(message, buffers=(source, reader)) if is_for_lane else None
    stated = inferred.stated_transforms(source), inferred.stated_transforms(reader)
    is_as_stated = (written, read) == stated
    agrees = unions.agree(source, written, reader, read)
    if is_for_lane:
        # All that counts is that the kernel does what it would under Lane semantics.
        is_right = is_as_stated or (agrees and unions.agree(source, stated[0], reader, stated[1]))
    else:
        is_right = agrees or (is_as_stated and written == read)
    if is_right:
        return None
    return Finding(
        f"data is written through {_describe(source, written)}, and read through "
        f"{_describe(reader, read)}, so it arrives permuted",
        help=RULE.help if is_as_stated else None,
        limit=f"{JAX} lays out each member of a union by itself" if is_as_stated else None,
        buffers=(source, reader),
    )


def faulty_passage(op: ir.Operation, kernel: Kernel) -> Passage | None:
    into_op = (passage for passage in unions.passages(kernel) if passage.read == op)
    return next((passage for passage in into_op if _check_passage(passage, kernel)), None)


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    passage = faulty_passage(op, kernel)
    return _check_passage(passage, kernel) if passage else None


RULE = Rule(
    "union-transforms",
    candidates=lambda kernel: list(dict.fromkeys(p.read for p in unions.passages(kernel))),
    check=_check,
    help=(
        "read the data through the member that wrote it, or give both the same transforms and "
        "rows of the same size"
    ),
    note=f"this is a fault of {JAX}, whose layout inference ignores that the members share data",
    fix="lay them out alike",
    doc=__doc__,
    follows=("mma-operand-swizzle", "tiling-shape"),
)

"""An op cannot gain or lose operands and results, so another takes its place."""

from collections.abc import Sequence

from jaxlib.mlir import ir


def rebuild(
    op: ir.Operation,
    operands: Sequence[ir.Value],
    kept: Sequence[ir.Value],
    added: Sequence[ir.Type] = (),
) -> list[ir.Value]:
    """With its blocks, and the `kept` of its results. Returns the results of the `added` types."""
    new = ir.Operation.create(
        op.name,
        [*(result.type for result in kept), *added],
        operands,
        {name: op.attributes[name] for name in op.attributes},
        regions=len(op.regions),
        loc=op.location,
        ip=ir.InsertionPoint(op),
    )
    for old, region in zip(op.regions, new.regions, strict=True):
        for block in list(old):
            block.append_to(region)
    for old_result, result in zip(kept, new.results, strict=False):
        old_result.replace_all_uses_with(result)
    op.erase()
    return [*list(new.results)[len(kept) :]]

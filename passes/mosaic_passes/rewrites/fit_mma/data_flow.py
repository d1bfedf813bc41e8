"""How values pass through control flow, and dimensions through ops that change the shape."""

from collections.abc import Callable, Iterable

from jaxlib.mlir import ir

from mosaic_passes.rewrites.fit_mma.vector_ops import BROADCAST_IN_DIM, MULTI_REDUCTION, SHAPE_CAST

_FOR_BOUNDS = 3


def _yielded(block: ir.Block) -> list[ir.Value]:
    return list(block.operations[len(block.operations) - 1].operands)


def _through_for(op: ir.Operation) -> Iterable[Iterable[ir.Value]]:
    body = op.regions[0].blocks[0]
    initial, arguments = list(op.operands)[_FOR_BOUNDS:], list(body.arguments)[1:]
    return zip(op.results, initial, arguments, _yielded(body), strict=True)


def _through_while(op: ir.Operation) -> Iterable[Iterable[ir.Value]]:
    before, after = (region.blocks[0] for region in op.regions)
    yield from zip(op.operands, before.arguments, _yielded(after), strict=True)
    yield from zip(op.results, after.arguments, _yielded(before)[1:], strict=True)


def _through_branches(op: ir.Operation) -> Iterable[Iterable[ir.Value]]:
    blocks = (block for region in op.regions for block in region)
    return zip(op.results, *map(_yielded, blocks), strict=True)


# For each op: the groups of values that stand for one another.
CONTROL_FLOW = {
    "scf.for": _through_for,
    "scf.while": _through_while,
    "scf.if": _through_branches,
    "scf.index_switch": _through_branches,
}

_Pairs = Iterable[tuple[int, int]] | None


def _after_shape_cast(op: ir.Operation, source: list[int], result: list[int]) -> _Pairs:
    """Only dimensions of size 1 may come and go."""
    before, after = ([d for d, size in enumerate(shape) if size > 1] for shape in (source, result))
    is_kept = [source[d] for d in before] == [result[d] for d in after]
    return zip(before, after, strict=True) if is_kept else None


def _after_reduction(op: ir.Operation, source: list[int], result: list[int]) -> _Pairs:
    kept = [dim for dim in range(len(source)) if dim not in list(op.attributes["reduction_dims"])]
    return zip(kept, range(len(result)), strict=True)


# For each op: which dimension of its operand becomes which of its result.
RESHAPES: dict[str, Callable[[ir.Operation, list[int], list[int]], _Pairs]] = {
    SHAPE_CAST: _after_shape_cast,
    MULTI_REDUCTION: _after_reduction,
    "vector.broadcast": lambda op, a, b: enumerate(range(len(b) - len(a), len(b))),
    BROADCAST_IN_DIM: lambda op, a, b: enumerate(op.attributes["broadcast_dimensions"]),
}

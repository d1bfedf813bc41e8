"""Takes the values that now live in TMEM out of the ops that passed them on."""

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import builtin

from mosaic_passes.ir.ops import owner, producer
from mosaic_passes.rewrites.retarget.rebuilding import rebuild
from mosaic_passes.rewrites.retarget.to_tcgen05.webs import Link, Use


def erase_links(links: list[Link], body: ir.Block) -> None:
    """Nothing but these links may still use their targets."""
    with ir.InsertionPoint.at_block_begin(body):
        types = dict.fromkeys(link.targets[0].type for link in links)
        gone = {each: builtin.unrealized_conversion_cast([each], []) for each in types}
    for link in links:
        for target in link.targets:
            target.replace_all_uses_with(gone[target.type])
    by_op: dict[ir.Operation, list[Link]] = {}
    for link in links:
        by_op.setdefault(link.op, []).append(link)
    for op, own in list(by_op.items()):
        if mma := own[0].mma:
            for each in dict.fromkeys((op, mma.op, own[0].sources[0].op)):
                each.erase()
        else:
            _drop(op, own)
    for value in gone.values():
        owner(value).erase()


def _drop(op: ir.Operation, links: list[Link]) -> None:
    targets = [target for link in links for target in link.targets]
    results = {ir.OpResult(each).result_number for each in targets if producer(each)}
    arguments: list[ir.BlockArgument] = [
        ir.BlockArgument(each) for each in targets if not producer(each)
    ]
    sources: dict[ir.Operation, list[Use]] = {op: []}
    for use in (use for link in links for use in link.sources):
        sources.setdefault(use.op, []).append(use)
    (_, own), *terminators = sources.items()
    for terminator, dropped in terminators:
        _rebuild(terminator, dropped, set())
    for block, number in sorted(((a.owner, a.arg_number) for a in arguments), key=lambda a: -a[1]):
        block.erase_argument(number)
    if op.regions or len(results) < len(op.results):
        _rebuild(op, own, results)
    else:
        op.erase()


def _rebuild(op: ir.Operation, operands: list[Use], results: set[int]) -> None:
    """Without those operands and results."""
    numbers = {use.number for use in operands}
    kept = [result for number, result in enumerate(op.results) if number not in results]
    rebuild(op, [value for number, value in enumerate(op.operands) if number not in numbers], kept)

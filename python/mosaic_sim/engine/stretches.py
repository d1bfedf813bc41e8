"""Finds the stretches: runs of instructions that only compute, and are entered at the top."""

import itertools
from collections.abc import Iterator, Mapping

from mosaic_sim.ops.decoding import Decoded, Formula
from mosaic_sim.ptx.syntax import Immediate, Module, Operand, Register
from mosaic_sim.ptx.types import bits_of


def stretches(module: Module, decoded: Mapping[int, Decoded]) -> Iterator[range]:
    """Among the instructions of `decoded`, by their pcs."""
    entries = module.branch_targets | {function.start for function in module.functions}
    pcs = sorted(pc for pc, each in decoded.items() if _only_computes(each))
    starts = [i for i, pc in enumerate(pcs) if i == 0 or pc in entries or pcs[i - 1] != pc - 1]
    for first, end in itertools.pairwise([*starts, len(pcs)]):
        yield range(pcs[first], pcs[end - 1] + 1)


def _only_computes(decoded: Decoded) -> bool:
    return bool(decoded.formulas) and all(map(_is_on_registers, decoded.formulas))


def _is_on_registers(formula: Formula) -> bool:
    def is_whole_register(operand: Operand, type_: str) -> bool:
        return isinstance(operand, Register) and operand.bits == bits_of(type_)

    return is_whole_register(*formula.target) and all(
        isinstance(operand, Immediate) or is_whole_register(operand, type_)
        for operand, type_ in formula.sources
    )

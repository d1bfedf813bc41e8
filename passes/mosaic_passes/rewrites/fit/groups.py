"""Which MMAs have to be planned together."""

import collections
from collections.abc import Iterable, Iterator

from jaxlib.mlir import ir

from mosaic_passes.hardware import swizzles
from mosaic_passes.ir.buffers import Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import MMAS, Mma
from mosaic_passes.ir.ops import position
from mosaic_passes.ir.vectors import LOADS, STORES, is_vector
from mosaic_passes.rewrites.fit.axes import Partition
from mosaic_passes.rewrites.fit.buffers.tmem_plan import companions
from mosaic_passes.rewrites.fit.choose.options import axes_of
from mosaic_passes.rewrites.fit.ties import Ties
from mosaic_passes.rules.ir_reader import product_of
from mosaic_passes.rules.mma import (
    element_types,
    memory_space,
    op_not_on_target,
    operand_order,
    size_k,
    size_m,
    size_n,
    sparse_m,
)
from mosaic_passes.rules.rule import Finding, Rule

_SHAPE_RULES = (size_m.RULE, size_n.RULE, size_k.RULE)
# No shape mends these.
_OTHER_FAULTS = (
    op_not_on_target.RULE,
    element_types.RULE,
    memory_space.RULE,
    operand_order.RULE,
)


@derived
def sound_mmas(kernel: Kernel) -> list[Mma]:
    return [mma for op in kernel.ops(*MMAS) if (mma := Mma.of(op)) and is_sound(mma, kernel)]


def is_sound(mma: Mma, kernel: Kernel) -> bool:
    is_product = bool(Mma.of(mma.op) and product_of(mma, kernel))
    return is_product and not any(faults_of(mma, kernel, _OTHER_FAULTS))


def faults_of(mma: Mma, kernel: Kernel, rules: Iterable[Rule]) -> Iterator[Finding]:
    """Leaves out an instruction that JAX lacks, since that is supplied once the MMA fits."""
    checking = (rule for rule in rules if mma.op in _candidates(kernel, rule))
    findings = (rule.check(mma.op, kernel) for rule in checking)
    return (finding for finding in findings if finding and not finding.stands_alone)


@derived
def _candidates(kernel: Kernel, rule: Rule) -> set[ir.Operation]:
    return set(rule.candidates(kernel))


def sharing_data(seeds: list[Mma], mmas: list[Mma], ties: Ties) -> list[list[Mma]]:
    """Each of `seeds`, followed by every MMA that shares an axis or a buffer with it."""
    kernel = ties.kernel
    sharing: Partition[object] = Partition()
    for mma in mmas:
        buffers = [kernel.buffer(mma.operand(number)) for number in mma.smem_operands]
        axes = [ties.buffer_axis(b, dim) for b in buffers for dim in range(b.type.rank)]
        flows = map(ties.flows.find, (*axes_of(mma, ties), *axes))
        sharing.join(mma, *flows, *buffers, *companions(mma, ties))
    groups: dict[object, list[Mma]] = {}
    for seed in seeds:
        groups.setdefault(sharing.find(seed), [seed])
    for mma in mmas:
        if (group := groups.get(sharing.find(mma))) and mma != group[0]:
            group.append(mma)
    return list(groups.values())


def repeats_of(first: Mma, kernel: Kernel) -> list[Mma]:
    """The MMAs that an unrolled loop makes of the same statement, if their shape is at fault."""
    if not any(rule.check(first.op, kernel) for rule in _SHAPE_RULES):
        return []
    return _by_statement(kernel)[position(first.op), product_of(first, kernel)]


@derived
def _by_statement(kernel: Kernel) -> dict[object, list[Mma]]:
    found: dict[object, list[Mma]] = collections.defaultdict(list)
    for mma in sound_mmas(kernel):
        found[position(mma.op), product_of(mma, kernel)].append(mma)
    return found


def transfers_of_legal_mmas(kernel: Kernel, mmas: list[Mma]) -> set[ir.Operation]:
    """The loads and stores of the buffers that only MMAs of a legal shape use."""
    used: dict[Buffer, bool] = {}
    for mma in mmas:
        is_legal = not any(rule.check(mma.op, kernel) for rule in (*_SHAPE_RULES, sparse_m.RULE))
        for buffer in (kernel.buffer(v) for v in map(mma.operand, range(3)) if not is_vector(v)):
            used[buffer] = is_legal and used.get(buffer, True)
    accesses = (
        access for buffer, is_legal in used.items() if is_legal for access in buffer.accesses
    )
    return {access.op for access in accesses if access.op.name in (*LOADS, *STORES)}


def sharing_a_swizzle(kernel: Kernel, buffer: Buffer) -> tuple[list[Buffer], list[Mma]]:
    """`buffer` and those that wgmmas tie to the same swizzle, with those wgmmas."""
    buffers, seen, mmas = [buffer], {buffer}, {}
    for current in buffers:
        for mma in filter(None, (Mma.of(access.op) for access in current.accesses)):
            if swizzles.must_match(mma.product) and product_of(mma, kernel):
                operands = dict.fromkeys(kernel.buffer(mma.operand(n)) for n in mma.smem_operands)
                buffers += [operand for operand in operands if operand not in seen]
                seen.update(operands)
                mmas[mma] = True
    return buffers, list(mmas)

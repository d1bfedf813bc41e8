"""JAX casts an array of narrow numbers only to and from some types.

| Type | Has no cast |
|---|---|
| f8E4M3FN, f8E5M2 | To or from integers, except from 4 bits to f8E4M3FN |
| The same | To or from bf16, before sm_100a or with a ptxas that is older than PTX ISA 9.2 |
| int4, int8 | To bf16, before sm_90a |
| f4E2M1FN, f8E8M0FNU | At all, before sm_100a |

A cast by way of `float32` helps, unless JAX's canonicalizer joins the two steps again, as it does
for integers. Adding 0.0 between them prevents that.
"""

from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis import inferred
from mosaic_passes.hardware.mma_limits import FP4, FP8
from mosaic_passes.hardware.targets import Feature, lacks
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import producer
from mosaic_passes.ir.vectors import is_vector
from mosaic_passes.rules.rule import JAX_LIMIT, Finding, Rule
from mosaic_passes.rules.values.whole_arrays import refused_ops

SCALE = "f8E8M0FNU"
FROM_INTEGERS, TO_INTEGERS = ("arith.sitofp", "arith.uitofp"), ("arith.fptosi", "arith.fptoui")
_CASTS = (*FROM_INTEGERS, *TO_INTEGERS, "arith.extf", "arith.truncf")
_ISA_WITH_BF16 = 92


def element_of(value: ir.Value) -> str:
    return str(value.type.element_type)


def _lacks(old: str, new: str, kernel: Kernel) -> bool:
    is_old = lacks(kernel.target, Feature.FP4)
    if old in (FP4, SCALE):
        return is_old and not new.startswith("i")
    if old in ("i4", "i8") and new == "bf16":
        return lacks(kernel.target, Feature.BF16_MATH)
    if (old in FP8) == (new in FP8) or (old, new) == ("i4", FP8[0]):
        return False
    if (other := new if old in FP8 else old) != "bf16":
        return other.startswith("i")
    return is_old or ((isa := inferred.ptx_isa()) is not None and isa < _ISA_WITH_BF16)


def is_missing(cast: ir.Operation, kernel: Kernel) -> bool:
    old, new = element_of(cast.operands[0]), element_of(cast.result)
    # JAX has a shortcut to bf16 only for signed integers.
    return (cast.name, new) != ("arith.uitofp", "bf16") and _lacks(old, new, kernel)


def _casts(kernel: Kernel) -> Iterator[ir.Operation]:
    return (op for op in kernel.ops(*_CASTS) if is_vector(op.result))


def _source(cast: ir.Operation) -> str:
    """The type that the canonicalizer may make it start from."""
    value = cast.operands[0]
    while (op := producer(value)) and op.name in ("arith.extf", *FROM_INTEGERS):
        value = op.operands[0]
    return element_of(value)


@derived
def _candidates(kernel: Kernel) -> list[ir.Operation]:
    return refused_ops(
        kernel,
        lambda k: (op for op in _casts(k) if is_missing(op, k)),
        lambda k: (op for op in _casts(k) if _lacks(_source(op), element_of(op.result), k)),
    )


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    new = element_of(op.result)
    if is_missing(op, kernel):
        old = element_of(op.operands[0])
        hint = "bitcast it to integers, and decode their bits" if old in (FP4, SCALE) else None
        return Finding(message(old, new), hint=hint)
    if not _lacks(_source(op), new, kernel) or _source(op) == element_of(op.operands[0]):
        return None
    return Finding(f"{message(_source(op), new)}, and joins these casts into that one")


def message(old: str, new: str) -> str:
    return f"JAX has no cast of an array from {old} to {new}"


RULE = Rule(
    "narrow-cast",
    candidates=_candidates,
    check=_check,
    help="cast to float32, add 0.0, and cast the sum",
    note=JAX_LIMIT,
    fix="cast in steps",
    doc=__doc__,
)

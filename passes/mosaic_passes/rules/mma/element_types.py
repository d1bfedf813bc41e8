"""An MMA's operands and accumulator must have element types that the instruction multiplies.

| Operands | `tcgen05_mma` | `wgmma` | `mma` |
|---|---|---|---|
| f16, f8E4M3FN, f8E5M2 | f32, f16 | f32, f16 | f32 |
| bf16 | f32 | f32 | f32 |
| f32 | f32, if it is dense, from JAX 0.12.2 on | f32, with the LHS in SMEM | |
| i8 | i32, but not on sm_103a or sm_107a | i32 | i32 |
| i4 | | | i32 |
| f64 | | | f64 |

A block-scaled `tcgen05_mma` takes the two 8-bit floats and f4E2M1FN, and accumulates in f32.
Both operands have the same type, except that `tcgen05_mma` and `wgmma` mix the 8-bit floats.
The tensor cores read f32 operands as TF32, with 10 bits of fraction.

The hardware has more than JAX, and `--mosaic-legalize` supplies those instructions: f32 operands
for each dense MMA, and for `mma` an f16 accumulator and mixed 8-bit floats. It also widens
operands of fewer than 8 bits to bytes, for `mma` and for a dense `tcgen05_mma`.
"""

import dataclasses

from mosaic_passes.hardware import mma_limits
from mosaic_passes.hardware.mma_limits import FP4, FP8
from mosaic_passes.hardware.product import Product
from mosaic_passes.rules.descriptions import MmaTypes
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Condition, Finding, Rule


def _mixed(product: Product) -> Finding | None:
    lhs, rhs = product.lhs.element, product.rhs.element
    both_fp8 = lhs in FP8 and rhs in FP8
    if lhs == rhs or (both_fp8 and mma_limits.MIXES_FP8 and product.instruction != "mma"):
        return None
    narrow_floats = all(name.startswith(("f8E", "f6E", "f4E")) for name in (lhs, rhs))
    is_jaxs = both_fp8 or (narrow_floats and product.is_tcgen05)
    return Finding(
        f"{product} needs operands of one type, but the LHS is {lhs} and the RHS is {rhs}",
        help=f"cast the LHS to {rhs}, or the RHS to {lhs}",
        limit=f"{JAX_LIMIT}; the hardware mixes narrow floats" if is_jaxs else HARDWARE_LIMIT,
    )


def _operand_help(product: Product, table: mma_limits.Accumulators) -> str:
    element = product.lhs.element
    if product.is_tcgen05 and element == FP4:
        return "pass a_scale and b_scale"
    if element.startswith("i") and "i8" in table:
        nearest = "i8"
    else:
        nearest = "f8E4M3FN" if product.scales or element.startswith("f8") else "bf16"
    return f"use {nearest} operands, with an {table[nearest][0]} accumulator"


def check(types: MmaTypes) -> Finding | None:
    finding = _check_types(types)
    if finding and mma_limits.can_be_supplied(types.product):
        return dataclasses.replace(finding, help=None, hint=finding.help, stands_alone=True)
    if finding and mma_limits.with_wider_operands(types.product):
        return dataclasses.replace(finding, help=None, hint=finding.help)
    return finding


def _check_types(types: MmaTypes) -> Finding | None:
    product, target = types
    if finding := _mixed(product):
        return finding
    element, accumulator = product.lhs.element, product.accumulator.element
    table = mma_limits.accumulators(product, target)
    is_jaxs = accumulator in mma_limits.accumulators(product, target, hardware=True).get(
        element, ()
    )
    limit = f"{JAX_LIMIT}; the hardware has these types" if is_jaxs else HARDWARE_LIMIT
    if element not in table:
        on_target = f" on {target.name}" if target else ""
        return Finding(
            f"{product}{on_target} takes operands of {', '.join(table)}, but these are {element}",
            help=_operand_help(product, table),
            limit=limit,
        )
    if accumulator not in table[element]:
        return Finding(
            f"{product} accumulates {element} operands in {' or '.join(table[element])}, but the "
            f"accumulator is {accumulator}",
            help=f"use an {table[element][0]} accumulator, and cast the result",
            limit=limit,
        )
    if product.instruction == "wgmma" and element == "f32" and product.lhs.space == "registers":
        return Finding(
            "wgmma takes only 8- and 16-bit types from registers, but the LHS is f32",
            help="store the LHS to SMEM, or use bf16 operands",
            limit=limit,
        )
    return None


RULE = Rule(
    "mma-types",
    conditions=(Condition(MmaTypes, check, ("acc", "a", "b")),),
    help="cast the operands and the accumulator to types that the instruction has",
    fix="supply the instruction",
    doc=__doc__,
    follows=("op-not-on-target", "feature-not-on-target"),
    checked_natively=True,
)

"""An `async_store_smem` with `atomic="min"` or `"max"` compares signed integers as unsigned.

Under Warpgroup semantics JAX loses the sign, and emits `red.async` with `.u32`. Every negative
value then counts as greater than every other. The result is right only if all values have one
sign.
"""

from jaxlib.mlir import ir

from mosaic_passes.analysis import signs
from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM
from mosaic_passes.rules.ir_reader import atomic_of
from mosaic_passes.rules.rule import JAX, Finding, Rule


def check_comparison(op: ir.Operation, spelling: str) -> Finding | None:
    """For any store that may be atomic. `spelling` is how its author asks for that."""
    atomic = atomic_of(op)
    if atomic not in ("min", "max") or not signs.is_signed(op) or signs.is_mended(op):
        return None
    return Finding(
        f"{spelling} on int32 compiles to {atomic}.u32, which takes negative values for the "
        "greatest"
    )


RULE = Rule(
    "async-store-signed",
    candidates=lambda kernel: kernel.ops(ASYNC_STORE_SMEM),
    check=lambda op, kernel: check_comparison(op, f'atomic="{atomic_of(op)}"'),
    help=(
        "use uint32, flipping the top bit before and after if values can be negative, or use "
        "LoweringSemantics.Lane"
    ),
    note=f"this is a fault of {JAX}; the hardware has the signed comparison",
    fix="compare them as signed",
    doc=__doc__,
    follows=("async-store-atomic", "async-store-size"),
)

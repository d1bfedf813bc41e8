"""The passes, by name."""

import dataclasses
import functools
from collections.abc import Callable

from jaxlib.mlir import ir

from mosaic_passes.driver.state import PassState
from mosaic_passes.driver.verify import verify
from mosaic_passes.rules.layout import layout_inference


@dataclasses.dataclass(frozen=True)
class Pass:
    name: str
    description: str
    run: Callable[[ir.Operation, PassState], None]
    # Whether it ends by verifying the module.
    verifies: bool = False


# The rewrites import several dialects' builders, which verifying alone should not pay for.
def _legalize(module: ir.Operation, state: PassState) -> None:
    from mosaic_passes.driver.legalize import legalize

    legalize(module, state)


def _run_rewrite(name: str, module: ir.Operation, state: PassState) -> None:
    from mosaic_passes.driver.legalize import run_rewrite

    run_rewrite(name, module, state)


def _pin_layouts(module: ir.Operation, state: PassState) -> None:
    with layout_inference.as_refused(module):
        _run_rewrite("mosaic-pin-layouts", module, state)


def _rewrite(name: str, description: str) -> Pass:
    return Pass(name, description, functools.partial(_run_rewrite, name))


PASSES = {
    pass_.name: pass_
    for pass_ in (
        Pass("mosaic-verify", "Report every violation, and change nothing", verify, verifies=True),
        _rewrite("mosaic-retarget", "Replace MMAs that the target lacks by its own"),
        _rewrite("mosaic-keep-signs", "Keep the signs of integers, where JAX would lose them"),
        _rewrite("mosaic-compare-with-zero", "Make a cast to bool a comparison with zero"),
        _rewrite("mosaic-mend-iotas", "Number an iota rightly in layouts where JAX would not"),
        _rewrite("mosaic-widen-arithmetic", "Compute on arrays of 8 bits or fewer in wider types"),
        _rewrite("mosaic-pin-unions", "Lay out alike the members of a union that pass data"),
        _rewrite("mosaic-fit-transforms", "Replace stated transforms that do not fit their buffer"),
        _rewrite("mosaic-pad-m", "Pad sparse tcgen05 MMAs from M=64 to M=128"),
        _rewrite("mosaic-reswizzle", "Give MMA operands the narrowest usable swizzle"),
        _rewrite("mosaic-fit-mma", "Pad and split MMAs of any shape into legal ones"),
        _rewrite("mosaic-mend-copies", "Untile or split a copy, or have threads make it"),
        _rewrite("mosaic-pad-transfers", "Pad an async_store_smem, or store its exact bytes"),
        Pass("mosaic-pin-layouts", "Choose every register layout, in place of JAX", _pin_layouts),
        _rewrite("mosaic-own-scratch", "Give each warpgroup its own scratch for reductions"),
        Pass(
            "mosaic-legalize",
            "Run the rewrites until nothing is left, then verify",
            _legalize,
            verifies=True,
        ),
    )
}

"""The kernel uses a primitive of JAX that Mosaic GPU cannot lower.

It has no rule for scans such as `jnp.cumsum`, for `x.at[k].set`, `jnp.dot` and `@`, for sorting,
for a transpose or a dynamic index of a value, or for functions such as `jnp.floor` and `jnp.log1p`.
Of some other primitives it lowers only a part, such as slices without a step. Code for single warps
has fewer primitives still.

Of these, `--mosaic-legalize` lowers only `jnp.dot`, `@`, `jnp.einsum` and the transpose of a value.

One run reports each call whose primitive has no rule. The help says what to write in its place,
where Pallas has a way. That code is for Warpgroup semantics unless it says otherwise, and a
reduction along an axis needs a value in a tiled layout, such as `plgpu.Layout.WGMMA`.
"""

import dataclasses

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Diagnostic
from mosaic_passes.hardware.targets import DEFAULT_ARCH, TARGETS
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.vectors import CONTRACT, TRANSPOSE
from mosaic_passes.rules.descriptions import UnloweredPrimitive
from mosaic_passes.rules.rule import JAX_LIMIT, Condition, Finding, Rule
from mosaic_passes.rules.values import replacements

_PRODUCTS = ("dot_general", "ragged_dot_general")
# The ops that legalizing and capturing lower these primitives to.
_REWRITTEN = {CONTRACT: "dot_general", TRANSPOSE: "transpose"}
_WITHOUT_CODE = {
    "remat2": "call the function without jax.checkpoint",
    "add_any": "write the derivative out, in place of calling jax.grad inside the kernel",
    "scan": "use lax.fori_loop or pl.loop, and index a ref with its step",
}


def _check(primitive: UnloweredPrimitive) -> Finding:
    name, reason, caller, needs_warpgroup, _ = primitive
    message = f"Mosaic GPU cannot lower {'this ' if reason else ''}{name}"
    if caller and not caller.endswith(f".{name}"):
        message += f" of {caller}"
    if needs_warpgroup:
        return Finding(
            f"{message} in code for a single warp",
            help="move it out of the warp_map, whose body can use scalars from before it",
        )
    return Finding(f"{message}: {reason}" if reason else message, help=_help(primitive))


def _help(primitive: UnloweredPrimitive) -> str | None:
    name, reason, caller, _, target = primitive
    if name in _PRODUCTS:
        family = (target or TARGETS[DEFAULT_ARCH]).mma_family
        return f"{replacements.PRODUCTS[family]}; {replacements.VECTOR_PRODUCT}"
    if caller in replacements.FUNCTIONS:
        return str(replacements.FUNCTIONS[caller])
    forms = replacements.PARTLY_LOWERED.items()
    fitting = (found for (of, words), found in forms if of == name and words in reason)
    found = next(fitting, None) if reason else replacements.MISSING.get(name)
    return str(found) if found else _WITHOUT_CODE.get(name)


def _check_op(op: ir.Operation, kernel: Kernel) -> Finding:
    finding = _check(UnloweredPrimitive(_REWRITTEN[op.name], target=kernel.target))
    return dataclasses.replace(finding, is_refused=True)


def has_rewrite(found: Diagnostic) -> bool:
    """Of the errors of this rule, only some have one."""
    return any(f"cannot lower {name}" in found.message for name in _REWRITTEN.values())


RULE = Rule(
    "unsupported-primitive",
    candidates=lambda kernel: kernel.ops(*_REWRITTEN),
    check=_check_op,
    conditions=(Condition(UnloweredPrimitive, _check),),
    help="compute it outside the kernel and pass the result in, or build it from other operations",
    note=JAX_LIMIT,
    fix="lower it",
    outlives_folding=True,
    doc=__doc__,
)

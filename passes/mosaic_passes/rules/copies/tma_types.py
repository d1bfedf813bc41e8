"""A TMA copy needs an element type that JAX can describe, and a reduction that the type has.

JAX copies integers, f16, bf16, f32 and the tensor cores' 8- and 4-bit floats. A reducing store
adds f16, bf16, f32 and 32- or 64-bit integers; `min` and `max` take f16 and bf16; `smin`, `smax`,
`umin`, `umax` and the bitwise reductions take only the integers.
"""

from mosaic_passes.rules.rule import JAX_LIMIT, Finding, Rule

_INTEGERS = "32- or 64-bit integers"
_REDUCTION_TYPES = {
    "add": f"f16, bf16, f32, or {_INTEGERS}",
    **dict.fromkeys(("min", "max"), "f16 or bf16"),
    **dict.fromkeys(("inc", "dec"), "32-bit integers"),
}


def unsupported_element(element: str, bits: int) -> Finding:
    return Finding(
        f"a TMA copy cannot move {element} elements",
        help=f"copy them as {bits}-bit integers, and bitcast the values",
    )


def unsupported_reduction(reduction: str, element: str) -> Finding:
    if reduction in ("min", "max") and element in ("i32", "i64"):
        return Finding(
            f"a TMA store with the {reduction} reduction must say whether the {element} elements "
            "are signed",
            help=f'pass "s{reduction}" if they are, and otherwise "u{reduction}"',
        )
    types = _REDUCTION_TYPES.get(reduction, _INTEGERS)
    return Finding(
        f"a TMA store with the {reduction} reduction needs {types}, but the elements are {element}",
        help=f"use {types}, or load, combine and store the values yourself",
        limit=f"{JAX_LIMIT}, which follows the hardware's",
    )


RULE = Rule("tma-types", help="copy another type", note=JAX_LIMIT, doc=__doc__)

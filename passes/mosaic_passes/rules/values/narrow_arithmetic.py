"""JAX does no arithmetic on arrays of 8 bits or fewer.

Such an array can be loaded, stored, cast and multiplied by the tensor cores, and its integers take
bitwise operations and `==`. Sums, products, shifts, `<`, `jnp.where`, `jnp.maximum` and reductions
along an axis need at least 16 bits. From JAX 0.12.2 on, the targets with TMEM add, subtract and
multiply 8-bit floats. sm_107a has the sums, differences, minima and maxima of 8-bit integers.

JAX's canonicalizer can also undo a cast: if it narrows the `jnp.where`, `jnp.maximum` or
`jnp.minimum` of two widened arrays, that is refused too.
"""

from collections.abc import Iterable

from jaxlib.mlir import ir

from mosaic_passes.core import releases
from mosaic_passes.hardware.targets import Feature
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import integer_attribute, producer, uses
from mosaic_passes.ir.vectors import MULTI_REDUCTION, is_vector
from mosaic_passes.rules.rule import JAX_LIMIT, Finding, Rule
from mosaic_passes.rules.values.cast_to_bool import CLAMPS
from mosaic_passes.rules.values.narrow_cast import TO_INTEGERS
from mosaic_passes.rules.values.whole_arrays import refused_ops

SELECT = "arith.select"


def _in(dialect: str, names: str) -> list[str]:
    return [f"{dialect}.{name}" for name in names.split()]


# Those that read their integers as signed.
SIGNED = {*_in("arith", "divsi floordivsi remsi maxsi minsi shrsi"), "math.absi"}
_ON_INTEGERS = {
    *SIGNED,
    *_in("arith", "addi subi muli divui remui maxui minui shli shrui cmpi"),
    *(SELECT, MULTI_REDUCTION),
}
_ON_FLOATS = {
    *_in("arith", "addf subf mulf divf negf maximumf minimumf cmpf"),
    *_in("math", "exp exp2 log log2 sqrt rsqrt sin cos tanh erf round roundeven"),
    *(SELECT, MULTI_REDUCTION),
}
_NAMES = _ON_INTEGERS | _ON_FLOATS
_ON_BLACKWELL = set(_in("arith", "addf subf mulf") if releases.NUMBERS >= (0, 12, 2) else ())
_ON_QUADS = _in("arith", "addi subi maxsi maxui minsi minui")
_REFUSED = {
    **dict.fromkeys(("i8", "i4", "i2"), _ON_INTEGERS),
    **dict.fromkeys(("f8E4M3FN", "f8E5M2"), _ON_FLOATS),
}
# Those that the canonicalizer may move ahead of the casts of their operands.
NARROWED = (SELECT, *_in("arith", "maxsi maxui minsi minui maximumf minimumf"))
_EXTENSIONS = ("arith.extsi", "arith.extui", "arith.extf")
# The predicates `eq` and `ne` of `arith.cmpi`.
_EQUALITY = (0, 1)


def narrow_element(op: ir.Operation) -> str | None:
    """The type for which JAX refuses `op`, if it does."""
    # JAX does choose between whole arrays, by a scalar.
    if not is_vector(op.operands[0]):
        return None
    if op.name == "arith.cmpi" and integer_attribute(op, "predicate") in _EQUALITY:
        return None
    element = str(op.operands[op.name == SELECT].type.element_type)
    return element if op.name in _REFUSED.get(element, ()) else None


def extension_of(value: ir.Value) -> ir.Operation | None:
    """The first of the casts that have widened it from a narrow type."""
    while (op := producer(value)) and op.name in _EXTENSIONS and is_vector(value):
        if str((value := op.operands[0]).type.element_type) in _REFUSED:
            return op
    return None


def _on_narrow_arrays(kernel: Kernel) -> Iterable[ir.Operation]:
    is_blackwell = not kernel.target or kernel.target.mma_family == "tcgen05"
    names = _NAMES - _ON_BLACKWELL if is_blackwell else _NAMES
    has_quads = kernel.target and kernel.target.has(Feature.INTEGER_QUADS)
    for op in kernel.ops(*sorted(names)):
        element = narrow_element(op)
        is_native = has_quads and element == "i8" and op.name in _ON_QUADS
        if element and not is_native and not _is_of_cast(op):
            yield op


def _is_of_cast(op: ir.Operation) -> bool:
    """Pallas clamps a float on its way to an integer, and that cast has a rule of its own."""
    if op.name not in CLAMPS:
        return False
    return all(user.name in TO_INTEGERS or _is_of_cast(user) for user, _ in uses(op.result))


def _on_widened_arrays(kernel: Kernel) -> Iterable[ir.Operation]:
    return (op for op in kernel.ops(*NARROWED) if all(map(extension_of, list(op.operands)[-2:])))


@derived
def _candidates(kernel: Kernel) -> list[ir.Operation]:
    return refused_ops(kernel, _on_narrow_arrays, _on_widened_arrays)


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if element := narrow_element(op):
        return Finding(message(element))
    if not (extension := extension_of(op.operands[1])):
        return None
    return Finding(
        f"{message(str(extension.operands[0].type.element_type))}, once JAX has undone their casts",
        hint="add 0.0 to one operand" if extension.name == "arith.extf" else "cast them to float32",
    )


def message(element: str) -> str:
    return f"arithmetic on arrays needs elements of at least 16 bits, but these are {element}"


RULE = Rule(
    "narrow-arithmetic",
    candidates=_candidates,
    check=_check,
    help="cast the operands to int16 or float32, and the result back",
    note=JAX_LIMIT,
    fix="widen them",
    doc=__doc__,
)

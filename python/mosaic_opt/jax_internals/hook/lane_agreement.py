"""The equations that mean under Warpgroup semantics what they mean under Lane semantics.

JAX has a table of lowering rules for each, and the two disagree in places. This lists what is known
to agree, so whatever is new to it counts as a difference. The tests hold each entry to both
semantics in the simulator, except those of `UNSIMULATED`.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from mosaic_opt.jax_internals.marks.signedness import is_signed, is_unsigned
from mosaic_passes.core import releases

_BOOL, _BYTES = ("bool",), ("int8", "uint8")
_SIGNED, _UNSIGNED = ("int16", "int32"), ("uint16", "uint32")
_INTEGERS = (*_SIGNED, *_UNSIGNED)
_FLOATS = ("float16", "bfloat16", "float32")
_NUMBERS = (*_INTEGERS, *_FLOATS)
_SMALL_FLOATS = ("float8_e4m3fn", "float8_e5m2")
_WIDENED = (*_BYTES, "int4", "uint4", *_SMALL_FLOATS)
_BY_WIDTH = (
    (*_BYTES, *_SMALL_FLOATS),
    ("int16", "uint16", "float16", "bfloat16"),
    ("int32", "uint32", "float32"),
)


def _each(names: str, value: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), value)


# By primitive, the types of its operands.
ARITHMETIC: dict[str, tuple[str, ...]] = {
    **_each("add sub mul div square integer_pow sign min max clamp lt le gt ge", _NUMBERS),
    # Older releases subtract from zero under Warpgroup semantics, which gives no negative zero.
    **_each("neg", _NUMBERS if releases.NUMBERS >= (0, 11, 2) else _INTEGERS),
    **_each("eq ne select_n", (*_BOOL, *_NUMBERS)),
    **_each("abs", (*_SIGNED, *_FLOATS)),
    **_each("rem clz shift_left shift_right_logical shift_right_arithmetic", _INTEGERS),
    **_each("and or xor not", (*_BOOL, *_BYTES, *_INTEGERS)),
    **_each("exp exp2 log log2 tanh logistic sqrt rsqrt sin cos round one_minus_square", _FLOATS),
}
REDUCTIONS = {
    f"{prefix}reduce_{kind}": ("int32", "uint32", *_FLOATS)
    for prefix in ("", "mosaic_gpu_")
    for kind in ("sum", "prod", "min", "max")
}
# Those of the two tables above that may have a value other than None.
_PARAMETERS = {"y", "rounding_method", "axes", "accumulator_ilp"}

# Pairs of the old type and the new.
CASTS = {
    *((old, new) for old in (*_BOOL, *_BYTES, *_INTEGERS) for new in (*_BYTES, *_NUMBERS)),
    *((old, new) for old in _FLOATS for new in _NUMBERS),
}
ARRAY_CASTS = {
    *((wide, small) for wide in ("float16", "float32") for small in _SMALL_FLOATS),
    *((small, wide) for wide in ("float16", "float32") for small in _SMALL_FLOATS),
    *(("int4", new) for new in ("int8", "bfloat16", "float8_e4m3fn")),
}
# Lane semantics has them only where both call the same function. Elsewhere a rewrite makes them.
_STEPPED_CASTS = {
    *((other, small) for other in (*_BYTES, *_INTEGERS, "bfloat16") for small in _SMALL_FLOATS),
    *((small, other) for other in (*_BYTES, *_INTEGERS, "bfloat16") for small in _SMALL_FLOATS),
    *((coded, wide) for coded in ("float4_e2m1fn", "float8_e8m0fnu") for wide in _FLOATS),
}
BITCASTS = {(old, new) for types in _BY_WIDTH for old in types for new in types if old != new}

# They move values of any type, or steer the kernel.
STRUCTURE = {
    *("broadcast_in_dim", "reshape", "squeeze", "slice", "concatenate", "iota", "layout_cast"),
    *("cond", "scan", "while", "jit", "custom_jvp_call", "run_scoped", "run_state", "mpmd_map"),
    *("axis_index", "multiple_of", "optimization_barrier", "inline_mgpu"),
    *("get", "swap", "load", "store", "mgpu_atomic_store", "async_store_smem"),
    *("copy_gmem_to_smem", "copy_smem_to_gmem", "async_prefetch", "commit_smem"),
    *("wait_smem_to_gmem", "barrier_arrive", "barrier_wait"),
    *("mma", "wgmma_ref", "wgmma_accumulator_deref", "wgmma_accumulator_store"),
    *("tcgen05_mma", "tcgen05_commit_arrive", "async_load", "async_store_tmem", "commit_tmem"),
    "async_copy_sparse_metadata_to_tmem",
}
# With the reason why they agree.
UNSIMULATED: dict[str, str] = {
    **_each(
        "commit_group wait_gmem_to_smem wait_load_tmem wgmma_wait set_max_registers delay "
        "griddepcontrol_wait griddepcontrol_launch_dependents program_id semaphore_read check",
        "one rule serves both semantics, and emits the same instructions for each",
    ),
    **_each(
        "barrier_arrive_and_wait barrier_test",
        "one rule serves both semantics, on the barriers that barrier_wait is held on",
    ),
    **_each("custom_vjp_call eval_jaxpr reshard", "it only lowers its body, or its operand"),
    **_each("core_map", "it is what older releases have in place of mpmd_map"),
    **_each("wgmma", "it is what wgmma_ref becomes"),
    **_each("dot_general transpose", "neither has a rule, and a rewrite gives the result of XLA"),
    **_each("relayout", "like layout_cast, it changes no value"),
    **_each("debug_print print_layout", "it only prints"),
    **_each(
        "async_copy_scales_to_tmem async_copy_smem_to_tmem",
        "both rules call the same function of JAX, on a buffer whose transforms that prescribes",
    ),
    **_each(
        "try_cluster_cancel query_cluster_cancel semaphore_signal semaphore_wait get_global",
        "one rule serves both semantics, and computes with the same int32 scalars in each",
    ),
}

# The views of a ref, by the class of their transform.
_UNION_MEMBER = "ExtractAliasedRef"
VIEWS = {"NDIndexer", "TransposeTransform", "ReshapeTransform", _UNION_MEMBER}
# These only undo what the buffer's type states.
_STATED_VIEWS = {"UntilingTransform", "UnswizzleRef", "ExpandLeadingBatchDimensionsTransform"}

_LOSE_SIGNS = {"mma", "wgmma", "wgmma_ref", "tcgen05_mma"}
_LOSE_SIGNS |= {"mgpu_atomic_store", "async_store_smem", "async_load"}
_COPIES = {"copy_gmem_to_smem", "copy_smem_to_gmem", "async_prefetch"}


@dataclasses.dataclass(frozen=True)
class Setting:
    auto_barriers: bool = True
    # Whether the passes will mend the signs that JAX loses, and the unions that it re-tiles.
    keeps_signs: bool = True
    keeps_unions: bool = True
    # Whether a cast from a float to a byte will wrap there too, and one to bool compare with zero.
    keeps_casts: bool = True


def name_of(equation: Any) -> str:
    """Older releases have left the suffix of the variable on some."""
    return equation.primitive.name.removesuffix("_p")


def difference(equation: Any, setting: Setting) -> str | None:
    """How the equation may differ under Warpgroup semantics, as a clause that names it."""
    name = name_of(equation)
    if name in ARITHMETIC or name in REDUCTIONS:
        return _of_arithmetic(name, equation)
    if name in ("convert_element_type", "bitcast_convert_type"):
        return _of_cast(name, equation, setting)
    if name in STRUCTURE or name in UNSIMULATED:
        return _of_views(name, equation, setting) or _of_operands(name, equation, setting)
    return _unknown(name)


def _unknown(what: str) -> str:
    return f"{what} is not known to give the same result there"


def _of_arithmetic(name: str, equation: Any) -> str | None:
    types = ARITHMETIC.get(name) or REDUCTIONS[name]
    for variable in equation.invars:
        # Lane semantics gives no result for these, and the rewrite gives that of XLA.
        is_widened = variable.aval.dtype.name in _WIDENED and equation.outvars[0].aval.shape
        if variable.aval.dtype.name not in types and not is_widened:
            return _unknown(f"{name} of {variable.aval.dtype.name}")
    for key, value in equation.params.items():
        if value is not None and key not in _PARAMETERS:
            return _unknown(f"{name} with {key}={value}")
    return None


def _of_cast(name: str, equation: Any, setting: Setting) -> str | None:
    [operand], [result] = equation.invars, equation.outvars
    old, new = pair = operand.aval.dtype.name, result.aval.dtype.name
    if old == new:
        return None
    if name == "bitcast_convert_type":
        return None if pair in BITCASTS else _unknown(f"a bitcast from {old} to {new}")
    if pair in CASTS or (pair in ARRAY_CASTS | _STEPPED_CASTS and operand.aval.shape):
        return None
    if old in (*_BYTES, *_NUMBERS) and new in _BOOL and setting.keeps_casts:
        return None
    if old in _FLOATS and new in _BYTES:
        differs = f"a cast from {old} to {new} saturates there, and wraps under Lane semantics"
        return None if setting.keeps_casts else differs
    return _unknown(f"a cast from {old} to {new}")


def views_of(equation: Any) -> Iterator[str]:
    trees = [p for p in equation.params.values() if isinstance(p, jax.tree_util.PyTreeDef)]
    while trees:
        tree = trees.pop()
        trees += tree.children()
        if (node := tree.node_data()) and hasattr(node[0], "transform_type"):
            yield node[0].__name__


def _of_views(name: str, equation: Any, setting: Setting) -> str | None:
    for view in views_of(equation):
        if view not in VIEWS and view not in _STATED_VIEWS:
            return _unknown(f"{name} through a {view}")
        if view == _UNION_MEMBER and not setting.keeps_unions:
            return f"{name} uses a member of a RefUnion, which may get other transforms there"
    return None


def _of_operands(name: str, equation: Any, setting: Setting) -> str | None:
    avals = [variable.aval for variable in equation.invars]
    refs = [aval for aval in avals if hasattr(aval, "inner_aval")]
    arrays = [aval for aval in avals if not hasattr(aval, "inner_aval") and aval.shape]
    if name in _LOSE_SIGNS and not setting.keeps_signs and any(map(_may_be_integer, refs + arrays)):
        return f"{name} may lose the sign of its integers there"
    if name in ("swap", "store") and setting.auto_barriers and not avals[1].shape:
        return "a store of a scalar has no barriers around it there"
    if name in _COPIES and any(indices.dtype.itemsize != 4 for indices in arrays):
        return _unknown(f"{name} with an array of narrow indices")
    if name == "inline_mgpu" and refs:
        return "inline_mgpu takes a ref, and may rely on how Lane semantics lays that out"
    if name == "debug_print" and any(map(is_signed, arrays)):
        return "debug_print shows an array of signed integers as unsigned there"
    return None


def _may_be_integer(aval: Any) -> bool:
    """A union has no type of its own."""
    return hasattr(aval, "refs") or is_signed(aval) or is_unsigned(aval)

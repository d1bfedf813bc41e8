"""Runs many elementwise ops in one kernel, on edge values, under Lane and Warpgroup semantics."""

import collections
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.pallas.mosaic_gpu import lowering
from jax._src.pallas.mosaic_gpu.core import LANExWG_SEMANTICS, WGxWG_SEMANTICS
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import HOPPER, Case, array, compiler_params

_FLOATS = [0.0, -0.0, 0.5, -1.5, 2.5, 2.0, -3.0, 200.0, -300.0, 4e4, 3e9, -3e9, 1e-7]
_FLOATS += [np.inf, -np.inf, np.nan]
EDGES = len(_FLOATS)

FUNCTIONS = {
    "integer_pow": lambda x: lax.integer_pow(x, 3),
    "select_n": lambda x, y: lax.select_n(x != y, x, y),
    "clamp": lambda x, y: lax.clamp(y, x, y + y),
    "round": lambda x: lax.round(x) - lax.round(x * 3, lax.RoundingMethod.TO_NEAREST_EVEN),
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
}
_BINARY = {"add", "sub", "mul", "div", "rem", "lt", "le", "gt", "ge", "eq", "ne", "min", "max"}
_BINARY |= {"clamp", "select_n", "and", "or", "xor"}
_BINARY |= {"shift_left", "shift_right_logical", "shift_right_arithmetic"}


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    dtype: str
    # Of two values of `dtype`.
    function: Callable


def has_rules(name):
    """Whether this release of JAX lowers the primitive under both semantics."""
    tables = (lowering.mosaic_lowering_rules[key] for key in (LANExWG_SEMANTICS, WGxWG_SEMANTICS))
    return all(any(primitive.name == name for primitive in table) for table in tables)


def arithmetic(name, dtype):
    function = FUNCTIONS.get(name) or getattr(lax, name)
    return Op(name, dtype, function if name in _BINARY else lambda x, y: function(x))


def cast(old, new):
    return Op(f"cast to {new}", old, lambda x, y: lax.convert_element_type(x, new))


def bitcast(old, new):
    return Op(f"bitcast to {new}", old, lambda x, y: lax.bitcast_convert_type(x, new))


def edge_values(dtype):
    if dtype == "bool":
        return np.arange(EDGES, dtype=np.int32) % 3
    if jnp.issubdtype(dtype, jnp.floating):
        with np.errstate(over="ignore"):
            return np.array(_FLOATS).astype(jnp.dtype(dtype))
    top = 1 << jnp.iinfo(dtype).bits - 1
    values = [0, 1, 2, 3, 7, 33, 100, 200, -1, -2, -7, -100, top - 1, top, top + 1, top + 77]
    return np.array(values).astype(jnp.dtype(dtype))


def _result_type(op):
    value = array((), op.dtype)
    dtype = jax.eval_shape(op.function, value, value).dtype
    return "int32" if dtype == jnp.bool_ else dtype.name


def _apply(op, x, y):
    if op.dtype == "bool":
        x, y = x != 0, y != 0
    result = op.function(x, y)
    return jnp.where(result, 1, 0) if result.dtype == bool else result


def _load(ref, row, at):
    layout = plgpu.Layout.WG_STRIDED((EDGES**2,), 2)
    return ref[row, *at] if at else plgpu.layout_cast(ref[row], layout)


def run(ops, *, lane, scalars):
    """Each op's results. Scalars get each edge value once, and not each pair."""
    dtypes = list(dict.fromkeys(op.dtype for op in ops))
    by_result = collections.defaultdict(list)
    for op in ops:
        by_result[_result_type(op)].append(op)

    def compute(refs, *at):
        operands = {
            dtype: (_load(ref, 0, at), _load(ref, 1, at))
            for dtype, ref in zip(dtypes, refs, strict=False)
        }
        for out, group in zip(refs[len(dtypes) :], by_result.values(), strict=True):
            for row, op in enumerate(group):
                out[row, *at] = _apply(op, *operands[op.dtype])

    def body(*refs):
        pl.loop(0, EDGES)(functools.partial(compute, refs)) if scalars else compute(refs)

    inputs = [_pairs(edge_values(dtype), scalars) for dtype in dtypes]
    outputs = [array((len(group), inputs[0].shape[1]), t) for t, group in by_result.items()]
    params = compiler_params(lane, auto_barriers=False)
    case = Case(plgpu.kernel(body, out_type=outputs, compiler_params=params), inputs, HOPPER)
    results = case.simulate(*inputs, checks=False)
    groups = zip(by_result.values(), results, strict=True)
    return {op: row for group, rows in groups for op, row in zip(group, rows, strict=True)}


def _pairs(values, scalars):
    if scalars:
        return np.stack([values, np.roll(values, 5)])
    return np.stack([np.repeat(values, EDGES), np.tile(values, EDGES)])


def are_same(one, other):
    """Bit for bit, except that any NaN is as good as another."""
    same = one.view(f"u{one.itemsize}") == other.view(f"u{other.itemsize}")
    return same | ((one != one) & (other != other))

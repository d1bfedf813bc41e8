"""All that the Lane fallback lets through gives the same result under both semantics."""

import functools

import jax
import numpy as np
import pytest

from mosaic_opt.jax_internals import user_lines
from mosaic_opt.jax_internals.hook import lane_agreement as agreement
from mosaic_opt.jax_internals.releases import pallas
from mosaic_passes.core import releases
from support.kernels import both_semantics, lane_kernels
from support.kernels.both_semantics import arithmetic, bitcast, cast, has_rules

ARITHMETIC = {name: types for name, types in agreement.ARITHMETIC.items() if has_rules(name)}
KERNELS = {
    "reductions": functools.partial(lane_kernels.reductions, table=agreement.REDUCTIONS),
    **{
        name: getattr(lane_kernels, name)
        for name in ("values", "hopper", "blackwell", "sparse_mma", "remote_maximum")
    },
}


def differing(ops, scalars):
    # Layout inference takes more than linear time, but scalars have no layouts.
    size = len(ops) if scalars else 60
    ops, found = sorted(ops, key=lambda op: op.dtype), []
    for batch in (ops[start : start + size] for start in range(0, len(ops), size)):
        lane, warpgroup = (
            both_semantics.run(batch, lane=x, scalars=scalars) for x in (True, False)
        )
        found += [op for op in batch if not both_semantics.are_same(lane[op], warpgroup[op]).all()]
    return [(op.name, op.dtype) for op in found]


def equations(case):
    outer = jax.make_jaxpr(case.fn)(*case.args).jaxpr
    kernels = pallas.kernel_primitives()
    kernel = next(e for e in user_lines.equations_of(outer) if e.primitive in kernels)
    return list(user_lines.equations_of(pallas.body_of(kernel.params)))


@pytest.mark.parametrize("scalars", [False, True], ids=["arrays", "scalars"])
def test_arithmetic_and_casts_agree_on_edge_values(scalars):
    pairs = [(name, dtype) for name, types in ARITHMETIC.items() for dtype in types]
    # Under Warpgroup semantics, JAX compiles no negation of an array, and no bitcast of a scalar.
    ops = [arithmetic(*pair) for pair in pairs if scalars or pair != ("not", "bool")]
    ops += [cast(*pair) for pair in sorted(agreement.CASTS)]
    if not scalars:
        ops += [cast(*pair) for pair in sorted(agreement.ARRAY_CASTS)]
        ops += [bitcast(*pair) for pair in sorted(agreement.BITCASTS)]
    # One op that is known to differ shows that the comparison can fail.
    assert differing([*ops, cast("float32", "int8")], scalars) == [("cast to int8", "float32")]


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_gives_the_same_under_both(name):
    lane, warpgroup = KERNELS[name](True), KERNELS[name](False)
    expected = lane.simulate(*lane.args)
    actual = warpgroup.simulate(*lane.args, legalize=True, on_diagnostic=lambda _: None)
    for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_array_equal(got.astype(np.float64), wanted.astype(np.float64))


@pytest.mark.skipif(releases.NUMBERS < (0, 11), reason="the kernels do without some of them there")
def test_each_allowed_primitive_and_view_is_held_or_has_a_reason():
    held = [equation for build in KERNELS.values() for equation in equations(build(True))]
    setting = agreement.Setting()
    assert [found for e in held if (found := agreement.difference(e, setting))] == []
    allowed = {*agreement.STRUCTURE, *agreement.REDUCTIONS}
    assert set(filter(has_rules, allowed)) - set(map(agreement.name_of, held)) == set()
    assert agreement.VIEWS - {view for e in held for view in agreement.views_of(e)} == set()
    assert allowed.isdisjoint(agreement.UNSIMULATED)
    assert all(agreement.UNSIMULATED.values())


@pytest.mark.parametrize("name", ARITHMETIC)
def test_each_op_of_the_table_uses_its_primitive(name):
    op = arithmetic(name, agreement.ARITHMETIC[name][-1])
    value = np.zeros((), op.dtype)
    assert name in {e.primitive.name for e in jax.make_jaxpr(op.function)(value, value).eqns}

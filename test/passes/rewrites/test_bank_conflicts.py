"""The loads and stores that rewrites make give NumPy's results, and have no bank conflicts."""

import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from support.case import BLACKWELL
from support.kernels.through_smem import (
    F16,
    F32,
    I8,
    dot,
    in_two_warpgroups,
    stored_in_each_step,
    summed,
    with_mma,
)

pytestmark = pytest.mark.slow


def of_product(function):
    return with_mma(lambda mma, a, b: function(mma(a, b)), (24, 64), (64, 64))


def chained(mma, a, b, c):
    return mma(mma(a, b.T).astype(F16), c)


def in_registers(a, b):
    return plgpu.mma(jnp.zeros((a.shape[0], b.shape[1]), F32), a[...], b[...])


def rolled(x):
    return jnp.concatenate([x[3:], x[:3]])


CASES = {
    "slice": lambda: of_product(lambda x: x[3:19, 8:40]),
    "concatenation": lambda: of_product(lambda x: jnp.concatenate([x.astype(F16)] * 2)),
    "reshape": lambda: of_product(lambda x: x.reshape(-1)),
    "trips of odd rows in two warpgroups": lambda: in_two_warpgroups(rolled, (21, 64)),
    "an mma's result as an LHS": lambda: summed(
        lambda *refs: chained(in_registers, *refs),
        *((16, 64), (64, 64), (64, 32)),
        reference=lambda *arrays: chained(dot, *arrays),
    ),
    "into a swapped MMA": lambda: with_mma(chained, (8, 64), (32, 64), (32, 128)),
    "float32 loaded": lambda: with_mma(
        lambda mma, a, b, c: mma(a, b.T) + c[...], (40, 32), (96, 32), (40, 96), dtype=F32
    ),
    "float32 stored": lambda: stored_in_each_step(24, 64, F32, rows=72),
    "an LHS of 12 rows": lambda: with_mma(lambda mma, a, b: mma(a[...], b), (12, 64), (64, 64)),
    "20 rows stored, past the array's end": lambda: stored_in_each_step(20, 64, F16, rows=70),
    "a float32 LHS on Blackwell": lambda: with_mma(
        lambda mma, a, b: mma(a[...] * 2, b.T), (64, 32), (64, 32), dtype=F32, arch=BLACKWELL
    ),
    "transpose": lambda: summed(lambda a: (a[...] * 2).T, (64, 64)),
    "a dot's RHS of bytes": lambda: summed(
        lambda a, b: dot(a[...], b[...]), (64, 32), (32, 128), dtype=I8
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_adds_no_conflict(name):
    profile = mosaic_opt.Profile()
    remarks = CASES[name]().assert_simulates_right(legalize=True, profile=profile)
    assert remarks
    assert profile.total.bank_conflicts == 0, profile

"""A copy that JAX does not clip is reported just where it goes wrong, and is then mended."""

import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from support.case import line_of, swizzled
from support.kernels.edges import loads, stores

UNCHECKED = {"tma-overhang": "off", "tma-ignored-start": "off"}
UNDEFINED, PROMISED = plgpu.OOBFillMode.UNDEFINED, plgpu.OOBFillMode.PROMISE_IN_BOUNDS


def along_a_row(i):
    return 0, 64 * i


def in_the_first_matrix(i):
    return 0, 8 * i, 0


def from_before(i):
    return 4 * i - 2, 0


def rules_of(case):
    return [diagnostic.rule for diagnostic in case.check().diagnostics]


def is_right_unchecked(case):
    inputs, expected = case.example(None)
    try:
        return np.array_equal(case.simulate(*inputs, rules=UNCHECKED, checks=False), expected)
    except mosaic_opt.KernelError:
        return False


WRONG = {
    "past a row": stores((2, 96), (1, 64), along_a_row),
    "past a matrix": stores((2, 12, 32), (1, 8, 32), in_the_first_matrix, in_loop=True),
    "before the array": stores((8, 32), (4, 32), from_before),
    "under Lane semantics": stores((2, 96), (1, 64), along_a_row, lane=True),
    "a load from before the array": loads((8, 32), (4, 32), from_before, mode=UNDEFINED),
    "a broken promise": loads((6, 32), (4, 32), lambda i: (4 * i, 0), mode=PROMISED),
}
RIGHT = {
    "past the end of the array": stores((6, 32), (4, 32), lambda i: (4 * i, 0)),
    "past the last row": stores((2, 96), (1, 64), lambda i: (1, 64 * i)),
    "wholly before the array": stores((8, 32), (4, 32), lambda i: (4 * i - 4, 0)),
    "not contiguous": stores((2, 96), (2, 64), along_a_row),
    "swizzled": stores(
        (3, 16, 32), (1, 16, 32), lambda i: (i, 8 * i, 0), transforms=swizzled(128, "float32")
    ),
    "skipped by the data": stores((2, 96), (1, 64), along_a_row, guard="when"),
    "predicated on the data": stores((2, 96), (1, 64), along_a_row, guard="predicate"),
    "a load that fills with zeros": loads((8, 32), (4, 32), from_before),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_copy_that_goes_wrong_at_an_edge_is_reported_and_mended(name):
    assert rules_of(WRONG[name]) == ["tma-overhang"]
    assert not is_right_unchecked(WRONG[name])
    found = WRONG[name].assert_simulates_right(legalize=True)
    assert {d.rule for d in found} - {"slow-rewrite"} == {"tma-overhang"}


@pytest.mark.parametrize("name", RIGHT)
def test_a_copy_that_is_right_at_its_edge_is_left_alone(name):
    assert RIGHT[name].assert_simulates_right(legalize=True) == []


@pytest.mark.parametrize("in_loop", [False, True])
def test_the_last_of_many_blocks_is_seen(in_loop):
    case = stores((2, 64 * 300 - 32), (1, 64), along_a_row, steps=300, in_loop=in_loop)
    [error] = case.check().diagnostics
    assert (error.file, error.line) == line_of(stores, "predicate=")
    assert "store at [0, 19136] overhangs the 2x19168 f32 GMEM array" in error.message


@pytest.mark.parametrize(("layout", "is_ignored"), [(plgpu.Layout.WGMMA, True), (None, False)])
def test_a_start_outside_an_array_of_one_inferred_tile(layout, is_ignored):
    case = loads((128, 8), (64, 8), lambda i: (64 * i, 8 * i - 8), layout=layout)
    assert ("tma-ignored-start" in rules_of(case)) == is_ignored
    assert is_right_unchecked(case) != is_ignored
    case.assert_simulates_right(legalize=True)

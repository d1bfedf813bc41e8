"""Where padding has no place, the data passes through SMEM, and the result stays the same."""

from functools import partial

import pytest

from support.kernels import slow_ways as kernels
from support.kernels.side_operands import NVFP4

DETACHED, STAGED = "pass through SMEM", "took the values that are stored"
WHOLE = "from whole stages"
sparse = partial(kernels.sides_from_registers, sparse=True, steps=1)

CASES = {
    "n_of_a_pair_is_the_next_m": (DETACHED, partial(kernels.pair_multiplies_again, 128, 40, True)),
    "attention_in_a_pair": (DETACHED, partial(kernels.pair_attention, 128, 24, 32)),
    "stages_as_many_as_rows": (DETACHED, kernels.stages_as_many_as_rows),
    "accumulator_as_lhs": ("took the LHS", partial(kernels.accumulator_is_the_next_lhs, 128, 20)),
    "scales": (STAGED, partial(kernels.sides_from_registers, 136, 16, 48, NVFP4, steps=1)),
    "scales_beside_whole_operands": (STAGED, partial(kernels.sides_from_registers, 128, 16, 128)),
    "metadata_of_a_legal_shape": (STAGED, partial(sparse, 128, 16, 128, ("float16", None, 1))),
    "metadata_and_scales": (STAGED, partial(sparse, 8, 16, 32)),
    "window_at_any_column": (WHOLE, partial(kernels.window_at_any_column, 128, 60, 5, 37)),
    "odd_chunks_of_stages": (WHOLE, partial(kernels.chunks_of_two_stages, 44, 5, 7)),
    "pair_starts_from_parts": (WHOLE, partial(kernels.pair_starts_from_parts, 128, 40, 12)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_slow_way_equals_numpy(name):
    words, build = CASES[name]
    first, *others = build().assert_simulates_right(legalize=True)
    assert words in first.message
    assert {d.rule for d in others if d.severity != "remark"} <= {"slow-rewrite"}


def test_chunks_that_do_not_divide_their_stage_need_no_slow_way():
    [remark] = kernels.chunks_of_two_stages(100, 32, 32).assert_simulates_right(legalize=True)
    assert "SMEM;" not in remark.message

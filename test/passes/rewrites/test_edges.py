"""A copy that a rewrite deprives of its tensor map still stops at the edges of its array."""

import pytest

from mosaic_passes import load, run_pipeline
from support.case import swizzled
from support.kernels.edges import stores

# No block of 4 rows fits these tiles, so a rewrite takes them away.
MISFIT = {"transforms": swizzled(128, "float32")}


def in_a_matrix(i):
    return 0, 4 * i, 0


@pytest.mark.parametrize(
    ("case", "is_guarded"),
    [
        (stores((2, 6, 32), (1, 4, 32), in_a_matrix, by_data=[1, 0], **MISFIT), True),
        (stores((8, 32), (4, 32), lambda i: (i, 0), by_data=[-2, 6], **MISFIT), True),
        (stores((8, 32), (4, 32), lambda i: (4 * i, 0), by_data=[-1, 1], **MISFIT), False),
        (stores((2, 8, 32), (1, 4, 32), in_a_matrix, **MISFIT), False),
    ],
)
def test_a_start_is_tested_at_run_time_unless_it_is_known_to_be_harmless(case, is_guarded):
    found = case.assert_simulates_right(legalize=True)
    assert [d.rule for d in found] == ["tiling-shape"] + ["tma-overhang"] * is_guarded


def test_a_pass_that_runs_alone_sees_to_the_edges_too():
    case = stores((2, 6, 32), (1, 4, 32), in_a_matrix, by_data=[1, 0], **MISFIT)
    module = load(case.capture(), "kernel.mlir")
    found = run_pipeline(module, "mosaic-fit-transforms")
    assert [(d.severity, d.rule) for d in found][1:] == [("remark", "tma-overhang")]
    assert run_pipeline(module, "mosaic-legalize") == []

"""LLVM may merge a load into the statement that stores its value, which names another buffer."""

from support.composed.judging import judge_kernel
from support.composed.spec import Kernel, Output, Tiles
from support.composed.verdicts import LEGALIZED


def test_a_load_that_is_widened_for_a_store_is_inside_its_buffer():
    output = Output("int32", "staged", tiles=Tiles(swizzle=128, rows=4))
    verdict = judge_kernel(Kernel("sm_90a", "add", 60, 128, 32, output, "int8", "int32"), 30)
    assert verdict.outcome == LEGALIZED, verdict.details

"""A sample of the composed kernels, and the means by which they are judged and shrunk."""

import dataclasses
import sys

import pytest

import mosaic_opt
from mosaic_passes import Diagnostic
from support import programs
from support.case import Case
from support.composed import children, worker
from support.composed.__main__ import main
from support.composed.building import case_of
from support.composed.choices import Replayed
from support.composed.drawing import draw, kernel_for
from support.composed.judging import judge, judge_kernel, verdict_on_error
from support.composed.memory_steps import Chain, Exchange, StoredMask
from support.composed.shrinking import shrink
from support.composed.spec import Axis, Feed, Kernel, Operand, Output, Product, Spread, Tiles
from support.composed.steps import (
    Clip,
    Grouped,
    InBytes,
    Print,
    Reshape,
    Unused,
)
from support.composed.verdicts import AS_WRITTEN, FAILED, LEGALIZED, REFUSED, Verdict, summary

pytestmark = pytest.mark.slow

LEGAL = Kernel("sm_90a", "wgmma", 64, 16, 16, Output("float32", "store"))
TRIED_THRICE = Kernel(
    "sm_120",
    "mma",
    64,
    32,
    72,
    Output("float32", "store"),
    products=(
        Product(
            Operand(),
            Operand(outer=Axis(slack=64), k_major=False, tiles=Tiles(swizzle=64), batched=True),
        ),
    ),
    feed=Feed(steps=3, multicast=True),
    spread=Spread("cluster", 2),
    steps=(Chain(40, "bfloat16"), Exchange("float16")),
)


@pytest.mark.parametrize("seed", range(12))
def test_a_composed_kernel_is_right_or_refused_by_name(seed):
    verdict = judge_kernel(kernel := kernel_for(seed))
    assert verdict.outcome != FAILED, f"{verdict.reason}\n{kernel}\n{verdict.details}"


def test_a_refused_copy_and_a_lack_of_layouts_are_both_mended_and_told_once():
    found = case_of(TRIED_THRICE).assert_simulates_right(legalize=True)
    told = "\n".join(diagnostic.message for diagnostic in found)
    for words in ("padded the mma", "because JAX refuses it", "chose the register layouts"):
        assert told.count(words) == 1


@pytest.mark.parametrize(
    ("changes", "outcome", "reason"),
    [
        ({}, AS_WRITTEN, ""),
        ({"m": 24}, LEGALIZED, ""),
        ({"k": 4096}, REFUSED, "smem-budget"),
    ],
)
def test_the_judge_tells_the_outcomes_apart(changes, outcome, reason):
    verdict = judge_kernel(dataclasses.replace(LEGAL, **changes))
    assert (verdict.outcome, verdict.kind) == (outcome, reason)


_TCGEN05 = {"arch": "sm_100a", "op": "tcgen05", "m": 128, "n": 32}
_STAGED = Feed(steps=3, stages=2, rolled=True)
_LEGAL_KINDS = {
    "gather, pages and scatter": _TCGEN05
    | {"feed": _STAGED, "output": Output("float32", "staged", scattered=True)}
    | {"products": (Product(Operand(gathered=True), Operand(page=16)),)},
    "resident": {"k": 64, "feed": Feed("pipeline", 2), "spread": Spread("unrolled", 2)}
    | {"products": (Product(Operand(resident=True)),)},
    "halves": _TCGEN05 | {"halves": "dynamic", "feed": _STAGED},
    "sparse": _TCGEN05 | {"form": "sparse", "k": 128, "feed": _STAGED},
    "scaled": _TCGEN05 | {"form": "scaled", "k": 128, "dtype": "float8_e4m3fn", "feed": _STAGED},
    "paired": _TCGEN05 | {"paired": True, "spread": Spread("cluster", 2), "feed": _STAGED},
    "low-level wgmma": {"low_level": True, "feed": _STAGED, "output": Output("float32", "staged")},
    "low-level tcgen05": _TCGEN05 | {"low_level": True},
    "values": {"steps": (Print(), Unused("product"), StoredMask(True), Clip(120), InBytes("and"))},
    "reshapes": {"op": "add", "k": 32, "steps": (Reshape((32, 64)), Grouped(-1, 2))},
}


@pytest.mark.parametrize("kind", _LEGAL_KINDS)
def test_at_a_legal_shape_a_kind_is_right_with_no_rewrite_and_no_warning(kind):
    assert judge_kernel(dataclasses.replace(LEGAL, **_LEGAL_KINDS[kind])) == Verdict(AS_WRITTEN)


@pytest.mark.parametrize(("m", "n"), [(11, 32), (128, 24)], ids=["LHS", "RHS"])
def test_an_operand_of_a_collective_mma_is_relayed_in_both_blocks(m, n):
    feed = dataclasses.replace(_STAGED, staging="rows")
    changes = _LEGAL_KINDS["paired"] | {"m": m, "n": n, "feed": feed}
    verdict = judge_kernel(dataclasses.replace(LEGAL, **changes))
    assert verdict.outcome == LEGALIZED
    assert "into a buffer of its own" in verdict.details


def test_a_misaligned_access_may_be_replaced_as_the_layouts_are_chosen():
    output = Output("bfloat16", "staged", columns=Axis(gap=4), stages=2)
    kernel = dataclasses.replace(
        Kernel("sm_90a", "add", 11, 32, 228, output, "float32", states_layouts=True),
        products=(Product(Operand(k=Axis(slack=8))),),
        feed=Feed(staging="separate"),
        spread=Spread("cluster", 2),
        steps=(Exchange("int32"),),
    )
    verdict = judge_kernel(kernel, 30)
    assert verdict.outcome == LEGALIZED, verdict.details
    assert "[vector-alignment]" in verdict.details


def test_a_result_from_tmem_passes_through_a_union_to_another_shape():
    output = Output("float32", "staged", union="reshaped")
    verdict = judge_kernel(dataclasses.replace(LEGAL, **_TCGEN05 | {"n": 64}, output=output), 30)
    assert verdict.outcome == LEGALIZED
    assert "[union-transforms]" in verdict.details


@pytest.mark.parametrize(
    ("edges", "is_by_threads"),
    [
        ({}, False),
        ({"rows": Axis(slack=-8)}, True),
        ({"rows": Axis(start=-4, dynamic=True)}, True),
        ({"columns": Axis(start=4, slack=-4)}, True),
    ],
)
def test_a_store_still_stops_at_the_edges_once_its_buffer_is_untiled(edges, is_by_threads):
    output = Output("float32", "staged", tiles=Tiles(swizzle=32, rows=4), stages=2, **edges)
    kernel = Kernel("sm_90a", "add", 12, 8, 8, output, spread=Spread("unrolled", 3))
    verdict = judge_kernel(kernel)
    assert verdict.outcome == LEGALIZED
    assert ("wherever it overhangs its array" in verdict.details) == is_by_threads


def test_a_strided_load_that_starts_off_its_alignment_gets_a_tiled_layout():
    products = (Product(Operand(k=Axis(gap=1), pitched=False)),)
    changes = {"op": "add", "k": 4, "products": products, "feed": Feed("loads", steps=3)}
    verdict = judge_kernel(dataclasses.replace(LEGAL, **changes))
    assert verdict.outcome == LEGALIZED
    assert "layouts of the kernel's values" in verdict.details
    assert "[vector-alignment]" in verdict.details


def test_a_warning_of_the_simulator_is_a_failure_unless_the_kernel_earns_it():
    outside = Product(Operand(outer=Axis(start=64, slack=-64, hinted=True)))
    kernel = dataclasses.replace(LEGAL, products=(outside,))
    assert judge_kernel(kernel).outcome == AS_WRITTEN
    unearned = judge(case_of(kernel))
    assert (unearned.outcome, unearned.kind) == (FAILED, "load-outside-array")


def test_the_judge_flags_one_wrong_element():
    case = case_of(LEGAL)

    def example(rng):
        inputs, expected = case.example(rng)
        expected[0, 63, 15] += 1
        return inputs, expected

    verdict = judge(dataclasses.replace(case, example=example))
    assert (verdict.outcome, verdict.reason) == (FAILED, "wrong number, as written")
    assert verdict.details.startswith("1 of 1024 elements differ; at (0, 63, 15)")


def test_a_fault_while_running_is_a_failure():
    x = programs.X - 1
    verdict = judge(Case(programs.hang_if_negative, (x,), example=lambda rng: ([x], x)))
    assert (verdict.outcome, verdict.kind) == (FAILED, "deadlock")


def verdict_on(rule, message):
    return verdict_on_error(mosaic_opt.KernelError([Diagnostic(rule, "error", message)]))


def test_an_error_that_no_rule_explains_is_a_failure():
    assert verdict_on("lowering-failed", "AssertionError").outcome == FAILED


def test_refusals_that_differ_in_numbers_and_types_are_counted_together():
    verdicts = {
        3: verdict_on("mma-m", "M is 20; cannot pad it: the 20x64 f16 buffer is shared"),
        5: verdict_on("mma-m", "M is 7; cannot pad it: the 2x7x128 i8 buffer is shared"),
        6: Verdict(LEGALIZED),
        7: Verdict(AS_WRITTEN),
    }
    lines = [" ".join(line.split()) for line in summary(verdicts).splitlines()]
    assert "1 25.0% equal, legalized" in lines
    assert lines[-2:] == ["2 mma-m", "2 cannot pad it: the # T buffer is shared (seeds 3, 5)"]


def test_the_summary_sets_apart_slow_ways_and_refusals_for_memory_or_the_hardware():
    too_large = "M is 9; cannot pad it: the kernel would need 9 bytes of SMEM, 1 more than the 8"
    verdicts = {
        1: verdict_on("mma-k", "K is 9"),
        2: verdict_on("tmem-budget", "too many columns"),
        3: verdict_on("mma-m", too_large),
        4: Verdict(LEGALIZED, is_slow=True),
    }
    totals, inevitable, others = summary(verdicts).split("\n\n")
    assert totals.endswith("With a slow-rewrite warning: 1  (seeds 4)")
    assert inevitable.startswith("Refusals for memory or the hardware:")
    assert "tmem-budget  (seeds 2)" in inevitable
    assert inevitable.endswith("more than the #  (seeds 3)")
    assert " ".join(others.split()) == "Other refusals: 1 mma-k (seeds 1)"


def test_a_seed_gives_one_kernel_and_its_repr_gives_it_back():
    kernels = [kernel_for(seed) for seed in range(300)]
    assert kernels == [kernel_for(seed) for seed in range(300)]
    assert kernels == [worker.parse(repr(kernel)) for kernel in kernels]
    assert len(set(kernels)) == len(kernels)


def test_shrinking_keeps_only_what_the_failure_needs():
    def fails(kernel):
        return kernel.lane and kernel.dtype == "uint8"

    seed = next(s for s in range(10_000) if fails(kernel_for(s)) and kernel_for(s).steps)
    needed = {("Lane semantics", 0): 1, ("type", 0): 3}
    smallest = shrink(seed, fails, seconds=60)
    assert smallest == draw(Replayed(needed))
    assert len(repr(smallest)) < len(repr(kernel_for(seed)))


def test_a_child_that_crashes_or_hangs_costs_one_answer():
    script = f"""
import os, runpy, time
actions = {{"crash": os.abort, "hang": lambda: time.sleep(600), "talk": lambda: print("noise")}}
runpy.run_path({children.__file__!r})["serve"](lambda name: actions[name]() or name)
"""
    answers = children.ask_all([sys.executable, "-c", script], ["crash", "hang", "talk"], 1, 3)
    kinds = [a.args[0] if isinstance(a, children.ChildLost) else ["said", a] for _, a in answers]
    assert kinds == ["crash", "hang", ["said", "talk"]]


def test_the_command_prints_a_lost_worker_with_its_seed_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(worker, "COMMAND", [sys.executable, "-c", "raise SystemExit(3)"])
    assert main(["--first-seed=7", "--count=2", "--jobs=1"]) == 1
    out = capsys.readouterr().out
    assert out.startswith("seed 7: crash\nseed 8: crash\n")
    assert "2  crash  (seeds 7, 8)" in out


_OFF_TILE = Product(Operand(k=Axis(start=2, dynamic=True), k_major=False, tiles=Tiles(128)))
_GRAM_IN_REGISTERS = Product(Operand(k=Axis(gap=7), leaves_smem=True))

_ONE_TILE_WIDE = Product(Operand(k=Axis(hinted=True), pitched=False), Operand(k_major=False))
_ONE_TILE_HIGH = Product(Operand(leaves_smem=True), Operand(outer=Axis(start=-8, slack=-8)))
_RESIDENT_RHS = Product(b=Operand(k_major=False, resident=True))


@pytest.mark.parametrize(
    ("changes", "outcome", "reason"),
    [
        # A relay needs a swizzle, which the other operand's copy leaves in doubt.
        (
            {"n": 32, "k": 32, "dtype": "float8_e4m3fn", "feed": Feed("pipeline")}
            | {"products": (_ONE_TILE_WIDE,), "spread": Spread("loop", 2, "n")},
            LEGALIZED,
            "",
        ),
        # So does a copy that JAX refuses, of an operand whose array is one tile.
        (
            {"k": 64, "products": (_ONE_TILE_HIGH,), "feed": Feed(stages=2, staging="columns")},
            LEGALIZED,
            "",
        ),
        # The stated layout has no such number of columns.
        *(
            (
                _LEGAL_KINDS["paired"]
                | {"m": 64, "n": 56, "lane": lane, "states_layouts": True}
                | {"products": (Product(Operand(leaves_smem=True)),), "feed": Feed()},
                LEGALIZED,
                "",
            )
            for lane in (False, True)
        ),
        # The swap chooses layouts while a scatter of one row still awaits its threads.
        (
            _TCGEN05
            | {"m": 1, "n": 128, "k": 8, "products": (_RESIDENT_RHS,)}
            | {"output": Output("float32", "staged", scattered=True)},
            LEGALIZED,
            "",
        ),
        # The two sides of one buffer would take different swizzles, and both are too wide for K.
        (
            _TCGEN05
            | {"m": 64, "n": 64, "gram": True}
            | {"products": (Product(Operand(k_major=False)),)},
            LEGALIZED,
            "",
        ),
        # JAX would ignore the start in an array of one inferred tile, and read NaN.
        (
            {"op": "mma", "m": 24, "n": 32, "k": 8, "dtype": "float32"}
            | {"products": (Product(b=Operand(k=Axis(start=-8))),)},
            LEGALIZED,
            "",
        ),
        # Inference takes a swizzle that is too wide for K, though the array is narrower than it.
        (
            _TCGEN05
            | {"n": 96}
            | {"products": (Product(b=Operand(outer=Axis(slack=-80), k_major=False)),)},
            LEGALIZED,
            "",
        ),
        # JAX would round the start down to a tile.
        (
            {"op": "mma", "n": 32, "lane": True, "states_layouts": True, "products": (_OFF_TILE,)},
            LEGALIZED,
            "",
        ),
        # JAX fails an assertion.
        (
            {"arch": "sm_100a", "op": "tcgen05", "m": 128, "n": 65}
            | {"steps": (Chain(n=32, reuses_tmem=True),)},
            LEGALIZED,
            "",
        ),
        # One buffer has its padding zeroed, and is loaded as 8-bit floats that are masked.
        (
            {"n": 64, "k": 9, "dtype": "float8_e5m2", "gram": True, "feed": Feed(kind="pipeline")}
            | {"products": (_GRAM_IN_REGISTERS,)},
            LEGALIZED,
            "",
        ),
        # The layout that a reshape gives does not nest with the tiles of a remote store.
        (
            {"op": "mma", "m": 128, "n": 24, "feed": Feed(kind="loads")}
            | {"spread": Spread("cluster", 2), "steps": (Reshape((64, 48)), Exchange("float32"))},
            LEGALIZED,
            "",
        ),
        # Both operands have the same padding zeroed, in several pieces.
        (
            {"arch": "sm_100a", "op": "tcgen05", "m": 104, "n": 104, "k": 104, "squares": True}
            | {"products": (Product(Operand(k=Axis(slack=16, dynamic=True))),)}
            | {"feed": Feed(steps=2, staging="separate", rolled=True)},
            LEGALIZED,
            "",
        ),
        # A multicast into columns is not contiguous, with tiles or without.
        (
            {"op": "mma", "m": 32, "n": 64, "k": 64, "dtype": "float8_e5m2"}
            | {"products": (Product(b=Operand(k_major=False)),), "spread": Spread("cluster", 2)}
            | {"feed": Feed(steps=2, stages=2, staging="columns", multicast=True)},
            LEGALIZED,
            "",
        ),
    ],
)
def test_kernels_that_the_generator_has_found(changes, outcome, reason):
    verdict = judge_kernel(dataclasses.replace(LEGAL, **changes))
    assert (verdict.outcome, verdict.reason) == (outcome, reason), verdict.details


def test_a_masked_store_takes_over_a_union_from_the_operands_of_a_lane_kernel():
    output = Output("float16", "staged", tiles=Tiles(swizzle=128), union="operands")
    steps = (StoredMask(dtype="bool"),)
    changes = {"n": 64, "k": 32, "lane": True, "states_layouts": True, "steps": steps}
    changes |= {"output": output, "feed": Feed(staging="separate")}
    verdict = judge_kernel(dataclasses.replace(LEGAL, **_TCGEN05 | changes), 30)
    assert verdict.outcome == LEGALIZED, verdict.details

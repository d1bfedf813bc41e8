"""Exchanges within a warp, against lists of 32 lanes."""

import functools
import operator

import numpy as np
import pytest

from mosaic_sim.ptx.errors import Deadlock, UndefinedBehavior
from support import snippets
from support.kernels.elementwise import assert_same_floats, evaluate

THREADS = np.arange(128, dtype=np.uint32)
LANES = THREADS % 32
VALUES = np.random.default_rng(0).integers(-(2**31), 2**31, 128, np.int32)
MASKS = {
    "whole": np.full(128, 2**32 - 1, np.uint32),
    "halves": np.where(LANES < 16, 0xFFFF, 0xFFFF0000).astype(np.uint32),
    "alternate": np.uint32(0x55555555) << LANES % 2,
}


def groups(masks, values):
    """For each thread, the values of its members by lane."""
    return [
        {lane: values[i - i % 32 + lane].item() for lane in range(32) if mask >> lane & 1}
        for i, mask in enumerate(masks.tolist())
    ]


def run(body, **options):
    store = "st.global.u32 [%own0], %r0;"
    start = "and.b32 %r1, %thread, 31; mov.u32 %r0, 999;"
    return snippets.run(start + body + store, np.full(128, 999, np.int32), **options)[0].tolist()


@pytest.mark.parametrize("width", [32, 8])
@pytest.mark.parametrize(
    ("mode", "target"),
    [
        ("up", lambda lane, width: lane % width - 3),
        ("down", lambda lane, width: lane % width + 3),
        ("bfly", lambda lane, width: lane % width ^ 3),
        ("idx", lambda lane, width: 3),
    ],
)
def test_shuffle_stays_within_its_segment(mode, target, width):
    c = 32 - width << 8 | (0 if mode == "up" else 31)
    code = f"shfl.sync.{mode}.b32 %r0|%p0, %thread, 35, {c}, -1; @!%p0 add.u32 %r0, %r0, 1000;"
    expected = [
        i - i % width + target(i, width) if 0 <= target(i, width) < width else i + 1000
        for i in range(128)
    ]
    assert run(code) == expected


def test_shuffle_with_lanes_and_a_clamp_in_registers():
    lanes, clamps = THREADS * 7, np.full(128, 20, np.uint32)
    actual = evaluate("shfl.sync.idx.b32 {0}, {1}, {2}, {3}, -1;", np.int32, VALUES, lanes, clamps)
    assert (actual == VALUES[THREADS - LANES + np.where(lanes % 32 > 20, LANES, lanes % 32)]).all()


def test_shuffle_from_an_absent_lane_gives_poison():
    code = "setp.lt.u32 %p0, %r1, 16; @%p0 shfl.sync.down.b32 %r0, %r1, 8, 31, 0xffff;"
    assert run(code) == [*range(8, 16), *[-1] * 8, *[999] * 16] * 4


@pytest.mark.parametrize("mask", ["-1", "%r2"])
def test_an_exchange_waits_for_members_that_come_late(mask):
    code = f"""
        mov.u32 %r2, -1; mov.u32 %r3, 1; setp.eq.u32 %p0, %r1, 5; @%p0 bra late;
        meet: redux.sync.add.u32 %r0, %r3, {mask}; bra done;
        late: mov.u32 %r3, 100; bra meet;
        done:
    """
    assert run(code) == [131] * 128


@pytest.mark.parametrize("mask", ["-1", "%r2"])
def test_threads_that_exited_or_never_started_take_no_part(mask):
    code = f"""
        mov.u32 %r2, -1; setp.lt.u32 %p0, %r1, 2; @%p0 exit;
        redux.sync.add.u32 %r0, 1, {mask};
    """
    assert run(code, threads=40)[:40] == [999, 999, *[30] * 30, 999, 999, *[6] * 6]


def test_a_member_that_never_comes_is_a_deadlock():
    code = """
        setp.eq.u32 %p0, %r1, 0; @!%p0 bra others;
        vote.sync.ballot.b32 %r0, %p0, 3;
        others: bar.sync 0;
    """
    with pytest.raises(Deadlock, match=r"waiting at vote\.sync"):
        run(code)


def test_a_thread_must_be_in_its_own_mask():
    with pytest.raises(UndefinedBehavior, match="lane 16, but is 0x0000ffff"):
        run("shfl.sync.idx.b32 %r0, %r1, 0, 31, 0xffff;")


def test_elect_picks_one_member():
    assert run("elect.sync _|%p0, -1; selp.u32 %r0, 1, 0, %p0;") == [1, *[0] * 31] * 4
    code = "elect.sync {0}|%p8, {1}; @%p8 add.u32 {0}, {0}, 100;"
    assert (
        evaluate(code, np.int32, MASKS["halves"]).tolist() == [100, *[0] * 15, 116, *[16] * 15] * 4
    )


def test_active_mask():
    code = "setp.ge.u32 %p0, %thread, 100; @%p0 activemask.b32 %r0;"
    assert run(code) == [999] * 100 + [-16] * 28


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
def test_votes(masks):
    votes = (THREADS < 48) | (THREADS > 96) & (VALUES > 0)
    members = groups(masks, votes)
    for mode, model in {"all": all, "any": any, "uni": lambda v: len(set(v)) == 1}.items():
        actual = evaluate(f"vote.sync.{mode}.pred", bool, votes, masks)
        assert actual.tolist() == [model(group.values()) for group in members]
    ballots = evaluate("vote.sync.ballot.b32 {0}, !{1}, {2};", np.uint32, votes, masks)
    assert ballots.tolist() == [sum(1 << i for i in group if not group[i]) for group in members]


@pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
def test_match(masks):
    values = np.where(THREADS < 48, 0, VALUES % 3).astype(np.uint64) << 40
    matching = [
        sum(1 << lane for lane in group if group[lane] == own)
        for own, group in zip(values, groups(masks, values), strict=True)
    ]
    assert evaluate("match.any.sync.b64", np.uint32, values, masks).tolist() == matching
    code = "match.all.sync.b64 {0}|%p8, {1}, {2}; @!%p8 add.u32 {0}, {0}, 1;"
    assert (evaluate(code, np.uint32, values, masks) == np.where(masks == matching, masks, 1)).all()


@pytest.mark.parametrize("masks", ["whole", "alternate"])
@pytest.mark.parametrize(
    ("form", "combine"),
    [
        ("add.s32", operator.add),
        ("min.s32", min),
        ("max.u32", max),
        ("and.b32", operator.and_),
        ("or.b32", operator.or_),
        ("xor.b32", operator.xor),
    ],
)
def test_integer_reductions(form, combine, masks):
    values = (VALUES >> 1 & ~256 | 4096).view(np.int32 if "s32" in form else np.uint32)
    expected = [functools.reduce(combine, g.values()) % 2**32 for g in groups(MASKS[masks], values)]
    assert evaluate(f"redux.sync.{form}", np.uint32, values, MASKS[masks]).tolist() == expected


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("min", [-7, -0.0, -3, np.nan]),
        ("max", [2, 0, -1, np.nan]),
        ("max.NaN", [2, 0, np.nan, np.nan]),
        ("max.abs", [7, 0, 3, np.nan]),
    ],
)
def test_float_reductions(form, expected):
    warps = [[1, -7, 2, -5], [0, -0.0, 0, -0.0], [-1, np.nan, -3, -2], [np.nan] * 4]
    values = np.tile(np.float32(warps), 8).ravel()
    actual = evaluate(f"redux.sync.{form}.f32 {{0}}, {{1}}, -1;", np.float32, values)
    assert_same_floats(actual, np.repeat(expected, 32))

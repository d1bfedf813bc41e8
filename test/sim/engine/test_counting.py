import pickle

import numpy as np
import pytest

import mosaic_sim
from mosaic_sim.engine.counting import InstructionCounts
from support import snippets
from support.counting import counting
from support.snippets import assemble

# Warp w of the four loops w + 1 times. Warps 2 and 3 take a detour with half of their threads.
KERNEL = """.version 9.2
.target sm_100a
.address_size 64
.visible .entry counted()
{
.reg .pred %p<3>;
.reg .b32 %r<4>;
mov.u32 %r0, %tid.x;
shr.u32 %r1, %r0, 5;
top: sub.s32 %r1, %r1, 1; setp.ge.s32 %p0, %r1, 0; @%p0 bra top;
setp.eq.u32 %p1, %r0, 40;
@%p1 xor.b32 %r1, %r1, 1;
and.b32 %r2, %r0, 65; setp.eq.u32 %p2, %r2, 65; @%p2 bra detour;
back: shfl.sync.idx.b32 %r3, %r1, 1, 31, -1;
ret;
detour: not.b32 %r1, %r1; bra back;
}
"""


def run(program, **options):
    return program.run(mosaic_sim.Launch([]), mosaic_sim.GlobalMemory(), **options)


@pytest.mark.parametrize("lockstep", [True, False])
def test_an_instruction_counts_once_for_each_warp(lockstep):
    assemble(KERNEL, "sm_100a")
    program = mosaic_sim.Program(KERNEL)
    counts = program.count_instructions()
    run(program, lockstep=lockstep)
    assert counts.issued["sub.s32"] == counts.executed["sub.s32"] == 1 + 2 + 3 + 4
    assert (counts.issued["xor.b32"], counts.executed["xor.b32"]) == (4, 1)
    assert counts.issued["not.b32"] == 2
    assert counts.issued["shfl.sync.idx.b32"] == 4


def test_counting_starts_when_it_is_asked_for_and_changes_no_step():
    program = mosaic_sim.Program(KERNEL)
    steps = run(program)
    counts = program.count_instructions()
    assert [run(program), run(program)] == [steps, steps]
    assert counts.issued["mov.u32"] == 2 * 4


def test_counts_from_another_process_can_be_added():
    program, total = mosaic_sim.Program(KERNEL), InstructionCounts()
    part = program.count_instructions()
    run(program)
    for _ in range(2):
        total.add(pickle.loads(pickle.dumps(part)))
    run(program)
    assert total == part
    assert total.issued["sub.s32"] == 20


def total(count, body, *arrays, **options):
    with counting() as runs:
        snippets.run(body, *arrays, smem_bytes=32768, **options)
    return sum(getattr(work, count) for work in runs[0].by_pc.values())


def strided(stride):
    return f"mad.lo.u32 %r0, %thread, {stride}, %smem;"


V2, V4 = "{%r1, %r2}", "{%r1, %r2, %r3, %r4}"
# The address of row `thread` of 128 bytes, with the 128-byte swizzle.
SWIZZLED = strided(128) + "and.b32 %r5, %thread, 7; mad.lo.u32 %r0, %r5, 16, %r0;"
# Threads i and i + 16 are 128 bytes apart.
HALVES = "and.b32 %r5, %thread, 15; shr.u32 %r6, %thread, 4; mad.lo.u32 %r0, %r5, 4, %smem;"
HALVES += "mad.lo.u32 %r0, %r6, 128, %r0;"
# For one warp: the passes beyond one for each request.
CONFLICTS = {
    "consecutive words": (strided(4) + "ld.shared.b32 %r1, [%r0];", 0),
    "one word for all": (strided(0) + "ld.shared.b32 %r1, [%r0];", 0),
    "bytes of one word": (strided(1) + "ld.shared.u8 %r1, [%r0];", 0),
    "every other word": (strided(8) + "ld.shared.b32 %r1, [%r0];", 1),
    "an odd stride": (strided(132) + "st.shared.b32 [%r0], %r1;", 0),
    "a column": (strided(128) + "st.shared.b32 [%r0], %r1;", 31),
    "a column of halves": (strided(64) + "st.shared.b16 [%r0], %h1;", 15),
    "the worst bank decides": (HALVES + "ld.shared.b32 %r1, [%r0];", 1),
    "consecutive pairs": (strided(8) + f"ld.shared.v2.b32 {V2}, [%r0];", 0),
    "every other pair": (strided(16) + "ld.shared.b64 %d1, [%r0];", 2 * 1),
    "a column of pairs": (strided(128) + f"st.shared.v2.b32 [%r0], {V2};", 2 * 15),
    "consecutive quads": (strided(16) + f"ld.shared.v4.b32 {V4}, [%r0];", 0),
    "every other quad": (strided(32) + f"ld.shared.v4.b32 {V4}, [%r0];", 4 * 1),
    "a column of quads": (strided(128) + f"st.shared.v4.b32 [%r0], {V4};", 4 * 7),
    "swizzled quads": (SWIZZLED + f"st.shared.v4.b32 [%r0], {V4};", 0),
    "quads with gaps": (strided(32) + "ld.shared.v4.b32 {_, %r2, _, %r4}, [%r0];", 4 * 1),
    "five threads": (
        strided(128) + "setp.lt.u32 %p0, %thread, 5; @%p0 ld.shared.b32 %r1, [%r0];",
        4,
    ),
    "threads 6 to 9, in two quarters": (
        strided(128) + "sub.u32 %r5, %thread, 6; setp.lt.u32 %p0, %r5, 4;"
        f"@%p0 ld.shared.v4.b32 {V4}, [%r0];",
        2 * 1,
    ),
    "a generic address": (
        strided(128) + "cvt.u64.u32 %d0, %r0; cvta.shared.u64 %d0, %d0; ld.b32 %r1, [%d0];",
        31,
    ),
    "an atomic": (strided(8) + "atom.shared.add.u32 %r1, [%r0], 1;", 1),
    "cp.async": (
        strided(64) + "cp.async.cg.shared.global [%r0], [%own0], 16; cp.async.wait_all;",
        4 * 3,
    ),
    "a bulk copy": (
        "cp.async.bulk.global.shared::cta.bulk_group [%own0], [%smem], 16;"
        "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
        0,
    ),
    "one plain matrix": (
        strided(128) + "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r0];",
        7,
    ),
    "four matrices with rows of 64 bytes": (
        strided(64) + f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {V4}, [%r0];",
        4 * 3,
    ),
    "swizzled matrices": (SWIZZLED + f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {V4}, [%r0];", 0),
    "stmatrix": (strided(32) + f"stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r0], {V2};", 2 * 1),
}


@pytest.mark.parametrize("name", CONFLICTS)
def test_bank_conflicts_of_one_warp(name):
    body, expected = CONFLICTS[name]
    assert total("bank_conflicts", body, np.zeros((32, 16), np.uint8), threads=32) == expected


@pytest.mark.parametrize("lockstep", [True, False])
def test_warps_do_not_conflict_with_one_another(lockstep):
    body = strided(8) + "ld.shared.b32 %r1, [%r0];"
    assert total("bank_conflicts", body, threads=256, lockstep=lockstep) == 8 * 1


def test_two_blocks_have_banks_of_their_own():
    body = strided(128) + (
        "and.b32 %r1, %thread, 1; mapa.shared::cluster.u32 %r0, %r0, %r1;"
        "ld.shared::cluster.b32 %r1, [%r0]; barrier.cluster.arrive; barrier.cluster.wait;"
    )
    pair = {"grid": (2, 1, 1), "cluster": (2, 1, 1), "threads": 32}
    assert total("bank_conflicts", body, **pair) == 2 * 2 * 15


@pytest.mark.parametrize(
    ("body", "read", "written"),
    [
        (f"ld.global.v2.b32 {V2}, [%own0]; st.global.b16 [%own0], %h1;", 128 * 8, 128 * 2),
        ("red.global.add.u32 [%own0], 1;", 128 * 4, 128 * 4),
        ("cp.async.ca.shared.global [%smem], [%own0], 16, 6; cp.async.wait_all;", 128 * 6, 0),
        (
            "setp.eq.u32 %p0, %thread, 0;"
            "@%p0 cp.async.bulk.global.shared::cta.bulk_group [%arg0], [%smem], 1024;"
            "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;",
            0,
            1024,
        ),
    ],
)
def test_bytes_of_global_memory(body, read, written):
    array = np.zeros((128, 16), np.uint8)
    assert total("gmem_bytes_read", body, array) == read
    assert total("gmem_bytes_written", body, array) == written


def test_each_warp_has_an_mma_sync_of_its_own():
    body = f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {V4}, {V4}, {V2}, {V4};"
    assert total("mma_flops", body, threads=96) == 3 * 2 * 16 * 8 * 16

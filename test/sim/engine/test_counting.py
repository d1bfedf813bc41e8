import pytest

import mosaic_sim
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

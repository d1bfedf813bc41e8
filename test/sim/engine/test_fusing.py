"""A long run fuses its stretches and recalls their results, which must change nothing."""

import random

import numpy as np
import pytest

from mosaic_sim.engine import fusing, scheduler
from support.snippets import run

# Each gets a result and three sources. The immediates differ from one use to the next.
WORDS = [
    "mov.b32 {0}, {1};",
    "mov.b32 {0}, {i};",
    "add.s32 {0}, {1}, {i};",
    "mad.lo.u32 {0}, {1}, {2}, {3};",
    "mul.hi.s32 {0}, {1}, {2};",
    "shl.b32 {0}, {1}, {i};",
    "shr.s32 {0}, {1}, {i};",
    "shr.u32 {0}, {1}, {2};",
    "prmt.b32 {0}, {1}, {2}, {i};",
    "prmt.b32 {0}, {1}, {2}, {3};",
    "bfe.s32 {0}, {1}, {i}, 7;",
    "bfi.b32 {0}, {1}, {2}, 3, {i};",
    "dp4a.u32.s32 {0}, {1}, {2}, {3};",
    "cvt.rn.f32.s32 {0}, {1};",
    "cvt.rn.f32.u32 {0}, {1}; ex2.approx.ftz.f32 {0}, {0};",
    "cvt.rn.f32.s32 {0}, {1}; fma.rn.f32 {0}, {0}, 0f3fb8aa3b, {0};",
    "cvt.rn.bf16x2.f32 {0}, {1}, {2};",
    "cvt.rn.satfinite.e4m3x2.f32 %h{n}, {1}, {2}; cvt.u32.u16 {0}, %h{n};",
    "mov.b32 {{%h{n}, %h15}}, {1}; mov.b32 {0}, {{%h15, %h{n}}};",
    "mul.wide.u32 %d{n}, {1}, {2}; shr.u64 %d{n}, %d{n}, {i}; cvt.u32.u64 {0}, %d{n};",
    "setp.lt.s32 %p{n}, {1}, {2}; selp.b32 {0}, {3}, {i}, %p{n};",
    # These end a stretch.
    "lop3.b32 {0}, {1}, {2}, {3}, 0x96;",
    "@!%p15 xor.b32 {0}, {1}, {2};",
]
KEPT = 16


def program(rng):
    """A loop whose blocks some threads skip. Registers beyond the kept ones are temporary."""
    lines = [f"ld.global.u32 %r{i}, [%own0+{4 * i}];" for i in range(KEPT)]
    lines += ["mov.u32 %r299, 0;", "LOOP:", "and.b32 %r15, %r299, 1;"]
    for block in range(6):
        threads = rng.choice([32, 45, 128, 128])
        lines += [f"setp.ge.u32 %p15, %thread, {threads};", f"@%p15 bra AFTER{block};"]
        # Those that depend on the counter alone come again.
        known = [15] if rng.random() < 0.4 else list(range(KEPT))
        for level in range(rng.randint(1, 4)):
            word, first = rng.choice(WORDS), KEPT + 40 * block + 8 * level
            results = range(first, first + rng.choice([1, 2, 8]))
            for n, result in enumerate(results):
                registers = [f"%r{i}" for i in (result, *rng.choices(known[-12:], k=3))]
                lines.append(word.format(*registers, n=n, i=rng.randrange(40)))
            known += results
        lines += [f"mov.b32 %r{rng.randrange(KEPT - 1)}, %r{each};" for each in known[-3:]]
        lines += [f"AFTER{block}:", f"add.u32 %r{block}, %r{block}, %r{14 - block};"]
    lines += ["add.u32 %r299, %r299, 1;", "setp.lt.u32 %p14, %r299, 7;", "@%p14 bra LOOP;"]
    return "\n".join(lines + [f"st.global.u32 [%own0+{4 * i}], %r{i};" for i in range(KEPT)])


@pytest.mark.parametrize("seed", range(40))
def test_a_fused_run_gives_the_same_bits(seed, monkeypatch):
    body = program(random.Random(seed))
    x = np.random.default_rng(seed).integers(0, 2**32, (128, KEPT), np.uint32)
    [plain] = run(body, x, lockstep=seed % 4 > 0)
    plans, start = [], fusing._Plan.__init__
    monkeypatch.setattr(fusing._Plan, "__init__", lambda *args: plans.append(start(*args)))
    monkeypatch.setattr(scheduler, "_STEPS_BETWEEN_REPORTS", 10)
    np.testing.assert_array_equal(run(body, x, lockstep=seed % 4 > 0)[0], plain)
    assert len(plans) > 6

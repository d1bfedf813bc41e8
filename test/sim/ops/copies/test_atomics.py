"""`atom` and `red`, against one thread after another in Python."""

import ml_dtypes
import numpy as np
import pytest

from mosaic_sim import Deadlock, InvalidAccess
from support.snippets import run

SEMANTICS = {
    "add": lambda r, s: r + s,
    "min": min,
    "max": max,
    "and": lambda r, s: r & s,
    "or": lambda r, s: r | s,
    "xor": lambda r, s: r ^ s,
    "inc": lambda r, s: 0 if r >= s else r + 1,
    "dec": lambda r, s: s if r == 0 or r > s else r - 1,
    "exch": lambda r, s: s,
}
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}
FORMS = """add.u32 add.s32 add.u64 add.f32 add.f64 min.u32 min.s32 max.s64 max.u64 and.b32 or.b64
xor.b32 inc.u32 dec.u32 exch.b32 exch.b64 add.noftz.f16 add.noftz.bf16 add.noftz.f16x2
add.noftz.bf16x2 add.v2.f32 add.v4.f32 min.noftz.v2.f16 max.noftz.v8.bf16 add.noftz.v4.bf16x2
max.noftz.v2.f16x2"""


def contend(form, cells, slots, operands, opcode="atom"):
    """The cells afterwards, and what each thread met. Thread 5 takes no part."""
    count = next((n for n in (2, 4, 8) if f".v{n}." in form), 1)
    bits = 8 * operands[0].nbytes // count
    letter = {16: "h", 32: "r", 64: "d"}[bits]
    places = {f"%{letter}{i + 1}": f"[%own2+{i * bits // 8}]" for i in range(count)}
    value = "{" + ", ".join(places) + "}" if count > 1 else f"%{letter}1"
    body = f"""setp.ne.u32 %p0, %thread, 5;
    ld.global.u32 %r0, [%own1]; mad.wide.u32 %d0, %r0, {operands[0].nbytes}, %arg0;
    {"".join(f"ld.global.b{bits} {name}, {place};" for name, place in places.items())}
    @%p0 {opcode}.relaxed.gpu.global.{form} {f"{value}," * (opcode == "atom")} [%d0], {value};
    {"".join(f"st.global.b{bits} {place}, {name};" for name, place in places.items())}"""
    cells, _, met = run(body, cells, np.asarray(slots, np.uint32), operands)
    return cells, met


@pytest.mark.parametrize("form", FORMS.split())
def test_threads_at_one_address_take_turns(form):
    operation, *modifiers, type_ = form.split(".")
    base = type_.removesuffix("x2")
    dtype = DTYPES.get(base) or {"s": "int", "f": "float"}.get(base[0], "uint") + base[1:]
    width = next((int(m[1]) for m in modifiers if m[0] == "v"), 1) * (1 + (base != type_))
    rng = np.random.default_rng(0)
    numbers = rng.uniform(-9, 9, (148, width))
    numbers = (numbers if "f" in base else numbers.astype(int)).astype(dtype)
    cells, operands, slots = numbers[:20], numbers[20:], rng.integers(0, 19, 128)
    wanted, wanted_met = cells.copy(), operands.copy()
    with np.errstate(over="ignore"):
        for thread in [*range(5), *range(6, 128)]:
            wanted_met[thread] = cell = wanted[slots[thread]]
            cell[:] = list(map(SEMANTICS[operation], cell, operands[thread]))
    after, met = contend(form, cells, slots, operands)
    np.testing.assert_array_equal(after, wanted)
    np.testing.assert_array_equal(met, wanted_met)
    if operation != "exch":
        np.testing.assert_array_equal(contend(form, cells, slots, operands, "red")[0], wanted)


@pytest.mark.parametrize(("operation", "zero"), [("min", -0.0), ("max", 0.0)])
def test_min_and_max_skip_nan_and_order_the_zeros(operation, zero):
    cells = np.array([[np.nan, 2, 0.0, -0.0]] * 128, np.float16)
    operands = np.array([[1, np.nan, -0.0, 0.0]] * 128, np.float16)
    after, _ = contend(f"{operation}.noftz.v4.f16", cells, range(128), operands)
    assert after[0].tobytes() == np.array([1, 2, zero, zero], np.float16).tobytes()


def test_f32_subnormals_are_flushed_in_global_memory_alone():
    body = """mov.b32 %r0, 0x80000003; st.shared.b32 [%smem], %r0; st.global.b32 [%arg0], %r0;
    cvta.shared.u64 %d0, smem; red.add.f32 [%d0], %r0; red.add.f32 [%arg0], %r0;
    ld.shared.b32 %r1, [%smem]; st.global.b32 [%arg0+4], %r1;"""
    [out] = run(body, np.zeros(2, np.uint32), threads=1, smem_bytes=4)
    assert out.tolist() == [0x8000_0000, 0x8000_0006]


@pytest.mark.parametrize(("bits", "letter"), [(16, "h"), (32, "r"), (64, "d"), (128, "q")])
def test_the_first_match_wins_a_compare_and_swap(bits, letter):
    new = np.random.default_rng(0).integers(2, 256, (128, bits // 8), np.uint8)
    cell, expected = np.ones_like(new[0]), np.ones_like(new)
    expected[:7, -1] = 0
    a, b = f"%{letter}0", f"%{letter}1"
    body = f"""ld.global.b{bits} {a}, [%own1]; ld.global.b{bits} {b}, [%own2];
    atom.global.cas.b{bits} {a}, [%arg0], {a}, {b}; st.global.b{bits} [%own1], {a};"""
    after, met, _ = run(body, cell, expected, new)
    np.testing.assert_array_equal(after, new[7])
    np.testing.assert_array_equal(met, [cell] * 8 + [new[7]] * 120)


def test_a_spin_lock_admits_one_thread_of_the_grid_at_a_time():
    body = """L: atom.acquire.gpu.global.cas.b32 %r0, [%arg0], 0, 1;
    setp.ne.u32 %p0, %r0, 0; @%p0 bra L;
    ld.volatile.global.u32 %r1, [%arg0+4]; add.u32 %r1, %r1, 1; st.global.u32 [%arg0+4], %r1;
    atom.release.gpu.global.exch.b32 _, [%arg0], 0;"""
    [out] = run(body, np.zeros(2, np.uint32), threads=8, grid=(3, 1, 1))
    assert out.tolist() == [0, 24]


def test_a_lock_that_is_never_released_is_a_deadlock():
    body = "L: atom.global.exch.b32 %r0, [%arg0], 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra L;"
    with pytest.raises(Deadlock, match="spinning on offset 0 of array 0"):
        run(body, np.zeros(1, np.uint32), threads=2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("red.global.add.u32 [%arg0+2], 1;", "not aligned to 4"),
        ("red.global.add.u32 [%arg0+16], 1;", "outside array 0"),
        ("cvta.shared.u64 %d0, smem; red.add.v2.f32 [%d0], {%r0, %r1};", "cannot reach the shared"),
    ],
)
def test_bad_addresses_are_reported(body, message):
    with pytest.raises(InvalidAccess, match=message):
        run(body, np.zeros(4, np.uint32), smem_bytes=16)

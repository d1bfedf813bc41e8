"""The PTX parser reads back what was written, and answers any damage with `Unsupported` alone."""

from hypothesis import given
from hypothesis import strategies as st

from mosaic_sim import Unsupported
from mosaic_sim.ptx.operand_parser import parse_operands
from mosaic_sim.ptx.parser import parse
from mosaic_sim.ptx.syntax import Address, Immediate, Negated, Sink, Special, Vector
from support.properties import mutations, seeded

MODULE = r""".version 9.0
.target sm_90a
.extern .shared .align 1024 .b8 __dynamic_shmem__[];
.global .align 4 .b32 table[2][2] = {1, -2, 0x3, 04};
.func (.param .b32 out) twice(.param .b32 in) { .reg .b32 %t; ld.param.b32 %t, [in]; ret; }
.visible .entry k(.param .u64 .ptr .align 1 x) .maxntid 128, 1, 1
{
  .reg .b32 %r<4>, y; .reg .pred %p<2>;
  .loc 1 12 4
again: /* a comment */
  @!%p1 ld.global.v2.b32 {%r0, _}, [table + 4 * (1 << 1)];
  { .param .b32 a; call (a), twice, (a); }
  setp.lt.f32 %p0|%p1, -0f3F800000, 1.5e-1; // another
  cp.async.bulk.tensor [%r1 - 8], [x, {~1 & 0b11, %tid.x}];
  @%p0 bra again;
}
.file 1 "caf\303\251.py"
"""

# Each is a pair of a text and its meaning.
INTEGERS = st.builds(
    lambda n, spelling: (spelling.format(n), Immediate(n)),
    st.integers(0, 2**64 - 1),
    st.sampled_from(["{}", "{}U", "0x{:X}", "0{:o}", "0{:o}U", "0b{:b}"]),
)
FLOATS = st.integers(0, 2**32 - 1).map(lambda n: (f"0f{n:08X}", Immediate(n, 32))) | st.floats(
    allow_nan=False, allow_infinity=False
).map(lambda x: (f"{x:.17e}", Immediate(x)))
NAMES = st.sampled_from(["%a", "%tid.x", "%r$1"]).map(lambda name: (name, Special(name)))
SCALARS = INTEGERS | FLOATS | NAMES | st.just(("_", Sink()))
VECTORS = st.lists(SCALARS, min_size=1, max_size=4).map(
    lambda items: ("{" + ", ".join(t for t, _ in items) + "}", Vector(tuple(m for _, m in items)))
)
OPERANDS = st.one_of(
    SCALARS,
    VECTORS,
    NAMES.map(lambda name: (f"!{name[0]}", Negated(name[1]))),
    st.builds(lambda a, n: (f"[{a[0]}+{n}]", Address(a[1], n)), NAMES, st.integers(-999, 999)),
    st.builds(lambda a, v: (f"[{a[0]}, {v[0]}]", Address(a[1], 0, v[1].items)), NAMES, VECTORS),
)
# Python gives these operators the same precedence as PTX does.
EXPRESSIONS = st.recursive(
    st.integers(0, 99).map(str),
    lambda parts: (
        st.builds("{} {} {}".format, parts, st.sampled_from("+-*&|^"), parts)
        | st.builds("{}({})".format, st.sampled_from(["", "-", "~"]), parts)
    ),
    max_leaves=6,
)


@seeded(100)
@given(
    st.lists(st.lists(OPERANDS, max_size=4), max_size=4),
    st.sampled_from([" ", "\t", "\r\n", "/* ; */", " // }\n"]),
)
def test_instructions_are_read_as_they_were_written(instructions, space):
    body = "".join(
        f"op.{i} {', '.join(t for t, _ in each)}; " for i, each in enumerate(instructions)
    )
    *read, _ = parse(f".entry k() {{ {body} }}".replace(" ", space)).instructions
    assert [(i.opcode, i.operands) for i in read] == [
        (f"op.{i}", tuple(meaning for _, meaning in each)) for i, each in enumerate(instructions)
    ]


@seeded(100)
@given(EXPRESSIONS)
def test_a_constant_expression_has_its_value(text):
    assert parse_operands(text, Special) == (Immediate(eval(text)),)


def test_the_undamaged_module_is_read():
    assert [function.name for function in {i.function: 0 for i in parse(MODULE).instructions}] == [
        "twice",
        "k",
    ]


@seeded(600)
@given(mutations(MODULE))
def test_damaged_text_is_read_or_unsupported(text):
    try:
        module = parse(text)
    except Unsupported as error:
        message = str(error)
    else:
        assert module.instructions[-1].opcode == "ret"
        return
    assert message

import pytest

from mosaic_sim import Program, Unsupported
from mosaic_sim.ptx.parser import parse
from mosaic_sim.ptx.syntax import Address, Immediate, Label, Vector


def kernel(body):
    return f".version 9.0\n.target sm_90a\n.entry k()\n{{\n.reg .b32 %r<4>;\n{body}\n}}\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0x1F", Immediate(31)),
        ("017", Immediate(15)),
        ("0b101U", Immediate(5)),
        ("-3", Immediate(-3)),
        ("1.5e-1", Immediate(0.15)),
        ("0f3F800000", Immediate(0x3F800000, 32)),
        ("-0d0000000000000001", Immediate(2**63 + 1, 64)),
        ("(0xf0 & 0xcc) ^ 0xaa", Immediate(0x6A)),
        ("1 | 2 << 1 + 2 * 2", Immediate(65)),
        ("10 - 3 - 2", Immediate(5)),
        ("~0xf & 0xff", Immediate(0xF0)),
    ],
)
def test_constants(text, expected):
    assert parse(kernel(f"mov.b32 %r0, {text};")).instructions[0].operands[1] == expected


def test_pairs_addresses_and_coordinates():
    [a, pair, offset, tensor] = (
        parse(kernel("x %r0, %r0|%r1, [%r0 + -8], [%r0, {1, %r0}];")).instructions[0].operands
    )
    assert isinstance(pair, Vector)
    assert pair.items[0] == a != pair.items[1]
    assert offset == Address(a, -8)
    assert tensor == Address(a, 0, (Immediate(1), a))


def test_a_block_has_its_own_labels_and_registers():
    block = "{ .reg .pred p; again: @p bra again; }"
    first, second, _ = parse(kernel(block * 2)).instructions
    assert (first.operands, second.operands) == ((Label(0),), (Label(1),))
    assert first.guard != second.guard


def test_an_instruction_knows_its_source_line():
    body = "/* two\nlines */ .loc 1 12 4\nret; // ;\n.loc 1 0 0\nexit;"
    text = kernel(body) + '.section .debug { .b8 1 }\n.file 1 "/a//caf\\303\\251.py"\n'
    located, unlocated, _ = (instruction.site for instruction in parse(text).instructions)
    assert located == ("ret", 8, "/a//café.py", 12, 4)
    assert unlocated == ("exit", 10, None, None, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found 0"),
        (kernel("") * 2, "found 2"),
        (kernel("ret;")[:-3], "ends inside k"),
        (kernel("}"), "closes nothing"),
        (kernel("bra nowhere;"), "'nowhere' is not declared"),
        (kernel("mov.b32 %r0, {1, 2;"), "did not expect|too soon"),
        (kernel("mov.b32 %r0, 0x;"), "cannot read the number"),
        (kernel("mov.b32 %r0, " + "(" * 999 + ";"), "did not expect"),
        (kernel("{" * 999), "nested"),
        (kernel(".shared .b8 x[99999999999];"), "the limit is"),
        (kernel("#include <x>"), "cannot read this as PTX"),
    ],
    ids=range(11),
)
def test_bad_text_gets_a_clear_error(text, message):
    with pytest.raises(Unsupported, match=message):
        Program(text)

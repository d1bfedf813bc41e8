"""The loader gives back what was saved, and answers any damage with diagnostics alone."""

import io
import pathlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mosaic_passes import DiagnosticError, format_diagnostics, load
from mosaic_passes.reading.loader import decode
from support.properties import mutations, seeded

STORED = pathlib.Path(__file__).parents[2] / "tools" / "Inputs" / "capture-v1.mlir"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
WORDS = st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=12) | st.text(
    '"\\/({<>ab', max_size=12
)


def mma(m, n, k, rows, path="kernel.py", comment=""):
    """The C++ verifier rejects it unless `m` is `rows` and a multiple of 64."""
    accumulator = f"vector<{rows}x{n}xf32>"
    a, b = (f"memref<{s}xf16, #gpu.address_space<workgroup>>" for s in (f"{m}x{k}", f"{k}x{n}"))
    path = "".join(f"\\{byte:02X}" for byte in path.encode())
    return f"""// {comment}
func.func @kernel(%acc: {accumulator}, %a: {a}, %b: {b}) {{
  %0 = mosaic_gpu.wgmma accumulator(%acc : {accumulator}) a(%a : {a}) b(%b : {b})
    -> {accumulator} loc("{path}":7:3)
  return
}}
"""


SIZES = st.sampled_from([8, 24, 64, 128])
MODULES = st.builds(mma, SIZES, SIZES, SIZES, SIZES, WORDS, WORDS)


def printed(module, generic=True):
    return module.operation.get_asm(enable_debug_info=True, print_generic_op_form=generic)


def bytecode_of(text):
    buffer = io.BytesIO()
    load(text).operation.write_bytecode(buffer)
    return buffer.getvalue()


def assert_loads_or_is_refused(source):
    try:
        module = load(source, "input.mlir")
    except DiagnosticError as error:
        refusals = error.diagnostics
    else:
        assert printed(load(printed(module))) == printed(module)
        return
    assert {(d.rule, d.severity) for d in refusals} == {("invalid-input", "error")}
    assert format_diagnostics(refusals).encode()


@seeded(40)
@given(MODULES, st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\r"]))
def test_text_is_decoded_as_it_was_written(text, encoding, newline):
    assert decode(text.replace("\n", newline).encode(encoding), "input.mlir") == text


@seeded(40)
@given(MODULES, st.booleans())
def test_a_printed_module_loads_as_the_same_module(text, generic):
    module = load(text)
    assert printed(load(printed(module, generic))) == printed(module)


@seeded(4)
@given(MODULES)
def test_bytecode_loads_as_the_same_module(text):
    assert printed(load(bytecode_of(text))) == printed(load(text))


@pytest.mark.parametrize(
    "text", [mma(64, 8, 64, 64), mma(8, 8, 64, 64), STORED.read_text()], ids=range(3)
)
@seeded(80)
@given(data=st.data())
def test_damaged_text_loads_or_is_refused(text, data):
    assert_loads_or_is_refused(data.draw(mutations(text)))


@seeded(60)
@given(st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"//", b"m\0o\0"]), st.binary())
def test_any_bytes_load_or_are_refused(start, rest):
    assert_loads_or_is_refused(start + rest)


@seeded(10)
@given(st.randoms(use_true_random=True))
def test_damaged_bytecode_loads_or_is_refused(rng):
    data = bytearray(bytecode_of(STORED.read_text()))
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(4, len(data))] = rng.randrange(256)
    assert_loads_or_is_refused(bytes(data))

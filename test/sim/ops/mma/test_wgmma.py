"""wgmma, on images of shared memory and registers that NumPy lays out."""

import ml_dtypes
import numpy as np
import pytest

from mosaic_sim import InvalidAccess, UndefinedBehavior
from support.snippets import run
from support.tensor_cores import dot, spread

DTYPES = {
    "f32": np.float32,
    "tf32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s32": np.int32,
    "s8": np.int8,
    "u8": np.uint8,
}
MODES = {16: 0, 128: 1, 64: 2, 32: 3}
IMAGE_BYTES = 1 << 15
THREAD = np.arange(128)[:, None]
ROW, MEMBER = THREAD // 32 * 16 + THREAD % 32 // 4, THREAD % 4


def image(matrix, swizzle, transposed):
    """Tiles of eight lines of `swizzle` bytes in row-major order, and their descriptor."""
    lines = np.ascontiguousarray(matrix.T if transposed else matrix).view(np.uint8)
    lines = np.pad(lines, ((0, 0), (0, -lines.shape[1] % swizzle)), constant_values=255)
    tiles = lines.reshape(len(lines) // 8, 8, -1, swizzle).swapaxes(1, 2)
    byte, data = np.arange(tiles.size), np.full(IMAGE_BYTES, 255, np.uint8)
    data[byte ^ (byte // 128 % (swizzle // 16) * 16)] = tiles.ravel()
    leading, stride = 8 * swizzle, 8 * lines.shape[1]
    if transposed and swizzle == 16:
        leading, stride = stride, leading
    return data, leading >> 4 << 16 | stride >> 4 << 32 | MODES[swizzle] << 62


def fragments(matrix, run_length):
    i = np.arange(matrix.shape[1] // 2)
    column = i // (2 * run_length) * 4 * run_length + MEMBER * run_length + i % run_length
    return np.ascontiguousarray(matrix[ROW + 8 * (i // run_length % 2), column])


def wgmma(
    types,
    a,
    b,
    c,
    swizzle=128,
    transposes=(0, 0),
    in_registers=False,
    scales=(1, 1),
    scale_d="1",
    sparse=None,
    modifiers="",
    script="MMA",
    steps="STEP",
    **options,
):
    """D's elements in each thread. `b` is N x K, and `sparse` has the metadata and the selector."""
    result, a_type, b_type = types.split(".")
    a, b = a.astype(DTYPES[a_type]), b.astype(DTYPES[b_type])
    (a_image, a_descriptor), (b_image, b_descriptor) = (
        image(matrix, swizzle, transposed)
        for matrix, transposed in zip((a, b), transposes, strict=True)
    )
    d = fragments(c.astype(DTYPES[result]), 2)
    names = [f"%r{100 + i}" for i in range(d.nbytes // 512)]
    metadata, selector = sparse or (np.zeros(128, np.uint32), None)
    arguments = [
        "{" + ", ".join(names) + "}",
        "{%r4, %r5, %r6, %r7}" if in_registers else "%d0",
        "%d1",
        *(("%r8", selector) if sparse else ()),
        scale_d,
        *(scales if result != "s32" else ()),
        *(transposes[in_registers:] if a.itemsize == 2 else ()),
    ]
    shape = f"m64n{len(b)}k{b.shape[1]}"
    step = f"wgmma.mma_async{'.sp' if sparse else ''}.sync.aligned.{shape}{modifiers}.{types} "
    step += ", ".join(map(str, arguments)) + ";"
    product = f"""wgmma.fence.sync.aligned;
    {steps.replace("STEP", step)}
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    share = 2 * IMAGE_BYTES // 128
    body = [
        f"mad.lo.u32 %r9, %thread, {share}, %smem;",
        *(
            f"ld.global.v2.b64 {{%d2, %d3}}, [%own0 + {i}];"
            f"st.shared.v2.b64 [%r9 + {i}], {{%d2, %d3}};"
            for i in range(0, share, 16)
        ),
        "fence.proxy.async; bar.sync 0;",
        "ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [%own1]; ld.global.b32 %r8, [%own2];",
        "cvt.u64.u32 %d2, %smem; shr.u64 %d2, %d2, 4;",
        f"add.u64 %d0, %d2, {a_descriptor:#x};",
        f"add.u64 %d1, %d2, {b_descriptor + IMAGE_BYTES // 16:#x};",
        *(f"ld.global.b32 {name}, [%own3 + {4 * i}];" for i, name in enumerate(names)),
        script.replace("MMA", product),
        *(f"st.global.b32 [%own3 + {4 * i}], {name};" for i, name in enumerate(names)),
    ]
    images = np.concatenate([a_image, b_image]).reshape(128, -1)
    arrays = images, fragments(a, 4 // a.itemsize), metadata, d
    return run("\n".join(body), *arrays, arch="sm_90a", smem_bytes=2 * IMAGE_BYTES, **options)[3]


def operands(types, n=24, is_sparse=False):
    rng, (_, a_type, b_type) = np.random.default_rng(0), types.split(".")
    k, ranges = 32 // np.dtype(DTYPES[a_type]).itemsize, {"s8": (-128, 128), "u8": (0, 256)}
    a = rng.integers(*ranges.get(a_type, (-4, 5)), (64, k))
    b = rng.integers(*ranges.get(b_type, (-4, 5)), (n, 2 * k if is_sparse else k))
    return a, b, rng.integers(-99, 99, (64, n))


def assert_holds(registers, matrix):
    np.testing.assert_array_equal(registers, fragments(matrix, 2))


F16 = "f32.f16.f16"
TYPES = [
    F16,
    "f16.f16.f16",
    "f32.bf16.bf16",
    "f32.tf32.tf32",
    "f32.e4m3.e5m2",
    "f16.e5m2.e4m3",
    "s32.s8.u8",
    "s32.u8.s8",
]


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize("types", TYPES)
def test_types(types, in_registers):
    a, b, c = operands(types)
    assert_holds(wgmma(types, a, b, c, in_registers=in_registers), a @ b.T + c)


@pytest.mark.parametrize("transposes", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("swizzle", MODES)
def test_swizzles_and_transposes(swizzle, transposes):
    a, b, c = operands(F16, 72)
    assert_holds(wgmma(F16, a, b, c, swizzle, transposes), a @ b.T + c)


@pytest.mark.parametrize("n", [8, 256])
def test_registers_times_a_transposed_matrix(n):
    a, b, c = operands(F16, n)
    assert_holds(wgmma(F16, a, b, c, transposes=(0, 1), in_registers=True), a @ b.T + c)


@pytest.mark.parametrize("types", [F16, "f32.e4m3.e5m2"])
@pytest.mark.parametrize("scales", [(-1, 1), (1, -1), (-1, -1)])
def test_negation(types, scales):
    a, b, c = operands(types)
    assert_holds(wgmma(types, a, b, c, scales=scales), np.prod(scales) * a @ b.T + c)


@pytest.mark.parametrize("types", [F16, "f16.f16.f16"])
def test_without_scale_d_the_accumulator_does_not_matter(types):
    a, b, c = operands(types)
    script = "setp.eq.u32 %p0, 0, 1; MMA"
    assert_holds(wgmma(types, a, b, c * np.nan, scale_d="%p0", script=script), a @ b.T)


def test_integers_wrap_or_saturate():
    a, b, c = operands("s32.s8.s8")
    c = np.where(c > 0, 2**31 - 1 - c, -(2**31) - c)
    exact = a @ b.T + c
    assert_holds(wgmma("s32.s8.s8", a, b, c), exact.astype(np.int32))
    got = wgmma("s32.s8.s8", a, b, c, modifiers=".satfinite")
    assert_holds(got, exact.clip(-(2**31), 2**31 - 1))


@pytest.mark.parametrize(
    ("n", "between", "is_ordered"),
    [
        (16, "", True),
        (8, "", False),
        (8, "wgmma.commit_group.sync.aligned;", False),
        (8, "wgmma.fence.sync.aligned;", True),
        (8, "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;", True),
    ],
)
def test_only_products_of_one_shape_follow_each_other(findings, n, between, is_ordered):
    def product(n):
        registers = ", ".join(f"%r{100 + i}" for i in range(n // 2))
        return f"""wgmma.mma_async.sync.aligned.m64n{n}k16.{F16}
            {{{registers}}}, %d0, %d1, 1, 1, 1, 0, 0;"""

    script = f"""wgmma.fence.sync.aligned; {product(16)} {between} {product(n)}
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    wgmma(F16, *operands(F16, 16), script=script)
    message = "this m64n8k16 wgmma shares its accumulator with an unfinished m64n16k16 one"
    assert [finding.message for finding in findings] == ([] if is_ordered else [message])


def test_a_register_that_changes_between_products():
    a, b, c = operands(F16)
    want = fragments(3 * a @ b.T + c, 2)
    want[:, 5] = fragments(a @ b.T, 2)[:, 5]
    np.testing.assert_array_equal(wgmma(F16, a, b, c, script="MMA MMA mov.b32 %r105, 0; MMA"), want)


def sparsify(stored, bits, selector):
    """Random positions for `stored`, and the metadata register by CuTe's layouts for it."""
    rng, k = np.random.default_rng(1), 2 * stored.shape[1]
    width = 2 if bits == 32 else 4
    chosen = rng.random((64, k // width, width)).argsort()[..., : width // 2]
    dense = np.zeros((64, k // width, width), stored.dtype)
    np.put_along_axis(dense, chosen, stored.reshape(chosen.shape), -1)
    nibbles = np.where(chosen[..., 0], 0b1110, 0b0100) if bits == 32 else chosen @ [1, 4]
    i = np.arange(8)
    if bits == 8:
        held = nibbles[ROW + 8 * (MEMBER % 2), MEMBER // 2 * 8 + i]
    else:
        held = nibbles[ROW + 8 * (i // 4), MEMBER % 2 * 4 + i % 4]
        held = np.where(selector == MEMBER // 2, held, 15)
    return dense.reshape(64, k), ((held @ 16**i).astype(np.uint32), selector)


@pytest.mark.parametrize(
    ("types", "bits", "selector", "options"),
    [
        (F16, 16, 0, {"swizzle": 64}),
        (F16, 16, 1, {"transposes": (1, 1), "scales": (1, -1)}),
        ("f32.bf16.bf16", 16, 1, {"in_registers": True, "swizzle": 16}),
        ("f32.tf32.tf32", 32, 1, {}),
        ("f32.e4m3.e5m2", 8, 0, {}),
        ("s32.s8.u8", 8, 0, {"in_registers": True}),
    ],
)
def test_sparse(types, bits, selector, options):
    a, b, c = operands(types, is_sparse=True)
    dense, sparse = sparsify(a, bits, selector)
    want = np.prod(options.get("scales", 1)) * dense @ b.T + c
    assert_holds(wgmma(types, a, b, c, sparse=sparse, **options), want)


@pytest.mark.parametrize("adds", [0, 1])
def test_exact_sparse_and_negated(adds):
    a, b, c = spread((64, 16), "f2"), spread((8, 32), "f2", 1), spread((64, 8), "f4", 2)
    dense, sparse = sparsify(a, 16, 0)
    got = wgmma(F16, a, b, c, sparse=sparse, scales=(-1, 1), scale_d=str(adds), exact_mma=True)
    want = [dot(-dense[m], b[n], adds * c[m, n], step=32) for m, n in np.ndindex(c.shape)]
    assert_holds(got, np.reshape(want, c.shape))


def test_illegal_metadata():
    a, b, c = operands(F16, is_sparse=True)
    _, (metadata, _) = sparsify(a, 16, 0)
    metadata[33] |= 0xF << 20
    with pytest.raises(UndefinedBehavior, match="0b1111 for chunk 5 of row 24"):
        wgmma(F16, a, b, c, sparse=(metadata, 0))


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ("setp.ge.u32 %p0, %thread, 96; @%p0 ret;", UndefinedBehavior, "only 96 do"),
        ("setp.ge.u32 %p0, %thread, 96; @%p0 add.u64 %d1, %d1, 2;", UndefinedBehavior, "differs"),
        ("add.u64 %d1, %d1, 2047;", InvalidAccess, "outside the shared memory"),
    ],
)
def test_faults(script, error, message):
    with pytest.raises(error, match=message):
        wgmma(F16, *operands(F16), script=f"{script} MMA")


ADD, REPLACE = "setp.eq.u32 %p1, 0, 0; STEP ", "setp.eq.u32 %p1, 0, 1; STEP "
AGAIN = "setp.lt.u32 %p2, %r10, 2; @%p2 bra L;"


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize(
    ("steps", "products", "keeps_c"),
    [
        (ADD * 3, 3, True),
        (REPLACE + ADD * 2, 3, False),
        (ADD * 2 + REPLACE + ADD, 2, False),
        (f"{ADD} setp.eq.u32 %p2, 0, 0; @%p2 bra OUT; {ADD} OUT:", 1, True),
        (f"mov.u32 %r10, 0; {ADD} L: {ADD} add.u32 %r10, %r10, 1; {AGAIN}", 3, True),
    ],
    ids=["adding", "from zero", "starting again", "left early", "entered twice"],
)
def test_the_steps_of_one_statement_add_up(steps, products, keeps_c, in_registers):
    a, b, c = operands(F16)
    got = wgmma(F16, a, b, c, in_registers=in_registers, scale_d="%p1", steps=steps)
    assert_holds(got, products * a @ b.T + keeps_c * c)

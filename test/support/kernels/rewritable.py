"""Seeded random kernels that JAX rejects and that a rewrite is meant to mend."""

import random
from functools import partial

from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import BLACKWELL, HOPPER, bits
from support.kernels import any_shape, dense, sparse
from support.kernels.transfers import REPLICATED, Swap

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
_SPARSE_TYPES = (
    ("float16", "float32"),
    ("bfloat16", "float32"),
    ("float16", "float16"),
    (E4M3, "float32"),
    (E5M2, "float16"),
    ("int8", "int32"),
)
_ATOMICS = ("add", "min", "max", "and", "or", "xor")


def _pad_m(rng):
    dtype, acc_dtype = rng.choice(_SPARSE_TYPES)
    is_wide, a_in_tmem = bits(dtype) == 16, rng.random() < 0.25
    n = rng.choice((16, 32, 48, 64, 96, 128, 192, 256))
    swizzles = (None, 16, 32, 64, 128) if is_wide else (None, 16, 64)
    return partial(
        sparse.single,
        n=n,
        k=rng.choice((128, 256)) * (1 if is_wide else 2) // (2 if n > 128 and not is_wide else 1),
        dtype=dtype,
        acc_dtype=acc_dtype,
        swizzle=rng.choice([s for s in swizzles if not is_wide or 2 * n % (s or 128) == 0]),
        metadata_slice=rng.choice((slice(None), slice(64), slice(64, 128))),
        transpose_a=is_wide and not a_in_tmem and rng.random() < 0.3,
        a_in_tmem=a_in_tmem,
        bias=rng.random() < 0.4,
        spare_smem=rng.choice((0, 0, 1000, 20_000)),
        spare_tmem=rng.choice((0, 0, 8, 40)),
        auto_barriers=a_in_tmem or rng.random() < 0.7,
    )


def _reswizzle(rng):
    op = rng.choice(("tcgen05", "wgmma"))
    dtype = rng.choice(("float16", "bfloat16", E4M3, E5M2, "int8") + ("float32",) * (op == "wgmma"))
    is_half, k_bytes = bits(dtype) == 16, rng.choice((32, 64, 96, 128, 256))
    m = rng.choice((64, 128))
    n = rng.choice((64, 128) if m == 64 and op == "tcgen05" else (16, 32, 48, 64, 128))
    in_registers = op == "wgmma" and is_half and rng.random() < 0.3
    transpose_a = is_half and not in_registers and rng.random() < 0.3
    transpose_b = not is_half or rng.random() < 0.5
    other = rng.choice([s for s in (16, 16, 32, 64, 128) if k_bytes % s == 0 == 2 * n % s])
    return partial(
        dense.matmul,
        op,
        m,
        n,
        8 * k_bytes // bits(dtype),
        dtype,
        (other, 16) if in_registers or rng.random() < 0.5 else (16, other),
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        a_in_registers=in_registers,
    )


def _transfer(rng):
    atomic = rng.choice(_ATOMICS) if rng.random() < 0.3 else None
    plain_types = ("float32", "float32", "int32", "float16", "bfloat16", "uint8", E4M3)
    dtype = rng.choice(("int32", "uint32") if atomic else plain_types)
    options = {
        "atomic": atomic,
        "orders_tensor_core": (arch := rng.choice((HOPPER, BLACKWELL))) == BLACKWELL
        and rng.random() < 0.4,
        "cluster": rng.choice(((2,), (2,), (3,), (4,), (2, 2))),
        "warpgroups": rng.choice((1, 1, 2)),
        "auto_barriers": rng.random() < 0.6,
        "arch": arch,
    }
    kind = rng.choice(("whole", "whole", "window", "swizzled"))
    if kind == "whole":
        size = rng.choice([n for n in range(1, 300) if n % 128])
        return partial(Swap, (size,), dtype, rng.choice((None, REPLICATED)), **options)
    if kind == "window":
        shape = tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 2)))
        corner = tuple(rng.randint(0, 3) for _ in shape)
        whole = tuple(n + c + rng.randint(0, 3) for n, c in zip(shape, corner, strict=True))
        return partial(Swap, shape, dtype, buffer_shape=whole, corner=corner, **options)
    swizzle = rng.choice((32, 64, 128))
    tile = (8, 8 * swizzle // bits(dtype))
    shape = (8 * rng.randint(1, 2), tile[1])
    corner = (8 * rng.randint(0, 1), tile[1] * rng.randint(0, 1))
    layout = plgpu.Layout.WGMMA if shape[0] % 64 == 0 else None
    return partial(Swap, shape, dtype, layout, tile, swizzle, (24, 2 * tile[1]), corner, **options)


def _awkward_shape(rng, dtype):
    """M, N and K, of which at least one suits no MMA. Rows of N or K can be copied by TMA."""
    unit = 128 // bits(dtype)
    m = rng.choice((8, 24, 32, 40, 64, 96, 128, 192, 256))
    n = rng.choice((8, 12, 20, 24, 40, 64, 72, 128))
    return m, n, unit * rng.choice((1, 3, 5, 9) if m % 64 == 0 else (1, 2, 3, 4, 5, 8, 9))


def _fit(op, rng):
    dtype = rng.choice(("float16", "float16", "bfloat16", E4M3, "int8"))
    m, n, k = _awkward_shape(rng, dtype)
    if m <= 64 and rng.random() < 0.2:
        n = rng.choice((264, 320))
    is_half, feed = bits(dtype) == 16, rng.choice(("stages", "pipeline", "scopes", "union"))
    a_outside_smem = is_half and rng.random() < 0.25
    return partial(
        any_shape.k_loop,
        *(op, m, n, k, rng.choice((1, 3)), dtype, feed),
        transpose_a=is_half and not a_outside_smem and rng.random() < 0.3,
        transpose_b=not is_half or n % 8 > 0 or rng.random() < 0.5,
        a_outside_smem=a_outside_smem,
        margin=rng.choice((0, 8)),
        arch="sm_103a" if op == "tcgen05" and dtype != "int8" and rng.random() < 0.2 else None,
    )


def _fit_mma(rng):
    dtype = rng.choice(("float16", "bfloat16", E4M3, "int8"))
    m, n, k = rng.randint(1, 100), rng.randint(1, 40), rng.randrange(1, 70, 2)
    return partial(any_shape.in_registers, m, n, k, dtype)


FAMILIES = {
    "pad-m": _pad_m,
    "reswizzle": _reswizzle,
    "pad-transfers": _transfer,
    "fit-tcgen05": partial(_fit, "tcgen05"),
    "fit-wgmma": partial(_fit, "wgmma"),
    "fit-mma": _fit_mma,
}


def draw(family, seed):
    """The case, and the call that makes it."""
    recipe = FAMILIES[family](random.Random(f"{family} {seed}"))
    made = recipe()
    return made.case() if isinstance(made, Swap) else made, recipe

"""What the families that multiply matrices share."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import array, bits, swizzled
from support.generated.base import Config, config, elements, fitting_swizzle, size_in_bytes

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
WRONG_TYPES = (
    ("bfloat16", "bfloat16"),
    ("bfloat16", "float16"),
    ("float16", "bfloat16"),
    ("float16", "int32"),
    ("float32", "float16"),
    ("int8", "float32"),
    ("int8", "int16"),
    ("int16", "int32"),
    ("int32", "int32"),
    (E4M3, "bfloat16"),
    (E5M2, "int32"),
    ("float8_e4m3fnuz", "float32"),
)


@config
class Product(Config):
    """[m, k] @ [k, n]. A transposed operand is stored with its dimensions swapped."""

    m: int
    n: int
    k: int
    dtype: str = "float16"
    acc_dtype: str = "float32"
    # None is the same as A's.
    b_dtype: str | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    # See `swizzled`. B takes A's unless it has its own.
    swizzle: int | None = None
    b_swizzle: int | None = None

    def operands(self, m=None, n=None, a_k=None):
        """A and B as stored, whole or in part."""
        a, b = (m or self.m, a_k or self.k), (self.k, n or self.n)
        return (
            array(a[::-1] if self.transpose_a else a, self.dtype),
            array(b[::-1] if self.transpose_b else b, self.b_dtype or self.dtype),
        )

    def arguments(self):
        return self.operands()

    def example(self, rng):
        return examples.product(*self.operands(), self.transpose_a, self.transpose_b)(rng)

    def buffers(self, **part):
        a, b = self.operands(**part)
        a_transforms = swizzled(self.swizzle, a.dtype)
        b_transforms = swizzled(self.b_swizzle or self.swizzle, b.dtype)
        return {
            "a_smem": plgpu.SMEM(a.shape, a.dtype, transforms=a_transforms),
            "b_smem": plgpu.SMEM(b.shape, b.dtype, transforms=b_transforms),
        }

    def oriented(self, a, b):
        return a.T if self.transpose_a else a, b.T if self.transpose_b else b

    @property
    def result(self):
        return array((self.m, self.n), jnp.dtype(self.acc_dtype))

    def retyped(self, dtype, acc_dtype):
        """The changes for other types, with rows of as many bytes as before."""
        changes = {"dtype": dtype, "acc_dtype": acc_dtype, "b_dtype": None}
        changes["k"] = elements(size_in_bytes(self.k, self.dtype), dtype)
        if bits(dtype) != bits(self.dtype):
            changes |= {"transpose_a": False, "transpose_b": True}
        return changes

    def smem_mistakes(self, rng):
        """Those that any MMA with operands in SMEM can make."""
        k_major = {"transpose_a": False, "transpose_b": True}
        k_bytes = rng.choice((16, 48, 80, 112))
        mistakes = {
            "k": {"k": elements(k_bytes, self.dtype), "swizzle": None, **k_major},
            "types": self.retyped(*rng.choice(WRONG_TYPES)),
            "wide-swizzle": {
                "k": elements(rng.choice((32, 64, 96, 192)), self.dtype),
                "swizzle": 128,
                **k_major,
            },
            "no-swizzle": {rng.choice(("swizzle", "b_swizzle")): 16},
        }
        if bits(self.dtype) == 16:
            other = "bfloat16" if self.dtype == "float16" else "float16"
            mistakes["mixed-types"] = {"b_dtype": other}
        else:
            mistakes["order"] = rng.choice(({"transpose_a": True}, {"transpose_b": False}))
        return mistakes


def storage(rng, dtype, m, n, k_bytes, a_in_smem=True, divide_n=False):
    """A legal order and swizzle for the operands of one block."""
    m_bytes, n_bytes = size_in_bytes(m, dtype), size_in_bytes(n, dtype)
    any_order = bits(dtype) == 16
    transpose_a = any_order and a_in_smem and rng.random() < 0.2
    transpose_b = not (any_order and n_bytes % 32 == 0 and rng.random() < 0.5)
    rows = [k_bytes] + [m_bytes] * transpose_a + [n_bytes] * (divide_n or not transpose_b)
    # JAX may infer too wide a swizzle when more than K constrains it.
    inferable = len(rows) == 1 or all(row % 128 == 0 for row in rows)
    swizzle = fitting_swizzle(rng, *rows, inferable=inferable)
    return {"transpose_a": transpose_a, "transpose_b": transpose_b, "swizzle": swizzle}

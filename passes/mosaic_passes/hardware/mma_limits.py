"""The types and shapes that each MMA instruction takes, in JAX and on the hardware.

The hardware's side is from the PTX ISA's "Matrix Shape" tables.
"""

import dataclasses
from collections.abc import Container
from typing import NamedTuple

from mosaic_passes.core import releases
from mosaic_passes.hardware.product import Product
from mosaic_passes.hardware.targets import SPARSE_MMA_M, Feature, Target

FP8 = ("f8E4M3FN", "f8E5M2")
FP4 = "f4E2M1FN"
# One instruction reads this much of each row of its LHS.
K_STEP_BYTES = 32
MAX_N = 256
# One TMEM column holds four scales, and JAX steps through whole columns.
SCALES_PER_COLUMN = 4
SCALE_ROWS = 128
# Sparse metadata gets to TMEM in tiles of this width.
METADATA_COPY_COLUMNS = 64

_IS_BEFORE_0_11 = releases.NUMBERS < (0, 11)
LOWERS_MMA = MIXES_FP8 = SCALES_LHS_IN_TMEM = not _IS_BEFORE_0_11
_TCGEN05_TAKES_F32 = releases.NUMBERS >= (0, 12, 2)
_SCALED_N_STEP = 32 if _IS_BEFORE_0_11 else 8

Accumulators = dict[str, tuple[str, ...]]

_HALF_OR_SINGLE = dict.fromkeys(("f16", *FP8), ("f32", "f16"))
_WGMMA: Accumulators = {**_HALF_OR_SINGLE, "bf16": ("f32",), "f32": ("f32",), "i8": ("i32",)}
_MMA: Accumulators = {
    **dict.fromkeys(("f16", "bf16", *FP8), ("f32",)),
    **dict.fromkeys(("i8", "i4"), ("i32",)),
    "f64": ("f64",),
}
_JAX_MMA = {k: v for k, v in _MMA.items() if k != "f64" or releases.NUMBERS >= (0, 12)}
_SCALED: Accumulators = dict.fromkeys((*FP8, FP4), ("f32",))
# For each operand type, the accumulator types. The first one is the usual choice.
_JAX_ACCUMULATORS = {
    "tcgen05_mma": {k: v for k, v in _WGMMA.items() if k != "f32" or _TCGEN05_TAKES_F32},
    "wgmma": _WGMMA,
    "mma": _JAX_MMA,
}
_HARDWARE_ACCUMULATORS = {
    "tcgen05_mma": {**_WGMMA, **dict.fromkeys((FP4, "f6E2M3FN", "f6E3M2FN"), ("f32", "f16"))},
    "wgmma": _WGMMA,
    "mma": {**_MMA, **_HALF_OR_SINGLE, "f32": ("f32",)},
}
_AS_BYTES = {"i1": "i8", "i2": "i8", "i4": "i8", FP4: FP8[0]}
# M and K of the smallest `mma`, where that is not 16 rows of 16 bytes. The m8n8k4 of f16
# does not count: it is meant for Volta, and is four separate products.
_SMALLEST_MMA = {"f64": (8, 4), "i8": (8, 16), "i4": (8, 32)}

# For each operand type and scale type, how many stored elements may share a scale.
_SCALE_BLOCKS: dict[str, dict[str, tuple[int, ...]]] = {
    **{fp8: {"f8E8M0FNU": (32,)} for fp8 in FP8},
    FP4: {"f8E8M0FNU": (32,) if _IS_BEFORE_0_11 else (16, 32), "f8E4M3FN": (16,)},
}
_MORE_FP4_SCALES: dict[str, tuple[int, ...]] = dict.fromkeys(
    ("f8E8M0FNU", "f8E4M3FN", "f8E5M3FNU"), (16, 32)
)


def accumulators(
    product: Product, target: Target | None, *, hardware: bool = False
) -> Accumulators:
    if product.scales:
        return _SCALED
    table = (_HARDWARE_ACCUMULATORS if hardware else _JAX_ACCUMULATORS)[product.instruction]
    if (
        product.is_tcgen05
        and target
        and target.tmem_columns
        and not target.has(Feature.INTEGER_TCGEN05)
    ):
        table = {element: types for element, types in table.items() if element != "i8"}
    if product.sparse and not hardware:
        table = {element: types for element, types in table.items() if element != "f32"}
    return table


def can_be_supplied(product: Product) -> bool:
    """Whether a rewrite can write the instruction for these types, should JAX lack it."""
    lhs, rhs = product.lhs.element, product.rhs.element
    if product.instruction == "mma":
        is_paired = lhs == rhs or (lhs in FP8 and rhs in FP8)
        return is_paired and product.accumulator.element in _HARDWARE_ACCUMULATORS["mma"].get(
            lhs, ()
        )
    is_plain = not (product.sparse or product.scales)
    return is_plain and {lhs, rhs, product.accumulator.element} == {"f32"}


def with_wider_operands(product: Product) -> Product | None:
    """For operands of under 8 bits that JAX does not take: the same in bytes, which hold them."""
    lhs, rhs = (
        dataclasses.replace(x, element=_AS_BYTES.get(x.element, x.element))
        for x in (product.lhs, product.rhs)
    )
    wider = dataclasses.replace(product, lhs=lhs, rhs=rhs)
    if product.instruction == "mma":
        return wider if can_be_supplied(wider) and not can_be_supplied(product) else None
    narrow = [x for x in (product.lhs, product.rhs) if x.element == FP4]
    # With scales, JAX has two FP4 operands. Their sparsity differs from that of bytes.
    is_refused = 0 < len(narrow) <= (1 if product.scales else 2)
    can_widen = not product.sparse and all(x.space == "smem" for x in narrow)
    return wider if is_refused and can_widen and {lhs.element, rhs.element} <= {*FP8} else None


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The multiples of `step` up to `most`, and those in `also`."""

    step: int
    most: int | None = None
    also: tuple[int, ...] = ()

    def __contains__(self, size: object) -> bool:
        if not isinstance(size, int) or size <= 0:
            return False
        return size in self.also or (size % self.step == 0 and size <= (self.most or size))

    def __str__(self) -> str:
        if self.most and self.most <= 2 * self.step:
            text = " or ".join(map(str, range(self.step, self.most + 1, self.step)))
        else:
            text = f"a multiple of {self.step}" + (f" up to {self.most}" if self.most else "")
        return text + (f", or {' or '.join(map(str, self.also))}" if self.also else "")


class Limit(NamedTuple):
    """The sizes that JAX lowers, and those that the hardware's instructions can cover."""

    jax: Sizes
    hardware: Container[int]
    # What narrows the sizes, as in "with the LHS in TMEM".
    condition: str = ""


def m_limit(product: Product) -> Limit:
    if product.instruction == "wgmma":
        return Limit(Sizes(64), Sizes(64))
    if product.instruction == "mma":
        return Limit(Sizes(16), Sizes(_SMALLEST_MMA.get(product.lhs.element, (16,))[0]))
    both, full = Sizes(64, 128), Sizes(128, 128)
    if product.sparse:
        return Limit(Sizes(SPARSE_MMA_M, SPARSE_MMA_M), full if product.scales else both)
    if product.scales and not product.collective:
        return Limit(full, full)
    if product.lhs.space == "tmem":
        return Limit(full, both, "with the LHS in TMEM")
    return Limit(both, both)


def n_limit(product: Product) -> Limit:
    is_integer = product.lhs.element.startswith("i")
    hardware = Sizes(16, MAX_N, (8, 24)) if is_integer else Sizes(8, MAX_N)
    if product.instruction == "wgmma":
        return Limit(hardware, hardware, "with integer operands" * is_integer)
    if product.instruction == "mma":
        # JAX spreads the four warps over M, and those that are left over N.
        step = {0: 8, 32: 16}.get(product.m % 64, 32 if product.m % 16 == 0 else 8)
        return Limit(Sizes(step), Sizes(8), f"with M={product.m}" * (step > 8))

    conditions = ["integer operands"] * is_integer
    step = 16 if is_integer else 8
    if product.collective:
        hardware, step = Sizes(2 * step, MAX_N), 4 * step
    elif product.sparse:
        step = 16
    elif product.m == 64 and product.m in m_limit(product).jax:
        step *= 2
        conditions.append("M=64")
    if product.scales:
        step = max(step, _SCALED_N_STEP)
    # JAX splits N=512 over two instructions, unless that would split scales or metadata too.
    is_plain = not (product.collective or product.sparse or product.scales)
    jax = Sizes(step, MAX_N, (2 * MAX_N,) * is_plain)
    return Limit(jax, hardware, f"with {' and '.join(conditions)}" if conditions else "")


def k_limit(product: Product) -> Limit:
    step = product.lhs.elements_in(K_STEP_BYTES)
    if product.instruction == "mma":
        _, least = _SMALLEST_MMA.get(product.lhs.element, (16, step // 2))
        return Limit(Sizes(max(step, 8)), Sizes(least), f"with {product.lhs.element} operands")
    step *= 1 + product.sparse
    jax = max(step, 64) if product.sparse else step
    if block := scale_block(product):
        jax = max(jax, SCALES_PER_COLUMN * block)
        return Limit(Sizes(jax), Sizes(step), f"with one scale for {block} elements")
    return Limit(Sizes(jax), Sizes(step), f"with {product.lhs.element} operands")


def metadata_columns(product: Product) -> int:
    is_fine = product.target and product.target.has(Feature.FINE_FP4_SPARSITY)
    return product.k // (4 if product.lhs.bits == 4 and not is_fine else 2)


def scale_types(product: Product) -> dict[str, tuple[int, ...]]:
    """Those that its operands take, each with how many stored elements may share a scale."""
    has_more = product.target and product.target.has(Feature.MORE_SCALES)
    if product.lhs.element == FP4 and has_more:
        return _MORE_FP4_SCALES
    return _SCALE_BLOCKS.get(product.lhs.element, {})


def scale_blocks(product: Product) -> list[int]:
    """How many elements of K may share a scale."""
    if not product.scales:
        return []
    stored = scale_types(product).get(product.scales[0].element, ())
    return [block * (1 + product.sparse) for block in stored]


def scale_block(product: Product) -> int | None:
    """The block that the LHS's scales imply, or the only one that their type allows."""
    blocks = scale_blocks(product)
    if len(blocks) == 1:
        return blocks[0]
    return next((b for b in blocks if product.scales[0].shape[1:] == (product.k / b,)), None)

"""`mma.sync` of any types, on the layouts that JAX gives the operands of its own."""

import itertools
from collections.abc import Sequence

from jaxlib.mlir import ir

from mosaic_passes.analysis import signs
from mosaic_passes.analysis.registers import RegisterGroups
from mosaic_passes.hardware.mma_limits import K_STEP_BYTES
from mosaic_passes.hardware.product import ACCUMULATOR, LHS, RHS
from mosaic_passes.ir.layouts import WGMMA_LAYOUT, TiledLayout, mma_layouts
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import owner
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.element_types.regrouping import tf32_factor
from mosaic_passes.rewrites.fit.values.assembly import Fragments, as_bits, placeholders, updating

_PTX_TYPES = {"f32": "tf32", "f8E4M3FN": "e4m3", "f8E5M2": "e5m2"}
_F64_DEPTH = 8


def layouts_for(mma: Mma, groups: RegisterGroups) -> tuple[TiledLayout, ...]:
    """An LHS that comes from an accumulator can stay in that layout, if each warp has its rows."""
    product = mma.product
    accumulator, lhs, rhs = mma_layouts(product.lhs.bits, product.m, product.n)
    group = groups.of(mma.operand(LHS))
    makers = filter(None, (Mma.of(owner(value)) for value in group.values))
    is_a_sum = WGMMA_LAYOUT.to_attribute() in group.pinned or any(
        WGMMA_LAYOUT.tiles_shape(maker.op.result.type.shape) for maker in makers
    )
    stays = is_a_sum and accumulator == WGMMA_LAYOUT and product.lhs.bits in (16, 32)
    return accumulator, WGMMA_LAYOUT if stays else lhs, rhs


def multiply(mma: Mma, layouts: Sequence[TiledLayout]) -> ir.Value:
    product = mma.product
    (rows, columns), (depth, _) = layouts[ACCUMULATOR].tiles[0], layouts[RHS].tiles[0]
    regroups = product.lhs.bits == 32 and layouts[LHS] == WGMMA_LAYOUT
    name = instruction_for(mma)

    operands = [emit.layout_cast(*each) for each in zip(mma.op.operands, layouts, strict=True)]
    results = [(mma.op.result.type, layouts[0])]
    with emit.custom_primitive(operands, [], layouts, results) as (matrices, out):
        accumulator, lhs, rhs = map(Fragments, matrices, layouts)
        for k, m in itertools.product(range(0, product.k, depth), range(0, product.m, rows)):
            halves = k, k + depth // 2
            quarters = ((row, half) for half in halves for row in (m, m + 8))
            left = tf32_factor(lhs, m, k) if regroups else lhs.words(*quarters)
            for n in range(0, product.n, columns):
                right = rhs.words(*((half, n) for half in halves))
                accumulate(name, accumulator, (m, n), left, right)
        out.append(accumulator.matrix())
    return out[0]


def instruction_for(mma: Mma) -> str:
    product = mma.product
    matrices = product.lhs, product.rhs
    d = product.accumulator.element
    if d == "i32":
        signed = zip(signs.unsigned_operands(mma.op), matrices, strict=True)
        d, (a, b) = "s32", (f"{'su'[is_unsigned]}{x.bits}" for is_unsigned, x in signed)
    else:
        a, b = (_PTX_TYPES.get(x.element, x.element) for x in matrices)
    depth = product.lhs.elements_in(K_STEP_BYTES) if product.lhs.bits < 64 else _F64_DEPTH
    return f"mma.sync.aligned.m16n8k{depth}.row.col.{d}.{a}.{b}.{d}"


def accumulate(
    instruction: str,
    accumulator: Fragments,
    corner: tuple[int, int],
    left: Sequence[ir.Value],
    right: Sequence[ir.Value],
) -> None:
    """One instruction, on the 16x8 tile of each warp."""
    m, n = corner
    sums = accumulator.words(*(tile := ((m, n), (m + 8, n))))
    new, old, *factors = placeholders(len(sums), len(sums), len(left), len(right))
    ptx = f"{instruction} {', '.join([new, *factors, old])};"
    accumulator.update(tile, updating(ptx, sums, *as_bits(*left, *right)))

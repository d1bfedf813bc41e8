"""The rewrites, in the order in which `mosaic-legalize` tries them."""

from mosaic_passes.rewrites import (
    compare_with_zero,
    element_types,
    keep_signs,
    mend_iotas,
    own_scratch,
    pin_unions,
    second_view,
    single_elements,
    stated,
    swap,
    without_features,
)
from mosaic_passes.rewrites.copies import edges
from mosaic_passes.rewrites.copies import rewrite as mend_copies
from mosaic_passes.rewrites.fit import planner
from mosaic_passes.rewrites.layouts import rewrite as layouts
from mosaic_passes.rewrites.pad_transfers import rewrite as pad_transfers
from mosaic_passes.rewrites.retarget import rewrite as retarget
from mosaic_passes.rewrites.retarget.dots import rewrite as dots
from mosaic_passes.rewrites.tmem_parts import refit

# An op goes to the first rewrite that takes it. The target's own MMAs come before all, and then
# signs, so that the pieces of a split op inherit the mend. MMAs come before transfers, since an
# exact transfer fixes its destination's swizzle for good. Unions and the edges of copies come last,
# since only a kernel with no other fault has inferred transforms. A wgmma that is to become `mma`
# stays until all the others have seen it.
IN_ORDER = (
    dots.REWRITE,
    retarget.REWRITE,
    mend_copies.FINISH_FITTING,
    *keep_signs.REWRITES,
    compare_with_zero.REWRITE,
    *stated.REWRITES,
    *element_types.BEFORE_FITTING,
    *swap.REWRITES,
    planner.RESWIZZLE,
    *planner.FIT_MMA,
    *refit.REWRITES,
    second_view.REWRITE,
    *mend_copies.REWRITES,
    *without_features.REWRITES,
    *element_types.AFTER_FITTING,
    *pad_transfers.REWRITES,
    layouts.REWRITE,
    layouts.FOR_BOOLEANS,
    single_elements.REWRITE,
    layouts.FOR_ALIGNMENT,
    own_scratch.REWRITE,
    pin_unions.REWRITE,
    mend_iotas.REWRITE,
    edges.REWRITE,
    retarget.FINISH_WITH_MMA,
)
# Those that run alone. The last two would add nothing to the others.
ALL = (*IN_ORDER, planner.PAD_M, retarget.FINISH_IF_FITTED)

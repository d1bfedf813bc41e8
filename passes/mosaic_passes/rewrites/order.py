"""The rewrites, in the order in which `mosaic-legalize` tries them."""

from mosaic_passes.rewrites import (
    compare_with_zero,
    fit_mma,
    keep_signs,
    own_scratch,
    pad_m,
    pad_transfers,
    pin_unions,
    reswizzle,
)

# An op goes to the first rewrite that takes it. The narrower ones come first, since they change
# less. Padding M frees the swizzle from the limits of M=64, and an exact transfer fixes its
# destination's swizzle for good. Signs come before all, so that the pieces of a split op inherit
# the mend, and unions last, since only a kernel with no other fault has inferred transforms.
IN_ORDER = (
    *keep_signs.REWRITES,
    compare_with_zero.REWRITE,
    pad_m.REWRITE,
    reswizzle.REWRITE,
    *fit_mma.REWRITES,
    pad_transfers.REWRITE,
    own_scratch.REWRITE,
    pin_unions.REWRITE,
)

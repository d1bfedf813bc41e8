"""The rewrites, in the order in which `mosaic-legalize` tries them."""

from mosaic_passes.rewrites import fit_mma, pad_m, pad_transfers, reswizzle

# An op goes to the first rewrite that takes it. The narrower ones come first, since they change
# less. Padding M frees the swizzle from the limits of M=64, and an exact transfer fixes its
# destination's swizzle for good.
IN_ORDER = (pad_m.REWRITE, reswizzle.REWRITE, *fit_mma.REWRITES, pad_transfers.REWRITE)

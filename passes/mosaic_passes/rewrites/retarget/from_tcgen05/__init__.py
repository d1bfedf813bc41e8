"""From `tcgen05_mma` to `wgmma`: what was in TMEM becomes values in registers."""

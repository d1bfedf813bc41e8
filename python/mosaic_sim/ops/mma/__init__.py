"""`wgmma`, `mma.sync` and the loads and stores of their fragments."""

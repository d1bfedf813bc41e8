"""The `mosaic-retarget` pass: an MMA that the target lacks becomes one that it has."""

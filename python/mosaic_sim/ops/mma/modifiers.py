"""The modifiers that `mma` and `wgmma.mma_async` have in common."""

import numpy as np

from mosaic_sim.decoding import Op

ACCUMULATORS = {
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "s32": np.dtype(np.int32),
}


def take_shape(op: Op) -> tuple[int, int, int]:
    """M, N and K."""
    if not (shape := op.match(r"m(\d+)n(\d+)k(\d+)")):
        raise op.unsupported()
    return int(shape[1]), int(shape[2]), int(shape[3])

"""Under `enable`, JAX works out once what it would repeat."""

import cProfile
import pstats

import jax

import mosaic_opt
from support import under_jit
from support.kernels import shipped


def repeats_in(case):
    """How often JAX has tried a transfer out and has built the layouts of an mma."""
    jax.clear_caches()
    with under_jit.on_absent_gpu(case) as args, cProfile.Profile() as profile:
        jax.jit(case.fn).lower(*args)
    stats = pstats.Stats(profile).stats
    calls = {(file.rpartition("/")[2], name): n for (file, _, name), (n, *_) in stats.items()}
    return calls["constraints.py", "_is_supported_smem_transfer"], calls["mma.py", "__init__"]


def test_jax_repeats_less_of_its_work():
    case = shipped.SMALL["hopper_matmul"]
    alone = repeats_in(case)
    with mosaic_opt.enable():
        enabled = repeats_in(case)
    assert all(ours < theirs for ours, theirs in zip(enabled, alone, strict=True)), (enabled, alone)

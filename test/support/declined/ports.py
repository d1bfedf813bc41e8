"""Blackwell kernels that cannot run without TMEM."""

import dataclasses

from jax.experimental import pallas as pl

from support.case import HOPPER
from support.declined.base import declines
from support.kernels import blackwell_ports, twins


@declines("only a dense MMA of one block is replaced")
def sparse_on_hopper(wrong):
    sparse = twins.ALL["tcgen05 sparse"].twin(steps=2)
    return dataclasses.replace(sparse, arch=HOPPER) if wrong else blackwell_ports.plain()


@declines("registers are private")
def another_warpgroup_reads(wrong):
    return blackwell_ports.specialized("another reads" if wrong else "two warpgroups")


@declines("a warpgroup cannot take the place of one warp")
def the_warp_that_multiplies_prints(wrong):
    def prints(warp, _):
        pl.when(warp == (1 if wrong else 3))(lambda: pl.debug_print("done"))

    return blackwell_ports.specialized(inside=prints)


@declines("warpgroups has only ... for each thread")
def too_many_warpgroups(wrong):
    return blackwell_ports.among_warpgroups(4 if wrong else 3, n=256)


@declines("registers have no addresses")
def slice_from_any_column(wrong):
    return blackwell_ports.from_any_column(is_hinted=not wrong)


@declines("data may pass from one to the other")
def scores_read_as_weights(wrong):
    return blackwell_ports.attention(reads_scores_as_weights=wrong)

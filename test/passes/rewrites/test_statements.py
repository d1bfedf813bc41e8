"""Independent statements are rewritten from one analysis, and each as it would be alone."""

from functools import partial

import jax.numpy as jnp
import pytest

from mosaic_passes import load, run_pipeline
from mosaic_passes.ir.kernel import kernels_of
from mosaic_passes.rewrites.common import rewrite
from support.case import BLACKWELL, HOPPER
from support.kernels import statements
from support.kernels.statements import casts_to_bool, copies, products, unlike_shapes
from support.work import calls_to_legalize

pytestmark = pytest.mark.slow

FEWEST = rewrite.LEAST_PEERS + 1
GROWING = {
    "short wgmmas": products,
    "a loop of unlike shapes": partial(products, shape=unlike_shapes, is_loop=True),
    "short K": partial(products, shape=lambda i: (64, 16, 8)),
    "dots": partial(products, op="dot"),
    "wgmmas on Blackwell": partial(products, arch=BLACKWELL),
    "copies by threads": copies,
    "long copies": partial(copies, rows=264, columns=8),
    "casts to bool": casts_to_bool,
}


def odd_shapes(i):
    return 20 + 9 * i, (12, 24, 40)[i % 3], (16, 24)[i % 2]


def centred(x):
    return x - x.max(axis=1, keepdims=True) + x.max(axis=0, keepdims=True)


def halves_swapped(x):
    return jnp.concatenate([x[:, 4:], x[:, :4]], axis=1)


MIXED = {
    "reductions": partial(products, shape=odd_shapes, then=centred),
    "trips through SMEM": partial(products, shape=odd_shapes, then=halves_swapped),
    "TMEM": partial(products, op="tcgen05", shape=odd_shapes),
    "relays and signs": partial(statements.byte_products, dtype="uint8"),
    "one view twice": statements.squares,
    "untiled buffers": statements.loads_between_tiles,
    "unaligned loads": statements.unaligned_loads,
    "overhanging stores": statements.overhanging_stores,
    "copies by threads": copies,
    "long copies": partial(copies, rows=264, columns=8),
    "casts to bool": casts_to_bool,
}


@pytest.mark.parametrize("name", GROWING)
def test_each_further_statement_takes_as_many_calls(name):
    first, *texts = (GROWING[name](FEWEST + more).capture() for more in (0, 3, 6))
    run_pipeline(load(first), "mosaic-legalize")  # It has imports to do, and caches to fill.
    few, more, most = map(calls_to_legalize, (first, *texts))
    assert most - more <= 1.02 * (more - few)


@pytest.mark.parametrize("name", MIXED)
def test_every_statement_computes_the_right_numbers(name):
    found = MIXED[name](FEWEST + 1).assert_simulates_right(legalize=True)
    assert len({d.line for d in found if d.severity == "remark"}) >= FEWEST


def smem_bytes(module):
    return sum(kernel.smem_bytes or 0 for kernel in kernels_of(module.operation))


def remarks_and_bytes(text):
    """The remarks up to their costs. Those have to add up to what the kernel has gained."""
    module = load(text)
    before = smem_bytes(module)
    found = [d for d in run_pipeline(module, "mosaic-legalize") if d.severity == "remark"]
    after = smem_bytes(module)
    parts = [(d.line or 0, *d.message.split("; cost: ")) for d in found]
    assert sum(int(cost.split()[0]) for *_, cost in parts) == after - before
    return sorted(part[:2] for part in parts), after


@pytest.mark.parametrize("name", ["trips through SMEM", "TMEM"])
def test_the_remarks_are_those_of_one_statement_at_a_time(name, monkeypatch):
    text = MIXED[name](FEWEST).capture()
    together, smem_together = remarks_and_bytes(text)
    monkeypatch.setattr(rewrite, "LEAST_PEERS", 100)
    in_turn, smem_in_turn = remarks_and_bytes(text)
    assert together == in_turn
    assert smem_together <= smem_in_turn


def test_only_the_statements_that_find_no_room_are_declined():
    case = products(8, shape=lambda i: (40, 16, 320), arch=HOPPER)
    errors = [d for d in run_pipeline(load(case.capture()), "mosaic-fit-mma") if d.help]
    assert 0 < len(errors) < 8
    assert all("more than the 232448 of sm_90a" in d.message for d in errors)

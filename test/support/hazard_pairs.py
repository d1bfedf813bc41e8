"""Small kernels with one fault each, which `buggy=False` mends.

The comment `# error` marks the line of the diagnostic, and `# note` that of its other side.
"""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import BLACKWELL, HOPPER, Case, array, compiler_params, line_of

ROWS, COLUMNS = TILE = (128, 32)
SQUARE = (COLUMNS, COLUMNS)
TWO_WARPGROUPS = {"num_threads": 2, "thread_name": "wg"}
TWO_BLOCKS = {"cluster": (2,), "cluster_names": ("block",)}
HAZARDS = {}


@dataclasses.dataclass(frozen=True)
class Hazard:
    body: Callable
    rule: str
    # Gets the operands, in a type that holds every product.
    reference: Callable
    scratch: tuple
    operands: tuple = (array(TILE, "float32"),)
    out_dtype: str = "float32"
    arch: str = HOPPER
    mesh: dict = dataclasses.field(default_factory=dict)
    # A part of the message or of a note.
    says: str = ""
    # Either side may run first, and get the note.
    is_symmetric: bool = False

    def case(self, buggy, lane=False):
        def example(rng):
            inputs = [rng.integers(1, 8, x.shape).astype(x.dtype) for x in self.operands]
            return inputs, self.reference(*(x.astype(np.float64) for x in inputs))

        _, expected = example(np.random.default_rng(0))
        kernel = plgpu.kernel(
            partial(self.body, buggy),
            out_type=array(expected.shape, self.out_dtype),
            scratch_types=self.scratch,
            compiler_params=compiler_params(lane),
            **self.mesh,
        )
        return Case(kernel, self.operands, self.arch, example)

    def marked(self, mark):
        comment = f"# {mark}"
        return line_of(self.body, comment) if comment in inspect.getsource(self.body) else None


def hazard(rule, reference, *scratch, **options):
    def register(body):
        HAZARDS[body.__name__] = Hazard(body, rule, reference, scratch, **options)
        return body

    return register


def smem(*slots, dtype="float32"):
    return plgpu.SMEM((*slots, *TILE), jnp.dtype(dtype))


def tmem(columns=COLUMNS, dtype="float32", **options):
    return plgpu.TMEM((ROWS, columns), jnp.dtype(dtype), **options)


def same(x):
    return x


def twice(x):
    return np.stack([x, x])


def unknown(value):
    """`value`, which only a run can tell."""
    return value + jax.lax.axis_index("step")


def fetch(source, destination, barrier):
    plgpu.copy_gmem_to_smem(source, destination, barrier)
    plgpu.barrier_wait(barrier)


def meet(barrier):
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def drain(source, out):
    out[...] = plgpu.async_load_tmem(source)
    plgpu.wait_load_tmem()


def in_rows(ref):
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)


def in_lanes(ref):
    return plgpu.load(ref, layout=plgpu.Layout.TCGEN05, optimized=False)


def on(axis, index):
    return pl.when(jax.lax.axis_index(axis) == index)


ONE_STEP = {"grid": (1,), "grid_names": ("step",)}
BARRIER, FOR_TWO = plgpu.Barrier(), plgpu.Barrier(num_arrivals=2)
MMA_DONE = plgpu.Barrier(orders_tensor_core=True)
BOTH_BLOCKS = plgpu.ClusterBarrier(collective_axes=("block",))
A, B = smem(dtype="float16"), plgpu.SMEM(SQUARE, jnp.float16)
FACTORS = (array(TILE, "float16"), array(SQUARE, "float16"))
WGMMA = {"operands": FACTORS}
TCGEN05 = {"operands": FACTORS, "arch": BLACKWELL}
ACC = plgpu.ACC(TILE, jnp.float32)
INTEGERS = {"operands": (array(TILE, "int32"),), "out_dtype": "int32"}


# Asynchronous work and the warpgroup that starts it.


@hazard("race", same, smem(), BARRIER)
def read_before_wait(buggy, x, out, tile, loaded):
    plgpu.copy_gmem_to_smem(x, tile, loaded)  # note
    if not buggy:
        plgpu.barrier_wait(loaded)
    out[...] = tile[...]  # error
    if buggy:
        plgpu.barrier_wait(loaded)


@hazard("race", same, smem(), BARRIER, BARRIER)
def read_before_wait_for_the_same_data(buggy, x, out, tile, first, second):
    fetch(x, tile, first)
    plgpu.copy_gmem_to_smem(x, tile, second)  # note
    if not buggy:
        plgpu.barrier_wait(second)
    out[...] = tile[...]  # error
    if buggy:
        plgpu.barrier_wait(second)


@hazard("race", lambda x: np.stack([x, x + 1]), smem(), says="wait_group")
def overwritten_during_tma_store(buggy, x, out, tile):
    tile[...] = x[...]
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, out.at[0])  # note
    plgpu.wait_smem_to_gmem(int(buggy), wait_read_only=True)
    tile[...] = x[...] + 1  # error
    out[1] = tile[...]
    plgpu.wait_smem_to_gmem(0)


@hazard("race", same, smem(), BARRIER)
def refilled_during_tma_store(buggy, x, out, tile, loaded):
    fetch(x, tile, loaded)
    plgpu.copy_smem_to_gmem(tile, out)  # note
    plgpu.wait_smem_to_gmem(int(buggy))
    plgpu.copy_gmem_to_smem(x, tile, loaded)  # error
    plgpu.barrier_wait(loaded)
    plgpu.wait_smem_to_gmem(0)


@hazard("race", np.matmul, A, B, ACC, BARRIER, says="wgmma", **WGMMA)
def refilled_during_wgmma(buggy, a, b, out, a_smem, b_smem, acc, loaded):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    plgpu.wgmma(acc, a_smem, b_smem)  # note
    plgpu.wgmma_wait(int(buggy))
    plgpu.copy_gmem_to_smem(b, b_smem, loaded)  # error
    plgpu.barrier_wait(loaded)
    out[...] = acc[...]


@hazard("race", np.matmul, A, B, tmem(), BARRIER, MMA_DONE, says="MMA", **TCGEN05)
def refilled_during_tcgen05_mma(buggy, a, b, out, a_smem, b_smem, acc, loaded, done):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False)  # note
    if not buggy:
        plgpu.barrier_wait(done)
    plgpu.copy_gmem_to_smem(a, a_smem, loaded)  # error
    plgpu.barrier_wait(loaded)
    if buggy:
        plgpu.barrier_wait(done)
    drain(acc, out)


@hazard("race", np.matmul, A, B, tmem(), BARRIER, MMA_DONE, **TCGEN05)
def accumulator_loaded_before_wait(buggy, a, b, out, a_smem, b_smem, acc, loaded, done):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False)  # note
    if not buggy:
        plgpu.barrier_wait(done)
    out[...] = plgpu.async_load_tmem(acc)  # error
    plgpu.wait_load_tmem()
    if buggy:
        plgpu.barrier_wait(done)


@hazard("race", np.matmul, A, B, tmem(), BARRIER, MMA_DONE, says="wait::ld", **TCGEN05)
def mma_before_wait_load_tmem(buggy, a, b, out, a_smem, b_smem, acc, loaded, done):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False)
    plgpu.barrier_wait(done)
    product = plgpu.async_load_tmem(acc)  # note
    if not buggy:
        plgpu.wait_load_tmem()
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done)  # error
    plgpu.barrier_wait(done)
    out[...] = product


@hazard(
    "race",
    np.matmul,
    *(tmem(dtype="float16", packed=True), B, tmem(), BARRIER, MMA_DONE),
    says="wait::st",
    **TCGEN05,
)
def mma_before_commit_tmem(buggy, a, b, out, a_tmem, b_smem, acc, loaded, done):
    fetch(b, b_smem, loaded)
    plgpu.async_store_tmem(a_tmem, in_lanes(a))  # note
    if not buggy:
        plgpu.commit_tmem()
    plgpu.tcgen05_mma(acc, a_tmem, b_smem, done, accumulate=False)  # error
    plgpu.barrier_wait(done)
    drain(acc, out)


@hazard("race", same, tmem(), arch=BLACKWELL, says="wait::st")
def tmem_loaded_before_commit_tmem(buggy, x, out, tile):
    plgpu.async_store_tmem(tile, in_lanes(x))  # note
    if not buggy:
        plgpu.commit_tmem()
    out[...] = plgpu.async_load_tmem(tile)  # error
    plgpu.wait_load_tmem()


# Proxy fences.


@hazard("missing-proxy-fence", same, smem())
def tma_store_without_commit_smem(buggy, x, out, tile):
    tile[...] = x[...]  # note
    if not buggy:
        plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, out)  # error
    plgpu.wait_smem_to_gmem(0)


@hazard("missing-proxy-fence", np.matmul, A, B, ACC, BARRIER, **WGMMA)
def wgmma_without_commit_smem(buggy, a, b, out, a_smem, b_smem, acc, loaded):
    fetch(b, b_smem, loaded)
    a_smem[...] = in_rows(a)  # note
    if not buggy:
        plgpu.commit_smem()
    plgpu.wgmma(acc, a_smem, b_smem)  # error
    out[...] = acc[...]


@hazard("missing-proxy-fence", np.matmul, A, B, tmem(), BARRIER, MMA_DONE, **TCGEN05)
def tcgen05_mma_after_too_early_a_commit_smem(buggy, a, b, out, a_smem, b_smem, acc, loaded, done):
    fetch(b, b_smem, loaded)
    plgpu.commit_smem()
    a_smem[...] = in_rows(a)  # note
    if not buggy:
        plgpu.commit_smem()
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=False)  # error
    plgpu.barrier_wait(done)
    drain(acc, out)


# Two warpgroups. The first happens to run first, so the buggy forms compute the right result.


@hazard("race", same, smem(), BARRIER, mesh=TWO_WARPGROUPS, is_symmetric=True)
def read_of_another_warpgroups_write(buggy, x, out, tile, written):
    @on("wg", 0)
    def _():
        tile[...] = x[...]  # note
        plgpu.barrier_arrive(written)

    @on("wg", 1)
    def _():
        if not buggy:
            plgpu.barrier_wait(written)
        out[...] = tile[...]  # error


@hazard("race", same, smem(), BARRIER, BARRIER, mesh=TWO_WARPGROUPS, is_symmetric=True)
def write_over_another_warpgroups_read(buggy, x, out, tile, loaded, read):
    @on("wg", 0)
    def _():
        fetch(x, tile, loaded)
        out[...] = tile[...]  # note
        plgpu.barrier_arrive(read)

    @on("wg", 1)
    def _():
        plgpu.barrier_wait(loaded if buggy else read)
        tile[...] = jnp.zeros(TILE)  # error


@hazard("race", same, smem(), BARRIER, FOR_TWO, mesh=TWO_WARPGROUPS, is_symmetric=True)
def two_warpgroups_write(buggy, x, out, tile, cleared, written):
    @on("wg", 0)
    def _():
        tile[...] = jnp.zeros(TILE)  # note
        plgpu.barrier_arrive(cleared)
        plgpu.barrier_arrive(written)

    @on("wg", 1)
    def _():
        if not buggy:
            plgpu.barrier_wait(cleared)
        tile[...] = x[...]  # error
        meet(written)
        out[...] = tile[...]


@hazard("race", lambda x: x + 1, smem(), BARRIER, FOR_TWO, mesh=TWO_WARPGROUPS, is_symmetric=True)
def write_of_the_old_value_beside_a_new_one(buggy, x, out, tile, first, both):
    """The first store changes nothing if it runs first, and undoes the other if it runs last."""

    @on("wg", 0)
    def _():
        tile[...] = x[...]

    meet(both)

    @on("wg", 0)
    def _():
        tile[...] = x[...]  # note
        plgpu.barrier_arrive(first)

    @on("wg", 1)
    def _():
        values = x[...] + 1
        if not buggy:
            plgpu.barrier_wait(first)
        tile[...] = values  # error
        out[...] = tile[...]


@hazard("race", same, tmem(), MMA_DONE, arch=BLACKWELL, mesh=TWO_WARPGROUPS, is_symmetric=True)
def load_of_another_warpgroups_tmem_store(buggy, x, out, tile, written):
    @on("wg", 0)
    def _():
        plgpu.async_store_tmem(tile, in_lanes(x))  # note
        if not buggy:
            plgpu.commit_tmem()
        plgpu.barrier_arrive(written)

    @on("wg", 1)
    def _():
        plgpu.barrier_wait(written)
        out[...] = plgpu.async_load_tmem(tile)  # error
        plgpu.wait_load_tmem()


# Two blocks of a cluster.

IN_CLUSTER = {"mesh": TWO_BLOCKS, "is_symmetric": True}
PER_BLOCK = {"operands": (array((2, *TILE), "float32"),), **IN_CLUSTER}
INBOX = plgpu.SMEM(
    TILE, jnp.float32, transforms=(plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128))
)


def swapped(x):
    return x[::-1]


@hazard("race", twice, smem(), BARRIER, BARRIER, BOTH_BLOCKS, **IN_CLUSTER)
def multicast_into_a_buffer_in_use(buggy, x, out, tile, first, second, read):
    fetch(x, tile, first)
    if buggy:
        meet(read)
    out[jax.lax.axis_index("block")] = tile[...]  # note
    if not buggy:
        meet(read)
    plgpu.copy_gmem_to_smem(x, tile, second, collective_axes="block")  # error
    plgpu.barrier_wait(second)


@hazard("race", swapped, INBOX, BARRIER, **PER_BLOCK)
def read_before_async_store_arrives(buggy, x, out, inbox, received):
    me = jax.lax.axis_index("block")
    peer = {"cluster_idx": 1 - me, "cluster_dim": "block"}
    plgpu.async_store_smem(in_rows(x.at[me]), inbox, received, **peer)  # note
    if not buggy:
        plgpu.barrier_wait(received)
    out[me] = plgpu.load(inbox, layout=plgpu.Layout.WGMMA)  # error
    if buggy:
        plgpu.barrier_wait(received)


@hazard("race", swapped, INBOX, BARRIER, BOTH_BLOCKS, **PER_BLOCK)
def async_store_into_a_buffer_in_use(buggy, x, out, inbox, received, ready):
    me = jax.lax.axis_index("block")
    peer = {"cluster_idx": 1 - me, "cluster_dim": "block"}
    inbox[...] = in_rows(x.at[me])  # note
    if not buggy:
        meet(ready)
    plgpu.async_store_smem(in_rows(x.at[me]), inbox, received, **peer)  # error
    plgpu.barrier_wait(received)
    out[me] = in_rows(inbox)


@hazard("race", swapped, smem(), BOTH_BLOCKS, BOTH_BLOCKS, **PER_BLOCK)
def read_through_a_cluster_ref(buggy, x, out, tile, written, read):
    me = jax.lax.axis_index("block")
    tile[...] = x[me]  # note
    if not buggy:
        meet(written)
    out[me] = plgpu.cluster_ref(tile, {"block": 1 - me})[...]  # error
    meet(read)


COLLECTIVE = (A, B, tmem(2 * COLUMNS, collective=True), BARRIER, BOTH_BLOCKS, MMA_DONE)
PAIRED = {"operands": (array((2, *TILE), "float16"), array((2, *SQUARE), "float16")), **IN_CLUSTER}


def paired_product(a, b):
    return a @ np.concatenate(b, axis=1)


@hazard("race", paired_product, *COLLECTIVE, arch=BLACKWELL, **PAIRED)
def collective_mma_before_the_peer_has_loaded(buggy, a, b, out, lhs, rhs, acc, loaded, ready, done):
    me = jax.lax.axis_index("block")
    fetch(a.at[me], lhs, loaded)
    if buggy:
        meet(ready)
    plgpu.copy_gmem_to_smem(b.at[me], rhs, loaded)  # note
    plgpu.barrier_wait(loaded)
    if not buggy:
        meet(ready)
    plgpu.tcgen05_mma(acc, lhs, rhs, done, accumulate=False, collective_axis="block")  # error
    plgpu.barrier_wait(done)
    drain(acc, out.at[me])


@hazard("race", paired_product, *COLLECTIVE, arch=BLACKWELL, **PAIRED)
def peer_refills_during_collective_mma(buggy, a, b, out, lhs, rhs, acc, loaded, ready, done):
    me = jax.lax.axis_index("block")
    fetch(a.at[me], lhs, loaded)
    fetch(b.at[me], rhs, loaded)
    meet(ready)
    plgpu.tcgen05_mma(acc, lhs, rhs, done, accumulate=False, collective_axis="block")  # note
    if not buggy:
        plgpu.barrier_wait(done)

    @on("block", 1)
    def _():
        plgpu.copy_gmem_to_smem(a.at[me], lhs, loaded)  # error
        plgpu.barrier_wait(loaded)

    if buggy:
        plgpu.barrier_wait(done)
    drain(acc, out.at[me])


# Barriers.


@hazard("deadlock", same, smem(), BARRIER, BARRIER, says="arrivals")
def wait_on_the_wrong_barrier(buggy, x, out, tile, loaded, idle):
    plgpu.copy_gmem_to_smem(x, tile, loaded)
    plgpu.barrier_wait(idle if buggy else loaded)  # error
    out[...] = tile[...]


@hazard("deadlock", same, BARRIER, BARRIER, mesh=TWO_WARPGROUPS, says="arrivals")
def warpgroups_wait_for_each_other(buggy, x, out, ping, pong):
    @on("wg", 0)
    def _():
        if not buggy:
            plgpu.barrier_arrive(ping)
        plgpu.barrier_wait(pong)  # error
        out[...] = x[...]

    @on("wg", 1)
    def _():
        plgpu.barrier_wait(ping)  # note
        plgpu.barrier_arrive(pong)


@hazard("deadlock", twice, BOTH_BLOCKS, mesh=TWO_BLOCKS, says="lacks 1 of 2 arrivals")
def one_block_does_not_arrive(buggy, x, out, both):
    me = jax.lax.axis_index("block")
    pl.when(me >= int(buggy))(lambda: plgpu.barrier_arrive(both))
    plgpu.barrier_wait(both)  # error
    out[me] = x[...]


@hazard("deadlock", twice, smem(), BARRIER, BOTH_BLOCKS, mesh=TWO_BLOCKS, says="8192 bytes")
def one_block_skips_its_half_of_a_multicast(buggy, x, out, tile, loaded, finished):
    me = jax.lax.axis_index("block")

    @pl.when(me <= int(not buggy))
    def _():
        plgpu.copy_gmem_to_smem(x, tile, loaded, collective_axes="block")
        plgpu.barrier_wait(loaded)  # error
        out[me] = tile[...]

    meet(finished)


@hazard("too-many-arrivals", lambda x: 2 * x, smem(2), BARRIER, FOR_TWO)
def two_copies_on_a_barrier_for_one(buggy, x, out, tiles, for_one, for_two):
    loaded = for_one if buggy else for_two
    plgpu.copy_gmem_to_smem(x, tiles.at[0], loaded)  # note
    plgpu.copy_gmem_to_smem(x, tiles.at[1], loaded)  # error
    plgpu.barrier_wait(loaded)
    out[...] = tiles[0] + tiles[1]


@hazard("skipped-phase", same, BARRIER)
def two_phases_before_one_wait(buggy, x, out, ready):
    plgpu.barrier_arrive(ready)
    if not buggy:
        plgpu.barrier_wait(ready)
    plgpu.barrier_arrive(ready)  # note
    plgpu.barrier_wait(ready)  # error
    out[...] = x[...]


@hazard("skipped-phase", same, BARRIER, BARRIER, BARRIER, mesh=TWO_WARPGROUPS)
def producer_two_phases_ahead(buggy, x, out, produced, consumed, finished):
    @on("wg", 0)
    def _():
        plgpu.barrier_arrive(produced)
        if not buggy:
            plgpu.barrier_wait(consumed)
        plgpu.barrier_arrive(produced)  # note
        plgpu.barrier_arrive(finished)

    @on("wg", 1)
    def _():
        if buggy:
            plgpu.barrier_wait(finished)
        plgpu.barrier_wait(produced)  # error
        plgpu.barrier_arrive(consumed)
        plgpu.barrier_wait(produced)
        out[...] = x[...]


@hazard("skipped-phase", same, smem(), BARRIER, BARRIER, BARRIER, mesh=TWO_WARPGROUPS)
def producer_that_could_be_two_phases_ahead(buggy, x, out, tile, produced, consumed, loaded):
    @on("wg", 0)
    def _():
        plgpu.barrier_wait(produced)  # error
        plgpu.barrier_arrive(consumed)
        plgpu.barrier_wait(produced)
        out[...] = tile[...]

    @on("wg", 1)
    def _():
        plgpu.barrier_arrive(produced)
        fetch(x, tile, loaded)  # Takes long enough for the consumer to keep up.
        if not buggy:
            plgpu.barrier_wait(consumed)
        plgpu.barrier_arrive(produced)  # note


# Memory that nothing has written.

UNINITIALIZED = partial(hazard, "uninitialized-memory")


def fill(tile, x, half):
    rows = ROWS // 2 if half else ROWS
    tile[:rows] = x[:rows]


@UNINITIALIZED(same, smem())
def smem_never_written(buggy, x, out, tile):
    if not buggy:
        tile[...] = x[...]
    out[...] = tile[...]  # error


@UNINITIALIZED(np.matmul, A, B, tmem(), BARRIER, MMA_DONE, says="tensor memory", **TCGEN05)
def accumulator_never_cleared(buggy, a, b, out, a_smem, b_smem, acc, loaded, done):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    plgpu.tcgen05_mma(acc, a_smem, b_smem, done, accumulate=buggy)  # error
    plgpu.barrier_wait(done)
    out[...] = plgpu.async_load_tmem(acc)  # note
    plgpu.wait_load_tmem()


@UNINITIALIZED(same, smem(), says="shared memory")
def smem_half_written(buggy, x, out, tile):
    fill(tile, x, half=buggy)
    values = tile[...]  # error
    out[...] = values  # note


@UNINITIALIZED(same, smem(dtype="int32"), **INTEGERS)
def integer_sum_never_cleared(buggy, x, out, total):
    if not buggy:
        total[...] = jnp.zeros(TILE, jnp.int32)
    total[...] += x[...]  # error
    out[...] = total[...]  # note


@UNINITIALIZED(same, smem(dtype="int32"), **INTEGERS)
def integer_minimum_half_started(buggy, x, out, least):
    fill(least, x, half=buggy)
    values = jnp.minimum(least[...], x[...])  # error
    out[...] = values  # note


@UNINITIALIZED(same, smem())
def maximum_half_started(buggy, x, out, most):
    fill(most, x, half=buggy)
    values = jnp.maximum(most[...], x[...])  # error
    out[...] = values  # note


@UNINITIALIZED(same, smem())
def minimum_by_comparison_half_started(buggy, x, out, least):
    fill(least, x, half=buggy)
    old = least[...]  # error
    out[...] = jnp.where(old < x[...], old, x[...])  # note


@UNINITIALIZED(same, tmem(dtype="int32"), arch=BLACKWELL, **INTEGERS)
def integer_tmem_never_written(buggy, x, out, tile):
    if not buggy:
        plgpu.async_store_tmem(tile, in_lanes(x))
        plgpu.commit_tmem()
    values = plgpu.async_load_tmem(tile)  # error
    plgpu.wait_load_tmem()
    out[...] = values  # note


@UNINITIALIZED(same, says="output 0")
def output_added_to(buggy, x, out):
    if not buggy:
        out[...] = jnp.zeros(TILE)
    old = out[...]  # error
    out[...] = old + x[...]  # note


@UNINITIALIZED(same, **INTEGERS)
def integer_output_added_to_atomically(buggy, x, out):
    if not buggy:
        out[...] = jnp.zeros(TILE, jnp.int32)
    plgpu.atomic_add(out, x[...])  # error


@UNINITIALIZED(same, smem(), BARRIER)
def output_added_to_by_tma(buggy, x, out, tile, loaded):
    fetch(x, tile, loaded)
    plgpu.copy_smem_to_gmem(tile, out, reduction_op="add" if buggy else None)  # error
    plgpu.wait_smem_to_gmem(0)


@UNINITIALIZED(lambda x: x[:4], plgpu.SMEM((2, 128), jnp.int32), says="address")
def index_never_written(buggy, x, out, starts):
    starts[0] = jnp.zeros(128, jnp.int32)
    start = starts[int(buggy), 0]  # error
    out[...] = x[pl.ds(start, 4)]  # note


@UNINITIALIZED(lambda a, b: a[:64] @ b, A, B, ACC, BARRIER, smem(), **WGMMA)
def padding_rows_kept(buggy, a, b, out, a_smem, b_smem, acc, loaded, product):
    """The mended form multiplies unwritten rows too, but discards them."""
    fetch(a.at[:64], a_smem.at[:64], loaded)
    fetch(b, b_smem, loaded)
    plgpu.wgmma(acc, a_smem, b_smem)  # error
    product[...] = acc[...]
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(product.at[pl.ds(8 * buggy, 64)], out)  # note
    plgpu.wait_smem_to_gmem(0)


@UNINITIALIZED(lambda x: x * (np.arange(ROWS) < 64)[:, None], smem())
def padding_masked_by_multiplication(buggy, x, out, tile):
    """Zero times a NaN is a NaN, whereas a selection discards it."""
    tile[:64] = x[:64]
    is_kept = plgpu.broadcasted_iota(jnp.int32, TILE, 0, layout=plgpu.Layout.WGMMA) < 64
    values = plgpu.load(tile, layout=plgpu.Layout.WGMMA, optimized=False)  # error
    values = values * is_kept.astype(jnp.float32) if buggy else jnp.where(is_kept, values, 0)
    out[...] = values  # note


# Dynamic slices that end in the next buffer.

OUTSIDE = partial(hazard, "outside-buffer", mesh=ONE_STEP)


@OUTSIDE(same, smem(), smem(), BARRIER, says="read")
def load_past_the_end(buggy, x, out, tile, neighbor, loaded):
    fetch(x, tile, loaded)
    fetch(x, neighbor, loaded)
    out[...] = tile[pl.ds(unknown(4 * buggy), ROWS)]  # error


@OUTSIDE(same, smem(), smem(1), says="write")
def store_before_the_start(buggy, x, out, neighbor, tiles):
    tiles[unknown(-buggy)] = x[...]  # error
    neighbor[...] = x[...]
    out[...] = neighbor[...]


@OUTSIDE(same, smem(1), smem(), says="write")
def store_into_the_buffer_that_it_loads(buggy, x, out, tiles, neighbor):
    neighbor[...] = x[...]
    tiles[unknown(int(buggy))] = neighbor[...]  # error
    out[...] = neighbor[...]


@OUTSIDE(same, smem(1), smem(), BARRIER, says="write")
def copy_to_a_missing_slot(buggy, x, out, tiles, neighbor, loaded):
    plgpu.copy_gmem_to_smem(x, tiles.at[unknown(int(buggy))], loaded)  # error
    plgpu.barrier_wait(loaded)
    fetch(x, neighbor, loaded)
    out[...] = neighbor[...]


@OUTSIDE(same, smem(1), smem(), BARRIER, says="read")
def copy_from_a_missing_slot(buggy, x, out, tiles, neighbor, loaded):
    fetch(x, tiles.at[0], loaded)
    fetch(x, neighbor, loaded)
    plgpu.copy_smem_to_gmem(tiles.at[unknown(int(buggy))], out)  # error
    plgpu.wait_smem_to_gmem(0)


ONE_B = plgpu.SMEM((1, *SQUARE), jnp.float16)


@OUTSIDE(np.matmul, A, ONE_B, B, ACC, BARRIER, **WGMMA)
def wgmma_operand_in_a_missing_slot(buggy, a, b, out, a_smem, slots, neighbor, acc, loaded):
    for source, destination in (a, a_smem), (b, slots.at[0]), (b, neighbor):
        fetch(source, destination, loaded)
    plgpu.wgmma(acc, a_smem, slots.at[unknown(int(buggy))])  # error
    out[...] = acc[...]


@OUTSIDE(np.matmul, ONE_B, A, tmem(), BARRIER, MMA_DONE, **TCGEN05)
def mma_operand_in_the_other_operand(buggy, a, b, out, slots, a_smem, acc, loaded, done):
    fetch(a, a_smem, loaded)
    fetch(b, slots.at[0], loaded)
    plgpu.tcgen05_mma(acc, a_smem, slots.at[unknown(int(buggy))], done, accumulate=False)  # error
    plgpu.barrier_wait(done)
    drain(acc, out)


@OUTSIDE(np.matmul, A, B, tmem(), tmem(), BARRIER, MMA_DONE, says="tensor memory", **TCGEN05)
def accumulator_past_the_end(buggy, a, b, out, a_smem, b_smem, acc, neighbor, loaded, done):
    fetch(a, a_smem, loaded)
    fetch(b, b_smem, loaded)
    window = acc.at[:, pl.ds(unknown(COLUMNS * buggy), COLUMNS)]
    plgpu.tcgen05_mma(window, a_smem, b_smem, done, accumulate=False)  # error
    plgpu.barrier_wait(done)
    drain(neighbor if buggy else acc, out)


@OUTSIDE(same, tmem(), tmem(), arch=BLACKWELL, says="read")
def tmem_load_past_the_end(buggy, x, out, tile, neighbor):
    for destination in tile, neighbor:
        plgpu.async_store_tmem(destination, in_lanes(x))
    plgpu.commit_tmem()
    out[...] = plgpu.async_load_tmem(tile.at[:, pl.ds(unknown(8 * buggy), COLUMNS)])  # error
    plgpu.wait_load_tmem()


@OUTSIDE(same, tmem(), tmem(), arch=BLACKWELL, says="write")
def tmem_store_past_the_end(buggy, x, out, tile, neighbor):
    window = tile.at[:, pl.ds(unknown(COLUMNS * buggy), COLUMNS)]
    plgpu.async_store_tmem(window, in_lanes(x))  # error
    plgpu.commit_tmem()
    drain(neighbor if buggy else tile, out)


@OUTSIDE(same, smem(), plgpu.Barrier(num_barriers=2), BARRIER)
def barrier_past_the_end(buggy, x, out, tile, barriers, neighbor):
    plgpu.copy_gmem_to_smem(x, tile, barriers.at[unknown(1 + buggy)])  # error
    plgpu.barrier_wait(neighbor if buggy else barriers.at[1])
    out[...] = tile[...]

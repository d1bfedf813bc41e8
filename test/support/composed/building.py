"""From a `Kernel` to a Pallas function, its inputs, and the result that NumPy expects."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import Case, compiler_params
from support.composed import feeds, low_level, residents, steps
from support.composed.arrays import sources_of
from support.composed.engines import first_engine
from support.composed.memory_steps import Chain
from support.composed.outputs import Sink
from support.composed.side_operands import side_operands_of
from support.composed.spec import CLUSTER, WARPGROUP

GRID = "grid"


def case_of(kernel):
    example = functools.partial(_example, kernel)
    inputs = _inputs(kernel, np.random.default_rng(0))
    run = low_level.run if kernel.low_level else _run
    return Case(functools.partial(run, kernel), inputs, kernel.arch, example)


def earned_warnings(kernel):
    """The simulator's warnings that are true of the kernel as JAX itself lowers it."""
    is_outside = any(source.has_window_outside() for source in sources_of(kernel))
    return {"load-outside-array"} if is_outside else set()


def _sink(kernel):
    return Sink(kernel, steps.types_through(kernel.steps, first_engine(kernel).acc)[-1].shape)


def _inputs(kernel, rng):
    operands = [source.data(rng) for source in sources_of(kernel)]
    step_arrays = steps.arrays_of(kernel.steps, kernel, first_engine(kernel).acc, rng)
    sides = [side.data() for side in side_operands_of(kernel)]
    return operands, sides, step_arrays, _sink(kernel).before(rng)


def _example(kernel, rng):
    inputs = operands, _, step_arrays, before = _inputs(kernel, rng)

    def block(source, data, tile, step):
        tiles = (0, 1) if source.is_halved else (tile,)
        values = np.concatenate([source.read(data, each, step) for each in tiles])
        for side in side_operands_of(kernel):
            values = side.applied_to(values, step) if side.side == source.side else values
        return values

    def term(tile, step):
        pairs = zip(sources_of(kernel), operands, strict=True)
        blocks = [block(source, data, tile, step) for source, data in pairs]
        if kernel.op == "add":
            return sum(blocks)
        if not kernel.has_rhs_arrays:
            return sum(a @ (a if kernel.squares else a.T) for a in blocks)
        return sum(a @ b.T for a, b in zip(blocks[::2], blocks[1::2], strict=True))

    tiles = range(kernel.spread.count)
    sums = np.stack([sum(term(tile, step) for step in range(kernel.feed.steps)) for tile in tiles])
    site = steps.Site(kernel, np.reshape(tiles, (-1, 1, 1)), step_arrays)
    values = steps.run_steps(kernel.steps, sums.astype(jnp.dtype(kernel.acc_dtype)), site)
    return inputs, _sink(kernel).after(before, values)


def _scratch(kernel):
    engine = first_engine(kernel)
    buffers = feeds.buffers(kernel), _sink(kernel).buffer()
    scratch = {
        "buffers": plgpu.RefUnion(*buffers) if kernel.output.union == "operands" else buffers,
        "barriers": feeds.barriers(kernel),
        "residents": residents.scratch(kernel),
        "engine": engine.scratch(),
        "steps": steps.scratch_of(kernel.steps, kernel, engine.acc),
    }
    if tenants := _tenants_of_accumulator(kernel, scratch):
        lhs_buffers = (tenant.pop("lhs") for tenant in tenants)
        scratch["tmem"] = plgpu.RefUnion(scratch["engine"].pop("acc"), *lhs_buffers)
    return scratch


def _tenants_of_accumulator(kernel, scratch):
    """The scratch of each chained MMA whose LHS overwrites the first accumulator."""
    pairs = zip(kernel.steps, scratch["steps"], strict=True)
    return [own["engine"] for step, own in pairs if isinstance(step, Chain) and step.reuses_tmem]


def _unpack_tmem_union(kernel, scratch):
    if "tmem" in scratch:
        scratch["engine"]["acc"], *lhs_buffers = scratch["tmem"]
        for tenant, lhs in zip(_tenants_of_accumulator(kernel, scratch), lhs_buffers, strict=True):
            tenant["lhs"] = lhs


def _launch_options(kernel):
    options = {"compiler_params": compiler_params(kernel.lane)}
    if kernel.spread.over == "grid":
        options |= {"grid": (kernel.spread.count,), "grid_names": (GRID,)}
    if kernel.spread.over == "cluster":
        options |= {"cluster": (kernel.spread.count,), "cluster_names": (CLUSTER,)}
    if kernel.feed.kind == "specialized":
        threads = feeds.compute_warpgroups(kernel) + 1
        options |= {"num_threads": threads, "thread_name": WARPGROUP}
    return options


def _body(kernel, out, operands, sides, step_arrays, table, scratch):
    sink, spread = _sink(kernel), kernel.spread
    operand_buffers, own_staging = scratch["buffers"]
    _unpack_tmem_union(kernel, scratch)
    streamed = residents.load(kernel, operands, scratch["residents"])

    def compute(tile, staging=own_staging):
        def consume(run, tile):
            run = residents.added_to(run, kernel, scratch["residents"], tile)
            value = first_engine(kernel).accumulate(run, scratch["engine"] | {"side arrays": sides})
            site = steps.Site(kernel, tile, step_arrays, scratch["steps"])
            sink.write(out, table, staging, tile, steps.run_steps(kernel.steps, value, site))
            if not spread.is_sequential:
                sink.finish()

        feed = feeds.FEEDS[kernel.feed.kind]
        feed(kernel, streamed, operand_buffers, scratch["barriers"], tile, consume)

    match spread.over:
        case "unrolled":
            for tile in range(spread.count):
                compute(tile)
        case "loop":
            pl.loop(0, spread.count)(compute)
        case "pipeline":
            sink.pipe(out, compute)
        case "warpgroups":
            compute(0)
        case _:
            compute(lax.axis_index(GRID if spread.over == "grid" else CLUSTER))
    if spread.is_sequential:
        sink.finish()


def _run(kernel, operands, sides, step_arrays, before):
    # A scatter takes only a matrix.
    out = jax.new_ref(before[0] if kernel.output.scattered else before)
    arrays = operands, sides, step_arrays, jax.tree.map(jnp.asarray, _sink(kernel).table())
    body = functools.partial(_body, kernel, out)
    plgpu.kernel(body, scratch_types=[_scratch(kernel)], **_launch_options(kernel))(*arrays)
    return jax.freeze(out).reshape(before.shape)

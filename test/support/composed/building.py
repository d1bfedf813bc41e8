"""From a `Kernel` to a Pallas function, its inputs, and the result that NumPy expects."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import Case, compiler_params
from support.composed import feeds, steps
from support.composed.arrays import sources_of
from support.composed.engines import first_engine
from support.composed.memory_steps import Chain
from support.composed.outputs import Sink

GRID = "grid"


def case_of(kernel):
    example = functools.partial(_example, kernel)
    inputs = _inputs(kernel, np.random.default_rng(0))
    return Case(functools.partial(_run, kernel), inputs, kernel.arch, example)


def _sink(kernel):
    return Sink(kernel, steps.types_through(kernel.steps, first_engine(kernel).acc)[-1].shape)


def _inputs(kernel, rng):
    operands = [source.data(rng) for source in sources_of(kernel)]
    step_arrays = steps.arrays_of(kernel.steps, kernel, first_engine(kernel).acc, rng)
    return operands, step_arrays, _sink(kernel).before(rng)


def _example(kernel, rng):
    inputs = operands, step_arrays, before = _inputs(kernel, rng)

    def term(tile, step):
        pairs = zip(sources_of(kernel), operands, strict=True)
        blocks = [source.read(data, tile, step) for source, data in pairs]
        if kernel.op == "add":
            return sum(blocks)
        if kernel.gram:
            return sum(a @ a.T for a in blocks)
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
        options |= {"cluster": (kernel.spread.count,), "cluster_names": (feeds.CLUSTER,)}
    if kernel.feed.kind == "specialized":
        threads = feeds.compute_warpgroups(kernel) + 1
        options |= {"num_threads": threads, "thread_name": feeds.WARPGROUP}
    return options


def _body(kernel, out, operands, step_arrays, scratch):
    sink, spread = _sink(kernel), kernel.spread
    operand_buffers, own_staging = scratch["buffers"]
    _unpack_tmem_union(kernel, scratch)

    def compute(tile, staging=own_staging):
        def consume(run, tile):
            value = first_engine(kernel).accumulate(run, scratch["engine"])
            site = steps.Site(kernel, tile, step_arrays, scratch["steps"])
            sink.write(out, staging, tile, steps.run_steps(kernel.steps, value, site))
            if not spread.is_sequential:
                sink.finish()

        feed = feeds.FEEDS[kernel.feed.kind]
        feed(kernel, operands, operand_buffers, scratch["barriers"], tile, consume)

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
            compute(lax.axis_index(GRID if spread.over == "grid" else feeds.CLUSTER))
    if spread.is_sequential:
        sink.finish()


def _run(kernel, operands, step_arrays, before):
    out = jax.new_ref(before)

    def body(operands, step_arrays, scratch):
        _body(kernel, out, operands, step_arrays, scratch)

    options = _launch_options(kernel)
    plgpu.kernel(body, scratch_types=[_scratch(kernel)], **options)(operands, step_arrays)
    return jax.freeze(out)

"""Draws a kernel. The weights follow what users write, and only meaning rules a choice out."""

import dataclasses

from support.composed import drawing_sizes as sizes
from support.composed.choices import Seeded
from support.composed.drawing_steps import ATOMICS, SAFE, Graph
from support.composed.engines import first_engine
from support.composed.spec import (
    Axis,
    Feed,
    Kernel,
    Operand,
    Output,
    Product,
    Spread,
    is_integer,
    size_of,
)

_OPS = {"wgmma": 38, "tcgen05": 34, "mma": 23, "add": 5}
_ANY_TARGET = {"sm_90a": 4, "sm_100a": 2, "sm_120": 4, "sm_103a": 1}
_TARGETS = {
    "wgmma": {"sm_90a": 98, "sm_100a": 1, "sm_120": 1},
    "tcgen05": {"sm_100a": 87, "sm_103a": 12, "sm_90a": 1},
}
_TYPES = {
    "float16": 44,
    "bfloat16": 24,
    "int8": 11,
    "uint8": 7,
    "float8_e4m3fn": 7,
    "float8_e5m2": 3,
    "float32": 4,
}


def kernel_for(seed):
    return draw(Seeded(seed))


def draw(choose):
    op = choose.weighted("op", _OPS)
    arch = choose.weighted("target", _TARGETS.get(op, _ANY_TARGET))
    dtype = choose.weighted("type", _TYPES | ({"float32": 60} if op == "add" else {}))
    acc_dtype = "int32" if is_integer(dtype) else "float32"
    if dtype == "float16" and choose.percent("narrow accumulator", 6):
        acc_dtype = "float16"
    unit = 16 // size_of(dtype)
    m = sizes.size(choose, "m", {64: 2, 128: 5} if op == "tcgen05" else {64: 5, 128: 1}, 4)
    n = sizes.columns(choose, "n")
    k = sizes.size(choose, "k", {8 * unit: 5, 4 * unit: 3, 2 * unit: 2, 16 * unit: 1}, unit)
    lane = choose.percent("Lane semantics", 18)
    feed, spread = _feed_and_spread(choose, op)
    kernel = Kernel(arch, op, m, n, k, None, dtype, acc_dtype, lane, (), feed, spread)
    products = tuple(
        Product(_operand(choose, kernel, "m"), _operand(choose, kernel, "n"))
        for _ in range(choose.weighted("products", {1: 84, 2: 14, 3: 2}))
    )
    kernel = dataclasses.replace(kernel, products=products)
    graph = _graph(choose, kernel)
    output = _output(choose, kernel, graph)
    return dataclasses.replace(kernel, steps=tuple(graph.steps), output=output)


def _feed_and_spread(choose, op):
    in_registers = op in ("mma", "add")
    kinds = {"copies": 64, "pipeline": 26, "specialized": 10, "loads": 50 * in_registers}
    kind = choose.weighted("feed", kinds)
    is_specialized = kind == "specialized"
    ways = {
        None: 45,
        "grid": 20,
        "cluster": 13,
        "unrolled": 9 * (not is_specialized),
        "loop": 13 * (not is_specialized),
        "warpgroups": 50 * (is_specialized and op != "tcgen05"),
    }
    spread = Spread()
    if over := choose.weighted("spread", ways):
        count = choose.weighted("tiles", {2: 3, 3: over in ("grid", "loop")})
        spread = Spread(over, count, "m" if op == "add" else choose.one_of("tiled along", "mn"))
    steps = choose.weighted(
        "steps along K", {1: 50 if kind == "copies" else 15, 2: 22, 3: 18, 4: 5}
    )
    if kind == "loads":
        return Feed(kind, steps, rolled=steps > 1 and choose.percent("rolled", 60)), spread
    stages = choose.weighted("stages", {1: 20, 2: 65, 3: 15}) if steps > 1 else 1
    multicast = over == "cluster" and kind != "pipeline" and choose.percent("multicast", 40)
    if kind != "copies":
        return Feed(kind, steps, stages, multicast=multicast), spread
    stagings = {"separate": 15, "dimension": 50, "rows": 25, "columns": 10}
    staging = choose.weighted("staging", stagings) if stages > 1 else "separate"
    can_roll = steps > 1 and (staging != "separate" or stages == 1)
    return Feed(
        kind, steps, stages, staging, can_roll and choose.percent("rolled", 60), multicast
    ), spread


def _axis(choose, name, size, unit, *, may_overhang, may_overlap=True, may_part=True):
    """`unit` is the number of elements in 16 bytes."""
    starts = {
        "zero": 80,
        "aligned": 9,
        "any": 2,
        "negative": 7 * (may_overhang and may_overlap),
        "any negative": may_overhang and may_overlap,
    }
    start = 0
    if (kind := choose.weighted(f"{name} starts at", starts)) != "zero":
        start = choose.between(f"{name} start", 1, 3) * (1 if "any" in kind else unit)
        start = -start if "negative" in kind else start
    gaps = {0: 90, unit: 4 * may_part, -unit: 6 * (may_part and may_overlap and size > unit)}
    ends = {"flush": 64, "margin": 18, "ragged": 18 * (may_overhang and size > 1)}
    slack = 0
    if (end := choose.weighted(f"{name} ends", ends)) == "margin":
        slack = choose.between(f"{name} margin", 1, 3) * unit
    elif end == "ragged":
        slack = -choose.between(f"{name} overhang", 1, size - 1)
    gap = choose.weighted(f"{name} gap", gaps)
    return Axis(start, gap, slack, choose.percent(f"{name} is dynamic", 10))


def _operand(choose, kernel, side):
    is_half, unit = size_of(kernel.dtype) == 2, 16 // size_of(kernel.dtype)
    # The tensor cores transpose only 16-bit types, as most users know.
    share = (12 if side == "m" else 55) if is_half and kernel.feed.kind != "loads" else 4
    k_major = kernel.op == "add" or not choose.percent(f"{side} operand is not K-major", share)
    outer_size, by_tma = getattr(kernel, side), kernel.feed.kind != "loads"
    in_one_block = kernel.spread.over == "warpgroups"
    outer = _axis(choose, side, outer_size, unit, may_overhang=by_tma, may_part=not in_one_block)
    k = _axis(choose, f"k of {side}", kernel.k, unit, may_overhang=by_tma)
    block = (outer_size, kernel.k) if k_major else (kernel.k, outer_size)
    stated = (90 if kernel.lane else 28) * by_tma
    can_leave = side == "m" and kernel.op in ("wgmma", "tcgen05") and k_major
    return Operand(
        outer,
        k,
        k_major,
        sizes.tiles(choose, f"{side} operand", block, kernel.dtype, stated),
        leaves_smem=can_leave and choose.percent("LHS leaves SMEM", 18 if is_half else 4),
        pitched=not choose.percent("rows of any length", 4 if by_tma else 60),
        batched=choose.percent("batched", 15),
    )


def _graph(choose, kernel):
    largest_term = 254**2 if kernel.dtype == "uint8" else 4
    bound = largest_term * kernel.k * kernel.feed.steps * len(kernel.products)
    graph = Graph(choose, kernel, first_engine(kernel).acc, bound)
    graph.grow(choose.weighted("steps", {0: 38, 1: 26, 2: 18, 3: 10, 4: 5, 6: 3}))
    in_cluster = kernel.spread.over == "cluster"
    if choose.percent("ends in a reduction", 25 if in_cluster else 7):
        graph.reduce()
    if in_cluster and choose.percent("exchange", 65):
        graph.exchange()
    return graph


def _output(choose, kernel, graph):
    shape, spread = graph.value.shape, kernel.spread
    kind = choose.weighted("output", {"store": 40, "assign": 14, "staged": 36, "atomic": 10})
    if kind == "assign" and kernel.lane:
        kind = "store"
    combine, dtype = None, graph.value.dtype
    if kind == "atomic" or (kind == "staged" and choose.percent("TMA reduces", 10)):
        dtype = choose.weighted("atomic type", {"int32": 3, "float32": not is_integer(dtype)})
        combine = choose.weighted("atomic", ATOMICS) if dtype == "int32" else "add"
        graph.clip(SAFE**2)
    elif not is_integer(dtype):
        dtype = choose.weighted("output type", {"float32": 5, "float16": 3, "bfloat16": 2})
        if dtype == "float16":
            graph.clip(16 * SAFE)
    arrangements = {"batch": 4, "rows": 4, "columns": 2, "spot": 6 * (combine is not None)}
    arrangement = choose.weighted("arrangement", arrangements) if spread.count > 1 else "batch"
    is_staged, unit = kind == "staged", 16 // size_of(dtype)
    rows, columns = (
        _axis(choose, name, size, unit, may_overhang=is_staged, may_overlap=False)
        for name, size in zip(("output rows", "output columns"), (1, *shape)[-2:], strict=True)
    )
    output = Output(dtype, kind, combine, arrangement, rows, columns)
    return _staging(choose, kernel, shape, output) if is_staged else output


def _staging(choose, kernel, shape, output):
    spread = kernel.spread
    is_sequential = spread.over in ("unrolled", "loop") and spread.count > 1
    stages = 1
    if spread.over == "warpgroups" or (spread.count > 1 and choose.percent("output stages", 60)):
        stages = 2
    unions = {
        None: 78,
        "operands": 25 * (kernel.feed.kind == "copies" and not is_sequential),
        "reshaped": (25 if kernel.lane else 4) * (len(shape) == 2 and shape[0] % 2 == 0),
    }
    union = choose.weighted("union", unions)
    share = 0 if union == "reshaped" else 80 if kernel.lane else 45
    tiles = sizes.tiles(choose, "output", shape, output.dtype, share)
    return dataclasses.replace(output, tiles=tiles, stages=stages, union=union)

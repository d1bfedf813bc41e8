"""Draws a kernel. The weights follow what users write, and only meaning rules a choice out."""

import dataclasses

from support.composed import drawing_sizes as sizes
from support.composed.choices import Seeded
from support.composed.drawing_steps import ATOMICS, SAFE, Graph
from support.composed.drawing_windows import Windows
from support.composed.engines import first_engine
from support.composed.outputs import Sink
from support.composed.spec import (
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
    "float32": 1,
}
_MORE_FLOAT32 = {"wgmma": {"float32": 6}, "add": {"float32": 60}}


def kernel_for(seed):
    return draw(Seeded(seed))


def draw(choose):
    op = choose.weighted("op", _OPS)
    arch = choose.weighted("target", _TARGETS.get(op, _ANY_TARGET))
    dtype = choose.weighted("type", _TYPES | _MORE_FLOAT32.get(op, {}))
    is_gram = op != "add" and choose.percent("Gram matrix", 4)
    acc_dtype = "int32" if is_integer(dtype) else "float32"
    # Sums of random signs stay exact in float16, but a Gram matrix's diagonal may not.
    if dtype == "float16" and not is_gram and choose.percent("narrow accumulator", 6):
        acc_dtype = "float16"
    unit = 16 // size_of(dtype)
    m = sizes.size(choose, "m", {64: 2, 128: 5} if op == "tcgen05" else {64: 9, 128: 1}, 4)
    n = m if is_gram else sizes.columns(choose, "n")
    k = sizes.size(choose, "k", {2 * unit: 7, 4 * unit: 8, 8 * unit: 8, 16 * unit: 1}, unit)
    lane = choose.percent("Lane semantics", 18)
    states_layouts = lane or choose.percent(
        "states layouts", 70 if op == "add" and m % 64 == 0 else 6
    )
    kernel = Kernel(arch, op, m, n, k, None, dtype, acc_dtype, lane, states_layouts, gram=is_gram)
    feed, spread = _feed_and_spread(choose, kernel)
    kernel = dataclasses.replace(kernel, feed=feed, spread=spread)
    habits = {100: 72, 0: 28} if lane else {0: 66, 100: 26, 50: 8}
    stated = choose.weighted("share of operands that state transforms", habits)
    products = tuple(
        _product(choose, kernel, stated)
        for _ in range(choose.weighted("products", {1: 86, 2: 13, 3: 1}))
    )
    kernel = dataclasses.replace(kernel, products=products)
    graph = _graph(choose, kernel)
    output = _output(choose, kernel, graph)
    return dataclasses.replace(kernel, steps=tuple(graph.steps), output=output)


def _feed_and_spread(choose, kernel):
    op = kernel.op
    in_registers = op in ("mma", "add")
    kinds = {"copies": 64, "pipeline": 26, "specialized": 10, "loads": 50 * in_registers}
    kind = choose.weighted("feed", kinds)
    is_specialized = kind == "specialized"
    ways = {
        None: 45,
        "grid": 20,
        "cluster": 13,
        "unrolled": 6 * (not is_specialized),
        "loop": 11 * (not is_specialized),
        "pipeline": 6 * (not is_specialized),
        "warpgroups": 50 * (is_specialized and op != "tcgen05"),
    }
    spread = Spread()
    if over := choose.weighted("spread", ways):
        count = choose.weighted("tiles", {2: 3, 3: over in ("grid", "loop", "pipeline")})
        spread = Spread(
            over, count, choose.one_of("tiled along", "mn" if kernel.has_rhs_arrays else "m")
        )
    steps = choose.weighted(
        "steps along K", {1: 50 if kind == "copies" else 15, 2: 22, 3: 18, 4: 5}
    )
    if kind == "loads":
        return Feed(kind, steps, rolled=steps > 1 and choose.percent("rolled", 70)), spread
    stages = choose.weighted("stages", {1: 20, 2: 65, 3: 15}) if steps > 1 else 1
    multicast = over == "cluster" and kind != "pipeline" and choose.percent("multicast", 40)
    if kind != "copies":
        return Feed(kind, steps, stages, multicast=multicast), spread
    stagings = {"separate": 15, "dimension": 50, "rows": 25, "columns": 10}
    staging = choose.weighted("staging", stagings) if stages > 1 else "separate"
    can_roll = steps > 1 and (staging != "separate" or stages == 1)
    return Feed(
        kind, steps, stages, staging, can_roll and choose.percent("rolled", 70), multicast
    ), spread


def _product(choose, kernel, stated):
    sides = "mn" if kernel.has_rhs_arrays else "m"
    return Product(*(_operand(choose, kernel, side, stated) for side in sides))


def _operand(choose, kernel, side, stated):
    is_half, by_tma = size_of(kernel.dtype) == 2, kernel.feed.kind != "loads"
    # The tensor cores transpose only 16-bit types, as most users know.
    share = (12 if side == "m" else 50) if is_half and by_tma else 3
    k_major = kernel.op == "add" or not choose.percent(f"{side} operand is not K-major", share)
    order = slice(None, None, 1 if k_major else -1)
    block = (getattr(kernel, side), kernel.k)[order]
    tiles = sizes.tiles(choose, f"{side} operand", block, kernel.dtype, stated * by_tma)
    windows = Windows(choose, f"{side} operand", kernel.dtype, tiles, may_overhang=by_tma)
    outer, k = windows.axes(block)[order]
    if kernel.spread.over == "warpgroups":
        outer = dataclasses.replace(outer, gap=0)  # They share one block.
    can_leave = side == "m" and kernel.op in ("wgmma", "tcgen05") and k_major
    return Operand(
        outer,
        k,
        k_major,
        tiles,
        leaves_smem=can_leave and choose.percent("LHS leaves SMEM", 18 if is_half else 4),
        pitched=not choose.percent("rows of any length", 3 if by_tma else 40),
        batched=choose.percent("batched", 15),
    )


def _graph(choose, kernel):
    largest_term = 254**2 if kernel.dtype == "uint8" else 4
    bound = largest_term * kernel.k * kernel.feed.steps * len(kernel.products)
    graph = Graph(choose, kernel, first_engine(kernel).acc, bound)
    graph.grow(choose.weighted("steps", {0: 40, 1: 28, 2: 18, 3: 9, 4: 3, 6: 2}))
    in_cluster = kernel.spread.over == "cluster"
    if choose.percent("ends in a reduction", 25 if in_cluster else 7):
        graph.reduce()
    if in_cluster and choose.percent("exchange", 65):
        graph.exchange()
    return graph


def _output(choose, kernel, graph):
    shape, spread = graph.value.shape, kernel.spread
    kinds = {
        "store": 36,
        "assign": 0 if kernel.lane else 12,
        "staged": 44 if shape[-1] % 8 == 0 else 6,
        "atomic": 30 if kernel.lane else 10,
    }
    kind = "piped" if spread.over == "pipeline" else choose.weighted("output", kinds)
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
    output = Output(dtype, kind, combine, arrangement)
    if kind == "staged":
        output = _staging(choose, kernel, shape, output)
    if kind == "piped":
        tiles = sizes.tiles(choose, "output", shape, dtype, 90 if kernel.lane else 30)
        output = dataclasses.replace(output, tiles=tiles, stages=choose.between("out stages", 1, 3))
    windows = Windows(choose, "output", dtype, output.tiles, output.is_by_tma, may_overlap=False)
    rows, columns = windows.axes((1, *shape)[-2:])
    output = dataclasses.replace(output, rows=rows, columns=columns)
    return _with_defined_overhang(Sink(dataclasses.replace(kernel, output=output), shape))


def _with_defined_overhang(sink):
    """JAX stores a contiguous window as a run of bytes, and clips that only at the array's end."""
    output, (rows, columns) = sink.output, sink.block

    def flush(axis):
        return dataclasses.replace(axis, slack=max(0, axis.slack))

    if output.combine or (output.tiles and output.tiles.swizzle > 16):
        return output
    if rows > 1 and sink.shape[2] != columns:
        return output
    is_one_matrix = sink.shape[0] == 1
    rows = output.rows if is_one_matrix else flush(output.rows)
    return dataclasses.replace(output, rows=rows, columns=flush(output.columns))


def _staging(choose, kernel, shape, output):
    spread = kernel.spread
    stages = 1
    if spread.over == "warpgroups" or (spread.count > 1 and choose.percent("output stages", 60)):
        stages = 2
    unions = {
        None: 78,
        "operands": 25 * (kernel.feed.kind == "copies" and not spread.is_sequential),
        "reshaped": (25 if kernel.lane else 4) * (len(shape) == 2 and shape[0] % 2 == 0),
    }
    union = choose.weighted("union", unions)
    share = 0 if union == "reshaped" else 80 if kernel.lane else 45
    tiles = sizes.tiles(choose, "output", shape, output.dtype, share)
    return dataclasses.replace(output, tiles=tiles, stages=stages, union=union)

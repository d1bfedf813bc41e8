"""Draws a kernel. The weights follow what users write, and only meaning rules a choice out."""

import dataclasses

from support.composed import drawing_sizes as sizes
from support.composed.arrays import Source
from support.composed.choices import Seeded
from support.composed.drawing_steps import ATOMICS, SAFE, Graph
from support.composed.drawing_windows import Windows
from support.composed.engines import first_engine
from support.composed.outputs import Sink
from support.composed.side_operands import SCALE_BLOCK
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

_OPS = {"wgmma": 33, "tcgen05": 36, "mma": 19, "add": 12}
_ANY_TARGET = {"sm_90a": 4, "sm_100a": 2, "sm_120": 4, "sm_103a": 1}
_TARGETS = {
    "wgmma": {"sm_90a": 98, "sm_100a": 1, "sm_120": 1},
    "tcgen05": {"sm_100a": 87, "sm_103a": 12, "sm_90a": 1},
}
_OTHER_TARGETS = {
    "wgmma": {"sm_100a": 4, "sm_120": 3, "sm_103a": 1, "sm_121": 1, "sm_110a": 1},
    "tcgen05": {"sm_90a": 5, "sm_120": 3, "sm_121": 1},
}
_TYPES = {
    "float16": 44,
    "bfloat16": 24,
    "int8": 11,
    "uint8": 7,
    "float8_e4m3fn": 7,
    "float8_e5m2": 3,
    "float32": 6,
}
_MORE_FLOAT32 = {"add": {"float32": 60}}


def kernel_for(seed):
    return draw(Seeded(seed))


def draw(choose):
    return _ported(choose, _for_its_own_target(choose))


def _ported(choose, kernel):
    """It goes to another GPU as it is, or is written with a product of `jnp`."""
    if kernel.op == "mma" and choose.percent("written in jnp", 45):
        name = choose.weighted("function", {"dot": 2, "matmul": 2, "einsum": 1})
        return dataclasses.replace(kernel, as_jnp=name, states_layouts=kernel.lane)
    if kernel.op in _OTHER_TARGETS and kernel.is_portable and choose.percent("ported", 30):
        return dataclasses.replace(kernel, arch=choose.weighted("port", _OTHER_TARGETS[kernel.op]))
    return kernel


def _for_its_own_target(choose):
    kernel = _sized(choose, _mma(choose))
    feed, spread = _feed_and_spread(choose, kernel)
    kernel = dataclasses.replace(kernel, feed=feed, spread=spread)
    if kernel.low_level:
        return _low_level(choose, kernel)
    lane = choose.percent("Lane semantics", 18)
    states_layouts = lane or choose.percent(
        "states layouts", 30 if kernel.op == "add" and kernel.m % 64 == 0 else 6
    )
    kernel = dataclasses.replace(kernel, lane=lane, states_layouts=states_layouts)
    habits = {100: 72, 0: 28} if lane else {0: 66, 100: 26, 50: 8}
    stated = choose.weighted("share of operands that state transforms", habits)
    count = choose.weighted("products", {1: 86, 2: 13, 3: 1}) if kernel.form == "dense" else 1
    products = tuple(_product(choose, kernel, stated) for _ in range(count))
    kernel = dataclasses.replace(kernel, products=products)
    graph = _graph(choose, kernel)
    output = _output(choose, kernel, graph)
    return dataclasses.replace(kernel, steps=tuple(graph.steps), output=output)


def _mma(choose):
    """A kernel that has only its instruction and its types."""
    op = choose.weighted("op", _OPS)
    arch = choose.weighted("target", _TARGETS.get(op, _ANY_TARGET))
    is_tcgen05 = op == "tcgen05"
    variants = {
        (): 100,
        (("gram", True),): 4 * (op != "add"),
        (("squares", True),): 3 * (op != "add"),
        (("low_level", True),): 7 * (op in ("wgmma", "tcgen05")),
        (("form", "sparse"),): 11 * is_tcgen05,
        (("form", "scaled"),): 10 * is_tcgen05,
        (("halves", "constant"),): 7 * is_tcgen05,
        (("halves", "dynamic"),): 7 * is_tcgen05,
        (("paired", True),): 10 * is_tcgen05,
    }
    kernel = Kernel(arch, op, 0, 0, 0, None, **dict(choose.weighted("variant", variants)))
    types = _TYPES | _MORE_FLOAT32.get(op, {})
    if kernel.form == "scaled":
        types = {name: weight for name, weight in types.items() if name.startswith("float8")}
    # 2:4 sparsity is not that of TF32, and the dialect's integers have no sign.
    types |= {"float32": 0} if kernel.form == "sparse" else {"uint8": 0} if kernel.low_level else {}
    dtype = choose.weighted("type", types)
    acc_dtype = "int32" if is_integer(dtype) else "float32"
    # Sums of random signs stay exact in float16, but a Gram matrix's diagonal may not.
    if dtype == "float16" and not kernel.gram and choose.percent("narrow accumulator", 6):
        acc_dtype = "float16"
    return dataclasses.replace(kernel, dtype=dtype, acc_dtype=acc_dtype)


def _sized(choose, kernel):
    unit = 16 // size_of(kernel.dtype)
    heights = {64: 2, 128: 5} if kernel.op == "tcgen05" else {64: 9, 128: 1}
    m = sizes.size(choose, "m", heights, 4, ones=6)
    n = m if kernel.gram or kernel.squares else sizes.columns(choose, "n")
    if kernel.squares:
        k = m
    elif kernel.form == "dense":
        k = sizes.size(choose, "k", {2 * unit: 7, 4 * unit: 8, 8 * unit: 8, 16 * unit: 1}, unit)
    else:
        group = SCALE_BLOCK if kernel.form == "scaled" else 4
        k = sizes.size(choose, "k", {128: 5, 256: 1}, 32)
        k += -k % group
    return dataclasses.replace(kernel, m=m, n=n + n % 2 if kernel.paired else n, k=k)


def _low_level(choose, kernel):
    a, b = (_windows(choose, kernel, side, stated=0) for side in "mn")
    output = Output(kernel.acc_dtype, choose.one_of("output", ("store", "staged")), pitched=False)
    return dataclasses.replace(kernel, products=(Product(a, b),), output=output)


def _feed_and_spread(choose, kernel):
    op = kernel.op
    in_registers = op in ("mma", "add")
    kinds = {"copies": 64, "pipeline": 26, "specialized": 10, "loads": 50 * in_registers}
    if kernel.paired:
        kinds["specialized"] = 0
    kind = "copies" if kernel.low_level else choose.weighted("feed", kinds)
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
    if kernel.paired:
        spread = Spread("cluster", 2)
    elif not kernel.low_level and (over := choose.weighted("spread", ways)):
        count = choose.weighted("tiles", {2: 3, 3: over in ("grid", "loop", "pipeline")})
        spread = Spread(
            over, count, choose.one_of("tiled along", "mn" if kernel.has_rhs_arrays else "m")
        )
    # A product with a vector is bound by memory, so it is pipelined as a rule.
    streams = kind != "copies" or 1 in (kernel.m, kernel.n) or kernel.halves
    steps = choose.weighted("steps along K", {1: 15 if streams else 50, 2: 22, 3: 18, 4: 5})
    if kind == "loads":
        return Feed(kind, steps, rolled=steps > 1 and choose.percent("rolled", 70)), spread
    stages = choose.weighted("stages", {1: 20, 2: 65, 3: 15}) if steps > 1 else 1
    if kernel.low_level:
        return Feed(kind, steps, stages, "separate"), spread
    can_multicast = spread.over == "cluster" and kind != "pipeline" and not kernel.paired
    multicast = can_multicast and choose.percent("multicast", 40)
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
    operands = {side: _operand(choose, kernel, side, stated) for side in sides}
    has_slices = kernel.feed.steps > 1 or kernel.spread.count > 1
    can_stay = has_slices and len(sides) == 2 and kernel.feed.kind != "loads"
    # A collective MMA reads both blocks at the first one's address, so they cannot take two slices.
    can_stay &= not kernel.paired
    if can_stay and (side := choose.weighted("resident operand", {None: 86, "m": 9, "n": 5})):
        old = operands[side]
        axis = Axis(hinted=choose.percent("resident slices are hinted", 20))
        operands[side] = Operand(
            axis, axis, old.k_major, old.tiles, old.leaves_smem, old.pitched, resident=True
        )
    return Product(*operands.values())


def _operand(choose, kernel, side, stated):
    operand = _windows(choose, kernel, side, stated)
    is_half = size_of(kernel.dtype) == 2
    can_leave = side == "m" and kernel.op in ("wgmma", "tcgen05") and operand.k_major
    if can_leave and choose.percent("LHS leaves SMEM", 18 if is_half else 4):
        operand = dataclasses.replace(operand, leaves_smem=True)
    if kernel.feed.kind == "copies" and not kernel.feed.multicast:
        lookups = {None: 100, "gather": _share_of_gathers(kernel), "pages": 7}
        if lookup := choose.weighted("lookup", lookups):
            return _looked_up(choose, Source(kernel, operand, side), lookup)
    return dataclasses.replace(operand, batched=choose.percent("batched", 15))


def _windows(choose, kernel, side, stated):
    """An operand with its order, its transforms and its place in the array."""
    is_half, by_tma = size_of(kernel.dtype) == 2, kernel.feed.kind != "loads"
    # The tensor cores transpose only 16-bit types, but weights are stored (K, N) in any type.
    share = {"m": 12 if is_half else 3, "n": 50 if is_half else 30}[side] if by_tma else 3
    k_major = kernel.op == "add" or not choose.percent(f"{side} operand is not K-major", share)
    source = Source(kernel, Operand(k_major=k_major), side)
    tiles = sizes.tiles(choose, f"{side} operand", source.block, kernel.dtype, stated * by_tma)
    pitched = not choose.percent("rows of any length", 25 if by_tma else 40)
    windows = Windows(choose, f"{side} operand", kernel.dtype, tiles, by_tma, pitched=pitched)
    outer, k = source.stored(*windows.axes(source.block))
    if kernel.spread.over == "warpgroups":
        outer = dataclasses.replace(outer, gap=0)  # They share one block.
    return Operand(outer, k, k_major, tiles, pitched=pitched)


def _share_of_gathers(kernel):
    """Only these targets have an instruction for them."""
    return 10 if kernel.arch in ("sm_100a", "sm_103a") else 3


def _looked_up(choose, source, lookup):
    """The table takes the place of the windows along the rows."""
    operand, rows = source.operand, source.block[0]
    operand = dataclasses.replace(operand, **{"outer" if operand.k_major else "k": Axis()})
    if lookup == "gather":
        return dataclasses.replace(operand, gathered=True)
    pages = [rows // count for count in range(2, 17) if rows % count == 0]
    return dataclasses.replace(operand, page=choose.one_of("page", pages or (rows,)))


def _graph(choose, kernel):
    largest_term = 254**2 if kernel.dtype == "uint8" else 4
    bound = largest_term * kernel.k * kernel.feed.steps * len(kernel.products)
    bound *= 4 if kernel.form == "scaled" else 1
    graph = Graph(choose, kernel, first_engine(kernel).acc, bound)
    bare = 10 if kernel.op == "add" else 40
    graph.grow(choose.weighted("steps", {0: bare, 1: 28, 2: 18, 3: 9, 4: 3, 6: 2}))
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
        "staged": 44 if shape[-1] % 8 == 0 else 20,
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
    pitched = not (output.is_by_tma and choose.percent("output rows of any length", 25))
    windows = Windows(choose, "output", dtype, output.tiles, output.is_by_tma, False, pitched)
    rows, columns = windows.axes((1, *shape)[-2:])
    output = dataclasses.replace(output, rows=rows, columns=columns, pitched=pitched)
    can_scatter = kind == "staged" and len(shape) == 2 and not (combine or output.union)
    if can_scatter and choose.percent("scatter", _share_of_gathers(kernel)):
        arrangement = "rows" if arrangement == "batch" else arrangement
        output = dataclasses.replace(output, scattered=True, arrangement=arrangement, rows=Axis())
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

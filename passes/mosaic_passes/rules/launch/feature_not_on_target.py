"""A kernel may use only the instructions that its target has.

| What | Needs |
|---|---|
| `mma` on 8-bit floats, and casts of them | sm_89 or later |
| TMA: `copy_smem_to_gmem`, `commit_smem`, a `copy_gmem_to_smem` with a barrier | sm_90a or later |
| Clusters, `async_store_smem`, `set_max_registers`, `griddepcontrol`, multimem | sm_90a or later |
| `mma` on f64, an approximate `tanh` of bf16, an arrival from a single warp | sm_90a or later |
| `jnp.maximum` and `jnp.minimum` of 16-bit integers | sm_90a or later |
| Atomics on bf16, and those on f16 in GMEM | sm_90a or later |
| `try_cluster_cancel`, and so `dynamic_scheduling_loop` | sm_100a or later |
| A load from TMEM that also reduces | sm_103a, sm_107a or sm_110a |

LLVM aborts the whole process on some of these, and ptxas names no line of the kernel for the rest.
`--mosaic-legalize` has threads make the copies to GMEM, compares 16-bit integers in 32 bits, and
leaves out `commit_smem`, prefetches and `set_max_registers`. The families of the tensor cores are
left to `op-not-on-target`.
"""

import dataclasses
import math
import re
from collections.abc import Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis import tma
from mosaic_passes.core.diagnostics import position_of
from mosaic_passes.hardware import instructions
from mosaic_passes.hardware.mma_limits import FP8
from mosaic_passes.hardware.targets import TARGETS, Feature, any_of, lacks
from mosaic_passes.ir.buffers import ASYNC_LOAD, ASYNC_STORE, ASYNC_STORE_SMEM, LOAD_TMEM, WARP_MAP
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import LAUNCH, Kernel
from mosaic_passes.ir.mma import MMA
from mosaic_passes.ir.ops import INLINE_PTX, enclosing, is_smem, ptx_of
from mosaic_passes.ir.vectors import is_vector
from mosaic_passes.rules.descriptions import FeatureUse
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Condition, Finding, Rule
from mosaic_passes.rules.values.whole_arrays import on_whole_arrays

_Need = tuple[Feature, str]

_PREFETCH = "mosaic_gpu.async_prefetch"
_BY_NAME: dict[str, _Need] = {
    ASYNC_STORE: (Feature.TMA, "a TMA copy to GMEM"),
    ASYNC_STORE_SMEM: (Feature.CLUSTERS, "a store to another block"),
    "mosaic_gpu.async_load_im2col": (Feature.TMA, "a TMA copy"),
    _PREFETCH: (Feature.TMA, "a TMA prefetch"),
    "mosaic_gpu.arrive_expect_tx": (Feature.TMA, "a barrier that counts bytes"),
    "mosaic_gpu.get_cluster_ref": (Feature.CLUSTERS, "the SMEM of another block"),
    "mosaic_gpu.multimem_load_reduce": (Feature.MULTIMEM, "a multimem load"),
    "mosaic_gpu.try_cluster_cancel": (Feature.LAUNCH_CONTROL, "try_cluster_cancel"),
    "nvvm.setmaxregister": (Feature.SETMAXNREG, "set_max_registers"),
    "nvvm.fence.proxy": (Feature.TMA, "the proxy fence of commit_smem"),
}
_ARRIVE, _STORE, _TANH = "mosaic_gpu.arrive", "mosaic_gpu.vector_store", "math.tanh"
_CASTS = ("arith.extf", "arith.truncf")
EXTREMA = ("arith.maxsi", "arith.maxui", "arith.minsi", "arith.minui")
# These need a feature only in some of their forms.
_BY_TYPE = (MMA, _STORE, _TANH, *_CASTS, *EXTREMA)
_BY_FORM = (LAUNCH, ASYNC_LOAD, LOAD_TMEM, INLINE_PTX, _ARRIVE, *_BY_TYPE)
_DISPENSABLE = re.compile(
    r"\s*(setmaxreg|setmaxnreg|fence\.proxy(\.async|$)|cp\.async\.bulk\.(commit|wait)[._]group)"
    r"[^;]*;?\s*"
)
_INSTEAD = {
    Feature.FP8: "use float16 or bfloat16",
    Feature.TMA: "load with no barrier and wait_gmem_to_smem, store with out[...] = value, and "
    "drop commit_smem and wait_smem_to_gmem",
    Feature.CLUSTERS: "move the cluster's blocks to the grid",
    Feature.SETMAXNREG: "drop set_max_registers",
    Feature.DEPENDENT_LAUNCH: "drop the call",
    Feature.WIDE_F64_MMA: "use a narrower type",
    Feature.WIDE_ATOMICS: "use float32",
    Feature.INTEGER_PAIRS: "use int32",
    Feature.BF16_MATH: "use float32",
    Feature.COUNTED_ARRIVALS: "arrive from the whole warpgroup",
    Feature.LAUNCH_CONTROL: "schedule the work statically, as plgpu.nd_loop does",
    Feature.TMEM_LOAD_REDUCE: "load the values, and then reduce them",
}


def _element(value: ir.Value) -> str:
    return str(getattr(value.type, "element_type", value.type))


def _needs(op: ir.Operation, kernel: Kernel) -> Iterator[_Need]:
    name = op.name
    if name in _BY_NAME:
        yield _BY_NAME[name]
    elif name == INLINE_PTX:
        yield from instructions.unmet_needs(ptx_of(op), kernel.target)
    elif name.startswith("nvvm."):
        yield from instructions.unmet_needs(_as_ptx(name), kernel.target)
    elif name == LAUNCH and (blocks := math.prod(kernel.cluster or ())) > 1:
        yield Feature.CLUSTERS, f"a cluster of {blocks} blocks"
    elif name == ASYNC_LOAD and tma.uses_tma(op):
        yield Feature.TMA, "a TMA copy with a barrier"
    elif name == LOAD_TMEM and "reduce" in op.attributes:
        yield Feature.TMEM_LOAD_REDUCE, "a load from TMEM that reduces"
    elif name == _ARRIVE and enclosing(op, WARP_MAP):
        yield Feature.COUNTED_ARRIVALS, "an arrival of a warp for its warpgroup"
    elif name in _BY_TYPE:
        yield from _needs_of_types(op, kernel)


def _needs_of_types(op: ir.Operation, kernel: Kernel) -> Iterator[_Need]:
    element = _element(op.operands[op.name == MMA])
    if op.name == MMA and element in (*FP8, "f64"):
        yield Feature.FP8 if element in FP8 else Feature.WIDE_F64_MMA, f"mma on {element}"
    elif op.name in _CASTS and _is_on_arrays(op, kernel):
        ends = element, _element(op.result)
        if any(end in FP8 for end in ends):
            yield Feature.FP8, "a cast from {} to {}".format(*ends)
    elif op.name in EXTREMA and element == "i16" and _is_on_arrays(op, kernel):
        yield Feature.INTEGER_PAIRS, "a minimum or maximum of pairs of i16"
    elif op.name == _TANH and element == "bf16":
        if re.search("afn|fast>", str(op.attributes.get("fastmath"))):
            yield Feature.BF16_MATH, "an approximate tanh of bf16"
    elif op.name == _STORE and "atomic_type" in op.attributes:
        space = "SMEM" if is_smem(op.operands[1].type) else "GMEM"
        if element == "bf16" or (element, space) == ("f16", "GMEM"):
            yield Feature.WIDE_ATOMICS, f"an atomic update of {element} vectors in {space}"


def _is_on_arrays(op: ir.Operation, kernel: Kernel) -> bool:
    return is_vector(op.result) and bool(on_whole_arrays(kernel, lambda _: [op]))


def _as_ptx(name: str) -> str:
    """An op of the nvvm dialect is named after its instruction."""
    return name.removeprefix("nvvm.")


def _missing(op: ir.Operation, kernel: Kernel) -> FeatureUse | None:
    lacking = (need for need in _needs(op, kernel) if lacks(kernel.target, need[0]))
    return next((FeatureUse(*need, kernel.target) for need in lacking), None)


@derived
def ops_lacking(kernel: Kernel) -> list[ir.Operation]:
    if not kernel.target:
        return []
    of_nvvm = (name for name in kernel.op_names if name.startswith("nvvm."))
    named = (name for name in of_nvvm if instructions.unmet_needs(_as_ptx(name), kernel.target))
    ops = kernel.ops(*dict.fromkeys((*_BY_NAME, *_BY_FORM, *named)))
    return [op for op in ops if _missing(op, kernel)]


def _candidates(kernel: Kernel) -> list[ir.Operation]:
    """One op for each missing feature: if possible one that matters, with a line of its own."""
    ops = sorted(
        ops_lacking(kernel), key=lambda op: (is_dispensable(op), not position_of(op.location).file)
    )
    firsts = {use.feature: op for op in reversed(ops) if (use := _missing(op, kernel))}
    return list(firsts.values())


def is_dispensable(op: ir.Operation) -> bool:
    """Whether a kernel without TMA copies gives the same results without this instruction."""
    text = ptx_of(op) if op.name == INLINE_PTX else _as_ptx(op.name)
    return op.name in (*EXTREMA, _PREFETCH) or bool(_DISPENSABLE.fullmatch(text))


def _check_use(use: FeatureUse) -> Finding | None:
    feature, what, target = use
    if not target or target.has(feature):
        return None
    help_ = f"compile for {any_of(each for each in TARGETS.values() if each.has(feature))}"
    is_jaxs = feature in (Feature.WIDE_F64_MMA, Feature.WIDE_ATOMICS, Feature.INTEGER_PAIRS)
    return Finding(
        f"the kernel uses {what}, which {target.name} does not have",
        help=f"{_INSTEAD[feature]}; or {help_}" if feature in _INSTEAD else help_,
        limit=f"{JAX_LIMIT}; the hardware has smaller instructions for some types"
        if is_jaxs
        else None,
    )


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    finding = _check_use(use) if (use := _missing(op, kernel)) else None
    if finding and (op.name == ASYNC_STORE or is_dispensable(op)):
        return dataclasses.replace(finding, help=None, hint=finding.help)
    return finding


RULE = Rule(
    "feature-not-on-target",
    candidates=_candidates,
    check=_check,
    conditions=(Condition(FeatureUse, _check_use),),
    help="compile for a target that has the instruction",
    note=HARDWARE_LIMIT,
    fix="do without it",
    doc=__doc__,
    follows=("op-not-on-target",),
)

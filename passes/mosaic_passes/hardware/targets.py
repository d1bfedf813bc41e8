"""The limits of each GPU, and those that JAX adds."""

import dataclasses
import enum
import re
from collections.abc import Iterable

from jaxlib.mlir import ir

from mosaic_passes.core import releases

WARP_THREADS = 32
WARPGROUP_THREADS = 128
TMEM_LANES = 128
SWIZZLES = (32, 64, 128)
# A swizzle pattern spans 8 rows, and an MMA operand is tiled to match.
SWIZZLE_ROWS = 8
# The only M for which JAX lowers a sparse tcgen05 MMA.
SPARSE_MMA_M = 128
# JAX's async store gives every thread at least one 32-bit register.
ASYNC_STORE_GRANULE_BYTES = 4 * WARPGROUP_THREADS
ASYNC_STORE_REGISTER_BITS = (32, 64)


def swizzle_follows_tiling(release: tuple[int, ...]) -> bool:
    """Whether tiles with rows of 32, 64 or 128 bytes get that swizzle, and nothing else has one."""
    return release < (0, 11)


def expects_on_tensor_core_barriers(release: tuple[int, ...]) -> bool:
    """Otherwise all threads announce a transfer's bytes, on a barrier that counts only one."""
    return release >= (0, 12)


def optimizes_by_default(release: tuple[int, ...]) -> bool:
    """Otherwise a load or store that cannot be optimized falls back on a slow one."""
    return release >= (0, 12)


SWIZZLE_FOLLOWS_TILING = swizzle_follows_tiling(releases.NUMBERS)
EXPECTS_ON_TENSOR_CORE_BARRIERS = expects_on_tensor_core_barriers(releases.NUMBERS)
OPTIMIZES_BY_DEFAULT = optimizes_by_default(releases.NUMBERS)
SLICES_TRANSPOSED_VIEWS = releases.NUMBERS >= (0, 11)
# Otherwise JAX steps through a tcgen05 MMA's K one swizzle span at a time, as for wgmma.
TCGEN05_K_IGNORES_SWIZZLE = releases.NUMBERS >= (0, 12, 2)

_SHARED_TMEM_COLUMNS, _EXCLUSIVE_TMEM_COLUMNS = 512, 576
_ARCH_ATTRIBUTES = ("mosaic_gpu.arch_major", "mosaic_gpu.arch_minor")


class Feature(enum.Flag):
    """What only some targets have. The tests hold each against ptxas."""

    NONE = 0
    # `mma` on 8-bit floats, and the instructions that convert them.
    FP8 = enum.auto()
    # With the async proxy, its fences, and barriers that count bytes.
    TMA = enum.auto()
    # With `st.async`, and barriers in another block.
    CLUSTERS = enum.auto()
    SETMAXNREG = enum.auto()
    STMATRIX = enum.auto()
    DEPENDENT_LAUNCH = enum.auto()
    # The `mma` for f64 that has 16 rows, which is the one that JAX emits.
    WIDE_F64_MMA = enum.auto()
    # Atomic additions of bf16, and those of whole vectors.
    WIDE_ATOMICS = enum.auto()
    # Sums, minima and maxima of two 16-bit integers at once.
    INTEGER_PAIRS = enum.auto()
    # Sums, products, `tanh` and `ex2` of bf16. Before, there is only its `fma`.
    BF16_MATH = enum.auto()
    # An `mbarrier.arrive` with a count, which may complete the phase.
    COUNTED_ARRIVALS = enum.auto()
    MULTIMEM = enum.auto()
    # The instructions that convert 4-bit floats and e8m0 scales.
    FP4 = enum.auto()
    LAUNCH_CONTROL = enum.auto()
    TMA_GATHER = enum.auto()
    INTEGER_TCGEN05 = enum.auto()
    TMEM_LOAD_REDUCE = enum.auto()
    # Scales of e5m3, of e4m3 for 32 elements, and those of the LHS in a layout of 128 lanes.
    MORE_SCALES = enum.auto()
    # A sparse matrix of 4-bit floats keeps two of four elements, and not two of four pairs.
    FINE_FP4_SPARSITY = enum.auto()
    # Sums, minima and maxima of four 8-bit integers at once.
    INTEGER_QUADS = enum.auto()


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    capability: tuple[int, int]
    device_kind: str
    sm_count: int
    smem_bytes: int
    tmem_columns: int
    mma_family: str
    features: Feature = Feature.NONE

    def has(self, feature: Feature) -> bool:
        return feature in self.features


_SM_90 = (
    Feature.FP8
    | Feature.TMA
    | Feature.CLUSTERS
    | Feature.SETMAXNREG
    | Feature.STMATRIX
    | Feature.DEPENDENT_LAUNCH
    | Feature.WIDE_F64_MMA
    | Feature.WIDE_ATOMICS
    | Feature.INTEGER_PAIRS
    | Feature.BF16_MATH
    | Feature.COUNTED_ARRIVALS
    | Feature.MULTIMEM
)
_SM_120 = _SM_90 | Feature.FP4 | Feature.LAUNCH_CONTROL
_SM_100 = _SM_120 | Feature.TMA_GATHER | Feature.INTEGER_TCGEN05
_SM_103 = _SM_120 | Feature.TMA_GATHER | Feature.TMEM_LOAD_REDUCE
_SM_107 = _SM_103 | Feature.MORE_SCALES | Feature.FINE_FP4_SPARSITY | Feature.INTEGER_QUADS
_SM_110 = _SM_100 | Feature.TMEM_LOAD_REDUCE
_KIB = 1024

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", (8, 0), "NVIDIA A100", 108, 163 * _KIB, 0, "mma"),
        Target("sm_86", (8, 6), "NVIDIA RTX A6000", 84, 99 * _KIB, 0, "mma"),
        Target("sm_89", (8, 9), "NVIDIA L40", 142, 99 * _KIB, 0, "mma", Feature.FP8),
        Target("sm_90a", (9, 0), "NVIDIA H100 80GB HBM3", 132, 227 * _KIB, 0, "wgmma", _SM_90),
        Target("sm_100a", (10, 0), "NVIDIA B200", 148, 227 * _KIB, 512, "tcgen05", _SM_100),
        Target("sm_103a", (10, 3), "NVIDIA B300", 148, 227 * _KIB, 512, "tcgen05", _SM_103),
        Target("sm_107a", (10, 7), "NVIDIA VR200", 212, 227 * _KIB, 576, "tcgen05", _SM_107),
        Target("sm_110a", (11, 0), "NVIDIA Thor", 20, 227 * _KIB, 512, "tcgen05", _SM_110),
        Target("sm_120", (12, 0), "NVIDIA GeForce RTX 5090", 170, 99 * _KIB, 0, "mma", _SM_120),
        Target("sm_121", (12, 1), "NVIDIA GB10", 48, 99 * _KIB, 0, "mma", _SM_120),
    )
}
DEFAULT_ARCH = "sm_100a"


def lacks(target: Target | None, feature: Feature) -> bool:
    """Of a GPU that the tables do not know, nothing is known to be missing."""
    return target is not None and not target.has(feature)


def any_of(targets: Iterable[Target]) -> str:
    """Such as "sm_90a, sm_100a or sm_103a"."""
    *others, last = (target.name for target in targets)
    return f"{', '.join(others)} or {last}" if others else last


def tmem_allocated_columns(needed: int) -> int:
    """tcgen05.alloc takes a power of two from 32 columns, or on sm_107a all 576 for itself."""
    if _SHARED_TMEM_COLUMNS < needed <= _EXCLUSIVE_TMEM_COLUMNS:
        return _EXCLUSIVE_TMEM_COLUMNS
    return max(32, 1 << (needed - 1).bit_length())


def target_named(name: str) -> Target:
    if name in TARGETS:
        return TARGETS[name]
    message = f"unknown architecture {name!r}; choose one of {', '.join(TARGETS)}"
    if match := re.fullmatch(r"(?:sm|compute)?_?(\d\d?)\.?(\d)[af]?", str(name).lower()):
        message += f"; the nearest is {nearest_target((int(match[1]), int(match[2]))).name}"
    raise ValueError(message)


def nearest_target(capability: tuple[int, int]) -> Target:
    """Within a generation the one before it, since a GPU has most of what its elders have."""
    major, minor = capability

    def distance(target: Target) -> tuple[int, bool, int]:
        other_major, other_minor = target.capability
        apart = abs(10 * (other_major - major) + other_minor - minor)
        return abs(other_major - major), target.capability > capability, apart

    return min(TARGETS.values(), key=distance)


def module_capability(module: ir.Operation) -> tuple[int, int] | None:
    """The compute capability that `module` was built for, if it says."""
    major, minor = (module.attributes.get(name) for name in _ARCH_ATTRIBUTES)
    if isinstance(major, ir.IntegerAttr) and isinstance(minor, ir.IntegerAttr):
        return major.value, minor.value
    return None


def module_target(module: ir.Operation) -> Target | None:
    return target_with(module_capability(module))


def target_with(capability: tuple[int, int] | None) -> Target | None:
    return next((t for t in TARGETS.values() if t.capability == capability), None)


def is_for_unknown_gpu(module: ir.Operation) -> bool:
    """Whether it names a GPU, and the tables do not have that."""
    return module_capability(module) is not None and module_target(module) is None


def set_module_target(module: ir.Operation, target: Target) -> None:
    i32 = ir.IntegerType.get_signless(32, module.context)
    for name, number in zip(_ARCH_ATTRIBUTES, target.capability, strict=True):
        module.attributes[name] = ir.IntegerAttr.get(i32, number)

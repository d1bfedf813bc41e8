"""The buffers and barriers that a kernel's jaxpr allocates, before there is any IR."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import jax
from jax._src import core as jax_core
from jax._src import dtypes
from jax._src.pallas import primitives
from jax._src.pallas.mosaic_gpu import core as pallas_core

from mosaic_opt.jax_internals.locations import is_barrier, origins_of
from mosaic_opt.jax_internals.releases import names, pallas
from mosaic_opt.jax_internals.user_lines import equations_of
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.hardware.memory_limits import SMEM_ALIGNMENT
from mosaic_passes.ir.ops import format_shape, round_up
from mosaic_passes.rules.descriptions import Allocation


@dataclasses.dataclass(frozen=True)
class ScopedRef:
    """One ref of a `run_scoped` equation."""

    variable: Any
    transforms: Any
    where: Position

    @property
    def aval(self) -> Any:
        return self.variable.aval

    @property
    def is_union(self) -> bool:
        return isinstance(self.aval, names.resolve(pallas.UNION_AVAL))

    def __str__(self) -> str:
        members = jax.tree.leaves(self.aval.refs) if self.is_union else [self.aval]
        described = ", ".join(f"{format_shape(ref.shape)} {ref.dtype}" for ref in members)
        return f"a union of {described}" if self.is_union else described


def scoped_refs(jaxpr: Any) -> Iterator[ScopedRef]:
    for equation in equations_of(jaxpr) if jaxpr else ():
        yield from _refs_of(equation)


def _refs_of(equation: Any) -> list[ScopedRef]:
    if equation.primitive is not primitives.run_scoped_p:
        return []
    params = equation.params
    refs = zip(params["jaxpr"].invars, params["ref_transforms"], origins_of(params), strict=True)
    return [
        ScopedRef(variable, transforms, origin or Position())
        for variable, transforms, origin in refs
    ]


def smem_bytes(ref: ScopedRef) -> int:
    if ref.aval.memory_space != pallas_core.SMEM or is_barrier(ref.aval):
        return 0
    return _extent(
        ref, SMEM_ALIGNMENT, lambda a: math.prod(a.shape) * dtypes.itemsize_bits(a.dtype) // 8
    )


def tmem_columns(ref: ScopedRef) -> int:
    if ref.aval.memory_space != pallas_core.TMEM:
        return 0

    def columns(aval: Any) -> int:
        *batch, rows, width = aval.shape
        shape = rows, math.prod(batch) * width
        return aval.layout.cols_in_shape(shape, dtypes.itemsize_bits(aval.dtype))

    return _extent(ref, pallas_core.TMEM_COL_ALIGNMENT, columns)


def _extent(ref: ScopedRef, alignment: int, size: Callable[[Any], int]) -> int:
    """A union is as large as the largest of its groups, whose members follow one another."""
    groups = map(jax.tree.leaves, ref.aval.refs) if ref.is_union else [[ref.aval]]
    return max(
        sum(round_up(size(aval), alignment) for aval in first) + size(last)
        for *first, last in groups
    )


def peak(
    jaxpr: Any, measure: Callable[[ScopedRef], int], staged: Container[Any] = ()
) -> list[Allocation]:
    """The buffers that are live together when they take the most, by `measure`.

    The first dimension of the `staged` variables counts the stages of a pipeline.
    """

    def described(ref: ScopedRef) -> Allocation:
        stages = ref.aval.shape[0] if ref.variable in staged and not ref.is_union else 1
        return Allocation(str(ref), measure(ref), ref.where, stages)

    def fullest(options: Iterator[list[Allocation]]) -> list[Allocation]:
        return max(options, key=lambda live: sum(a.size for a in live), default=[])

    def during(equation: Any) -> list[Allocation]:
        own = map(described, _refs_of(equation))
        inner = (
            peak(inner, measure, staged) for inner in jax_core.jaxprs_in_params(equation.params)
        )
        return [*(allocation for allocation in own if allocation.size), *fullest(inner)]

    return fullest(map(during, jaxpr.eqns if jaxpr else ()))

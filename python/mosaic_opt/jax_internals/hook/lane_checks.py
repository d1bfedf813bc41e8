"""Finds the faults in a Lane kernel that JAX compiles without complaint.

Such a kernel has no dialect IR. So it is also built under Warpgroup semantics, up to the hook, for
the rules whose verdict is the same under both.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from jaxlib.mlir import ir

from mosaic_opt.jax_internals import inference
from mosaic_opt.jax_internals.releases import pallas
from mosaic_opt.results.errors import KernelError
from mosaic_passes.rules.copies import (
    cp_async,
    tma_address,
    tma_alignment,
    tma_ignored_start,
    tma_overhang,
)
from mosaic_passes.rules.launch import index_overflow
from mosaic_passes.rules.memory import reduction_scratch, swizzle_phase, vector_alignment
from mosaic_passes.rules.mma import pair_operands
from mosaic_passes.rules.values import bool_array, iota_layout

_TMA_RULES = (tma_address, tma_alignment, tma_ignored_start, tma_overhang)
_COPY_RULES = (*_TMA_RULES, cp_async, index_overflow)
_MEMORY_RULES = (bool_array, reduction_scratch, swizzle_phase, vector_alignment)
_OTHER_RULES = (pair_operands, iota_layout)
_RULES = frozenset(module.RULE.name for module in (*_COPY_RULES, *_MEMORY_RULES, *_OTHER_RULES))


def check(build: Callable[[Any], object], options: Any) -> None:
    """`build` takes the compiler's options, and ends with an exception at the hook."""
    errors, aside = [], ir.Module.create()
    # Much that works under Lane semantics does not under the other.
    with (
        contextlib.suppress(Exception),
        ir.InsertionPoint(aside.body),
        inference.lent_to_passes(is_stand_in=True),
    ):
        try:
            build(pallas.under_warpgroup_semantics(options))
        except KernelError as error:
            errors = [d for d in error.diagnostics if d.severity == "error" and d.rule in _RULES]
    if errors:
        raise KernelError(errors)

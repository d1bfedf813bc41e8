"""Runs JAX's layout inference on altered copies of a kernel."""

import contextlib
import dataclasses
import time
from typing import Any

from jax.experimental.mosaic.gpu import dialect_lowering, inference_utils, layout_inference, layouts
from jax.experimental.mosaic.gpu import fragmented_array as fa
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import builtin, vector
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_opt.jax_internals import inference
from mosaic_passes.ir.buffers import VECTOR_LOAD, VECTOR_STORE
from mosaic_passes.ir.ops import array_attribute, is_smem, uses
from mosaic_passes.ir.vectors import BROADCAST_IN_DIM, MULTI_REDUCTION

# A search without a solution may never end, so no trial gets all the time.
_TRIALS_PER_BUDGET = 8


class OutOfTime(Exception):
    """The time for all the trials is spent."""


@dataclasses.dataclass(frozen=True)
class Cast:
    """A `layout_cast` of a step's first operand in registers, or else of its result."""

    step: int
    layout: Any


@dataclasses.dataclass(frozen=True)
class Change:
    """Edits that the user can make."""

    casts: tuple[Cast, ...] = ()
    # The loads and stores that get `optimized=False`.
    unoptimized: frozenset[int] = frozenset()


@dataclasses.dataclass(frozen=True)
class Trial:
    module: ir.Module
    # The steps that were kept. They carry their layouts if `solved`.
    steps: list[ir.Operation]
    solved: bool
    timed_out: bool


class Trials:
    """A kernel as a list of steps: the ops that layout inference looks at, in program order."""

    def __init__(self, module: ir.Module, arch: tuple[int, int], seconds: float) -> None:
        self._module, self._arch = module, arch
        self._each, self._end = seconds / _TRIALS_PER_BUDGET, time.monotonic() + seconds
        self.steps = _steps(module)

    def run(self, length: int, change: Change) -> Trial:
        """Infers the layouts of the first `length` steps."""
        left = self._end - time.monotonic()
        if left <= 0:
            raise OutOfTime
        module = inference.copy_of(self._module.operation)
        steps = _steps(module)
        for op in reversed(steps[length:]):
            _remove(op)
        for cast in change.casts:
            _insert_cast(steps[cast.step], cast.layout)
        for step in change.unoptimized:
            steps[step].attributes["optimized"] = ir.BoolAttr.get(False)
        try:
            with inference.limited_to(min(left, self._each)):
                layout_inference.infer_layout(module, arch=self._arch)
        except Exception as error:  # JAX refuses with many types, and also by assertion.
            return Trial(module, [], False, isinstance(error, inference.TimeLimitExceeded))
        return Trial(module, steps[:length], True, False)


def refused_steps(trial: Trial) -> set[int]:
    """The steps that JAX cannot lower in the layouts that it has inferred. Spoils the trial."""
    context = dialect_lowering._lowering_context(trial.module, None, False)
    return {
        step
        for step, op in enumerate(trial.steps)
        if _is_unchecked(op) and not _lowers(op, context)
    }


def _is_unchecked(op: ir.Operation) -> bool:
    """Whether inference accepts more layouts for `op` than its lowering does."""
    if op.name in (VECTOR_LOAD, VECTOR_STORE):
        return not any(is_smem(value.type) for value in op.operands)
    return op.name in (MULTI_REDUCTION, BROADCAST_IN_DIM)


def _lowers(op: ir.Operation, context: Any) -> bool:
    numbers = [n for n, value in enumerate(op.operands) if isinstance(value.type, ir.VectorType)]
    with ir.InsertionPoint(op), contextlib.suppress(Exception):
        for number, layout in zip(numbers, array_attribute(op, "in_layouts"), strict=True):
            type_ = op.operands[number].type
            registers = fa.FragmentedArray.splat(
                _unknown(type_.element_type),
                tuple(type_.shape),
                layouts.from_layout_attr(layout),
                is_signed=dialect_lowering._default_is_signed(type_.element_type),
            )
            op.operands[number] = dialect_lowering.fragmented_array_to_ir(registers, type_)
        dialect_lowering._lowerings[op.name](context, op.opview)
        return True
    return False


def _steps(module: ir.Module) -> list[ir.Operation]:
    steps = []

    def visit(op: ir.OpView) -> None:
        if not layout_inference.is_terminator(op) and (
            inference_utils.should_have_layout(op)
            or inference_utils.should_have_tmem_layout(op)
            or inference_utils.should_have_transforms(op)
        ):
            steps.append(op.operation)

    for op in module.body:
        layout_inference.traverse_op(op, visit)
    return steps


def _unknown(type_: ir.Type) -> ir.Value:
    """A value that constrains nothing: a splat converts to every layout."""
    if isinstance(type_, ir.VectorType):
        return vector.broadcast(type_, _unknown(type_.element_type))
    return builtin.UnrealizedConversionCastOp([type_], []).result


def _remove(op: ir.Operation) -> None:
    used = [result for result in op.results if uses(result)]
    if any(isinstance(result.type, ir.MemRefType) for result in used):
        return
    with ir.InsertionPoint(op):
        for result in used:
            result.replace_all_uses_with(_unknown(result.type))
    op.erase()


def _insert_cast(op: ir.Operation, layout: Any) -> None:
    attribute = layouts.to_layout_attr(layout)
    for number, value in enumerate(op.operands):
        if isinstance(value.type, ir.VectorType):
            with ir.InsertionPoint(op):
                op.operands[number] = mosaic_gpu.layout_cast(value, attribute)
            return
    with ir.InsertionPoint.after(op):
        cast = mosaic_gpu.layout_cast(op.results[0], attribute)
    op.results[0].replace_all_uses_except(cast, cast.owner.operation)

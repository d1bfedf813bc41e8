"""The transforms and layouts that layout inference will choose.

Only JAX can tell, and the passes do not import it. A caller that has JAX lends them its inference.
"""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxlib.mlir import ir

from mosaic_passes.analysis import tma
from mosaic_passes.analysis.aliasing import union_members
from mosaic_passes.analysis.registers import register_group
from mosaic_passes.ir.buffers import TMA_COPIES, VECTOR_LOAD, VECTOR_STORE, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel, kernels_of
from mosaic_passes.ir.layouts import TiledLayout, Transforms
from mosaic_passes.ir.ops import array_attribute, native_errors, position
from mosaic_passes.ir.vectors import IOTA, transferred


class Inference(NamedTuple):
    # Gives a copy of a module with the results of inference on its ops; None if that fails.
    run: Callable[[ir.Operation], ir.Module | None]
    # Whether JAX can load or store a view with these transforms in this layout, optimized or not.
    can_transfer: Callable[[ir.MemRefType, ir.ArrayAttr, ir.Attribute, bool], bool]
    # The PTX ISA version by which JAX picks its casts, such as 92.
    ptx_isa: Callable[[], int]
    # The kernel was written for Lane semantics, where a buffer has just the transforms it states.
    written_for_lane: bool = False
    # The IR only stands in for a kernel under Lane semantics, for which nothing will be inferred.
    is_stand_in: bool = False


_inference: contextvars.ContextVar[Inference | None] = contextvars.ContextVar(
    "inference", default=None
)


@contextlib.contextmanager
def lending(inference: Inference) -> Iterator[None]:
    token = _inference.set(inference)
    try:
        yield
    finally:
        _inference.reset(token)


def is_written_for_lane() -> bool:
    inference = _inference.get()
    return bool(inference and inference.written_for_lane)


def is_stand_in() -> bool:
    inference = _inference.get()
    return bool(inference and inference.is_stand_in)


def jax_can_transfer(
    view: ir.MemRefType, transforms: Transforms, layout: TiledLayout, *, optimized: bool
) -> bool:
    """Between SMEM and registers. False if there is no JAX to ask."""
    inference = _inference.get()
    return inference is not None and inference.can_transfer(
        view, transforms.to_attribute(view), layout.to_attribute(), optimized
    )


def ptx_isa() -> int | None:
    inference = _inference.get()
    return inference.ptx_isa() if inference else None


def stated_transforms(member: Buffer) -> Transforms:
    return member.transforms or Transforms()


def final_transforms(kernel: Kernel, member: Buffer) -> Transforms | None:
    """Those that it states, or else those of inference; None if they cannot be known."""
    return member.transforms or _inferred(kernel).get(_key(member))


def transforms_at(kernel: Kernel, copy: ir.Operation) -> Transforms | None:
    """Those of the buffer that a copy fills or empties; None if they cannot be known."""
    found = _inferred_at_copies(kernel).get(_copy_key(copy), set())
    return next(iter(found)) if len(found) == 1 else None


def can_be_inferred(kernel: Kernel) -> bool:
    return bool(_inferred(kernel))


def layouts_of(kernel: Kernel, op: ir.Operation) -> set[ir.Attribute]:
    """Of a load, a store or an iota, and its like on the same line. Empty if unknown."""
    group = register_group(_value_of(op))
    # `plgpu.load` states a layout by casting what it has loaded.
    stated = group.pinned or (group.requested if len(group.values) == 1 else None)
    return stated or _inferred_layouts(kernel).get(_layout_key(op), set())


@derived
def _inferred_module(kernel: Kernel) -> ir.Module | None:
    inference = _inference.get()
    if not inference or native_errors(kernel.module, ""):
        return None
    return inference.run(kernel.module)


def _inferred_kernels(kernel: Kernel) -> list[Kernel]:
    module = _inferred_module(kernel)
    return kernels_of(module.operation) if module else []


@derived
def _inferred_layouts(kernel: Kernel) -> dict[object, set[ir.Attribute]]:
    layouts: dict[object, set[ir.Attribute]] = collections.defaultdict(set)
    for copy in _inferred_kernels(kernel):
        for op in copy.ops(VECTOR_LOAD, VECTOR_STORE, IOTA):
            side = "in_layouts" if op.name == VECTOR_STORE else "out_layouts"
            layouts[_layout_key(op)].update(array_attribute(op, side))
    return layouts


def _value_of(op: ir.Operation) -> ir.Value:
    return op.result if op.name == IOTA else transferred(op)[0]


def _layout_key(op: ir.Operation) -> object:
    return op.name, position(op), _value_of(op).type, op.attributes.get("dimension")


@derived
def _inferred_at_copies(kernel: Kernel) -> dict[object, set[Transforms]]:
    found: dict[object, set[Transforms]] = collections.defaultdict(set)
    for clone in _inferred_kernels(kernel):
        for op in (c for c in clone.ops(*TMA_COPIES) if tma.uses_tma(c) or tma.uses_cp_async(c)):
            buffer = tma.smem_buffer(op, clone)
            if buffer.slices and (attribute := array_attribute(buffer.slices[0], "out_transforms")):
                found[_copy_key(op)].add(Transforms.from_attribute(attribute[0], buffer.type))
    return found


def _copy_key(op: ir.Operation) -> object:
    array, view = tma.gmem_array(op).type, tma.smem_view(op).type
    return op.name, position(op), array, tuple(view.shape)


@derived
def _inferred(kernel: Kernel) -> dict[object, Transforms]:
    return {
        _key(member): Transforms.from_attribute(attribute[0], member.type)
        for copy in _inferred_kernels(kernel)
        for member in union_members(copy)
        if (attribute := array_attribute(member.slices[0], "out_transforms"))
    }


def _key(member: Buffer) -> object:
    return member.alias_id, member.offset, member.type

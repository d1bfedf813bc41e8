"""The transforms that layout inference will give the members of a kernel's unions.

Only JAX can tell, and the passes do not import it. A caller that has JAX lends them its inference.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator

from jaxlib.mlir import ir

from mosaic_passes.analysis.aliasing import union_members
from mosaic_passes.analysis.buffers import Buffer
from mosaic_passes.analysis.caching import derived
from mosaic_passes.analysis.kernel import Kernel, kernels_of
from mosaic_passes.analysis.layouts import Transforms
from mosaic_passes.analysis.ops import native_errors


@dataclasses.dataclass(frozen=True)
class Inference:
    # Gives a copy of a module with the results of inference on its ops; None if that fails.
    run: Callable[[ir.Operation], ir.Module | None]
    # The kernel was written for Lane semantics, where a buffer has just the transforms it states.
    written_for_lane: bool = False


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


def stated_transforms(member: Buffer) -> Transforms:
    return member.transforms or Transforms()


def final_transforms(kernel: Kernel, member: Buffer) -> Transforms | None:
    """Those that it states, or else those of inference; None if they cannot be known."""
    return member.transforms or _inferred(kernel).get(_key(member))


def can_be_inferred(kernel: Kernel) -> bool:
    return bool(_inferred(kernel))


@derived
def _inferred(kernel: Kernel) -> dict[object, Transforms]:
    inference = _inference.get()
    if not inference or native_errors(kernel.module, ""):
        return {}
    module = inference.run(kernel.module)
    return {
        _key(member): Transforms.from_attribute(attribute[0], member.type)
        for copy in (kernels_of(module.operation) if module else ())
        for member in union_members(copy)
        if (attribute := member.slices[0].attributes.get("out_transforms"))
    }


def _key(member: Buffer) -> object:
    return member.alias_id, member.offset, member.type

"""Hands a loaded module to JAX's own lowering."""

import dataclasses
import functools
from typing import Any

import jax
from jax.experimental.mosaic.gpu import core
from jax.experimental.mosaic.gpu import launch_context as launch
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from mosaic_opt.jax_internals import dead_ends, devices, failures, inference
from mosaic_opt.jax_internals.capture import recording
from mosaic_opt.jax_internals.capture.recording import RECAPTURE, refusal
from mosaic_opt.jax_internals.marks import iotas, signedness
from mosaic_opt.jax_internals.releases import backports, launches, patching, support
from mosaic_opt.jax_internals.session import Session, thread_session
from mosaic_opt.results.errors import KernelError
from mosaic_opt.results.kernels import LoweredKernel
from mosaic_passes import Diagnostic, run_pipeline
from mosaic_passes.analysis import signs
from mosaic_passes.core.capture_record import ATTRIBUTE, CaptureRecord
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import position
from mosaic_passes.rules import find_violations
from mosaic_passes.rules.memory import union_transforms
from mosaic_passes.rules.values import iota_layout


def lower(module: ir.Module, session: Session, auto_barriers: bool | None) -> None:
    """Lowers `module` in place. `auto_barriers` overrides its record, or stands in for one."""
    kernel = recording.launched_kernel(module)
    host = kernel.root.parent
    in_host = host and host.name == "func.func" and len(kernel.root.block.arguments) == 2
    if not in_host or not kernel.cluster:
        raise refusal(kernel.root, "the gpu.launch is not one that JAX has built")
    record = CaptureRecord.read(module.operation) or _assumed_record(kernel, auto_barriers)
    if auto_barriers is not None:
        record = dataclasses.replace(record, auto_barriers=auto_barriers)
    support.warn_if_untested()
    devices.start_backends_quietly()
    with (
        patching.installed(
            *(backports.PATCHES, *devices.PATCHES, signedness.MENDS, iotas.MENDS),
            *(inference.PATCHES, dead_ends.PATCHES),
        ),
        inference.for_kernel(session.time_limit),
        inference.lent_to_passes(),
        support.naming_what_is_missing(),
        thread_session(session),
        module.context,
        module.operation.location,
    ):
        where = kernel.position
        _require_what_passes_alone_cannot(kernel, session)
        # On an untested release the passes have left JAX's limits to JAX, which spoils the IR.
        foreseen = [] if support.is_tested() else _errors_by_the_tables(module, session)
        context = _launch_context(module, kernel, record)
        try:
            launches.lower_module(module, context, record)
        except Exception as error:
            if foreseen:
                raise KernelError(foreseen) from error
            explained = failures.explain(error, fallback=where, traced=False)
            raise KernelError(session.rules.apply_to_failure(explained, error)) from error
        # What is left needs no more lowering, and can be emitted as PTX as it is.
        CaptureRecord(jax.__version__, False, record.auto_barriers).write(module.operation)


def _require_what_passes_alone_cannot(kernel: Kernel, session: Session) -> None:
    """They may have run without JAX, and so without its inference and its lowering."""
    if any(signs.is_mended(op) for op in kernel.ops(*signedness.MENDED_OPS)):
        signedness.require_mends()
    iotas.require_mends(kernel.module)
    rules = (union_transforms.RULE, iota_layout.RULE)
    if due := [r for r in rules if r.name not in session.rules.off and r.candidates(kernel)]:
        faults = find_violations(kernel.module, due)
        if errors := [fault.rule.diagnose(fault.finding, position(fault.op)) for fault in faults]:
            raise KernelError(errors)


def _errors_by_the_tables(module: ir.Module, session: Session) -> list[Diagnostic]:
    found = run_pipeline(module, "mosaic-verify", rules=session.rules, jax_limits="error")
    return [diagnostic for diagnostic in found if diagnostic.severity == "error"]


def serialize(module: ir.Module) -> LoweredKernel:
    """A lowered module, in the form that the native pipeline takes."""
    del module.operation.attributes[ATTRIBUTE]
    with module.context, module.operation.location:
        return recording.lowered_kernel(module, core._run_serde_pass(module, serialize=True))


def _assumed_record(kernel: Kernel, auto_barriers: bool | None) -> CaptureRecord:
    """For a module without a record. A wrong guess would compile silently, so none is made."""
    missing = f"the module has no {ATTRIBUTE} attribute, so"
    if _tagged(kernel, launch.MOSAIC_GPU_SMEM_ALLOC_ATTR):
        raise refusal(kernel.root, f"{missing} its TMA descriptors are unknown")
    if launch.COLLECTIVE_ATTR in kernel.module.attributes:
        raise refusal(kernel.root, f"{missing} its number of peers is unknown")
    if auto_barriers is None:
        message = f"{missing} it is unknown whether JAX should insert barriers"
        raise refusal(kernel.root, message, f"{RECAPTURE}, or pass --auto-barriers=on or =off")
    return CaptureRecord(jax.__version__, warpgroup_semantics=True, auto_barriers=auto_barriers)


def _tagged(kernel: Kernel, tag: str) -> list[ir.Operation]:
    return [op for op in kernel.ops("llvm.alloca") if tag in op.attributes]


def _launch_context(module: ir.Module, kernel: Kernel, record: CaptureRecord) -> Any:
    context = launches.restored_context(module, kernel.root, kernel.cluster or (), record)
    scratch = context.scratch
    scratch._ops_created = bool(_tagged(kernel, launch.MOSAIC_GPU_SMEM_ALLOC_ATTR))
    scratch.host_init = [
        functools.partial(recording.connect_descriptor_memory, placeholder)
        for placeholder in _tagged(kernel, recording.DESCRIPTOR_PLACEHOLDER)
    ]
    context.tma_descriptors = _Descriptors(scratch, record)
    for op in kernel.root.block:
        name = op.attributes.get(recording.CACHED)
        if isinstance(name, ir.StringAttr) and name.value in recording.CACHED_PROPERTIES:
            vars(context)[name.value] = op.results[0]
            del op.attributes[recording.CACHED]
    return context


class _Descriptors(dict[Any, ir.Value]):
    """JAX's cache of TMA descriptors, which also knows those made before the capture."""

    def __init__(self, scratch: Any, record: CaptureRecord) -> None:
        self._scratch = scratch
        recorded = zip(record.descriptor_keys, record.descriptor_offsets, strict=False)
        self._offsets = {key: offset for key, offset in recorded if key}

    def get(self, key: Any, default: Any = None) -> Any:
        offset = None if key in self else self._offsets.get(recording.descriptor_key(key))
        if offset is not None:
            base, byte = self._scratch.device_ptr(), ir.IntegerType.get_signless(8)
            with ir.InsertionPoint.after(base.owner):
                self[key] = llvm.getelementptr(
                    base.type, base, [], [offset], byte, llvm.GEPNoWrapFlags.none
                )
        return super().get(key, default)

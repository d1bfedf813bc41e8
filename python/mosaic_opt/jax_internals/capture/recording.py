"""Takes a kernel out of JAX: as text before its lowering, or as bytecode after it."""

import dataclasses
import functools
import io
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
from jax.experimental.mosaic.gpu import launch_context as launch
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from mosaic_opt.jax_internals.releases import launches
from mosaic_opt.results.errors import KernelError
from mosaic_opt.results.kernels import LoweredKernel
from mosaic_passes import Diagnostic
from mosaic_passes.core.capture_record import ATTRIBUTE, CaptureRecord
from mosaic_passes.ir import ops
from mosaic_passes.ir.dialect import constant
from mosaic_passes.ir.kernel import LAUNCH, Kernel, kernels_of
from mosaic_passes.reading.loader import RULE as INVALID_INPUT

DESCRIPTOR_PLACEHOLDER = "mosaic_opt.descriptor_memory"
# On the op whose result the launch context has cached, with the name of that property.
CACHED = "mosaic_opt.cached"
CACHED_PROPERTIES = ("device_collective_metadata", "host_collective_metadata", "barrier_semaphore")
RECAPTURE = "make the file with mosaic_opt.capture"

_TMEM_ALLOCATION = re.compile(r"tcgen05\.alloc\.")


@dataclasses.dataclass(frozen=True)
class CallOptions:
    """What Pallas knows about a kernel and does not write into its IR."""

    auto_barriers: bool
    num_inputs: int
    num_outputs: int
    aliases: Mapping[int, int]
    # What was done to the kernel before it became IR.
    remarks: tuple[Diagnostic, ...] = ()
    # Set if it is built only to be verified, in place of a Lane kernel.
    is_stand_in: bool = False


def capture_text(context: Any, warpgroup_semantics: bool, call: CallOptions | None) -> str:
    """The module under construction, with all that its replay needs."""
    scratch, function = context.scratch, context.buffers.owner.owner
    _emit_pending_descriptors(scratch)
    for name in CACHED_PROPERTIES:
        if (value := vars(context).get(name)) is not None:
            value.owner.attributes[CACHED] = ir.StringAttr.get(name)
    function.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
    keys = {
        _offset_of(pointer): descriptor_key(k) for k, pointer in context.tma_descriptors.items()
    }
    fields = launches.recorded_fields(context)
    record = CaptureRecord(
        jax_version=jax.__version__,
        warpgroup_semantics=warpgroup_semantics,
        auto_barriers=call.auto_barriers if call else True,
        descriptor_keys=tuple(keys.get(offset, "") for offset in fields["descriptor_offsets"]),
        **fields,
        profiler_entries=context.profiler.entries_per_wg if context.profiler else 0,
    )
    if call:
        record = _with_arguments(record, call, function)
    return _text(context.module, record)


def lowered_text(module: ir.Module) -> str:
    """A kernel that JAX had already lowered, so that its replay has nothing left to do."""
    record = CaptureRecord(jax.__version__, warpgroup_semantics=False, auto_barriers=True)
    return _text(module, record)


def descriptor_key(key: tuple[Any, ...]) -> str:
    """JAX's cache key for a TMA descriptor, in a form that outlives the process."""
    key = launches.full_descriptor_key(key)
    array, box, bounds, strides, swizzle, transforms, peer, element = key
    if isinstance(peer, ir.Value):
        return ""
    argument = array.owner.attributes[launch.KERNEL_ARG_ID_ATTR].value
    return repr(
        (argument, box, bounds, strides, swizzle and int(swizzle), transforms, peer, element)
    )


def launched_kernel(module: ir.Module) -> Kernel:
    """Raises `KernelError` unless there is just one."""
    kernels = [kernel for kernel in kernels_of(module.operation) if kernel.root.name == LAUNCH]
    if len(kernels) != 1:
        message = f"lowering needs a module with one gpu.launch, but this has {len(kernels)}"
        raise refusal(module.operation, message)
    return kernels[0]


def refusal(op: ir.Operation, message: str, help_: str = RECAPTURE) -> KernelError:
    return KernelError([Diagnostic(INVALID_INPUT, "error", message, *ops.position(op), help=help_)])


def lowered_kernel(module: ir.Module, serialized: ir.Module, **fields: Any) -> LoweredKernel:
    kernel, bytecode = launched_kernel(module), io.BytesIO()
    serialized.operation.write_bytecode(bytecode, desired_version=0)
    is_named = "sym_name" in module.operation.attributes
    return LoweredKernel(
        ops.string_attribute(module.operation, "sym_name") if is_named else "kernel",
        bytecode.getvalue(),
        kernel.position,
        kernel.smem_bytes or 0,
        _tmem_columns(kernel),
        threads=math.prod(block) if (block := kernel.block) else None,
        **fields,
    )


def _tmem_columns(kernel: Kernel) -> int:
    """JAX 0.10 allocates with NVVM's op, and later releases with inline assembly."""
    in_assembly = [
        op
        for op in kernel.ops("llvm.inline_asm")
        if _TMEM_ALLOCATION.search(ops.string_attribute(op, "asm_string"))
    ]
    allocations = [*kernel.ops("nvvm.tcgen05.alloc"), *in_assembly]
    return sum(ops.constant_value(op.operands[1]) or 0 for op in allocations)


def _text(module: ir.Module, record: CaptureRecord) -> str:
    record.write(module.operation)
    text = module.operation.get_asm(enable_debug_info=True)
    del module.operation.attributes[ATTRIBUTE]
    return str(text)


def connect_descriptor_memory(placeholder: ir.Operation, memory: ir.Value) -> None:
    """Points the host code that `capture_text` emitted at the real descriptor memory."""
    placeholder.result.replace_all_uses_with(memory)
    placeholder.erase()


def _emit_pending_descriptors(scratch: Any) -> None:
    """JAX keeps the host code for the TMA descriptors made so far as Python callbacks."""
    if not scratch.host_init:
        return
    _, load, _ = scratch._find_alloc_load_and_device_ptr()
    # JAX insists that the load is its memory's only user, so the host code gets a placeholder.
    with ir.InsertionPoint(load):
        one = constant(ir.IntegerType.get_signless(64), 1)
        placeholder = llvm.AllocaOp(llvm.PointerType.get(), one, ir.IntegerType.get_signless(8))
        placeholder.attributes[DESCRIPTOR_PLACEHOLDER] = ir.UnitAttr.get()
        for emit in scratch.host_init:
            emit(placeholder.result)
    scratch.host_init = [functools.partial(connect_descriptor_memory, placeholder.operation)]


def _offset_of(pointer: ir.Value) -> int:
    return ops.integers_attribute(ops.owner(pointer), "rawConstantIndices")[0]


def _with_arguments(record: CaptureRecord, call: CallOptions, function: Any) -> CaptureRecord:
    """Pallas appends each zeroed semaphore buffer to both the inputs and the outputs."""
    host_ops = function.regions[0].blocks[0]
    arguments = sum(launch.ORIGINAL_KERNEL_ARG_ATTR in op.attributes for op in host_ops)
    extra = arguments - call.num_inputs - call.num_outputs - bool(record.profiler_entries)
    zeroed = {call.num_inputs + i: call.num_outputs + i for i in range(extra // 2)}
    aliases = {**call.aliases, **zeroed}
    return dataclasses.replace(
        record,
        num_inputs=call.num_inputs + len(zeroed),
        aliased_inputs=tuple(aliases),
        aliased_outputs=tuple(aliases.values()),
        zeroed_inputs=tuple(zeroed),
    )

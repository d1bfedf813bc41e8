"""`async_store_smem` must give each of 128 threads its own 32- or 64-bit registers to send.

So JAX transfers only multiples of 512 bytes, from a tiled layout without replication, to a
tiled and swizzled buffer. The ISA's st.async sends as little as 4 bytes, to any address.
"""

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis import registers
from mosaic_passes.hardware.targets import ASYNC_STORE_GRANULE_BYTES, ASYNC_STORE_REGISTER_BITS
from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM, TMA_COPIES, VECTOR_LOAD, VECTOR_STORE, Buffer
from mosaic_passes.ir.caching import derived
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import TiledLayout
from mosaic_passes.ir.ops import element_bits, format_shape, is_smem
from mosaic_passes.ir.vectors import transferred
from mosaic_passes.rules.descriptions import RemoteStore
from mosaic_passes.rules.rule import JAX_LIMIT, Condition, Finding, Rule

_TAKE_ANY_TILING = {*TMA_COPIES, VECTOR_LOAD, VECTOR_STORE, ASYNC_STORE_SMEM}


def _check_size(store: RemoteStore) -> Finding | None:
    if store.size_in_bytes % ASYNC_STORE_GRANULE_BYTES == 0:
        return None
    return Finding(
        f"async_store_smem needs a multiple of {ASYNC_STORE_GRANULE_BYTES} bytes, but the "
        f"{format_shape(store.shape)} {store.element} value has {store.size_in_bytes}"
    )


def tiled_layout_fault(layout: TiledLayout, bits: int | None) -> str | None:
    if layout.replication > 1:
        return f"each element in one thread, but the layout repeats it in {layout.replication}"
    if bits and layout.vector_length * bits not in ASYNC_STORE_REGISTER_BITS:
        return f"32- or 64-bit registers, but the layout has {layout.vector_length * bits}-bit ones"
    return None


def _buffers_met(group: registers.RegisterGroup, kernel: Kernel) -> frozenset[Buffer]:
    memrefs = (value for op in group.ends for value in op.operands[:2] if is_smem(value.type))
    return frozenset(map(kernel.buffer, memrefs))


@derived
def _are_unguided(kernel: Kernel, buffers: frozenset[Buffer]) -> bool:
    """Whether no tiling is given for `buffers`, and no layout for any value that they meet."""
    pending, seen = list(buffers), set(buffers)
    values: set[ir.Value] = set()
    for buffer in pending:
        if buffer.pins or not buffer.slices or not buffer.accessed_by <= _TAKE_ANY_TILING:
            return False
        for op in (access.op for access in buffer.accesses if access.op.name not in TMA_COPIES):
            if (value := transferred(op)[0]) in values:
                continue
            group = registers.register_group(value)
            if not group.is_free:
                return False
            values |= group.values
            met = _buffers_met(group, kernel)
            pending += met - seen
            seen |= met
    return bool(buffers)


def _layout_fault(op: ir.Operation, kernel: Kernel) -> str | None:
    value = op.operands[0]
    group = registers.register_group(value)
    if group.is_free and not registers.has_default_tiled_layout(value.type):
        return "a tiled layout, but the value has none, and no default fits its shape"
    if group.is_free and _are_unguided(kernel, _buffers_met(group, kernel)):
        return "a tiled layout, but neither the value nor the destination suggests one"
    if len(group.pinned) != 1:
        return None
    [pinned] = group.pinned
    layout = TiledLayout.from_attribute(pinned)
    if layout is None:
        is_strided = isinstance(pinned, mosaic_gpu.WGStridedFragLayoutAttr)
        return "a tiled layout, but the value has a strided one" if is_strided else None
    # JAX sends an atomic store 32 bits at a time, whatever the register.
    is_atomic = "atomic_type" in op.attributes
    return tiled_layout_fault(layout, None if is_atomic else element_bits(value.type))


def _destination_fault(op: ir.Operation, kernel: Kernel) -> str | None:
    destination = op.operands[1]
    buffer = kernel.buffer(destination)
    if pinned := buffer.transforms:
        if not (pinned.tiling and pinned.swizzle):
            return f"a tiled and swizzled destination, but it has {pinned}"
    elif buffer.slices and buffer.is_traced and destination.type.rank < 2:
        return "a tiled and swizzled destination, but JAX infers neither for one dimension"
    return None


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    vector = op.operands[0].type
    destination = op.operands[1].type
    if (vector.shape, vector.element_type) != (destination.shape, destination.element_type):
        return None  # `copy-mismatch` reports this.
    if finding := RULE.check_conditions(op, kernel):
        return finding
    fault = _layout_fault(op, kernel) or _destination_fault(op, kernel)
    return Finding(f"async_store_smem needs {fault}") if fault else None


RULE: Rule = Rule(
    "async-store-size",
    conditions=(Condition(RemoteStore, _check_size),),
    check=_check,
    help=(
        f"store a multiple of {ASYNC_STORE_GRANULE_BYTES} bytes, from a tiled layout that spreads "
        "32- or 64-bit registers over all 128 threads, to a tiled and swizzled buffer"
    ),
    note=f"{JAX_LIMIT}; the hardware sends as little as 4 bytes",
    fix="rewrite the transfer",
    doc=__doc__,
)

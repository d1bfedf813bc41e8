"""A typed view of an `async_store_smem` that a rewrite can send."""

import math

from jaxlib.mlir import ir

from mosaic_passes.core.capture_record import SIGNED
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import attribute_value, element_bits, size_in_bytes
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rules.ir_reader import atomic_of


class Transfer:
    def __init__(self, op: ir.Operation, kernel: Kernel) -> None:
        self.op, self.kernel = op, kernel
        self.value, self.destination, self.barrier, self.peer = op.operands
        self.buffer = kernel.buffer(self.destination)
        self.type = self.value.type
        self.bits, self.size = element_bits(self.type), size_in_bytes(self.type)
        self.count = math.prod(self.type.shape)
        self.atomic = atomic_of(op)
        element = str(self.type.element_type)
        if self.bits not in (8, 16, 32, 64):
            raise Declined(f"{element} elements cannot be addressed one by one")
        if self.atomic and element != "i32":
            raise Declined(f"an atomic red.async takes 32-bit integers, not {element}")
        if not kernel.cluster:
            raise Declined("there is no gpu.launch with a constant cluster size")
        if math.prod(kernel.cluster) == 1:
            raise Declined("the PTX ISA leaves a remote store undefined in a cluster of one block")
        self.cluster = kernel.cluster

    @property
    def orders_tensor_core(self) -> bool:
        return self.barrier.type.element_type.orders_tensor_core

    @property
    def _compares(self) -> bool:
        return self.atomic in ("min", "max")

    @property
    def compares_signed(self) -> bool:
        return self._compares and bool(attribute_value(self.op, SIGNED))

    @property
    def caveat(self) -> str:
        """What the remark must add."""
        if self._compares and SIGNED not in self.op.attributes:
            return f"; {self.atomic} compares unsigned, as in JAX, since the op has no {SIGNED}"
        return ""

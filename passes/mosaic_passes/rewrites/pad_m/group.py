"""Finds the MMAs and buffers that can only be padded together."""

import dataclasses

from mosaic_passes.hardware.product import ACCUMULATOR, LHS
from mosaic_passes.hardware.targets import SPARSE_MMA_M
from mosaic_passes.ir.buffers import COPY_METADATA, Buffer
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.mma import Mma
from mosaic_passes.ir.ops import is_tmem
from mosaic_passes.rewrites.common.rewrite import Declined
from mosaic_passes.rules.mma import shape_mismatch

FULL = SPARSE_MMA_M
HALF = FULL // 2


@dataclasses.dataclass
class MetadataFamily:
    """Metadata buffers in SMEM and TMEM that copies connect."""

    buffers: list[Buffer]

    @classmethod
    def around(cls, kernel: Kernel, buffer: Buffer) -> "MetadataFamily":
        found = [buffer]
        for current in found:
            for access in current.accesses:
                if access.op.name == COPY_METADATA:
                    other = kernel.buffer(access.op.operands[1 - access.operand])
                    found += [other] if other not in found else []
        return cls(found)


class PaddingGroup:
    """An MMA, with every MMA on its accumulator, on its LHS in TMEM, or on its metadata."""

    def __init__(self, kernel: Kernel, first: Mma) -> None:
        self._kernel = kernel
        self.mmas, self._seen = [first], {first}
        self.tmem: list[Buffer] = []
        self.smem_lhs: list[Buffer] = []
        self.metadata: list[MetadataFamily] = []
        for mma in self.mmas:
            _require_paddable(mma)
            self._add_buffers_of(mma)

    def _add_buffers_of(self, mma: Mma) -> None:
        for number in (ACCUMULATOR, LHS):
            buffer = self._kernel.buffer(mma.operand(number))
            if not is_tmem(buffer.type):
                self.smem_lhs += [buffer] if buffer not in self.smem_lhs else []
            elif buffer not in self.tmem:
                if buffer.type.shape[0] != HALF:
                    raise Declined(f"JAX cannot slice {buffer} by rows")
                self.tmem.append(buffer)
                self._add_mmas(_mmas_on(buffer))
        if mma.metadata is None:
            return
        buffer = self._kernel.buffer(mma.metadata)
        if not any(buffer in family.buffers for family in self.metadata):
            self.metadata.append(MetadataFamily.around(self._kernel, buffer))
            for member in self.metadata[-1].buffers:
                self._add_mmas([m for m in _mmas_on(member) if m.shapes.accumulator[0] != FULL])

    def _add_mmas(self, mmas: list[Mma]) -> None:
        self.mmas += [mma for mma in dict.fromkeys(mmas) if mma not in self._seen]
        self._seen.update(mmas)


def _mmas_on(buffer: Buffer) -> list[Mma]:
    return [mma for access in buffer.accesses if (mma := Mma.of(access.op))]


def _require_paddable(mma: Mma) -> None:
    shapes = mma.shapes
    if shape_mismatch.check_shapes(shapes):
        raise Declined("the shapes of another MMA on the same buffers disagree")
    if shapes.accumulator[0] != HALF:
        raise Declined(f"only M={HALF} is padded, not M={shapes.accumulator[0]}")
    if shapes.collective and mma.is_scaled:
        raise Declined(f"a collective MMA lays out its RHS scales differently for M={HALF}")

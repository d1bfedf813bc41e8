"""An atomic `async_store_smem` needs 32-bit integers.

The ISA's `red.async` has no floating-point form. It also adds 64-bit integers, which JAX does
not use.
"""

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.hardware.memory_limits import ASYNC_ATOMIC_BITS
from mosaic_passes.ir.buffers import ASYNC_STORE_SMEM
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.ops import attribute_value, element_bits
from mosaic_passes.rules.rule import HARDWARE_LIMIT, JAX_LIMIT, Finding, Rule

_ATOMICS = {atomic.value: str(atomic) for atomic in mosaic_gpu.AtomicOpType}


def atomic_of(op: ir.Operation) -> str | None:
    """Such as "add"; None for a plain store."""
    return _ATOMICS.get(attribute_value(op, "atomic_type"))


def check_type(atomic: str, element: str, bits: int, is_integer: bool) -> Finding | None:
    if is_integer and bits == ASYNC_ATOMIC_BITS:
        return None
    return Finding(
        f'async_store_smem with atomic="{atomic}" needs {ASYNC_ATOMIC_BITS}-bit integers, but the '
        f"value holds {element}",
        limit=JAX_LIMIT if is_integer and (atomic, bits) == ("add", 64) else HARDWARE_LIMIT,
    )


def _check(op: ir.Operation, kernel: Kernel) -> Finding | None:
    if not (atomic := atomic_of(op)):
        return None
    vector = op.operands[0].type
    element = vector.element_type
    is_integer = isinstance(element, ir.IntegerType)
    return check_type(atomic, str(element), element_bits(vector), is_integer)


RULE = Rule(
    "async-store-atomic",
    candidates=lambda kernel: kernel.ops(ASYNC_STORE_SMEM),
    check=_check,
    help=(
        "use int32 or uint32, or store without atomic= to one slot per sender, and combine the "
        "slots in the receiving block"
    ),
    doc=__doc__,
    checked_natively=True,
)

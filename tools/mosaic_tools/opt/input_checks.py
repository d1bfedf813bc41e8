"""Refuses a module in which the passes would find nothing, since that would look like success."""

from jaxlib.mlir import ir

from mosaic_passes import Diagnostic, DiagnosticError
from mosaic_passes.core.capture_record import ATTRIBUTE
from mosaic_passes.ir.kernel import LAUNCH
from mosaic_passes.ir.ops import enclosing, walk
from mosaic_passes.reading.loader import RULE

# On the output of `--emit=lowered`, which is otherwise like a capture under Lane semantics.
LOWERED = "mosaic_opt.lowered"

_AFTER_OUTLINING = {"gpu.module", "gpu.binary", "gpu.launch_func", "llvm.func"}


def require_content(module: ir.Module, name: str) -> None:
    location = module.operation.location
    is_implicit = isinstance(location, ir.FileLineColLoc) and location.start_line == 0
    if is_implicit and not module.body.operations:
        message = "the input holds no operation: it is empty, or cut off before its module"
        raise DiagnosticError([Diagnostic(RULE, "error", message, name)])


def require_unlowered(module: ir.Module, name: str, pass_name: str) -> None:
    if _is_lowered(module.operation):
        message = f"the module is already lowered, so {pass_name} cannot see its MMAs and copies"
        help_ = "use the file from mosaic_opt.capture, or a dump from before layout inference"
        raise DiagnosticError([Diagnostic(RULE, "error", message, name, help=help_)])


def _is_lowered(module: ir.Operation) -> bool:
    if ATTRIBUTE in module.attributes:
        return LOWERED in module.attributes
    ops = walk(module)
    if any(op.name.startswith("mosaic_gpu.") for op in ops):
        return False
    # Before the lowering, only the dialect's ops load and store a kernel's vectors.
    return any(op.name in _AFTER_OUTLINING or _makes_a_vector_in_a_kernel(op) for op in ops)


def _makes_a_vector_in_a_kernel(op: ir.Operation) -> bool:
    makes_vector = any(isinstance(result.type, ir.VectorType) for result in op.results)
    return makes_vector and enclosing(op, LAUNCH) is not None

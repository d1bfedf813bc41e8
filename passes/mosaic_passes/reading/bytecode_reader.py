"""The process behind `bytecode.to_text`: bytecode on standard input, text on standard output."""

import contextlib
import resource
import sys

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import describe_exception
from mosaic_passes.ir.ops import walk
from mosaic_passes.reading import bytecode_edits, placeholders
from mosaic_passes.reading.bytecode import REFUSED
from mosaic_passes.reading.loader import new_context

# A damaged count can ask for any amount of memory or time.
_LIMITS = {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: 4 * 2**30, resource.RLIMIT_CPU: 60}
_CURRENT_OP = "see current operation:"
_ELIDED = "<__elided__>"


def _module(data: bytes) -> ir.Module:
    try:
        return ir.Module.parse(data)
    except ir.MLIRError:
        # Whatever goes wrong here, the first error is the one that describes the file.
        with contextlib.suppress(Exception):
            return _unverified_module(data)
        raise


def _unverified_module(data: bytes) -> ir.Module:
    """MLIR reads only valid bytecode. So one edit of it gives the ops, and another their places."""
    module, _ = placeholders.parse_unverified(_text_without_locations(data))
    located = ir.Module.parse(bytecode_edits.with_unknown_ops(data))
    # The parser has put a module around the unknown ops.
    for op, twin in zip(walk(module.operation), walk(located.operation)[1:], strict=True):
        op.location = twin.location
        for argument, original in zip(_arguments(op), _arguments(twin), strict=True):
            argument.set_location(original.location)
    return module


def _arguments(op: ir.Operation) -> list[ir.BlockArgument]:
    return [argument for region in op.regions for block in region for argument in block.arguments]


def _text_without_locations(data: bytes) -> str:
    notes = []
    try:
        ir.Module.parse(bytecode_edits.inside_an_invalid_op(data))
    except ir.MLIRError as error:
        notes = [note.message for note in error.error_diagnostics[0].notes]
    [text] = (note for note in notes if note.startswith(_CURRENT_OP))
    if _ELIDED in text:
        raise ValueError("MLIR has left out a large constant")
    # The outer op takes the first line and the last two.
    return "\n".join(text.removeprefix(_CURRENT_OP).strip().split("\n")[1:-2])


def main() -> int:
    data = sys.stdin.buffer.read()
    with new_context() as context, ir.Location.unknown():
        # The loader has a better message for an unknown dialect.
        context.allow_unregistered_dialects = True
        for kind, limit in _LIMITS.items():
            with contextlib.suppress(ValueError):  # The limit is lower already.
                resource.setrlimit(kind, (limit, limit))
        try:
            module = _module(data)
        except ir.MLIRError as error:
            sys.stdout.buffer.write(describe_exception(error).partition(": ")[2].encode())
            return REFUSED
        module.operation.print(
            file=sys.stdout.buffer, binary=True, enable_debug_info=True, print_generic_op_form=True
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())

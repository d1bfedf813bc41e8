"""The ways in which different releases print the same op."""

import re

from jaxlib.mlir.dialects import _gpu_ops_gen
from jaxlib.mosaic.python import mosaic_gpu

_SEGMENTS = r"(operandSegmentSizes = array<i32: )([\d, ]+)"
# Ops that have gained an optional last operand, with the installed number of operand groups.
_GROUPS = {
    op.OPERATION_NAME: len(op._ODS_OPERAND_SEGMENTS)
    for op in (_gpu_ops_gen.LaunchOp, mosaic_gpu.AsyncLoadOp)
}
_EXPECT = r"mosaic_gpu\.arrive_expect_tx barrier\((%\S+) : (.*>)\) "
_DIALECT_OP = r"(?<![\w\"])(mosaic_gpu\.(?:layout_cast|tmem_alloc|broadcast_in_dim)\b[^\n]*?\)) "
_FLAGGED_OP = r"(nvvm\.(?:cluster\.[a-z.]+|cp\.async\.bulk\.wait_group \d+)) "
_MEMORY_OP = r"(llvm\.(?:load|store) [^\n:]*) "
_SLICE_OP = r"(vector\.(?:extract|insert)_strided_slice %[%\w#, ]+?) "
_TMA_STORE = r"(nvvm\.cp\.async\.bulk\.tensor\.global\.shared\.cta [^\n]*\])"
_FENCE = r"(nvvm\.fence\.proxy) "

# A pattern is replaced, throughout the text, only if MLIR refuses a line that it matches.
RESPELLINGS = {
    r"#(gpu|nvvm|llvm)<(\w+) ([^<>]+)>": r"#\1.\2<\3>",
    r"#(gpu)\.(dim)<(\w)>": r"#\1<\2 \3>",
    r"#(nvvm)\.(shfl_kind)<(\w+)>": r"#\1<\2 \3>",
    r"\{(broadcast_dimensions) = array<i64: ([\d, ]+)>\}": r"<\1 = [\2]>",
    r"<(broadcast_dimensions) = \[([\d, ]+)\]>": r"{\1 = array<i64: \2>}",
    _DIALECT_OP + r"\{((?!broadcast)[^\n{}]*)\}": r"\1 <\2>",
    _DIALECT_OP + r"<((?!broadcast)[^\n]*?)>(?= ->| loc|$|\n)": r"\1 {\2}",
    _MEMORY_OP + r"\{(alignment = \d+) : i64\}": r"\1 <\2>",
    _MEMORY_OP + r"<(alignment = \d+)>": r"\1 {\2 : i64}",
    _FLAGGED_OP + r"\{(aligned|read)\}": r"\1 \2",
    _FLAGGED_OP + r"(aligned|read)\b": r"\1 {\2}",
    _SLICE_OP + r"\{(offsets = [^\n{}]*)\}": r"\1 \2",
    _SLICE_OP + r"(offsets = [^\n{}:]*\]) :": r"\1 {\2} :",
    _TMA_STORE + r", predicate": r"\1 predicate",
    _TMA_STORE + r" predicate": r"\1, predicate",
    _FENCE + r"\{kind = #nvvm\.proxy_kind(<[\w.]+>), space = #nvvm\.shared_space(<\w+>)\}": (
        r"\1 \2, space = \3"
    ),
    _FENCE + r"(<[\w.]+>), space = (<\w+>)": (
        r"\1 {kind = #nvvm.proxy_kind\2, space = #nvvm.shared_space\3}"
    ),
    # `ops` makes up for the flag.
    r"(llvm\.inline_asm (?:\w+ )*?)convergent ": r"\1",
}


def with_installed_operands(text: str) -> str:
    """MLIR would drop a list of operand groups of another length, without a word."""
    for name, count in _GROUPS.items():

        def resized(match: re.Match[str], count: int = count) -> str:
            sizes = match[3].split(", ")
            if set(sizes[count:]) - {"0"}:
                return match[0]
            return match[1] + match[2] + ", ".join([*sizes, *"0" * count][:count])

        text = re.sub(rf'("{re.escape(name)}"[^\n]*?){_SEGMENTS}', resized, text)
    # The generic form holds the byte count either way, for `ops` to convert.
    generic = r'"mosaic_gpu.arrive_expect_tx"'
    text = re.sub(_EXPECT + r"(%[\w#-]+)", generic + r"(\1, \3) : (\2, i32) -> ()", text)
    return re.sub(_EXPECT + r"(\d+)", generic + r"(\1) {expect_tx = \3 : i32} : (\2) -> ()", text)

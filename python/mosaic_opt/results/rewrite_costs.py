"""Warns of the costs of a rewrite that only ptxas knows: spills, and serialized `wgmma`s."""

from collections.abc import Iterable, Iterator

from mosaic_opt.results.resources import Resources
from mosaic_passes import Diagnostic
from mosaic_passes.driver.catalog import SLOW_REWRITE

_NARROWER = "give each warpgroup fewer columns of the accumulator"
_FEWER_ROWS = "load fewer columns of the accumulator at a time"
# The rules whose rewrites put more into the registers, likeliest cause first, each with its edit.
_EDITS = {
    "op-not-on-target": f"{_NARROWER}, and use fewer accumulators at a time",
    "mma-m": f"{_NARROWER}, or make the small dimension N by computing b.T @ a.T",
    "sparse-mma-m": f"{_FEWER_ROWS}, or give it 128 rows of your own",
    "tmem-shape": _FEWER_ROWS,
    "mma-n": f"{_NARROWER}: at most 256, in a multiple of 16",
    "mma-k": "make K a multiple of 32 bytes, and multiply less of it at a time",
    "mma-types": "use element types that JAX takes for this MMA, or smaller tiles",
    "mma-operand-order": "store both operands with K as the last dimension",
    "layout-inference": "make the value a multiple of 64x8, or take it in smaller parts",
    "register-transfer": "make the value a multiple of 64x8, or take it in smaller parts",
}
_SERIALIZED = "instructions are serialized"
# No rewrite adds a call, so that cause is the author's.
_BY_A_CALL = "function call"


def likeliest_cause(diagnostics: Iterable[Diagnostic]) -> Diagnostic | None:
    """The remark of a rewrite that needs more registers than the kernel as written."""
    remarks = (d for d in diagnostics if d.severity == "remark" and d.rule in _EDITS)
    return min(remarks, key=lambda remark: list(_EDITS).index(remark.rule), default=None)


def cost_warnings(diagnostics: Iterable[Diagnostic], used: Resources) -> list[Diagnostic]:
    """`diagnostics` are those of the passes, for the kernel that uses these resources."""
    if not (cause := likeliest_cause(diagnostics)) or not (costs := list(_costs(used))):
        return []
    message = f"once rewritten, {', and '.join(costs)}"
    where = cause.file, cause.line, cause.column
    return [Diagnostic(SLOW_REWRITE.name, "warning", message, *where, help=_EDITS[cause.rule])]


def _costs(used: Resources) -> Iterator[str]:
    if used.spill_bytes:
        yield f"each thread spills {used.spill_bytes:,} bytes of its registers to memory"
    messages = (advisory.message for advisory in used.advisories)
    if any(_SERIALIZED in message and _BY_A_CALL not in message for message in messages):
        yield "ptxas waits for each wgmma before it starts the next"

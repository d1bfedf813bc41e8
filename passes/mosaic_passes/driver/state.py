"""What the passes of one pipeline share."""

import dataclasses
from collections.abc import Iterable
from typing import Literal

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Diagnostic
from mosaic_passes.driver.rule_settings import RuleSettings

# What becomes of a violation of a limit that JAX sets, and not the hardware.
JaxLimits = Literal["error", "warning", "off"]


@dataclasses.dataclass
class PassState:
    # Whether JAX will put barriers around every store. If that is unknown, rewrites add their own.
    auto_barriers: bool | None = None
    rules: RuleSettings = dataclasses.field(default_factory=RuleSettings)
    diagnostics: list[Diagnostic] = dataclasses.field(default_factory=list)
    jax_limits: JaxLimits = "error"

    def report(self, diagnostics: Iterable[Diagnostic]) -> None:
        """An unrolled loop, or a pipeline that verifies twice, meets the same fault again."""
        known = set(self.diagnostics)
        for diagnostic in diagnostics:
            if diagnostic.severity == "remark" or diagnostic not in known:
                self.diagnostics.append(diagnostic)
                known.add(diagnostic)


# Why a rewrite left an op alone, by the rule's name and the op.
Declines = dict[tuple[str, ir.Operation], str]

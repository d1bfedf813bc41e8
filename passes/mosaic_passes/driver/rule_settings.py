"""Which rules are turned off, and which warnings count as errors."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from mosaic_passes.core.diagnostics import Diagnostic, Note, describe_exception
from mosaic_passes.driver.catalog import LOWERING_FAILED, can_be_turned_off, rule_named

# What callers pass as `rules`, such as {"no-kernel": "error"}.
RuleLevels = Mapping[str, Literal["off", "error"]]


@dataclasses.dataclass(frozen=True)
class RuleSettings:
    off: frozenset[str] = frozenset()
    raised: frozenset[str] = frozenset()

    @classmethod
    def of(cls, rules: "RuleLevels | RuleSettings | None") -> "RuleSettings":
        """Raises `ValueError` for an unknown rule or level."""
        if isinstance(rules, RuleSettings):
            return rules
        if rules is None:
            return cls()
        if not isinstance(rules, Mapping):
            kind = type(rules).__name__
            raise TypeError(f"expected a mapping of rule names to 'off' or 'error', but got {kind}")
        for name, level in rules.items():
            rule = rule_named(name)
            if level not in ("off", "error"):
                raise ValueError(f"{name} can be set to 'off' or 'error', but not to {level!r}")
            if level == "off" and not can_be_turned_off(rule):
                raise ValueError(f"{name} cannot be turned off: the failure would go unreported")
        off = frozenset(name for name, level in rules.items() if level == "off")
        return cls(off, frozenset(rules) - off)

    def without(self, names: Iterable[str]) -> "RuleSettings":
        return dataclasses.replace(self, off=self.off.union(names))

    def apply(self, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
        # A rewrite's remark bears its rule's name too, and stays a remark.
        return [
            dataclasses.replace(d, severity="error")
            if d.severity == "warning" and d.rule in self.raised
            else d
            for d in diagnostics
            if d.rule not in self.off
        ]

    def apply_to_failure(
        self, diagnostics: Sequence[Diagnostic], cause: BaseException | None
    ) -> list[Diagnostic]:
        """As `apply`, for a lowering that has failed. Its last error is what explains `cause`."""
        kept = self.apply(diagnostics)
        last = next((d for d in reversed(diagnostics) if d.severity == "error"), None)
        if last and last.rule in self.off:
            message = describe_exception(cause) if cause else last.message
            note = Note(f"{last.rule} would explain this, but is turned off")
            where = last.file, last.line, last.column
            kept.append(Diagnostic(LOWERING_FAILED.name, "error", message, *where, notes=(note,)))
        return kept

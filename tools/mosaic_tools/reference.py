"""The rule reference: `--list-rules`, `--explain`, and, run as a module, docs/rules.md."""

import re
import sys

from mosaic_passes.driver.catalog import BUILT_IN, CATALOG, can_be_turned_off, description, summary
from mosaic_passes.rewrites.order import IN_ORDER
from mosaic_passes.rules.rule import Rule
from mosaic_tools.common import files

_INTRODUCTION = """\
<!-- Generated from the rules by `python3 tools/dev.py docs`. Edit those, not this page. -->

# Rules

Each diagnostic ends with one of these names, and `mosaic-opt --explain NAME` prints its entry. A
rule can be turned off or raised to an error, on the [command line](command-line.md#rules) and from
[Python](python.md#rules). An error stops the kernel; a warning stops nothing.

A fault in code that `canonicalize` removes is not reported, since JAX compiles such a kernel."""


def listing() -> str:
    width = max(map(len, CATALOG))
    return "\n".join(f"{r.name:{width}}  {r.severity:7}  {summary(r)}" for r in CATALOG.values())


def explanation(rule: Rule) -> str:
    facts = "\n".join(f"{label}: {text}" for label, text in _facts(rule).items())
    return f"{rule.name}\n\n{description(rule)}\n\n{facts}"


def page() -> str:
    rules = [rule for rule in CATALOG.values() if rule not in BUILT_IN]
    parts = [_INTRODUCTION, _table(rules), "These names belong to no rule:", _table(list(BUILT_IN))]
    for rule in CATALOG.values():
        facts = (f"- **{label}:** {_as_markdown(text)}" for label, text in _facts(rule).items())
        parts += [f"## `{rule.name}`", description(rule), "\n".join(facts)]
    return "\n\n".join(parts) + "\n"


def _facts(rule: Rule) -> dict[str, str]:
    passes = dict.fromkeys(f"`--{r.name}`" for r in IN_ORDER if r.rule.name == rule.name)
    facts = {
        "Severity": rule.severity + ("" if can_be_turned_off(rule) else "; cannot be turned off"),
        "Note": rule.note,
        "Help": rule.help,
        "Rewrite": rule.fix and f"{' or '.join([*passes, '`--mosaic-legalize`'])} can {rule.fix}",
    }
    return {label: text for label, text in facts.items() if text}


def _table(rules: list[Rule]) -> str:
    rows = ["| Name | Severity | Summary |", "|---|---|---|"]
    for rule in rules:
        cell = summary(rule).replace("|", r"\|")
        rows.append(f"| [`{rule.name}`](#{rule.name}) | {rule.severity} | {cell} |")
    return "\n".join(rows)


def _as_markdown(text: str) -> str:
    """A help is written for a terminal, where `*` and `<` mean themselves."""
    return re.sub(r"(`[^`]*`)|[*<]", lambda match: match[1] or f"\\{match[0]}", text)


if __name__ == "__main__":
    files.write_output(sys.argv[1] if sys.argv[1:] else "-", page().encode())

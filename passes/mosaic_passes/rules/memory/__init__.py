"""The rules for what feeds the tensor cores: buffers, copies and barriers."""

from mosaic_passes.rules.rule import Rule

RULES: tuple[Rule, ...] = ()

"""The rules for register layouts, which only JAX's own search can decide."""

from mosaic_passes.rules.rule import Rule

RULES: tuple[Rule, ...] = ()

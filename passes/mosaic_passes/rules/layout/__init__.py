"""The rules for register layouts, which only JAX's own search can decide."""

from mosaic_passes.rules.layout import layout_inference, register_transfer, time_limit
from mosaic_passes.rules.rule import Rule

RULES: tuple[Rule, ...] = (layout_inference.RULE, register_transfer.RULE, time_limit.RULE)

"""The `mosaic-opt` command."""

from mosaic_tools.opt.command import main as main

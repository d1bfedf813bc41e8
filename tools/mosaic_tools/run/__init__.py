"""The `mosaic-run` command."""

from mosaic_tools.run.command import main as main

"""Counts the work of the passes, which unlike their time is the same on every machine."""

import cProfile

from mosaic_passes import load, run_pipeline


def calls_to_legalize(text):
    module = load(text)
    with cProfile.Profile() as profile:
        diagnostics = run_pipeline(module, "mosaic-legalize")
    assert [d for d in diagnostics if d.severity == "error"] == []
    return sum(entry.callcount for entry in profile.getstats())

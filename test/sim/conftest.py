import functools

import pytest

import mosaic_sim


@pytest.fixture
def findings(monkeypatch):
    """Turns the checks on for the snippets that a test runs, and gives what they find."""
    checks = mosaic_sim.Checks()
    checked = functools.partialmethod(mosaic_sim.Program.run, checks=checks)
    monkeypatch.setattr(mosaic_sim.Program, "run", checked)
    return checks.findings

"""Rules about the repository itself."""

import pathlib
import re
import subprocess
import sys

from mosaic_passes.rules import RULES

ROOT = pathlib.Path(__file__).parents[1]


def test_the_example_turns_a_rejected_kernel_into_ptx(tmp_path):
    command = [sys.executable, ROOT / "examples" / "sparse_m64.py", tmp_path / "out.ptx"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"error: .* \[sparse-mma-m\].*remark: padded", run.stdout, re.DOTALL)
    assert ".target sm_100a" in (tmp_path / "out.ptx").read_text()


def test_every_rule_is_documented():
    page = (ROOT / "docs" / "rules.md").read_text()
    assert [rule.name for rule in RULES if f"`{rule.name}`" not in page] == []

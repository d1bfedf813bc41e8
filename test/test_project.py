"""Rules about the repository itself."""

import pathlib
import re
import subprocess
import sys
import tomllib

from mosaic_passes.core.releases import TESTED
from mosaic_passes.driver.catalog import BUILT_IN
from mosaic_passes.rules import RULES, at_run_time
from mosaic_tools import reference

ROOT = pathlib.Path(__file__).parents[1]
EVERY_RULE = (*RULES, *at_run_time.CHECKS, *BUILT_IN)


def test_the_example_turns_a_rejected_kernel_into_ptx(tmp_path):
    command = [sys.executable, ROOT / "examples" / "sparse_m64.py", tmp_path / "out.ptx"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"error: .* \[sparse-mma-m\].*remark: padded", run.stdout, re.DOTALL)
    assert ".target sm_100a" in (tmp_path / "out.ptx").read_text()


def test_every_requirement_of_jax_ends_at_the_newest_tested_release():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (each for extra in project["optional-dependencies"].values() for each in extra)
    on_jax = [each for each in (*project["dependencies"], *extras) if each.startswith("jax")]
    assert len(on_jax) == 3
    assert all(each.endswith(f">={TESTED[0]},<={TESTED[-1]}") for each in on_jax)


def test_every_rule_is_documented():
    assert [rule.name for rule in EVERY_RULE if not rule.doc] == []


def test_no_two_rules_share_a_name():
    names = [rule.name for rule in EVERY_RULE]
    assert [name for name in names if names.count(name) > 1] == []


def test_the_rule_reference_is_up_to_date():
    docs = ROOT / "docs"
    paths = [docs / "rules.md", *docs.glob("rules/*")]
    pages = {path.relative_to(docs).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    assert pages == reference.pages(), "the pages are stale; run: python3 tools/dev.py docs"

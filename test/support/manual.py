"""Reads the manual's pages, and follows their examples as a reader would.

| A fenced block of | Is |
| `python` that starts with `# NAME.py` | Saved as that file |
| `diff` | Applied to the one saved file that holds its old lines |
| `pycon` | Run by doctest, with the names of the page's earlier blocks |
| `console` | Run in a shell, command by command |

Shown output must equal the real one, where `...` matches any text and paths lack the folder.
"""

import contextlib
import doctest
import os
import pathlib
import re
import subprocess
import sys

from markdown_it import MarkdownIt

ROOT = pathlib.Path(__file__).parents[2]
PAGES = (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))


def name_of(page):
    return str(page.relative_to(ROOT))


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def file_name(block):
    match = re.match(r"# (\w+\.py)\n", block.content)
    return match and match[1]


class _Checker(doctest.OutputChecker):
    def check_output(self, want, got, optionflags=doctest.ELLIPSIS):
        return super().check_output(want, got.replace(f"{os.getcwd()}/", ""), optionflags)


class _ToStdout:
    """A terminal shows both streams, but doctest captures only one."""

    def __getattr__(self, name):
        return getattr(sys.stdout, name)


class Reader:
    """Works in the current folder."""

    def __init__(self):
        self._names = {"__name__": "__main__"}

    def follow(self, page, languages=("python", "diff", "pycon", "console")):
        for block in blocks(page, *languages):
            getattr(self, f"_{block.info}")(block, page)

    def _python(self, block, page):
        if name := file_name(block):
            pathlib.Path(name).write_text(block.content)

    def _diff(self, block, page):
        lines = block.content.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        [path] = (path for path in pathlib.Path().glob("*.py") if old in path.read_text())
        path.write_text(path.read_text().replace(old, new))

    def _pycon(self, block, page):
        parser, report = doctest.DocTestParser(), []
        test = parser.get_doctest(block.content, self._names, "", str(page), block.map[0] + 1)
        runner = doctest.DocTestRunner(_Checker(), verbose=False, optionflags=doctest.ELLIPSIS)
        with contextlib.redirect_stderr(_ToStdout()):
            failed, attempted = runner.run(test, out=report.append, clear_globs=False)
        assert attempted, f"{page}:{block.map[0] + 1}: the block has no prompt"
        assert not failed, "".join(report)
        self._names = test.globs

    def _console(self, block, page):
        before, *steps = re.split(r"^\$ ", block.content, flags=re.MULTILINE)
        assert not before, f"{page}:{block.map[0] + 1}: the block does not start with a prompt"
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        for command, shown in (step.split("\n", 1) for step in steps):
            run = subprocess.run(
                command,
                shell=True,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                env=os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"},
            )
            report = f"{page}: `{command}` exited with {run.returncode}, and printed:\n{run.stdout}"
            assert _Checker().check_output(shown, run.stdout), report
            assert run.returncode == 0 or " error: " in shown, report

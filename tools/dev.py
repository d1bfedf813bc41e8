"""Sets up .venv, if that is needed, and runs a task in it. Needs only the standard library.

python3 tools/dev.py example            turn a kernel that JAX rejects into Blackwell PTX
python3 tools/dev.py test               run the lit and pytest suites
python3 tools/dev.py lint               run ruff, mypy and the check of the import order
python3 tools/dev.py wheel              build the wheel, and test it outside the checkout
python3 tools/dev.py docs               generate docs/rules.md from the rules
python3 tools/dev.py differential ARGS  hold the rules against the real toolchain
python3 tools/dev.py numerics ARGS      hold simulated kernels against NumPy
python3 tools/dev.py benchmark          the same as `benchmark simulator`
    benchmark simulator ARGS            time the simulator beside Pallas's interpreter
    benchmark rewrites ARGS             count what each rewrite costs beside padding by hand
    benchmark mutations ARGS            remove each wait of a matmul, and count what is caught
python3 tools/dev.py setup              do nothing else
"""

import argparse
import hashlib
import os
import pathlib
import shutil
import subprocess
import sys
from collections.abc import Iterator

ROOT = pathlib.Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "mosaic-opt.stamp"
# What jax 0.12 supports, the one that the project is tested with first.
MINOR_VERSIONS = (12, 13, 14)

TASKS = {
    "setup": [],
    "example": [["python", "examples/sparse_m64.py"]],
    "test": [
        ["cmake", "-S", ".", "-B", "build/cmake", "--log-level=WARNING"],
        ["ctest", "--test-dir", "build/cmake", "--verbose"],
    ],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    "wheel": [["python", "tools/check_wheel.py"]],
    "docs": [["python", "-m", "mosaic_tools.reference", "docs/rules.md"]],
    "differential": [["python", "-m", "support.differential"]],
    "numerics": [["python", "-m", "support.numerics"]],
    "benchmark": [["python"]],
}
# Scripts in tools/benchmarks. The first is the default.
BENCHMARKS = ("simulator", "rewrites", "mutations")
# These use the kernels of the test suite, and take arguments.
ON_TEST_KERNELS = ("differential", "numerics", "benchmark")


def candidates() -> Iterator[pathlib.Path]:
    pyenv = pathlib.Path(os.environ.get("PYENV_ROOT") or pathlib.Path.home() / ".pyenv")
    for minor in MINOR_VERSIONS:
        if on_path := shutil.which(f"python3.{minor}"):
            yield pathlib.Path(on_path)
        yield from sorted(pyenv.glob(f"versions/3.{minor}.*/bin/python3"), reverse=True)
    yield pathlib.Path(sys.executable)


def is_new_enough(python: pathlib.Path) -> bool:
    """A pyenv shim exists for every installed version, but runs only the selected ones."""
    probe = f"import sys, venv; sys.exit(sys.version_info < (3, {MINOR_VERSIONS[0]}))"
    try:
        return (
            subprocess.run([python, "-c", probe], capture_output=True, check=False).returncode == 0
        )
    except OSError:
        return False


def run(*command: str | pathlib.Path) -> None:
    path = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", os.defpath)])
    status = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PATH": path}, check=False
    ).returncode
    if status:
        sys.exit(f"dev.py: `{' '.join(map(str, command))}` failed with status {status}")


def set_up() -> None:
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if PYTHON.exists() and STAMP.exists() and STAMP.read_text() == wanted:
        return
    if VENV.exists() and not is_new_enough(PYTHON):
        sys.exit(f"dev.py: {VENV} has no working Python 3.{MINOR_VERSIONS[0]} or later; remove it")
    if not VENV.exists():
        python = next(filter(is_new_enough, candidates()), None)
        if python is None:
            sys.exit(
                f"dev.py: found no Python 3.{MINOR_VERSIONS[0]} or later, on PATH or under pyenv"
            )
        run(python, "-m", "venv", VENV)
    print(f"Installing into {VENV}; this takes a minute or two.", flush=True)
    run(PYTHON, "-m", "pip", "install", "--quiet", "--editable", ".[cuda13,dev]")
    STAMP.write_text(wanted)


def with_benchmark_script(arguments: list[str]) -> list[str]:
    is_named = bool(arguments) and arguments[0] in BENCHMARKS
    name, *rest = arguments if is_named else [BENCHMARKS[0], *arguments]
    return [f"tools/benchmarks/{name}.py", *rest]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the task")
    options = parser.parse_args()
    if options.arguments and options.task not in ON_TEST_KERNELS:
        parser.error(f"{options.task} takes no arguments")
    set_up()
    if options.task in ON_TEST_KERNELS:
        paths = [str(ROOT / "test"), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        os.environ["JAX_PLATFORMS"] = "cpu"
    if options.task == "benchmark":
        options.arguments = with_benchmark_script(options.arguments)
    for command in TASKS[options.task]:
        run(*command, *options.arguments)


if __name__ == "__main__":
    main()

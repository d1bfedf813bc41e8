"""Sets up .venv, if that is needed, and runs a task in it. Needs only the standard library.

python3 tools/dev.py example            turn a kernel that JAX rejects into Blackwell PTX
python3 tools/dev.py test               run the lit and pytest suites
python3 tools/dev.py test-slow          run the sweeps and the tests of tools that `test` leaves out
python3 tools/dev.py test-releases      run the end-to-end tests on the other releases of JAX in CI
    test-releases RELEASE...            or on these, also beyond the bounds in pyproject.toml
python3 tools/dev.py lint               run ruff, mypy and the check of the import order
python3 tools/dev.py wheel              install the package with nothing pinned, and test that
python3 tools/dev.py docs               generate docs/rules.md from the rules
python3 tools/dev.py differential ARGS  hold the rules against the real toolchain
python3 tools/dev.py numerics ARGS      hold simulated kernels against NumPy
python3 tools/dev.py generate ARGS      compose kernels at random, legalize them, and do the same
python3 tools/dev.py unguarded ARGS     the same for JAX's own kernels, at tiles that they refuse
python3 tools/dev.py gpu ARGS           hold rewritten kernels on a real GPU against NumPy
python3 tools/dev.py benchmark          the same as `benchmark simulator`
    benchmark simulator ARGS            time the simulator beside Pallas's interpreter
    benchmark real_sizes ARGS           time the simulator on production sizes, beside NumPy
    benchmark speed ARGS                time verifying and compiling beside unmodified JAX
    benchmark rewrites ARGS             count what each rewrite costs beside padding by hand
    benchmark mutations ARGS            remove each wait of a matmul, and count what is caught
    benchmark sweep ARGS                time a sweep of a tuning space beside a loop over `check`
python3 tools/dev.py setup              do nothing else
"""

import argparse
import contextlib
import dataclasses
import hashlib
import os
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator, Sequence

ROOT = pathlib.Path(__file__).resolve().parents[1]
NEWEST_PYTHON = 14


@dataclasses.dataclass(frozen=True)
class Environment:
    folder: pathlib.Path
    # The minor version of the oldest Python that this JAX supports, which is preferred.
    oldest_python: int
    # For each run of `pip install`, its arguments.
    installs: tuple[tuple[str, ...], ...]

    @property
    def python(self) -> pathlib.Path:
        return self.folder / "bin" / "python"

    @property
    def variables(self) -> dict[str, str]:
        path = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])
        return os.environ | {"PATH": path}


MAIN_RELEASE = "0.12.1"
MAIN = Environment(ROOT / ".venv", 12, ((f"jax=={MAIN_RELEASE}", "--editable", ".[cuda13,dev]"),))
OLDEST_DRIVER_FOR_CUDA_13 = 580
OTHERS_IN_CI = ("0.10.2", "0.11.2", "0.12.2")
TESTS_WITHOUT_PLUGIN = ("test/releases/test_clues.py", "test/releases/test_lowering.py")
TESTS_WITH_PLUGIN = (*TESTS_WITHOUT_PLUGIN, "test/releases/test_every_release.py")
# Stands in for the releases to come, by taking names away from the main one.
TESTS_OF_MISSING_NAMES = ("test/releases/test_missing_names.py",)

TASKS = {
    "setup": [],
    "test-releases": [],
    "gpu": [],
    "example": [["python", "examples/sparse_m64.py"]],
    "test": [
        ["cmake", "-S", ".", "-B", "build/cmake", "--log-level=WARNING"],
        ["ctest", "--test-dir", "build/cmake", "--verbose"],
    ],
    "test-slow": [["python", "-m", "pytest", "-q", "-nauto", "--maxprocesses=4", "-mslow"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    "wheel": [["python", "tools/check_wheel.py"]],
    "docs": [["python", "-m", "mosaic_tools.reference", "docs/rules.md"]],
    "differential": [["python", "-m", "support.differential"]],
    "numerics": [["python", "-m", "support.numerics"]],
    "generate": [["python", "-m", "support.composed"]],
    "unguarded": [["python", "-m", "support.unguarded"]],
    "benchmark": [["python"]],
}
# Scripts in tools/benchmarks. The first is the default.
BENCHMARKS = ("simulator", "rewrites", "mutations", "speed", "real_sizes", "sweep")
# These use the kernels of the test suite, and take arguments.
ON_TEST_KERNELS = ("differential", "numerics", "generate", "unguarded", "benchmark")


def candidates(oldest: int) -> Iterator[pathlib.Path]:
    pyenv = pathlib.Path(os.environ.get("PYENV_ROOT") or pathlib.Path.home() / ".pyenv")
    for minor in range(oldest, NEWEST_PYTHON + 1):
        if on_path := shutil.which(f"python3.{minor}"):
            yield pathlib.Path(on_path)
        yield from sorted(pyenv.glob(f"versions/3.{minor}.*/bin/python3"), reverse=True)
    yield pathlib.Path(sys.executable)


def is_new_enough(python: pathlib.Path, oldest: int) -> bool:
    """A pyenv shim exists for every installed version, but runs only the selected ones."""
    probe = f"import sys, venv; sys.exit(sys.version_info < (3, {oldest}))"
    try:
        return (
            subprocess.run([python, "-c", probe], capture_output=True, check=False).returncode == 0
        )
    except OSError:
        return False


def run(*command: str | pathlib.Path) -> None:
    if status := subprocess.run(command, cwd=ROOT, env=MAIN.variables, check=False).returncode:
        sys.exit(f"dev.py: `{' '.join(map(str, command))}` failed with status {status}")


def set_up(environment: Environment) -> None:
    folder, oldest = environment.folder, environment.oldest_python
    stamp, recipe = folder / "mosaic-opt.stamp", repr(environment).encode()
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + recipe).hexdigest()
    if environment.python.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    if folder.exists() and not is_new_enough(environment.python, oldest):
        sys.exit(f"dev.py: {folder} has no working Python 3.{oldest} or later; remove it")
    if not folder.exists():
        python = next((p for p in candidates(oldest) if is_new_enough(p, oldest)), None)
        if python is None:
            sys.exit(f"dev.py: found no Python 3.{oldest} or later, on PATH or under pyenv")
        run(python, "-m", "venv", folder)
    print(f"Installing into {folder}; this takes a minute or two.", flush=True)
    for arguments in environment.installs:
        run(environment.python, "-m", "pip", "install", "--quiet", *arguments)
    stamp.write_text(wanted)


def numbers_of(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:3]))


def set_up_release(release: str) -> tuple[Environment, bool]:
    """Also returns whether it has the CUDA plugin, which may come out later than a new release."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    # Without the project's own bounds on JAX.
    others = [d for d in project["dependencies"] if not d.startswith("jax")]
    common = ("--no-compile", f"jax=={release}", f"jaxlib=={release}", *others, "absl-py", "pytest")
    installs = (common, ("--no-deps", "--editable", "."))
    oldest_python = 11 if numbers_of(release) < (0, 11) else 12
    environment = Environment(ROOT / "build" / f"jax-{release}", oldest_python, installs)
    set_up(environment)
    pip = [str(environment.python), "-m", "pip", "install", "--quiet"]
    probe = [*pip, "--dry-run", "--no-deps", f"jax-cuda13-plugin=={release}"]
    if numbers_of(release) > numbers_of(MAIN_RELEASE):
        answer = subprocess.run(probe, capture_output=True, text=True, check=False)
        if "No matching distribution" in answer.stderr:
            return environment, False
    run(*pip, f"jax=={release}", *project["optional-dependencies"]["cuda13"])
    return environment, True


def release_suites(releases: Sequence[str]) -> Iterator[tuple[str, Environment, Sequence[str]]]:
    """Each with its title. An environment is set up only when its turn comes."""
    if not releases:
        set_up(MAIN)
        yield f"JAX {MAIN_RELEASE}, without each of its names", MAIN, TESTS_OF_MISSING_NAMES
    for release in releases or OTHERS_IN_CI:
        environment, has_plugin = set_up_release(release)
        if has_plugin:
            yield f"JAX {release}, end to end", environment, TESTS_WITH_PLUGIN
        else:
            title = f"JAX {release}, up to the lowering, as it has no CUDA plugin"
            yield title, environment, TESTS_WITHOUT_PLUGIN


def test_releases(releases: Sequence[str]) -> None:
    """One release's tests run while the next is installed, and then beside its tests."""
    with contextlib.ExitStack() as stack:
        runs = []
        for title, environment, tests in release_suites(releases):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [str(environment.python), "-m", "pytest", "-pno:cacheprovider", *tests]
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment.variables, stdout=log, stderr=log
            )
            stack.callback(process.terminate)
            runs.append((title, process, log))
        for title, process, log in runs:
            process.wait()
            log.seek(0)
            print(f"With {title}:\n{log.read()}", flush=True)
    if failed := [title for title, process, _ in runs if process.returncode]:
        sys.exit(f"dev.py: the tests failed with {'; and with '.join(failed)}")


def gpu_environment() -> Environment:
    """One of its own: .venv lacks CUDA's libraries, which take gigabytes."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        driver = numbers_of(
            subprocess.run(query, capture_output=True, text=True, check=True).stdout
        )
    except (OSError, subprocess.CalledProcessError):
        driver = ()
    if not driver:
        sys.exit(
            "dev.py: nvidia-smi is missing or finds no GPU. To try the check on a simulated one, "
            "run `.venv/bin/mosaic-run tools/gpu_check.py`"
        )
    cuda = "cuda13" if driver[0] >= OLDEST_DRIVER_FOR_CUDA_13 else "cuda12"
    install = (f"jax[{cuda}]=={MAIN_RELEASE}", "--editable", f".[{cuda}]")
    return Environment(ROOT / "build" / f"gpu-{cuda}", MAIN.oldest_python, (install,))


def check_gpu(arguments: Sequence[str]) -> int:
    environment = gpu_environment()
    set_up(environment)
    variables = environment.variables
    variables.pop("JAX_PLATFORMS", None)  # The docs advise `cpu` for all other work.
    command = [str(environment.python), str(ROOT / "tools" / "gpu_check.py"), *arguments]
    return subprocess.run(command, env=variables, check=False).returncode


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
    if options.task == "test-releases":
        for release in options.arguments:
            if not re.fullmatch(r"\d+(\.\d+){2}[\w.]*", release):
                parser.error(f"expected a release of JAX, such as {MAIN_RELEASE}, not '{release}'")
        test_releases(list(dict.fromkeys(options.arguments)))
        return
    if options.task == "gpu":
        sys.exit(check_gpu(options.arguments))
    if options.arguments and options.task not in ON_TEST_KERNELS:
        parser.error(f"{options.task} takes no arguments")
    set_up(MAIN)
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

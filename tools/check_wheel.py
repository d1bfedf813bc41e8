"""Builds the wheel, installs it outside the checkout, and runs a user's project on it.

The new environment gets links to the wheel's declared dependencies, and to pytest, from the one
that runs this script. That saves downloading them, and an undeclared one is still missing.
"""

import importlib.metadata
import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = pathlib.Path(__file__).resolve().parents[1]
PACKAGES = [path for path in ROOT.glob("*/mosaic_*") if (path / "__init__.py").exists()]
EXTRA = "cuda13"
_NO_SOURCE = shutil.ignore_patterns(".*", "build", "dist", "__pycache__", "*.egg-info")


def run(*command: str | pathlib.Path, folder: pathlib.Path, environment: dict[str, str]) -> None:
    if status := subprocess.run(command, cwd=folder, env=environment, check=False).returncode:
        sys.exit(f"check_wheel.py: `{' '.join(map(str, command))}` failed with status {status}")


def build(folder: pathlib.Path, environment: dict[str, str]) -> pathlib.Path:
    """From a copy, which is gone before anything runs."""
    source = shutil.copytree(ROOT, folder / "source", ignore=_NO_SOURCE)
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps"]
    run(*pip, source, folder=folder, environment=environment)
    shutil.rmtree(source)
    [wheel] = folder.glob("*.whl")
    return wheel


def check_contents(wheel: pathlib.Path) -> None:
    wanted = {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for path in package.rglob("*")
        if path.suffix in (".py", ".cmake")
    } | {f"{package.name}/py.typed" for package in PACKAGES}
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    if found != wanted:
        sys.exit(
            f"check_wheel.py: the wheel lacks {sorted(wanted - found)}, "
            f"and should not hold {sorted(found - wanted)}"
        )


def requirements(requires: Iterable[str] | None, extras: Iterable[str]) -> list[Requirement]:
    return [
        r
        for r in map(Requirement, requires or ())
        if not r.marker or any(r.marker.evaluate({"extra": extra}) for extra in ("", *extras))
    ]


def link_dependencies(pending: list[Requirement], site: pathlib.Path) -> None:
    seen = set()
    while pending:
        wanted = pending.pop()
        if (key := (canonicalize_name(wanted.name), *sorted(wanted.extras))) in seen:
            continue
        seen.add(key)
        installed = importlib.metadata.distribution(wanted.name)
        pending += requirements(installed.requires, wanted.extras)
        for top in {file.parts[0] for file in installed.files or ()} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(str(installed.locate_file(top)))


def install(wheel: pathlib.Path, prefix: pathlib.Path, environment: dict[str, str]) -> None:
    venv.create(prefix, symlinks=True)
    site = pathlib.Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    [metadata] = importlib.metadata.distributions(path=[str(wheel)])
    link_dependencies([Requirement("pytest"), *requirements(metadata.requires, [EXTRA])], site)
    pip = [sys.executable, "-m", "pip", "--python", str(prefix / "bin" / "python"), "install"]
    run(*pip, "--quiet", "--no-index", f"{wheel}[{EXTRA}]", folder=prefix, environment=environment)


def main() -> None:
    environment = {name: v for name, v in os.environ.items() if not name.startswith("PYTHON")}
    environment |= {"JAX_PLATFORMS": "cpu", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    with tempfile.TemporaryDirectory(prefix="mosaic-opt-") as name:
        folder = pathlib.Path(name)
        wheel = build(folder, environment)
        check_contents(wheel)
        install(wheel, folder / "environment", environment)
        project = shutil.copytree(ROOT / "test" / "installed", folder / "user", ignore=_NO_SOURCE)
        pytest = [str(folder / "environment" / "bin" / "python"), "-m", "pytest", "--quiet"]
        run(*pytest, "--mosaic-arch=sm_90a", "jobs.py", folder=project, environment=environment)


if __name__ == "__main__":
    main()

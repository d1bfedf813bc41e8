"""What goes to a checker, and what comes back."""

import dataclasses
import linecache
import os
import sys
import sysconfig
from typing import Any

from mosaic_opt.jax_internals.session import Session, current_session
from mosaic_opt.jax_internals.settings import JaxSettings
from mosaic_opt.results.resources import Resources
from mosaic_passes import Diagnostic, Note
from mosaic_passes.core.diagnostics import Position
from mosaic_passes.driver.catalog import NOT_CHECKED


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What `check` would have found in the caller's process."""

    # Functions travel as bytecode, which only this release of Python can run.
    python: str
    folder: str
    import_path: list[str]
    # The entries of `linecache` that no file holds, such as a notebook's cells.
    sources: dict[str, Any]
    jax: JaxSettings
    # The target of a `SimulatedGpu` that is in force.
    simulated_arch: str | None

    @classmethod
    def of_caller(cls) -> "Surroundings":
        session = current_session()
        gpu = session.target if session and session.simulation else None
        entries = linecache.cache.copy().items()
        return cls(
            sysconfig.get_python_version(),
            os.getcwd(),
            import_path(),
            {name: entry for name, entry in entries if entry[1:2] == (None,)},
            JaxSettings.of_this_thread(),
            gpu.name if gpu else None,
        )


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


@dataclasses.dataclass(frozen=True)
class Job:
    """What all configurations of a sweep share."""

    surroundings: Surroundings
    session: Session
    # `build` and the shapes of the arguments, which can be loaded only in those surroundings.
    pickled_call: bytes


@dataclasses.dataclass(frozen=True)
class Outcome:
    diagnostics: tuple[Diagnostic, ...]
    resources: tuple[Resources, ...] = ()
    # What the user's code has printed.
    stdout: str = ""
    stderr: str = ""

    @classmethod
    def not_checked(
        cls,
        reason: str,
        where: Position | None = None,
        help: str | None = None,
        notes: tuple[Note, ...] = (),
    ) -> "Outcome":
        position = where or Position()
        return cls((Diagnostic(NOT_CHECKED.name, "error", reason, *position, help, notes),))

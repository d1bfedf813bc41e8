"""A checker's work: it takes a job, and then answers each configuration with an outcome.

A `ToolchainError` as an answer ends the sweep, since no configuration is at fault.
"""

import contextlib
import linecache
import os
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from mosaic_opt.api.offline import examine
from mosaic_opt.api.simulated_gpu import SimulatedGpu
from mosaic_opt.api.sweep.messages import Job, Outcome, Surroundings
from mosaic_opt.jax_internals import pickling
from mosaic_opt.jax_internals.offline import outside_of_tracing
from mosaic_opt.jax_internals.session import Session
from mosaic_opt.results.errors import ToolchainError
from mosaic_passes.core.diagnostics import describe_exception, has_errors


def serve(connection: Connection) -> None:
    pickled_job = connection.recv_bytes()
    with contextlib.ExitStack() as stack:
        try:
            job: Job = pickle.loads(pickled_job)
            stack.enter_context(_recreated(job.surroundings))
            build, shapes = pickling.loads(job.pickled_call)
            job.surroundings.jax.set_options()  # Those of the modules that this has imported.
        except Exception as error:
            reason = f"a sweep's process cannot load `build`: {describe_exception(error)}"
            connection.send(ToolchainError(reason))
            return
        connection.send(None)
        while True:
            with job.surroundings.jax.contexts():
                connection.send(_answer(build, connection.recv_bytes(), shapes, job.session))


@contextlib.contextmanager
def _recreated(surroundings: Surroundings) -> Iterator[None]:
    if (python := sysconfig.get_python_version()) != surroundings.python:
        raise RuntimeError(f"it has Python {python}, but the caller has {surroundings.python}")
    with contextlib.suppress(OSError):  # Another machine may lack it.
        os.chdir(surroundings.folder)
    sys.path += [entry for entry in surroundings.import_path if entry not in sys.path]
    linecache.cache.update(surroundings.sources)
    surroundings.jax.set_options()
    arch = surroundings.simulated_arch
    with SimulatedGpu(arch) if arch else contextlib.nullcontext():
        yield


def _answer(
    build: Callable[[Any], Any], pickled_config: bytes, shapes: tuple[Any, ...], session: Session
) -> Outcome | ToolchainError:
    def call(*args: Any) -> Any:
        # Within the check, `build` sees the target, and the rules explain what it raises.
        fn = outside_of_tracing(build, config)
        if not callable(fn):
            raise TypeError(f"`build` must return a function, but gave {type(fn).__name__}")
        return fn(*args)

    try:
        config = pickling.loads(pickled_config)
        diagnostics, resources = examine(call, shapes, session, wants_resources=True)
    except ToolchainError as error:
        return error
    except BaseException as error:  # Such as `SystemExit`, which `check` lets through.
        return Outcome.not_checked(f"the check ended with {describe_exception(error)}")
    return Outcome(diagnostics, () if has_errors(diagnostics) else resources)

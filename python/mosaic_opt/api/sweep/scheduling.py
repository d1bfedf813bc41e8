"""Hands a tuning space to an executor, and collects the rows."""

import contextlib
import math
import numbers
import os
import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from typing import Any

import tqdm

from mosaic_opt.api.offline import compiling_session
from mosaic_opt.api.sweep.checkers import Checkers
from mosaic_opt.api.sweep.messages import Job, Outcome, Surroundings
from mosaic_opt.jax_internals.offline import shapes_of
from mosaic_opt.jax_internals.pickling import Pickler
from mosaic_opt.jax_internals.session import DEFAULT_TIME_LIMIT
from mosaic_opt.results.sweep_rows import SweepRow, SweepRows
from mosaic_passes.core.diagnostics import describe_exception, has_errors
from mosaic_passes.driver.rule_settings import RuleLevels
from mosaic_passes.hardware.targets import DEFAULT_ARCH

_DEFAULT_TIMEOUT = 600.0
# The system cannot wait for much longer in one call.
_LONGEST_TIMEOUT = 1e6


def sweep(
    build: Callable[[Any], Callable[..., Any]],
    configs: Iterable[Any],
    *args: Any,
    arch: str = DEFAULT_ARCH,
    legalize: bool = False,
    executor: Executor | None = None,
    rules: RuleLevels | None = None,
    time_limit: float | None = DEFAULT_TIME_LIMIT,
    timeout: float | None = _DEFAULT_TIMEOUT,
) -> SweepRows:
    """Checks `build(config)(*args)` for each of `configs`, and gives a row for each, in order.

    The checks run in other processes, by default one for each core, or else wherever `executor`
    runs its tasks. A configuration that raises, crashes or takes more than `timeout` seconds
    spoils only its own row. The other settings are as in `check`.
    """
    _validate(build, executor, timeout)
    session = compiling_session(arch, legalize, rules, time_limit)
    pickler, shapes = Pickler(), shapes_of(args)
    space = [(config, _pickled_config(pickler, config)) for config in configs]
    job = Job(Surroundings.of_caller(), session, _pickled_call(pickler, build, shapes))
    timeout = timeout and min(float(timeout), _LONGEST_TIMEOUT)
    checkers = Checkers(uuid.uuid4().hex, pickle.dumps(job), timeout)
    with _submitting(checkers, executor) as submit:
        futures = [submit(task) if isinstance(task, bytes) else _done(task) for _, task in space]
        _follow(futures)
    outcomes = (future.result() for future in futures)
    return SweepRows(
        SweepRow(outcome.diagnostics, config, outcome.resources)
        for (config, _), outcome in zip(space, outcomes, strict=True)
    )


def _validate(build: object, executor: object, timeout: object) -> None:
    if not callable(build):
        raise TypeError(f"expected a function as `build`, but got {type(build).__name__}")
    if not isinstance(executor, Executor | None):
        hint = "; pass its get_executor()" if hasattr(executor, "get_executor") else ""
        kind = type(executor).__name__
        raise TypeError(f"expected a concurrent.futures.Executor, but got {kind}{hint}")
    is_number = isinstance(timeout, numbers.Real)
    if timeout is not None and not (is_number and 0 < timeout < math.inf):  # type: ignore[operator]
        raise ValueError(f"timeout is a positive number of seconds or None, not {timeout!r}")


def _pickled_call(pickler: Pickler, build: object, shapes: object) -> bytes:
    try:
        return pickler.dumps((build, shapes))
    except Exception as error:
        raise TypeError(
            "`build` and all that it refers to must be picklable, since it runs in other "
            f"processes: {describe_exception(error)}"
        ) from error


def _pickled_config(pickler: Pickler, config: object) -> bytes | Outcome:
    try:
        return pickler.dumps(config)
    except Exception as error:
        cause = describe_exception(error)
        return Outcome.not_checked(f"the configuration cannot be sent to another process: {cause}")


def _done(outcome: Outcome) -> Future[Outcome]:
    future = Future[Outcome]()
    future.set_result(outcome)
    return future


@contextlib.contextmanager
def _submitting(
    checkers: Checkers, executor: Executor | None
) -> Iterator[Callable[[bytes], Future[Outcome]]]:
    """However the block ends, it leaves no task waiting, and no checker in this process."""
    with contextlib.ExitStack() as stack:
        if executor is None:
            cores = len(os.sched_getaffinity(0))
            executor = stack.enter_context(ThreadPoolExecutor(cores, "mosaic-sweep"))
        stack.callback(checkers.close)

        def submit(pickled_config: bytes) -> Future[Outcome]:
            future = executor.submit(checkers.check, pickled_config)
            stack.callback(future.cancel)
            return future

        yield submit


def _follow(futures: list[Future[Outcome]]) -> None:
    """Shows the progress and what the user's code prints. Raises as soon as a task does."""
    failed = 0
    with tqdm.tqdm(
        total=len(futures), desc="sweep", unit="config", leave=False, disable=None
    ) as bar:
        for future in as_completed(futures):
            outcome = future.result()
            for text, stream in ((outcome.stdout, sys.stdout), (outcome.stderr, sys.stderr)):
                if text and stream:
                    bar.write(text, stream, end="")
            failed += has_errors(outcome.diagnostics)
            bar.set_postfix(errors=failed, refresh=False)
            bar.update()

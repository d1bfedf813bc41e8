"""Gets the truth and the verdict for each kernel."""

import concurrent.futures
import dataclasses
import multiprocessing
import pathlib

import numpy as np
from jax.experimental.mosaic.gpu import core

from mosaic_opt import KernelError
from mosaic_opt.jax_internals.releases.patching import PatchSet
from mosaic_opt.toolchain.workers import NativeResult
from support import generated
from support.differential import truth as toolchain
from support.differential.truth import FAILING, VALID

# These pass on what the toolchain said.
UNNAMED_RULES = frozenset({"lowering-failed", "invalid-op", "pass-failed"})
# These name the stage that failed, but no limit.
CATCH_ALL_RULES = frozenset({"layout-inference", "time-limit"})

# These refuse kernels that the toolchain compiles.
_FAULTING_RULES, _SIGN_RULES = {"tma-address"}, {"async-store-signed"}

_LOWERING = (
    f"{core.__name__}:lower_mgpu_module"
    if hasattr(core, "lower_mgpu_module")
    else "jax.experimental.mosaic.gpu:infer_layout"
)
_SOURCES = pathlib.Path(generated.__file__).parent


@dataclasses.dataclass(frozen=True)
class Outcome:
    config: object
    truth: toolchain.Truth
    # What `check` reported.
    errors: tuple
    # Whether `check` had to hand the IR to JAX's layout inference and lowering.
    lowered: bool = False
    # Whether the kernel compiles, and then goes wrong as `check` has said.
    goes_wrong: bool = False

    @property
    def rules(self):
        return {error.rule for error in self.errors}

    @property
    def false_alarm(self):
        return self.truth.status == VALID and bool(self.errors) and not self.goes_wrong

    @property
    def missed(self):
        return self.truth.status == FAILING and not self.errors

    @property
    def caught(self):
        return self.truth.status == FAILING and bool(self.errors)

    @property
    def named(self):
        return self.caught and not self.rules & UNNAMED_RULES

    @property
    def catch_all(self):
        return self.named and bool(self.rules & CATCH_ALL_RULES)

    @property
    def misplaced(self):
        """Whether an error points anywhere but at a line of the kernel."""
        return not all(
            e.file and e.line and pathlib.Path(e.file).parent == _SOURCES for e in self.errors
        )


def compare(config, truth=None, time_limit=toolchain.TIME_LIMIT):
    truth = truth or toolchain.establish(config.case(), time_limit)
    shortcut, lowered = PatchSet(), []

    @shortcut.wrap(_LOWERING)
    def note_lowering(original, *args, **kwargs):
        lowered.append(True)
        return original(*args, **kwargs)

    @shortcut.wrap("mosaic_opt.toolchain.workers:Worker.compile")
    def assemble_once(original, worker, bytecode):
        """The same module for the same target would only assemble again."""
        if truth.assembled and toolchain.fingerprint(bytecode) == truth.assembled:
            return NativeResult(None, "", "")
        return original(worker, bytecode)

    with shortcut.installed():
        diagnostics = config.case().check().diagnostics
    errors = tuple(d for d in diagnostics if d.severity == "error")
    goes_wrong = truth.status == VALID and bool(errors) and _goes_wrong(config.case(), errors)
    return Outcome(config, truth, errors, bool(lowered), goes_wrong)


def _goes_wrong(case, errors):
    """The simulator has to confirm a fault. These kernels have no reference to show a lost sign."""
    rules = {error.rule for error in errors}
    if not rules <= _FAULTING_RULES:
        return rules <= _SIGN_RULES
    zeros = [np.zeros(argument.shape, argument.dtype) for argument in case.args]
    try:
        case.simulate(*zeros, rules=dict.fromkeys(rules, "off"), checks=False)
    except KernelError as error:
        return any(d.rule in ("undefined-behavior", "invalid-access") for d in error.diagnostics)
    return False


def compare_all(configs, jobs=1, cache=None, time_limit=toolchain.TIME_LIMIT):
    """Yields an outcome for each config, in order."""
    known = [cache and cache.get(config) for config in configs]
    # Forking a process that has started JAX can deadlock.
    pool = concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        each = pool.map if jobs > 1 else map
        outcomes = each(compare, configs, known, [time_limit] * len(configs))
        for outcome, cached in zip(outcomes, known, strict=True):
            if cache and not cached:
                cache.put(outcome.config, outcome.truth)
            yield outcome
    finally:
        pool.shutdown(cancel_futures=True)

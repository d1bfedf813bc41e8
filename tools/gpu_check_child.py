"""The part of gpu_check.py that runs kernels, in a process that may hang or die."""

import hashlib
import importlib.metadata
import itertools
import os
import platform
import runpy
from typing import Any

import jax
import numpy as np

import mosaic_opt
from mosaic_passes.hardware.targets import TARGETS, Feature
from support.composed import children
from support.composed.building import case_of
from support.composed.drawing import kernel_for
from support.composed.judging import difference_between, verdict_on_error
from support.composed.verdicts import REFUSED
from support.kernels import rewritable

Answer = dict[str, Any]

GENERATED = "generated"
# Their kernels name a target, but need nothing that only it has.
FOR_ANY_TARGET = ("fit-mma", "pad-transfers")
# A family without a kernel for the target among so many seeds for each one wanted has none.
SEEDS_TO_TRY = 20
# For layout inference. The GPU gets longer, so that it compiles whatever the simulator did.
SECONDS_TO_INFER = 5


def arch_of_gpu() -> str:
    try:
        device = jax.devices("cuda")[0]
    except RuntimeError as error:
        setting = os.environ.get("JAX_PLATFORMS")
        hint = f"JAX_PLATFORMS is '{setting}'" if setting else 'it needs "jax[cuda13]" and a driver'
        raise LookupError(f"JAX finds no NVIDIA GPU; {hint}") from error
    # The generated kernels copy with TMA.
    suited = {name: target for name, target in TARGETS.items() if target.has(Feature.TMA)}
    for target in suited.values():
        if device.compute_capability == ".".join(map(str, target.capability)):
            return target.name
    raise LookupError(
        f"the {device.device_kind} has compute capability {device.compute_capability}, "
        f"but the targets are {', '.join(suited)}"
    )


def case_named(name: str) -> Any:
    family, _, key = name.rpartition(":")
    if family.endswith(".py"):
        return runpy.run_path(family)[key]()
    families = (*rewritable.FAMILIES, GENERATED)
    if family not in families or not key.removeprefix("-").isdecimal():
        raise LookupError(f"'{name}' is not FAMILY:SEED; the families are {', '.join(families)}")
    if family == GENERATED:
        return case_of(kernel_for(int(key)))
    return rewritable.draw(family, int(key))[0]


def suits(family: str, seed: int, arch: str) -> bool:
    mma = TARGETS[arch].mma_family
    if family == GENERATED:
        return (kernel := kernel_for(seed)).is_portable or kernel.op == mma
    drawn_for = rewritable.draw(family, seed)[0].arch
    return family in FOR_ANY_TARGET or TARGETS[drawn_for].mma_family == mma


def compared(case: Any, actual: Any, expected: Any) -> Answer:
    actual = jax.tree.map(np.asarray, actual)
    digest = hashlib.sha256(b"".join(array.tobytes() for array in jax.tree.leaves(actual)))
    try:
        case.assert_equal(actual, expected)
    except AssertionError:
        pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
        differences = (difference_between(got, wanted) for got, wanted in pairs)
        if note := next(filter(None, differences), ""):
            return {"state": "wrong", "note": note, "digest": digest.hexdigest()}
    return {"state": "right", "note": "equals NumPy", "digest": digest.hexdigest()}


def ignore(diagnostic: mosaic_opt.Diagnostic) -> None:
    pass


class Requests:
    """Each method answers the request of its name."""

    def describe(self) -> Answer:
        arch, device = arch_of_gpu(), jax.devices("cuda")[0]
        versions = [f"{p} {importlib.metadata.version(p)}" for p in ("mosaic-opt", "jax", "jaxlib")]
        runtime = device.client.platform_version.splitlines()[-1]
        return {
            "state": "found",
            "arch": arch,
            "gpu": f"{device.device_kind} ({arch}, {runtime})",
            "versions": ", ".join([*versions, f"Python {platform.python_version()}"]),
        }

    def plan(
        self, arch: str, only: list[str] | None, first_seed: int, per_rewrite: int, generated: int
    ) -> Answer:
        if only:
            for name in only:
                case_named(name)  # A misspelt name is no mismatch.
            return {"state": "planned", "names": only}
        counts = dict.fromkeys(rewritable.FAMILIES, per_rewrite) | {GENERATED: generated}
        names: list[str] = []
        for family, count in counts.items():
            seeds = range(first_seed, first_seed + SEEDS_TO_TRY * count)
            suited = (f"{family}:{seed}" for seed in seeds if suits(family, seed, arch))
            names += itertools.islice(suited, max(0, count))
        return {"state": "planned", "names": names}

    def simulate(self, name: str, arch: str) -> Answer:
        case = case_named(name)
        inputs, expected = case.example(np.random.default_rng(0))
        try:
            actual = mosaic_opt.simulate(
                case.fn,
                *inputs,
                arch=arch,
                legalize=True,
                time_limit=SECONDS_TO_INFER,
                on_diagnostic=ignore,
            )
        except mosaic_opt.KernelError as error:
            verdict = verdict_on_error(error)
            state = "refused" if verdict.outcome == REFUSED else "failed"
            return {"state": state, "note": verdict.reason}
        return compared(case, actual, expected)

    def compile(self, name: str) -> Answer:
        self._case = case_named(name)
        self._inputs, self._expected = self._case.example(np.random.default_rng(0))
        with mosaic_opt.enable(legalize=True, on_diagnostic=ignore):
            self._compiled = jax.jit(self._case.fn).lower(*self._inputs).compile()
        return {"state": "compiled"}

    def launch(self) -> Answer:
        actual = jax.block_until_ready(self._compiled(*self._inputs))
        return compared(self._case, actual, self._expected)

    def answer(self, request: list[Any]) -> Answer:
        try:
            return getattr(self, request[0])(*request[1:])
        except Exception as error:
            text = str(error).strip().partition("\n")[0][:300]
            is_ours = type(error) is LookupError
            return {
                "state": "failed",
                "note": text if is_ours else f"{type(error).__name__}: {text}",
            }


if __name__ == "__main__":
    children.serve(Requests().answer)

"""Runs rewritten kernels on this GPU, and compares them with NumPy and with the simulator.

Exit status: 0 if all agree, 1 for a mismatch, 2 if there is no GPU or nothing ran on it.
"""

import argparse
import collections
import contextlib
import os
import pathlib
import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

TOOLS = pathlib.Path(__file__).resolve().parent
sys.path.append(str(TOOLS.parent / "test"))

from support.composed.children import Child, ChildLost  # noqa: E402

SECONDS_ON_THE_CPU = 300
EQUAL, REFUSED, MISMATCH = "equal", "refused", "mismatch"

# What a child says of one kernel: "state" is "right", "wrong", "refused" or "failed".
Result = dict[str, str]


class CannotRun(Exception):
    pass


def simulated_arch() -> str | None:
    """The target, if this script runs under `mosaic-run`. Otherwise it leaves the GPU alone."""
    if not any(name.startswith("mosaic_tools.") for name in sys.modules):
        return None
    import gpu_check_child

    return gpu_check_child.arch_of_gpu()


def child(arch_to_simulate: str | None = None, **variables: str) -> Child:
    launcher: list[str] = []
    if arch_to_simulate:
        # `mosaic-run` does not pass its GPU on. Like a real one, this neither checks nor gives up.
        launcher = ["-c", "import sys, mosaic_tools.run as run; sys.exit(run.main())"]
        launcher += ["--arch", arch_to_simulate, "--no-checks", "--step-limit", "0"]
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(TOOLS.parent / "test")])
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, *launcher, str(TOOLS / "gpu_check_child.py")]
    return Child(command, os.environ | variables)


def ask(process: Child, *request: Any, time_limit: float = SECONDS_ON_THE_CPU) -> Any:
    try:
        return process.ask(request, time_limit)
    except ChildLost as lost:
        kind, details = lost.args
        return {"state": "failed", "note": f"{kind}: {details.splitlines()[-1]}"}


def examine(name: str, arch: str, gpu: Child, cpu: Child, time_limit: float) -> tuple[str, str]:
    """The outcome for one kernel, and for a mismatch what each side gave."""
    simulated: Result = ask(cpu, "simulate", name, arch)
    if simulated["state"] == "refused":
        return REFUSED, ""
    real: Result = ask(gpu, "compile", name)
    if real["state"] == "compiled":
        real = ask(gpu, "launch", time_limit=time_limit)
    if real["state"] == "failed":
        gpu.stop()  # After a trap, a CUDA context fails every call.
    if real["state"] == simulated["state"] == "right":
        return EQUAL, ""
    if "digest" in real and real["digest"] == simulated.get("digest"):
        return MISMATCH, f"GPU and simulator alike: {real['note']}"
    return MISMATCH, f"GPU: {real['note']}; simulator: {simulated['note']}"


def report(machine: dict[str, str], outcomes: dict[str, tuple[str, str]]) -> str:
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, (outcome, _) in outcomes.items():
        counts[name.rpartition(":")[0]][outcome] += 1
    columns = (EQUAL, REFUSED, MISMATCH)
    lines = [machine["versions"], machine["gpu"], ""]
    lines.append(f"{'kernels':16}" + "".join(f"{column:>10}" for column in columns))
    for family, count in counts.items():
        lines.append(f"{family:16}" + "".join(f"{count[column]:10}" for column in columns))
    mismatches = [f"{name}: {text}" for name, (_, text) in outcomes.items() if text]
    return "\n".join([*lines, "", *(mismatches or ["No mismatch."])])


def check(options: argparse.Namespace, gpu: Child, cpu: Child, is_simulated: bool) -> int:
    machine = ask(gpu, "describe")
    if machine["state"] == "failed":
        raise CannotRun(machine["note"])
    if is_simulated:
        machine["gpu"] += ", simulated by mosaic-run"
    sizes = options.first_seed, options.per_rewrite, options.generated
    plan = ask(cpu, "plan", machine["arch"], options.only, *sizes)
    if plan["state"] == "failed":
        raise CannotRun(plan["note"])
    outcomes = {}
    try:
        for name in tqdm(plan["names"], unit="kernel", disable=None):
            outcomes[name] = examine(name, machine["arch"], gpu, cpu, options.time_limit)
    finally:
        print(report(machine, outcomes))  # After Ctrl-C too.
    seen = {outcome for outcome, _ in outcomes.values()}
    if seen <= {REFUSED}:
        raise CannotRun("no kernel ran on the GPU")
    return int(MISMATCH in seen)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--first-seed", type=int, default=0)
    add("--per-rewrite", type=int, default=10, metavar="N", help="kernels for each rewrite")
    add("--generated", type=int, default=100, metavar="N", help="kernels from the generator")
    add("--time-limit", type=float, default=30, metavar="SECONDS", help="before a launch is a hang")
    add("--only", nargs="+", metavar="NAME", help="FAMILY:SEED from a report, or FILE.py:FUNCTION")
    options = parser.parse_args(argv)
    if not 0 < options.time_limit <= 10**6:
        parser.error("--time-limit takes a positive number of seconds")
    arch = simulated_arch()
    with contextlib.ExitStack() as stack:
        gpu, cpu = child(arch), child(JAX_PLATFORMS="cpu")
        stack.callback(gpu.stop)
        stack.callback(cpu.stop)
        try:
            return check(options, gpu, cpu, is_simulated=arch is not None)
        except CannotRun as reason:
            print(f"gpu_check: error: {reason}", file=sys.stderr)
            return 2


if __name__ == "__main__":
    sys.exit(main())

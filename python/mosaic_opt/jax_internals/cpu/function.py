"""Runs one function on the CPU backend, with its kernels in the simulator."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from mosaic_opt.jax_internals import devices, forks
from mosaic_opt.jax_internals.cpu import dot_algorithms, faults, lowering
from mosaic_opt.jax_internals.offline import lower_kernels
from mosaic_opt.jax_internals.releases import patching
from mosaic_opt.jax_internals.session import Session, thread_session
from mosaic_passes import Diagnostic


def run_on_cpu(
    fn: Callable[..., Any],
    args: Sequence[Any],
    session: Session,
    report: Callable[[Diagnostic], object],
) -> Any:
    forks.require_own_backend()
    devices.start_backends_quietly()
    cpu = jax.devices("cpu")[0]
    args = jax.tree.map(lambda argument: _on_device(argument, cpu), tuple(args))
    with (
        jax.default_device(cpu),
        patching.installed(lowering.PATCHES, dot_algorithms.PATCHES, faults.PATCHES),
    ):
        found = lower_kernels(fn, args, session)
        found.raise_errors()
        for diagnostic in found.diagnostics:
            report(diagnostic)
        compiled = found.lowered.compile()
        with thread_session(session):
            return jax.block_until_ready(compiled(*args))


def _on_device(argument: Any, device: Any) -> Any:
    if isinstance(argument, jax.ShapeDtypeStruct):
        raise TypeError("simulate needs arrays with data, but got a jax.ShapeDtypeStruct")
    if isinstance(argument, jax.core.Tracer):
        raise TypeError("simulate cannot be traced; put jit, vmap or grad inside the function")
    is_elsewhere = isinstance(argument, jax.Array) and argument.devices() != {device}
    return jax.device_put(argument, device) if is_elsewhere else argument

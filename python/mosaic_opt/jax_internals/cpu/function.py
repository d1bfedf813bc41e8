"""Runs a function on the CPU backend, with its kernels in the simulator."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import dispatch

from mosaic_opt.jax_internals import devices
from mosaic_opt.jax_internals.cpu import lowering
from mosaic_opt.jax_internals.offline import lower_kernels
from mosaic_opt.launch.simulated_kernel import Simulation
from mosaic_opt.results.errors import KernelError
from mosaic_passes import Diagnostic, Target
from mosaic_passes.core.diagnostics import has_errors


def run_on_cpu(
    fn: Callable[..., Any],
    args: Sequence[Any],
    target: Target,
    simulation: Simulation,
    report: Callable[[Diagnostic], object],
    **options: Any,
) -> Any:
    """`options` are those of `lower_kernels`."""
    devices.start_backends_quietly()
    cpu = jax.devices("cpu")[0]
    args = jax.tree.map(lambda argument: _on_device(argument, cpu), tuple(args))
    with jax.default_device(cpu):
        with lowering.PATCHES.installed():
            found = lower_kernels(fn, args, target, simulation=simulation, **options)
        if has_errors(found.diagnostics):
            raise KernelError(found.diagnostics) from found.cause
        for diagnostic in found.diagnostics:
            report(diagnostic)
        try:
            return jax.block_until_ready(found.lowered.compile()(*args))
        except Exception:
            if simulation.failure is None:
                raise
        finally:
            simulation.cancelled.set()  # After Ctrl-C, XLA's thread would otherwise carry on.
    dispatch.runtime_tokens.clear()  # They hold the failure too, and would raise it at exit.
    raise simulation.failure


def _on_device(argument: Any, device: Any) -> Any:
    if isinstance(argument, jax.ShapeDtypeStruct):
        raise TypeError("simulate needs arrays with data, but got a jax.ShapeDtypeStruct")
    if isinstance(argument, jax.core.Tracer):
        raise TypeError("simulate cannot be traced; put jit, vmap or grad inside the function")
    is_elsewhere = isinstance(argument, jax.Array) and argument.devices() != {device}
    return jax.device_put(argument, device) if is_elsewhere else argument

"""Lowers Mosaic GPU kernels for the CPU backend: as for the GPU, and then as a simulator call.

Every wrapper is inert in a thread that is not simulating.
"""

import contextvars
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from jax._src import core as jax_core
from jax.experimental.mosaic.gpu import core

from mosaic_opt.jax_internals.cpu import faults, program
from mosaic_opt.jax_internals.hook.findings import collecting
from mosaic_opt.jax_internals.releases import pallas
from mosaic_opt.jax_internals.releases.names import MOSAIC, resolve
from mosaic_opt.jax_internals.releases.patching import PatchSet, bound
from mosaic_opt.jax_internals.releases.ptx import with_true_locations
from mosaic_opt.jax_internals.session import current_session, current_simulation
from mosaic_opt.launch import padding_marks
from mosaic_opt.launch.simulated_kernel import SimulatedKernel
from mosaic_opt.launch.simulation import Simulation
from mosaic_opt.results.errors import KernelError
from mosaic_opt.toolchain import assembler
from mosaic_passes import Diagnostic
from mosaic_passes.rules.at_run_time import NOT_SIMULATED

_CONDITIONALS = "jax._src.lax.control_flow.conditionals"
_CALLBACK = "jax._src.callback:emit_python_callback"

PATCHES = PatchSet(reads=[_CALLBACK])

_Platforms = tuple[tuple[str, ...] | None, ...]
# Set while Pallas lowers a kernel: how many operands come before those that hold its semaphores.
_own_operands = contextvars.ContextVar[int | None]("own_operands", default=None)


@PATCHES.wrap("jax._src.interpreters.mlir:_get_lowering_rules")
def _lowering_rules(original: Callable[..., Any], ctx: Any, primitive: Any, *args: Any) -> Any:
    by_platform, default, inline = original(ctx, primitive, *args)
    if current_simulation() and primitive in _by_primitive() and "cpu" in ctx.platforms:
        default = functools.partial(_by_primitive()[primitive], default)
    return by_platform, default, inline


def _lower_plain_kernel(_: None, ctx: Any, *args: Any, **params: Any) -> Any:
    return program.lower_kernel(core._mosaic_gpu_lowering_rule, ctx, *args, **params)


def _lower_pallas_kernel(
    cpu_rule: Callable[..., Any], gpu_rule: Callable[..., Any], ctx: Any, *args: Any, **params: Any
) -> Any:
    if not (current_simulation() and pallas.is_kernel(params)):
        return cpu_rule(ctx, *args, **params)
    with bound(_own_operands, len(args)):
        return program.lower_kernel(gpu_rule, ctx, *args, **params)


def _lower_conditional(original: Callable[..., Any], ctx: Any, *args: Any, **params: Any) -> Any:
    """`platform_dependent` takes the GPU's branch for a kernel, which needs nothing else of it."""
    platforms = params.get("branches_platforms")
    if platforms:
        chosen = _branch_for("cuda", platforms)
        has_kernel = chosen is not None and _has_kernel(params["branches"][chosen])
        if has_kernel or _branch_for("cpu", platforms) is None:
            params["branches_platforms"] = _as_on_gpu(platforms)
    return original(ctx, *args, **params)


def _lower_platform_index(original: Callable[..., Any], ctx: Any, *, platforms: _Platforms) -> Any:
    has_branch = _branch_for("cpu", platforms) is not None
    return original(ctx, platforms=platforms if has_branch else _as_on_gpu(platforms))


_RULES: dict[str, Callable[..., Any]] = {
    f"{MOSAIC}.core:mosaic_gpu_p": _lower_plain_kernel,
    f"{_CONDITIONALS}:cond_p": _lower_conditional,
    f"{_CONDITIONALS}:platform_index_p": _lower_platform_index,
}
pallas.divert_kernels(PATCHES, _RULES, _lower_pallas_kernel)


@functools.cache
def _by_primitive() -> dict[Any, Callable[..., Any]]:
    return {resolve(name): rule for name, rule in _RULES.items()}


def _branch_for(platform: str, platforms: _Platforms) -> int | None:
    return next((i for i, names in enumerate(platforms) if not names or platform in names), None)


def _as_on_gpu(platforms: _Platforms) -> _Platforms:
    return tuple(names and (("cpu",) if "cuda" in names else ("none",)) for names in platforms)


def _has_kernel(jaxpr: Any) -> bool:
    return any(
        equation.primitive is core.mosaic_gpu_p
        or (equation.primitive in pallas.kernel_primitives() and pallas.is_kernel(equation.params))
        or any(map(_has_kernel, jax_core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


@PATCHES.wrap(f"{MOSAIC}.core:_mosaic_gpu_lowering_rule")
def _call_simulator(original: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    """Replaces the custom call that JAX emits."""
    results = original(ctx, *operands, **params)
    session, found = current_session(), collecting.get()
    if not (session and session.simulation and session.target and found):
        return results
    kernel, target, simulation = found.kernels[-1], session.target, session.simulation
    if not len(results):  # XLA drops such a call, on a GPU too.
        found.ptx, _ = assembler.to_ptx_and_host_code(kernel, target.name)
        return results
    if not simulation.check_only and core._has_communication(params["module"]):
        message = "the kernel communicates with other GPUs, and the simulator models only one"
        raise KernelError([Diagnostic(NOT_SIMULATED.name, "error", message, *kernel.position)])
    aliases = {result: operand for operand, result in params.get("input_output_aliases", ())}
    for i in range(1, len(params["inout_types"]) + 1):
        aliases[len(results) - i] = len(operands) - i
    results[0].owner.erase()
    ptx, host_code, resources = assembler.to_launchable(kernel, target.name)
    found.ptx = padding_marks.unmarked(ptx)
    if "MOSAIC_GPU_DUMP_PTX" in os.environ:  # As JAX does when it compiles for a GPU.
        print(found.ptx, flush=True)
    run: Callable[..., Any] = functools.partial(_skip, simulation, ctx.avals_out)
    if not simulation.check_only:
        built = with_true_locations(ptx), host_code, _semaphores(ctx), resources
        run = SimulatedKernel(kernel, target, ctx.avals_out, aliases, simulation, *built)
    run = faults.with_tickets(run)
    outputs, _, _ = resolve(_CALLBACK)(
        ctx, run, None, list(operands), ctx.avals_in, ctx.avals_out, has_side_effect=False
    )
    # JAX's wrapper would narrow 64-bit results: XLA's thread is outside `with enable_x64()`.
    ctx.module_context.host_callbacks[-1] = lambda *arrays: tuple(run(*arrays))
    return outputs


def _semaphores(ctx: Any) -> dict[int, str]:
    """Names the operands that hold semaphores."""
    own, names = _own_operands.get(), {}
    for index, aval in enumerate(ctx.avals_in):
        if own is not None and index >= own:
            names[index] = "the kernel's semaphores"
        elif "semaphore" in str(aval.dtype):
            names[index] = f"the semaphores of input {index}"
    return names


def _skip(simulation: Simulation, results: Any, *operands: Any) -> list[Any]:
    simulation.skipped_calls += 1
    return [np.zeros(result.shape, result.dtype) for result in results]

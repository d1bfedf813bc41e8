"""Simulates the kernel of a captured file."""

from mosaic_opt import modules
from mosaic_opt.jax_internals.capture import replay
from mosaic_opt.jax_internals.releases.ptx import with_true_locations
from mosaic_opt.launch.simulated_kernel import SimulatedKernel
from mosaic_opt.launch.simulation import Simulation
from mosaic_opt.toolchain import assembler
from mosaic_passes import load, run_pipeline
from mosaic_passes.core.diagnostics import has_errors
from mosaic_passes.hardware.targets import module_target


def simulate_text(text, inputs, result):
    """Legalizes a kernel with one result, whose shape and type are those of `result`."""
    module = load(text)
    diagnostics = run_pipeline(module, "mosaic-legalize")
    assert not has_errors(diagnostics), diagnostics
    target = module_target(module.operation)
    modules.lower(module)
    kernel = replay.serialize(module)
    ptx, host_code = assembler.to_ptx_and_host_code(kernel, target.name)
    ptx = with_true_locations(ptx)
    [out] = SimulatedKernel(kernel, target, [result], {}, Simulation(), ptx, host_code)(*inputs)
    return out

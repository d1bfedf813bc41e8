"""The limits on a launch, and on the registers of its block, that all targets share."""

from mosaic_passes.hardware.targets import WARPGROUP_THREADS

MAX_BLOCK_THREADS = 1024
# Along x, y and z.
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
# CUDA promises 8 blocks. For a larger cluster, JAX opts in to the sizes that are not portable.
MAX_CLUSTER_BLOCKS = 16

SM_REGISTERS = 65536
# A thread gets its registers in steps of 8, and `setmaxnreg` takes these counts.
REGISTER_STEP = 8
REGISTER_COUNTS = range(24, 256 + 1, REGISTER_STEP)


def most_registers_at_launch(warpgroups: int) -> int:
    """For each thread. ptxas gives that many, or a kernel's largest increase if that is less."""
    return _whole_steps(SM_REGISTERS // WARPGROUP_THREADS // warpgroups)


def pipeline_compute_registers(memory_registers: int, compute_warpgroups: int) -> int:
    """What a warp-specialized pipeline asks for. JAX shares out the SM's, not the block's."""
    left = SM_REGISTERS // WARPGROUP_THREADS - memory_registers
    return _whole_steps(left // compute_warpgroups)


def _whole_steps(registers: int) -> int:
    return min(registers - registers % REGISTER_STEP, REGISTER_COUNTS[-1])

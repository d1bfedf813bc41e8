"""Kernels that every supported release of JAX can express."""

import dataclasses
import pathlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mosaic_passes.core import releases
from support import older_pallas
from support.case import BLACKWELL, HOPPER, Case, array, swizzled
from support.kernels import any_shape, dense, dots, hopper_ports, sparse
from support.kernels.transfers import REPLICATED, Swap

INPUTS = pathlib.Path(__file__).parents[2] / "tools" / "Inputs"
VALID = ("tcgen05", "tcgen05_lane", "inline_mgpu_descriptor", "without_pallas")
REWRITTEN = {
    "sparse M": partial(sparse.single, n=64),
    "sparse M, collective": sparse.collective,
    "swizzle": partial(dense.matmul, swizzles=(16, 16)),
    "padded transfer": Swap((30,), layout=REPLICATED, tiling=(30,)).case,
    "exact transfer": Swap((15,), "float16", REPLICATED, (15,)).case,
    "transfer to a tensor core's barrier": Swap((40,), orders_tensor_core=True).case,
    "transfer to tiles": Swap((96,), layout=REPLICATED, tiling=(32,)).case,
    "Lane, no transforms": partial(dense.matmul, lane=True),
    "Lane, small transfer": Swap((30,), lane=True).case,
    "wgmma on sm_120": lambda: dataclasses.replace(hopper_ports.rescales(), arch="sm_120"),
    "wgmma on Blackwell": lambda: dataclasses.replace(hopper_ports.rescales(), arch=BLACKWELL),
    "Lane, jnp.dot": partial(dots.of_values, lambda a: a @ a.T, (16, 16), lane=True),
    "ragged K": partial(any_shape.k_loop, "wgmma", 40, 24, 40, margin=8),
    # LLVM would copy the barrier between the two MMAs into both arms of their condition.
    "ragged K, tall": partial(
        any_shape.k_loop, "tcgen05", 192, 12, 48, 3, "int8", "stages", transpose_b=True, margin=8
    ),
    "split N": partial(any_shape.k_loop, "wgmma", 64, 264, 64, 1, transpose_b=True),
    "operands from registers": partial(any_shape.k_loop, m=20, n=24, k=21, steps=1, feed="stores"),
}
STORED = {
    "capture-v1.mlir": Swap((30,)).case,
    **{path.name: REWRITTEN["swizzle"] for path in sorted(INPUTS.glob("matmul-*.mlir"))},
}
# The errors that the project began with, each as a rule and a kernel that breaks it.
FIRST_ERRORS = [
    ("sparse-mma-m", partial(sparse.single, n=64)),
    ("mma-shape-mismatch", partial(dense.matmul, acc_shape=(64, 64))),
    *[("mma-shape-mismatch", partial(dense.register_mma, (64, 64)))] * older_pallas.HAS_MMA,
    ("mma-operand-swizzle", partial(dense.matmul, "wgmma", swizzles=(16, 16))),
    ("async-store-size", Swap((30,), layout=REPLICATED, tiling=(30,)).case),
]


def short_wgmma(make_kernel):
    """M=32, under whichever semantics the release has by default."""
    shapes, out_type = [(32, 64), (64, 64)], array((32, 64), "float32")

    def body(a, b, out, a_smem, b_smem, loaded):
        plgpu.copy_gmem_to_smem(a, a_smem, loaded)
        plgpu.copy_gmem_to_smem(b, b_smem, loaded)
        plgpu.barrier_wait(loaded)

        def multiply(acc):
            plgpu.wgmma(acc, a_smem, b_smem)
            return acc[...]

        plgpu.store(out, pl.run_scoped(multiply, plgpu.ACC((32, 64), jnp.float32)), optimized=False)

    scratch = [plgpu.SMEM(s, jnp.float16, transforms=swizzled(128, "float16")) for s in shapes]
    fn = make_kernel(body, out_type, [*scratch, plgpu.Barrier(num_arrivals=2)])
    return Case(fn, tuple(array(s, "float16") for s in shapes), HOPPER, product)


def product(rng):
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in [(32, 64), (64, 64)])
    return [a, b], a.astype(np.float32) @ b.astype(np.float32)


def with_kernel(body, out_type, scratch):
    return plgpu.kernel(body, out_type=out_type, scratch_types=scratch)


def with_core_map(body, out_type, scratch):
    def fn(*inputs):
        refs = [jax.new_ref(x) for x in (*inputs, jnp.zeros(out_type.shape, out_type.dtype))]
        pl.core_map(plgpu.Mesh())(lambda: pl.run_scoped(partial(body, *refs), *scratch))
        return refs[-1][...]

    return fn


def with_pallas_call(body, out_type, scratch):
    whole = pl.BlockSpec(memory_space=plgpu.GMEM)
    options = {"scratch_shapes": scratch, "compiler_params": plgpu.CompilerParams()}
    return pl.pallas_call(body, out_type, in_specs=[whole] * 2, out_specs=whole, **options)


# Later releases send `pallas_call` to Triton.
WAYS_TO_WRITE = [with_kernel, with_core_map, *[with_pallas_call] * (releases.NUMBERS < (0, 11))]

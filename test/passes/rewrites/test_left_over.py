"""A copy that threads were to make, and cannot, is an error with the reason."""

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from mosaic_passes import load, run_pipeline
from support.case import array
from support.kernels.blocks import fetch, launch, smem

NIBBLES = """
!odd = memref<3x3xi4, #gpu.address_space<workgroup>>
func.func @nibbles() {
  %c1 = arith.constant 1 : index
  %threads = arith.constant 128 : index
  %smem = arith.constant 2048 : i32
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c1, %gy = %c1, %gz = %c1)
      threads(%tx, %ty, %tz) in (%sx = %threads, %sy = %c1, %sz = %c1)
      dynamic_shared_memory_size %smem {
    %a = "mosaic_gpu.slice_smem"() <{offset = 0 : i32, alias_id = 1}> : () -> !odd
    %b = "mosaic_gpu.slice_smem"() <{offset = 1024 : i32, alias_id = 2}> : () -> !odd
    memref.copy %a, %b : !odd to !odd
    gpu.terminator
  }
  return
}
"""


def test_a_copy_within_smem():
    [error] = run_pipeline(load(NIBBLES), ["mosaic-legalize"], offer_rewrites=False)
    assert error.severity == "error"
    assert error.message.endswith("the rows of the copy start or end inside a byte")


def test_a_copy_that_only_jax_finds_fault_with():
    def body(x, out, tile, spare):
        rows = plgpu.broadcasted_iota(jnp.int32, (16,), 0, layout=plgpu.Layout.TMA_INDICES)
        fetch(x.at[rows], tile.at[:, :32])
        out[...] = tile[...]

    scratch = smem((16, 64), "float32"), smem((227_300,), "int8")
    report = launch(body, [array((16, 32), "float32")], (16, 64), *scratch).check(legalize=True)
    [error] = report.diagnostics
    assert "cannot make the copy another way: the kernel would need" in str(error)

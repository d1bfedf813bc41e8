import importlib.metadata
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import llvm

import mosaic_opt
from mosaic_opt.toolchain import packages, workers
from mosaic_passes import load
from mosaic_passes.core.capture_record import CaptureRecord
from support.case import HOPPER, Case
from support.kernels import dense, plain, sparse
from support.ptx import kernels_in


def test_a_compiled_kernel_reports_its_resources():
    kernel = sparse.single(m=128).compile()
    assert kernel.name == "body"
    # Four buffers, two barriers and the TMEM address; 132 columns round up to 256.
    assert kernel.resources.smem_bytes == 65536 + 16384 + 32768 + 2048 + 2 * 8 + 4
    assert kernel.resources.tmem_columns == 256
    assert 128 < kernel.resources.registers <= 255


def test_one_process_compiles_one_kernel_again_and_for_several_targets():
    fn = jax.jit(plain.add_one().fn)
    for arch in ("sm_100a", "sm_90a", "sm_103a", "sm_120", "sm_100a"):
        [kernel] = mosaic_opt.compile(fn, np.zeros(128, np.float32), arch=arch)
        assert f".target {arch}" in kernel.ptx


def test_a_function_may_ask_about_its_devices():
    def fn(x):
        [device] = jax.devices()
        assert (device.core_count, device.compute_capability) == (132, "9.0")
        mesh = jax.sharding.Mesh([device], ("devices",))
        options = {"in_specs": jax.P(), "out_specs": jax.P(), "check_vma": False}
        return jax.shard_map(plain.add_one().fn, mesh=mesh, **options)(x)

    assert mosaic_opt.check(fn, plain.VECTOR, arch=HOPPER).diagnostics == ()
    assert jax.devices()[0].platform == "cpu"


def test_a_kernel_that_was_built_beforehand_is_compiled_and_captured(opt):
    case = Case(plain.build_without_pallas(), (plain.VECTOR,), HOPPER)
    assert "cp.async.bulk" in case.compile().ptx
    assert "cp.async.bulk" in opt(case.capture(), "--emit=ptx").out


def test_an_abort_in_native_code_becomes_a_diagnostic():
    @plgpu.inline_mgpu()
    def needs_blackwell(context):
        # No rule looks inside a call of an LLVM intrinsic.
        llvm.call_intrinsic(None, "llvm.nvvm.tcgen05.fence.before.thread.sync", [], [], [])

    def body(x, out):
        needs_blackwell()

    case = Case(plgpu.kernel(body, out_type=plain.VECTOR), (plain.VECTOR,), HOPPER)
    [error] = case.check().diagnostics
    assert error.rule == "feature-not-on-target"
    assert "uses tcgen05.fence.before.thread.sync, which sm_90a does not have" in error.message
    assert mosaic_opt.check(plain.add_one().fn, plain.VECTOR, arch=HOPPER).ok


def test_without_the_extra_verifying_works_and_ptx_names_the_command(monkeypatch, opt):
    # The same look-up, for distributions that are not installed.
    monkeypatch.setattr(packages, "_EXTRAS", {"cuda13": ("no-such-plugin", "no-such-nvcc")})
    monkeypatch.setattr(workers, "_workers", {})
    case = sparse.single()
    assert [d.rule for d in case.check().diagnostics] == ["sparse-mma-m"]
    report = case.check(legalize=True)
    assert report.ok
    assert [d.rule for d in report.diagnostics] == ["sparse-mma-m", "not-assembled"]
    assert "tcgen05.mma.sp" in opt(case.capture(), "--mosaic-legalize", "--emit=lowered").out

    with pytest.raises(mosaic_opt.ToolchainError, match=r'pip install "\.\[cuda13\]"'):
        case.compile(legalize=True)
    run = opt(case.capture(), "--mosaic-legalize", "--emit=ptx")
    assert run.status == 2
    assert 'pip install ".[cuda13]"' in run.err


def test_a_function_without_kernels_gets_a_warning():
    report = mosaic_opt.check(jnp.sin, plain.VECTOR)
    assert report.ok
    assert [d.rule for d in report.diagnostics] == ["no-kernel"]
    assert mosaic_opt.compile(jnp.sin, plain.VECTOR) == []


def test_a_wrong_call_is_not_blamed_on_the_kernel():
    with pytest.raises(ValueError, match="unknown architecture 'sm_75'; choose one of sm_80"):
        mosaic_opt.check(jnp.sin, plain.VECTOR, arch="sm_75")
    with pytest.raises(TypeError, match="expected an array"):
        mosaic_opt.check(jnp.sin, "text")


def test_capture_raises_for_a_kernel_without_ir():
    with pytest.raises(mosaic_opt.KernelError, match="mma-shape-mismatch") as raised:
        dense.matmul(acc_shape=(64, 64)).capture()
    assert pickle.loads(pickle.dumps(raised.value)).diagnostics == raised.value.diagnostics


def record_of(case):
    return CaptureRecord.read(load(case.capture()).operation)


def test_a_capture_records_what_the_ir_does_not_hold():
    record = record_of(plain.in_place_with_semaphore())
    assert record.jax_version == importlib.metadata.version("jax")
    assert (record.num_inputs, record.zeroed_inputs) == (2, (1,))
    assert (record.aliased_inputs, record.aliased_outputs) == ((0, 1), (0, 1))
    assert record.auto_barriers
    assert not record_of(dense.matmul(auto_barriers=False)).auto_barriers
    assert record_of(dense.inline_copy()).descriptor_bytes == 128
    assert record_of(plain.remote_store()).num_peers == 2
    assert record_of(plain.profiled()).profiler_entries > 0
    assert record_of(plain.profiled()).zeroed_inputs == ()


@pytest.mark.parametrize("build", [plain.remote_store, plain.profiled])
def test_a_kernel_with_peers_or_a_profiler_is_replayed_from_its_record(build, opt):
    case = build()
    assert kernels_in(opt(case.capture(), "--emit=ptx").out) == kernels_in(case.compile().ptx) != []


def test_another_cuda_installation_is_not_used(monkeypatch, tmp_path):
    decoy = tmp_path / "bin" / "ptxas"
    decoy.parent.mkdir()
    decoy.write_text(f"#!/bin/sh\ntouch {tmp_path}/used\nexit 1\n")
    decoy.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(decoy.parent), prepend=":")
    workers.worker_for("sm_100a").stop()
    assert plain.add_one().compile().cubin
    assert not (tmp_path / "used").exists()

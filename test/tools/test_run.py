"""`mosaic-run`, and the `SimulatedGpu` behind it."""

import concurrent.futures
import os
import signal
import subprocess

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.lib import cuda_versions
from jax.experimental.mosaic.gpu import profiler
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from mosaic_tools.run import main
from support import programs
from support.kernels import dense, plain
from support.programs import X


def run_script(folder, text, *flags, arguments=(), **environment):
    programs.write(folder, {"script.py": text})
    return programs.run(folder, "mosaic-run", *flags, "script.py", *arguments, **environment)


def rules_of(error):
    return [diagnostic.rule for diagnostic in error.diagnostics]


def test_devices_answer_as_the_target_and_still_work():
    with mosaic_opt.SimulatedGpu("sm_90a"):
        devices = [
            *jax.devices()[:1],
            jax.devices("gpu")[0],
            jax.local_devices(backend="cuda")[0],
            jax.extend.backend.get_default_device(),
            *jnp.ones(2).devices(),
        ]
        for device in devices:
            assert (device.platform, device.compute_capability) == ("gpu", "9.0")
            assert (device.device_kind, device.core_count) == ("NVIDIA H100 80GB HBM3", 132)
        assert jax.default_backend() == jax.extend.backend.get_backend().platform == "gpu"
        doubled, milliseconds = profiler.measure(programs.double)(X)
        assert doubled[1] == 2
        assert np.isnan(milliseconds)
        mesh = jax.make_mesh((1,), ("x",), devices=devices[:1])
        spec = jax.P("x")
        sharded = jax.device_put(X, jax.NamedSharding(mesh, spec))
        mapped = jax.shard_map(
            programs.double, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        np.testing.assert_array_equal(jax.jit(mapped)(sharded), 2 * X)
        with jax.default_device(devices[1]):
            np.testing.assert_array_equal(programs.double(jax.device_put(X, devices[2])), 2 * X)
    assert (jax.default_backend(), jax.devices()[0].device_kind) == ("cpu", "cpu")
    assert not hasattr(jax.devices()[0], "core_count")
    with pytest.raises(RuntimeError, match="Unknown backend"):
        jax.devices("gpu")


def test_the_driver_answers_for_the_target():
    def ask(x):
        answers.append(cuda_versions.cuda_supports_multicast(jax.devices()[0].local_hardware_id))
        answers.append(cuda_versions.cuda_compute_capability(0))
        return x

    answers, original = [], cuda_versions.cuda_supports_multicast
    with mosaic_opt.SimulatedGpu("sm_90a"):
        ask(X)
        with pytest.raises(RuntimeError, match="no simulated GPU with the ordinal 99"):
            cuda_versions.cuda_supports_multicast(99)
    mosaic_opt.capture(ask, X, arch="sm_103a")
    assert answers == [False, 90, False, 103]
    assert cuda_versions.cuda_supports_multicast is original


def test_kernels_run_under_transformations_and_in_threads():
    double = jax.custom_vjp(lambda x: programs.double(x))
    double.defvjp(lambda x: (double(x), None), lambda _, grad: (programs.double(grad),))

    def loss(x):
        return jax.lax.scan(lambda x, _: (double(x), None), x, length=3)[0].sum()

    with mosaic_opt.SimulatedGpu(), concurrent.futures.ThreadPoolExecutor() as pool:
        gradient = pool.submit(jax.jit(jax.grad(loss)), X)
        np.testing.assert_array_equal(plain.build_without_pallas()(X), X + 1)
        np.testing.assert_array_equal(gradient.result(), np.full(128, 8))
        with jax.enable_x64():
            assert programs.double(X.astype(np.int64) << 40)[1] == 2 << 40


def test_the_call_that_runs_a_faulty_kernel_raises_and_no_other():
    faults = []
    with mosaic_opt.SimulatedGpu(on_fault=faults.append):
        for _ in range(3):
            np.testing.assert_array_equal(programs.hang_if_negative(X), X)
            with pytest.raises(mosaic_opt.KernelError, match="deadlock"):
                programs.hang_if_negative(X - 1)
        with pytest.raises(mosaic_opt.KernelError, match="deadlock"):
            mosaic_opt.simulate(programs.hang_if_negative, X - 1)  # Its faults are its own.
        jax.effects_barrier()
    assert len(faults) == 3


def test_a_program_catches_what_it_would_on_a_gpu():
    def unsupported(x, out):
        out[...] = jnp.sort(x[...])

    def misspelt(x, out):
        out[...] = {}["key"]

    with mosaic_opt.SimulatedGpu():
        with pytest.raises(mosaic_opt.KernelError) as fault:
            programs.too_much_smem()
        assert "exceeds available shared memory" in fault.value.args[0]
        with pytest.raises(NotImplementedError) as fault:
            plgpu.kernel(unsupported, out_type=programs.VECTOR)(X)
        assert rules_of(fault.value)
        with pytest.raises(KeyError) as fault:
            plgpu.kernel(misspelt, out_type=programs.VECTOR)(X)
        assert type(fault.value) is KeyError


def test_the_rest_of_the_interface_works_inside():
    case, remarks = dense.matmul("wgmma", m=32), []
    inputs, expected = case.example(np.random.default_rng(0))
    with mosaic_opt.SimulatedGpu("sm_90a", on_diagnostic=remarks.append):
        assert dense.matmul().check().ok
        with pytest.raises(mosaic_opt.KernelError, match="JAX raised"):
            case.fn(*inputs)
        with mosaic_opt.enable(legalize=True):
            case.assert_equal(np.asarray(case.fn(*inputs)), expected)
            case.fn(*inputs)
        np.testing.assert_array_equal(programs.double(X), 2 * X)
        with pytest.raises(RuntimeError, match="already"), mosaic_opt.SimulatedGpu():
            pass
    assert len(remarks) == len(set(remarks)) > 0


def test_dump_saves_what_capture_gives_and_overwrites_nothing(tmp_path, opt):
    folder = tmp_path / "kernels"
    programs.write(folder, {"doubling.ptx": "mine"})
    with mosaic_opt.SimulatedGpu(dump=folder):
        for _ in range(2):
            programs.double(X)
        plain.build_without_pallas()(X)
        faulty = dense.matmul(m=32)
        with pytest.raises(mosaic_opt.KernelError) as fault:
            faulty.fn(*faulty.example(np.random.default_rng(0))[0])
    saved = {path.name: path.read_text() for path in folder.iterdir()}
    assert saved.pop("doubling.ptx") == "mine"
    assert len(saved) == 5
    assert ".entry" in saved["doubling-2.ptx"]
    for name in saved.keys() - {"body.mlir"}:
        assert name.endswith(".ptx") or opt(saved[name], "--emit=lowered").status == 0
    assert f"[{rules_of(fault.value)[0]}]" in opt(saved["body.mlir"], "--mosaic-verify").err


def test_a_script_runs_as_under_python(tmp_path):
    script = """
        import os, sys
        assert "jax" not in sys.modules
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax, jax.numpy as jnp
        from jax.experimental.pallas import mosaic_gpu as plgpu
        from support import programs
        import __main__

        ACC = plgpu.TMEM((32, 64), jnp.float32)
        print(sys.argv, __name__, sys.path[0] == os.path.dirname(__file__), __main__.ACC is ACC)
        print(jnp.ones(1).dtype, jax.devices(), programs.double(programs.X)[3])
        sys.exit(7)
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    arguments = ["--arch", "--", "-m", "-h"]
    run = run_script(
        tmp_path, script, "--legalize", arguments=arguments, JAX_PLATFORMS="cuda", **cache
    )
    assert (run.returncode, run.stderr) == (7, "")
    assert run.stdout.splitlines() == [
        f"{['script.py', *arguments]} __main__ True True",
        "float64 [CudaDevice(id=0)] 6.0",
    ]
    assert not list(tmp_path.glob("cache/*"))


def test_a_modules_own_exception_keeps_its_traceback(tmp_path):
    programs.write(tmp_path, {"package/tool.py": "import sys\nraise KeyError(sys.argv[1:])"})
    run = programs.run(tmp_path, "mosaic-run", "-m", "package.tool", "--legalize")
    assert run.returncode == 1
    assert run.stderr.count("File ") == run.stderr.count('tool.py", line 2') == 1
    assert run.stderr.endswith("KeyError: ['--legalize']\n")
    run = programs.run(tmp_path, "mosaic-run", "-m", "package.absent")
    assert (run.returncode, run.stderr) == (
        2,
        "mosaic-run: error: No module named package.absent\n",
    )


def test_faults_that_the_script_never_sees_give_status_1(tmp_path):
    script = """
        import mosaic_opt, threading
        from support import programs

        for _ in range(2):
            threading.Thread(target=programs.hang_if_negative, args=[programs.X - 1]).start()
    """
    run = run_script(tmp_path, script)
    assert (run.returncode, run.stderr.count("error:")) == (1, 1)
    assert "[deadlock]" in run.stderr
    assert "Traceback" not in run.stderr


def test_check_only_goes_on_after_a_faulty_kernel(tmp_path):
    script = """
        import jax.numpy as jnp
        from jax.experimental.pallas import mosaic_gpu as plgpu
        from support import programs

        programs.too_much_smem()
        print(programs.endless(programs.X).sum(), programs.double(programs.X).sum())
        plgpu.TMEM((32, 64), jnp.float32)
    """
    run = run_script(tmp_path, script, "--check-only")
    assert (run.returncode, run.stdout) == (1, "0.0 0.0\n")
    assert (run.stderr.count("zeros"), run.stderr.count("error:")) == (1, 2)
    assert "script.py:8:" in run.stderr
    assert "Traceback" not in run.stderr


def test_ctrl_c_stops_a_simulation_and_its_worker(tmp_path):
    script = """
        import gc, signal
        from mosaic_opt.toolchain.workers import worker_for
        from support import programs

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        gc.disable()  # JAX's hook in the collector would swallow an interrupt that comes then.
        programs.double(programs.X)
        print(worker_for("sm_100a")._process.pid, flush=True)
        programs.endless(programs.X)
    """
    programs.write(tmp_path, {"script.py": script})
    with subprocess.Popen(
        [programs.command("mosaic-run"), "--step-limit=0", tmp_path / "script.py"],
        env=programs.ENVIRONMENT | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            worker = int(process.stdout.readline())
            assert "started" in process.stdout.readline()
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, errors) == (130, "")
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a module"),
        (["absent.py"], "cannot read absent.py"),
        (["--arch=sm_1", __file__], "unknown architecture 'sm_1'"),
        (["--step-limit=-1", __file__], "expected a count"),
        (["--disable-rule=dedlock", __file__], "deadlock"),
        (["--dump", __file__, __file__], "it is not a folder"),
        (["--profile", "--check-only", __file__], "needs the kernels to run"),
    ],
)
def test_a_wrong_call(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_a_program_can_ask_for_the_ptx_and_synchronize_as_on_a_gpu(monkeypatch, capfd):
    with mosaic_opt.SimulatedGpu("sm_90a"):
        programs.double(X)
        assert capfd.readouterr().out == ""
        monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
        programs.double(X)
        profiler.mosaic_gpu_lib._mosaic_gpu_ext._sync_all_devices()
    assert capfd.readouterr().out.count(".target sm_90a") == 1

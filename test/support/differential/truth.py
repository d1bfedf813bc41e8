"""Whether JAX and ptxas compile a kernel.

None of mosaic-opt's hooks is installed here, so no rule can have a say. Only its stand-in device
and its worker process take part.
"""

import contextlib
import dataclasses
import hashlib
import io
import re
import signal

import jax
from jax._src.interpreters import mlir
from jax.experimental.mosaic.gpu import core
from jaxlib.mlir import ir

from mosaic_opt.jax_internals import devices
from mosaic_opt.jax_internals.releases.patching import PatchSet, installed
from mosaic_opt.jax_internals.session import Mode, Session, thread_session
from mosaic_opt.toolchain.workers import worker_for
from mosaic_passes.hardware.targets import target_named

VALID, FAILING, UNDECIDED = "valid", "failing", "undecided"
# In seconds of CPU time, so that a busy machine decides as many kernels as an idle one.
TIME_LIMIT = 20.0

# From 0.11 on, JAX numbers the kernels of a process.
_KERNEL_NUMBER = "mosaic_gpu.dump_basename"
_NATIVE_CAUSE = re.compile(r"LLVM ERROR.*|(?:error|fatal) *: .*")


@dataclasses.dataclass(frozen=True)
class Truth:
    status: str
    # The toolchain's own words.
    message: str = ""
    # The `fingerprint` of the module that ptxas accepted.
    assembled: str | None = None


class _OutOfTime(BaseException):
    """No `Exception`, which JAX would catch."""


def establish(case, time_limit=TIME_LIMIT):
    worker = worker_for(case.arch)
    worker.start()
    expired = []
    try:
        with _cpu_limit(time_limit, expired):
            modules = _lower(case)
    except (Exception, _OutOfTime) as error:
        # MLIR's bindings wrap what a callback raises, so the type does not tell.
        if expired:
            return Truth(UNDECIDED, f"JAX was still lowering after {time_limit:g} s")
        return Truth(FAILING, f"{type(error).__name__}: {error}")
    [bytecode] = modules
    result = worker.compile(bytecode)
    if result.failure:
        causes = dict.fromkeys(_NATIVE_CAUSE.findall(result.stderr))
        return Truth(FAILING, "\n".join([result.failure, *causes]))
    return Truth(VALID, assembled=fingerprint(bytecode))


def fingerprint(bytecode):
    """Equal for two serialized modules that differ only in their source locations."""
    with mlir.make_ir_context() as context:
        core.dialect.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(bytecode).operation
        if _KERNEL_NUMBER in module.attributes:
            del module.attributes[_KERNEL_NUMBER]
        text = module.get_asm(print_generic_op_form=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _lower(case):
    modules, recorder = [], PatchSet()

    @recorder.wrap("jax.experimental.mosaic.gpu.core:_run_serde_pass")
    def record(original, *args, **kwargs):
        serialized, bytecode = original(*args, **kwargs), io.BytesIO()
        serialized.operation.write_bytecode(bytecode, desired_version=0)
        modules.append(bytecode.getvalue())
        return serialized

    devices.start_backends_quietly()
    # The session only tells the stand-in device what to be.
    session = Session(Mode.COMPILE, target_named(case.arch), call=object())
    with installed(*devices.PATCHES, recorder), thread_session(session):
        jax.jit(lambda *args: case.fn(*args)).trace(*case.args).lower(lowering_platforms=("cuda",))
    return modules


@contextlib.contextmanager
def _cpu_limit(seconds, expired):
    def interrupt(*_):
        expired.append(True)
        raise _OutOfTime

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    # It repeats, since Python drops an exception that is raised inside a finalizer.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)

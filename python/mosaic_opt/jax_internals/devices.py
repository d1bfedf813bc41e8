"""Answers for the questions that JAX and kernels ask about the GPU and its tools."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.backend
from jax._src import lib
from jax.experimental.mosaic.gpu import fragmented_array

from mosaic_opt.jax_internals.releases import support
from mosaic_opt.jax_internals.releases.launches import ARCH_MODULE
from mosaic_opt.jax_internals.releases.names import MOSAIC, resolve
from mosaic_opt.jax_internals.releases.patching import PatchSet
from mosaic_opt.jax_internals.session import current_session
from mosaic_opt.toolchain.packages import find_toolchain, ptx_isa_version
from mosaic_passes.hardware.targets import Target, target_with

_ARCH = PatchSet()
_STAND_INS = PatchSet("a kernel that asks about its device, as for core_count, finds the CPU")
_CALLBACKS = PatchSet("a kernel with a profiler cannot be lowered without a GPU")
_ISA = PatchSet("JAX chooses its casts by the ptxas on PATH, which may not be the one in use")
_DRIVER = PatchSet("a program that asks the CUDA driver about its GPU fails")
PATCHES = (_ARCH, _STAND_INS, _CALLBACKS, _ISA, _DRIVER)

# Sets `jax_platforms` for a block.
PLATFORMS = "jax._src.config:jax_platforms"


def description_of(target: Target) -> dict[str, Any]:
    """The attributes by which a device passes for the target."""
    return {
        "platform": "gpu",
        "device_kind": target.device_kind,
        "compute_capability": ".".join(map(str, target.capability)),
        "core_count": target.sm_count,
        "shared_memory_per_block_optin": target.smem_bytes,
    }


class StandIn:
    """Describes itself as the target, and is a real device in every other respect.

    The real one stays as it is, since a mesh keeps what its devices have once said.
    """

    def __init__(self, device: Any, target: Target) -> None:
        vars(self).update(description_of(target), _device=device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def __hash__(self) -> int:
        return hash(self._device)

    def __eq__(self, other: object) -> bool:
        return self._device == getattr(other, "_device", other)


@support.optional("the CUDA plugin may log a harmless traceback")
def start_backends_quietly() -> None:
    """Without a GPU, the CUDA plugin logs a traceback unless the platform is named."""
    xla_bridge = resolve("jax._src.xla_bridge")
    if xla_bridge.backends_are_initialized() or jax.config.jax_platforms:
        return
    if resolve("jax._src.hardware_utils:has_visible_nvidia_gpu")():
        return
    with resolve(PLATFORMS)("cpu"):
        xla_bridge._discover_and_register_pjrt_plugins()


def arch_is_a_guess() -> bool:
    """Without a GPU to ask, JAX silently assumes sm_90."""
    session = current_session()
    if session and session.target:
        return False
    device = jax.extend.backend.get_default_device()
    return not hasattr(device, "compute_capability") and ARCH_MODULE._infer_arch() == (9, 0)


def current_target() -> Target | None:
    """The one that JAX lowers for in this thread, if it knows and the tables do."""
    return None if arch_is_a_guess() else target_with(ARCH_MODULE._infer_arch())


def is_unknown_gpu() -> bool:
    return target_with(ARCH_MODULE._infer_arch()) is None


def _offline_target() -> Target | None:
    session = current_session()
    return session.target if session and session.call else None


@_ARCH.wrap(f"{ARCH_MODULE.__name__}:_infer_arch")
def _infer_arch(original: Callable[[], tuple[int, int]]) -> tuple[int, int]:
    session = current_session()
    return session.target.capability if session and session.target else original()


@_STAND_INS.wrap("jax.extend.backend:get_default_device")
def _default_device(original: Callable[[], Any]) -> Any:
    target = _offline_target()
    return StandIn(original(), target) if target else original()


@_STAND_INS.wrap("jax:devices")
@_STAND_INS.wrap("jax:local_devices")
def _devices(original: Callable[..., list[Any]], *args: Any, **kwargs: Any) -> list[Any]:
    target = _offline_target()
    if not target or "cpu" in (*args, *kwargs.values()):
        return original(*args, **kwargs)
    return [StandIn(device, target) for device in original()]


@_CALLBACKS.wrap("jax._src.interpreters.mlir:ModuleContext.get_backend")
def _backend(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Lowering a Python callback, such as the profiler's, registers it with a backend."""
    return jax.extend.backend.get_backend("cpu") if _offline_target() else original(*args, **kwargs)


def _ptx_isa_version(original: Callable[[], int]) -> int:
    """JAX picks its casts by the ptxas on PATH, which is not the one that will assemble them."""
    session = current_session()
    uses_wheel = session and (session.call or session.simulation)
    return (ptx_isa_version() if uses_wheel else None) or original()


def _answer_for_driver(answer: Callable[[Target], int], original: Any, *device: int) -> int:
    session = current_session()
    if not (session and session.target and (session.call or session.simulation)):
        return original(*device)
    if device and device[0] not in range(jax.local_device_count()):
        raise RuntimeError(f"there is no simulated GPU with the ordinal {device[0]}")
    return answer(session.target)


_DRIVER_ANSWERS: dict[str, Callable[[Target], int]] = {
    # This is multicast to several GPUs, which the simulator lacks, and not that within a cluster.
    "cuda_supports_multicast": lambda _: False,
    "cuda_compute_capability": lambda target: 10 * target.capability[0] + target.capability[1],
    "cuda_device_count": lambda _: jax.local_device_count(),
    "cuda_driver_get_version": lambda _: find_toolchain().cuda_version,
    "cuda_runtime_get_version": lambda _: find_toolchain().cuda_version,
}
# It is None without the CUDA plugin.
if getattr(lib, "cuda_versions", None):
    for _query, _answer in _DRIVER_ANSWERS.items():
        _DRIVER.wrap(f"jax._src.lib:cuda_versions.{_query}")(
            functools.partial(_answer_for_driver, _answer)
        )

# So is this.
if getattr(fragmented_array, "mgpu_lib", True):
    _ISA.wrap(f"{MOSAIC}.fragmented_array:mgpu_lib._mosaic_gpu_ext._get_ptxas_isa_version")(
        _ptx_isa_version
    )

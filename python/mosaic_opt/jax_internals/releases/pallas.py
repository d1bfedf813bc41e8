"""How a Pallas kernel gets to Mosaic GPU.

From 0.11 on, every kernel is an `mpmd_map` with a lowering rule of its own. In 0.10, that and
`core_map` become a `pallas_call`, which users can write directly up to 0.11.1.
"""

import dataclasses
import sys
from collections.abc import Callable, Mapping
from typing import Any

from jax._src import config
from jax._src.pallas import mpmd, pallas_call
from jax._src.pallas.mosaic_gpu import core as pallas_core
from jax._src.pallas.mosaic_gpu import pallas_call_registration as registration
from jax.experimental.mosaic.gpu import core

from mosaic_opt.jax_internals.releases.names import PALLAS, resolve
from mosaic_opt.jax_internals.releases.patching import PatchSet, Wrapper
from mosaic_passes.core import releases

_HAS_PALLAS_CALL = hasattr(registration, "pallas_call_lowering")
_ONLY_PALLAS_CALL = _HAS_PALLAS_CALL and not hasattr(mpmd, "_mpmd_map_mgpu_lowering")

# From 0.11 on, each scoped buffer has an `alias_id`.
NUMBERS_SCOPED_BUFFERS = releases.NUMBERS >= (0, 11)
# 0.12.2 has moved the unions to the part of Pallas that all backends share.
_UNION_MODULE = pallas_core.__name__ if hasattr(pallas_core, "RefUnion") else "jax._src.pallas.core"
UNION = f"{_UNION_MODULE}:RefUnion"
UNION_AVAL = f"{_UNION_MODULE}:AbstractRefUnion"


def is_lane(options: Any) -> bool:
    return options.lowering_semantics == core.LoweringSemantics.Lane


LANE_IS_DEFAULT = is_lane(pallas_core.CompilerParams())


def under_warpgroup_semantics(options: Any) -> Any:
    return dataclasses.replace(options, lowering_semantics=core.LoweringSemantics.Warpgroup)


def kernel_primitives() -> list[Any]:
    return [mpmd.mpmd_map_p, *([pallas_call.pallas_call_p] if _HAS_PALLAS_CALL else [])]


def wrap_lowering_rules(patches: PatchSet) -> Callable[[Wrapper], Wrapper]:
    """Like `PatchSet.wrap`, for the rules that lower kernels."""

    def registered_rule(original: Callable[..., Any], params_type: type, platform: str) -> Any:
        """The registry holds the function itself, and would bypass its wrapper."""
        is_ours = params_type is pallas_core.CompilerParams and platform == "gpu"
        return registration.pallas_call_lowering if is_ours else original(params_type, platform)

    def register(wrapper: Wrapper) -> Wrapper:
        if not _ONLY_PALLAS_CALL:
            patches.wrap(f"{registration.__name__}:mpmd_map_mgpu_lowering_rule")(wrapper)
        if _HAS_PALLAS_CALL:
            patches.wrap(f"{registration.__name__}:pallas_call_lowering")(wrapper)
            patches.wrap("jax._src.pallas.core:get_lowering_rule")(registered_rule)
        return wrapper

    return register


def divert_kernels(patches: PatchSet, rules: dict[str, Wrapper], lower: Callable[..., Any]) -> None:
    """Sends the kernels of a CPU computation to `lower`.

    That gets the CPU's rule, the GPU's rule and their arguments. `rules` is a table of wrappers
    for lowering rules, by the name of the primitive.
    """

    def divert_map(cpu_rule: Callable[..., Any], *args: Any, **params: Any) -> Any:
        return lower(cpu_rule, mpmd._mpmd_map_mgpu_lowering, *args, **params)

    def divert_call(cpu_rule: Callable[..., Any], *args: Any, **params: Any) -> Any:
        return lower(cpu_rule, registration.pallas_call_lowering, *args, **params)

    if _ONLY_PALLAS_CALL:
        # There, `mpmd_map` calls this itself.
        patches.wrap(f"{pallas_call.__name__}:_pallas_call_lowering")(divert_call)
    else:
        rules[f"{mpmd.__name__}:mpmd_map_p"] = divert_map
    if _HAS_PALLAS_CALL:
        rules[f"{pallas_call.__name__}:pallas_call_p"] = divert_call


def replace_scoped_transforms(
    patches: PatchSet, replace: Callable[[Any, tuple[Any, ...]], tuple[Any, ...]]
) -> None:
    """`replace` gets each type of a `run_scoped`, and the transforms that go into its jaxpr."""

    def transforms_of(original: Callable[..., Any], ref: Any) -> tuple[Any, ...]:
        return replace(ref, original(ref))

    def aval_of(original: Callable[..., Any], ref: Any) -> Any:
        """Before 0.12.1, `run_scoped` takes the transforms from the aval."""
        aval = original(ref)
        if sys._getframe(2).f_code.co_qualname.partition(".")[0] != "run_scoped":
            return aval
        transformed = resolve("jax._src.state.types:TransformedRef")
        if isinstance(aval, transformed):
            return transformed(aval.ref, replace(ref, aval.transforms))
        return transformed(aval, replace(ref, ()))

    def plain(original: Callable[..., Any], body: Any, transforms: Any) -> Any:
        """Inside the body they are flattened, which only a real tuple can be."""
        return original(body, tuple(map(tuple, transforms)))

    owners = f"{PALLAS}.core:GPUMemoryRef", UNION
    if releases.NUMBERS < (0, 12, 1):
        for owner in owners:
            patches.wrap(f"{owner}.get_ref_aval")(aval_of)
        patches.wrap("jax._src.pallas.primitives:wrap_with_transforms")(plain)
        return
    for owner in owners:
        patches.wrap(f"{owner}.get_ref_transforms")(transforms_of)


def is_kernel(params: Mapping[str, Any]) -> bool:
    """Whether one of `kernel_primitives` is for Mosaic GPU, and not for an interpreter."""
    if params["interpret"]:
        return False
    if mesh := params["meshes"][0] if "meshes" in params else params["mesh"]:
        return isinstance(mesh, pallas_core.Mesh)
    if (options := params["compiler_params"]) is None:
        return config.jax_pallas_use_mosaic_gpu.value
    return isinstance(options, pallas_core.CompilerParams)


def body_of(params: Mapping[str, Any]) -> Any:
    """The jaxpr in a kernel's parameters; None for a kernel that was built without Pallas."""
    return params["jaxprs"][0] if "jaxprs" in params else params.get("jaxpr")

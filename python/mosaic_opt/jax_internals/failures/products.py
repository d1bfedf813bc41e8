"""Reads an MMA from a jaxpr equation, or from the arguments of a Pallas call."""

from collections.abc import Mapping
from typing import Any

from jax._src.pallas.mosaic_gpu import core as pallas_core
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.state import types as state_types
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir

from mosaic_opt.jax_internals.devices import current_target
from mosaic_passes.core import releases
from mosaic_passes.hardware.product import Matrix, Product, Space

INSTRUCTIONS = {
    primitives.tcgen05_mma_p: "tcgen05_mma",
    primitives.wgmma_p: "wgmma",
    primitives.wgmma_ref_p: "wgmma",
}
if releases.NUMBERS >= (0, 11):
    INSTRUCTIONS[primitives.mma_p] = "mma"
_SPACES: dict[Any, Space] = {pallas_core.SMEM: "smem", pallas_core.TMEM: "tmem"}
# The refs of a tcgen05_mma, in the order of both its operands and their transforms.
_REFS = ("acc", "a", "b", "barrier", "a_scale", "b_scale", "a_sparse_metadata")


def _element(dtype: Any) -> str:
    with ir.Context():
        return str(utils.dtype_to_ir_type(dtype))


def _matrix(aval: Any, transforms: Any = ()) -> Matrix:
    space = _SPACES.get(getattr(aval, "memory_space", None), "registers")
    swaps, swizzle = 0, None
    for transform in transforms:
        if isinstance(transform, state_types.TransposeTransform):
            swaps += transform.permutation[-1] != len(transform.permutation) - 1
        elif isinstance(transform, pallas_core.UnswizzleRef):
            swizzle = transform.swizzle
    if transforms:
        aval = state_types.transform_type(transforms, aval)
    transposed = space == "smem" and swaps % 2 == 1
    return Matrix(tuple(aval.shape), _element(aval.dtype), space, transposed, swizzle)


def _product(instruction: str, matrices: Mapping[str, Matrix], collective: bool) -> Product | None:
    if any(name not in matrices or len(matrices[name].shape) != 2 for name in _REFS[:3]):
        return None
    scales = tuple(matrices[name] for name in ("a_scale", "b_scale") if name in matrices)
    acc, a, b = (matrices[name] for name in _REFS[:3])
    metadata, target = matrices.get("a_sparse_metadata"), current_target() if scales else None
    return Product(instruction, acc, a, b, collective, scales, metadata, target)


def from_equation(equation: Any) -> Product | None:
    if equation.primitive not in INSTRUCTIONS:
        return None
    params, avals = equation.params, (variable.aval for variable in equation.invars)
    operands = {name: next(avals) for name in _REFS[:3]}
    if equation.primitive is primitives.tcgen05_mma_p:
        next(avals)  # Whether to accumulate.
        given = params["arrive"], params["scaled"], params["scaled"], params["sparse"]
        operands |= {name: next(avals) for name, has in zip(_REFS[3:], given, strict=True) if has}
    matrices = {}
    for name, aval in operands.items():
        tree = params.get(f"{name}_transforms_tree")
        transforms = tree.unflatten([next(avals) for _ in range(tree.num_leaves)]) if tree else ()
        if name != "barrier":
            matrices[name] = _matrix(aval, transforms)
    collective = params.get("collective_axis") is not None
    return _product(INSTRUCTIONS[equation.primitive], matrices, collective)


def from_arguments(instruction: str, arguments: Mapping[str, Any]) -> Product | None:
    """Only the shapes and the element types are right."""
    given: dict[str, Any] = {name: arguments.get(name) for name in _REFS if name != "barrier"}
    matrices = {
        name: Matrix(tuple(value.shape), _element(value.dtype), "smem")
        for name, value in given.items()
        if hasattr(value, "shape") and hasattr(value, "dtype")
    }
    return _product(instruction, matrices, arguments.get("collective_axis") is not None)

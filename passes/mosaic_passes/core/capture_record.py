"""What a captured module must record, because its replay cannot read it from the IR."""

import dataclasses
from typing import Any

from jaxlib.mlir import ir

from mosaic_passes.core.diagnostics import Diagnostic, DiagnosticError, position_of

ATTRIBUTE = "mosaic_opt.capture"
FORMAT_VERSION = 1
# On an atomic store, or a TMEM load that reduces: whether its integers are signed. MLIR's types do
# not say.
SIGNED = "mosaic_opt.signed"
# On an MMA with an unsigned operand: for its LHS and its RHS, whether that is one.
UNSIGNED_OPERANDS = "mosaic_opt.unsigned_operands"
# Beside one of those two: the lowering must give the instructions that sign, which JAX's does not.
KEEP_SIGN = "mosaic_opt.keep_sign"
# On an iota: the lowering must give each element its index in any layout, which JAX's does not.
KEEP_INDEX = "mosaic_opt.keep_index"
# On a `vector.contract` of f32, which is otherwise TF32: how many products of bf16 it takes.
BF16_PRODUCTS = "mosaic_opt.bf16_products"
# On the cast of a `vector.contract` to the type of its `dot_general`.
ROUNDS_PRODUCT = "mosaic_opt.rounds_product"
# On the ops that Pallas has lowered a cast to bool to.
CAST_TO_BOOL = "mosaic_opt.cast_to_bool"
# On a `with_transforms` that Pallas would refuse: the swizzle that it states, or 0.
REFUSED_TRANSFORMS = "mosaic_opt.refused_transforms"
# On a copy with an untiled buffer: its swizzle, where the dialect cannot give such a buffer one.
SWIZZLE = "mosaic_opt.swizzle"


@dataclasses.dataclass(frozen=True)
class CaptureRecord:
    """docs/capture-format.md describes each field."""

    jax_version: str
    warpgroup_semantics: bool
    auto_barriers: bool
    num_inputs: int = 0
    aliased_inputs: tuple[int, ...] = ()
    aliased_outputs: tuple[int, ...] = ()
    zeroed_inputs: tuple[int, ...] = ()
    descriptor_bytes: int = 0
    descriptor_offsets: tuple[int, ...] = ()
    descriptor_keys: tuple[str, ...] = ()
    prefetched_descriptors: tuple[int, ...] = ()
    num_peers: int = 0
    num_params: int = 0
    barrier_semaphore: bool = False
    multihost: bool = False
    device_collective: bool = False
    profiler_entries: int = 0

    def write(self, module: ir.Operation) -> None:
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        with module.context:
            entries = {name: _to_attribute(value) for name, value in fields.items()}
            module.attributes[ATTRIBUTE] = ir.DictAttr.get(entries)

    @classmethod
    def read(cls, module: ir.Operation) -> "CaptureRecord | None":
        """The module's record. Raises `DiagnosticError` if it is damaged or too new."""
        if ATTRIBUTE not in module.attributes:
            return None
        entries = module.attributes[ATTRIBUTE]
        try:
            version = _field(entries, "format_version", int)
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"it has format version {version}, and this mosaic-opt reads up to version "
                    f"{FORMAT_VERSION}; upgrade mosaic-opt"
                )
            return cls(**{f.name: _field(entries, f.name, f.type) for f in dataclasses.fields(cls)})
        except ValueError as error:
            message = f"cannot read the module's {ATTRIBUTE} attribute: {error}"
            where = position_of(module.location)
            raise DiagnosticError([Diagnostic("invalid-input", "error", message, *where)]) from None


def _to_attribute(value: int | str | tuple) -> ir.Attribute:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, tuple):
        return ir.ArrayAttr.get([_to_attribute(item) for item in value])
    return ir.StringAttr.get(value)


def _field(entries: ir.Attribute, name: str, expected: Any) -> Any:
    if not isinstance(entries, ir.DictAttr) or name not in entries:
        raise ValueError(f"it lacks {name}")
    return _from_attribute(entries[name], name, expected)


def _from_attribute(attribute: ir.Attribute, name: str, expected: Any) -> Any:
    item_types = getattr(expected, "__args__", ())
    if item_types and isinstance(attribute, ir.ArrayAttr):
        return tuple(_from_attribute(item, name, item_types[0]) for item in attribute)
    value = getattr(attribute, "value", None)
    if type(value) is not expected:
        raise ValueError(f"{name} holds {attribute}, which is of the wrong type")
    return value

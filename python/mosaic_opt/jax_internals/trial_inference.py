"""Runs JAX's layout inference on a copy of a module, for the passes to see what it will choose."""

from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager

from mosaic_opt.jax_internals.releases import launches, support
from mosaic_opt.jax_internals.releases.names import MOSAIC, MissingName, resolve

_INFER = f"{MOSAIC}.layout_inference:infer_layout"


def is_available() -> bool:
    try:
        return bool(resolve(_INFER))
    except MissingName:
        return False


def infer_on_copy(module: ir.Operation) -> ir.Module | None:
    with support.optional("inferred transforms of unions, and inferred layouts, are not checked"):
        infer = resolve(_INFER)
        copy = ir.Module.create(module.location)
        for name in module.attributes:
            copy.operation.attributes[name] = module.attributes[name]
        for op in module.regions[0].blocks[0]:
            op.operation.clone(ip=ir.InsertionPoint(copy.body))
        try:
            PassManager.parse("builtin.module(canonicalize,cse)").run(copy.operation)
            # Inference builds ops of its own, at whatever the insertion point is.
            scratch = ir.Module.create(module.location)
            with ir.InsertionPoint(scratch.body):
                infer(copy, arch=launches.ARCH_MODULE._infer_arch())
        except Exception:  # The lowering will meet it again, and explain it.
            return None
        return copy
    return None

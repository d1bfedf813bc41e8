"""What a program has told JAX, as data that another process can follow."""

import contextlib
import dataclasses
import enum
from collections.abc import Iterator
from typing import Any

import jax
from jax.interpreters import mlir
from jaxlib.mlir import ir

from mosaic_opt.jax_internals.releases import support
from mosaic_opt.jax_internals.releases.names import resolve

# The other process keeps to the CPU, since JAX would take most of a GPU's memory.
_OF_THIS_PROCESS = ("jax_platforms", "jax_platform_name", "jax_default_device")
_PLAIN = bool | int | float | str | enum.Enum | None


@dataclasses.dataclass(frozen=True)
class JaxSettings:
    options: dict[str, Any]
    mesh: Any
    # `as_gpu_kernel` builds in the caller's.
    has_ir_context: bool

    @classmethod
    def of_this_thread(cls) -> "JaxSettings":
        options = {
            name: value
            for name, value in jax.config.values.items()
            if isinstance(value, _PLAIN) and name not in _OF_THIS_PROCESS
        }
        with support.optional("a sweep may see fewer devices than its caller"):
            if resolve("jax._src.xla_bridge:backends_are_initialized")():
                options["jax_num_cpu_devices"] = jax.device_count()
        return cls(options, jax.sharding.get_abstract_mesh(), ir.Context.current is not None)

    def set_options(self) -> None:
        """Those that exist: a module may define more when it is imported."""
        for name, value in jax.config.values.items():
            if (wanted := self.options.get(name, value)) != value:
                jax.config.update(name, wanted)

    @contextlib.contextmanager
    def contexts(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if not self.mesh.empty:
                stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh))
            if self.has_ir_context:
                stack.enter_context(mlir.make_ir_context())
                stack.enter_context(ir.Location.unknown())
            yield

"""Starts a simulated GPU at the moment that a program has imported JAX.

No earlier: JAX reads its environment variables on import, and programs set them just before.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from mosaic_passes.core.releases import UnsupportedRelease

if TYPE_CHECKING:
    from mosaic_opt import Profile, SimulatedGpu

# `mosaic_opt` imports JAX, and is of no use until its own import has ended.
_WATCHED = ("jax", "mosaic_opt")


class GpuOnImport:
    def __init__(
        self, refuse: Callable[[str], NoReturn], profile: bool = False, **settings: Any
    ) -> None:
        """`refuse` gets the reason if the GPU cannot start. `settings` are `SimulatedGpu`'s."""
        self.gpu: SimulatedGpu | None = None
        # Only if one is wanted, and once the GPU has started.
        self.profile: Profile | None = None
        self._refuse, self._settings, self._wants_profile = refuse, settings, profile
        self._stack = contextlib.ExitStack()
        if "jax" in sys.modules:
            self._start()
        else:
            sys.meta_path.insert(0, self)

    def close(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._stack.close()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in _WATCHED:
            return None
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # The program may only be asking whether JAX is there.
        if spec and (loader := spec.loader):

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                sys.meta_path.remove(self)
                with self._refusing_unsupported_jax():
                    loader.exec_module(module)
                self._start()

            loader.exec_module = execute  # type: ignore[method-assign]
        return spec

    @contextlib.contextmanager
    def _refusing_unsupported_jax(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedRelease as error:
            self._refuse(str(error))

    def _start(self) -> None:
        with self._refusing_unsupported_jax():
            from mosaic_opt import Profile, SimulatedGpu, ToolchainError

        self.profile = Profile() if self._wants_profile else None
        try:
            gpu = SimulatedGpu(**self._settings, profile=self.profile)
            self.gpu = self._stack.enter_context(gpu)
        except (ToolchainError, OSError) as error:
            self._refuse(str(error))

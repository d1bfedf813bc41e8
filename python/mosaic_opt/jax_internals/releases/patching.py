"""Patches that are in place while anyone needs them, and not a moment longer."""

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from mosaic_opt.jax_internals.releases import names, support
from mosaic_opt.jax_internals.releases.names import resolve

Wrapper = Callable[..., Any]
_Value = TypeVar("_Value")


class _Patch(NamedTuple):
    name: str
    wrapper: Wrapper
    # Gives the module, the class or the dict to change, and the key in it.
    find: Callable[[], tuple[Any, Any]]
    # For a key that JAX lacks: what stands in for the original.
    stand_in: Wrapper | None = None


class PatchSet:
    """Patches that are installed all together, or not at all.

    A set with a `loss` is optional: where JAX lacks one of its names, or one that its wrappers
    `read`, it drops out with a warning that ends with `loss`. Any other set raises then.
    """

    def __init__(self, loss: str | None = None, reads: Sequence[str] = ()) -> None:
        self.loss, self._reads = loss, reads
        self._patches: list[_Patch] = []
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()
        # False also while an optional set has dropped out.
        self.is_in_place = False

    @property
    def names(self) -> list[str]:
        return [*(patch.name for patch in self._patches), *self._reads]

    def wrap(self, name: str) -> Callable[[Wrapper], Wrapper]:
        """Registers a wrapper for a function of a module or a class.

        The wrapper gets the original function as its first argument.
        """
        return self._register(name, functools.partial(names.owner_and_key, name))

    def wrap_primitive(self, name: str, semantics: str = "WGxWG") -> Callable[[Wrapper], Wrapper]:
        """Like `wrap`, for Pallas's rule for a primitive, under semantics such as "LANExWARP"."""
        return self._register(name, lambda: (names.pallas_rules(semantics), resolve(name)))

    def supply_primitive(self, name: str) -> Callable[[Wrapper], Wrapper]:
        """Like `wrap_primitive`, where Pallas has no rule. The original fails as Pallas does.

        A release that has a rule of its own keeps it.
        """
        return self._register(name, lambda: (names.pallas_rules("WGxWG"), resolve(name)), _no_rule)

    def wrap_op(self, op_class: str) -> Callable[[Wrapper], Wrapper]:
        """Like `wrap`, for the rule that lowers an op of the dialect, such as "WGMMAOp"."""
        name = f"jaxlib.mosaic.python.mosaic_gpu:{op_class}.OPERATION_NAME"
        return self._register(name, lambda: (resolve(names.DIALECT_RULES), resolve(name)))

    def _register(
        self, name: str, find: Callable[[], tuple[Any, Any]], stand_in: Wrapper | None = None
    ) -> Callable[[Wrapper], Wrapper]:
        def register(wrapper: Wrapper) -> Wrapper:
            self._patches.append(_Patch(name, wrapper, find, stand_in))
            return wrapper

        return register

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._install()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self.is_in_place = False
                    self._undo.close()

    def _install(self) -> None:
        guard = support.optional(self.loss) if self.loss else support.naming_what_is_missing()
        with guard, contextlib.ExitStack() as undo:
            for name in self._reads:
                resolve(name)
            for patch in self._patches:
                undo.enter_context(_supplied(patch) if patch.stand_in else _patched(patch))
            self._undo = undo.pop_all()
            self.is_in_place = True


@contextlib.contextmanager
def installed(*sets: PatchSet) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patches in sets:
            stack.enter_context(patches.installed())
        yield


@contextlib.contextmanager
def bound(variable: contextvars.ContextVar[_Value], value: _Value) -> Iterator[None]:
    """How a wrapper tells something to the wrappers that JAX calls inside it."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class SuppliedRule(functools.partial[Any]):
    """In Pallas's table, but none of its own."""


def _no_rule(ctx: Any) -> None:
    raise NotImplementedError(
        f"Unimplemented primitive in Pallas Mosaic GPU lowering: {ctx.prim.name}"
    )


@contextlib.contextmanager
def _supplied(patch: _Patch) -> Iterator[None]:
    table, key = patch.find()
    table.setdefault(key, rule := SuppliedRule(patch.wrapper, patch.stand_in))
    try:
        yield
    finally:
        if table.get(key) is rule:
            del table[key]


@contextlib.contextmanager
def _patched(patch: _Patch) -> Iterator[None]:
    owner, key = patch.find()
    table = owner if isinstance(owner, dict) else vars(owner)
    assign = owner.__setitem__ if isinstance(owner, dict) else functools.partial(setattr, owner)
    if key not in table:
        raise names.MissingName(patch.name)
    original, wrapper = table[key], patch.wrapper
    if not _takes_arguments_of(wrapper, inspect.unwrap(original)):
        raise names.MissingName(f"{patch.name} with its former parameters")

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    assign(key, replacement)
    try:
        yield
    finally:
        # Whoever has replaced it since then has the last word.
        if table.get(key) is replacement:
            assign(key, original)


@functools.cache
def _takes_arguments_of(wrapper: Wrapper, original: Any) -> bool:
    """Otherwise each call would fail, and a valid kernel with it."""
    if not inspect.isfunction(original):
        return True
    parameters = inspect.signature(original).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    keywords = {p.name: p for p in parameters if p.kind == p.KEYWORD_ONLY}
    try:
        inspect.signature(wrapper).bind_partial(original, *positional, **keywords)
    except TypeError:
        return False
    return True

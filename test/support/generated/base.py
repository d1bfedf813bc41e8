"""What the families of generated kernels share."""

import abc
import dataclasses

from support.case import Case, bits

SWIZZLES = (32, 64, 128)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Config(abc.ABC):
    """One kernel. Its repr evaluates to an equal config."""

    arch: str = "sm_100a"
    # What `spoiled` changed. A label, not a verdict: only the toolchain knows what compiles.
    mistake: str | None = dataclasses.field(default=None, compare=False)

    @classmethod
    @abc.abstractmethod
    def sound(cls, rng):
        """A random config that is meant to compile."""

    @abc.abstractmethod
    def mistakes(self, rng):
        """The ways to spoil this config: for each name, the fields to change."""

    @abc.abstractmethod
    def arguments(self):
        """The shapes and types of the kernel's inputs."""

    @abc.abstractmethod
    def kernel(self):
        """Builds the Pallas kernel, which JAX may already refuse."""

    def example(self, rng):
        """See `support.examples`."""
        raise NotImplementedError(f"{type(self).__name__} kernels have no reference")

    def case(self):
        arguments = tuple(self.arguments())
        return Case(lambda *args: self.kernel()(*args), arguments, self.arch, self.example)

    def spoiled(self, rng):
        options = [
            dataclasses.replace(self, mistake=name, **changes)
            for name, changes in self.mistakes(rng).items()
        ]
        return rng.choice([option for option in options if option != self])

    def __repr__(self):
        fields = (f for f in dataclasses.fields(self) if f.compare)
        values = ((f, getattr(self, f.name)) for f in sorted(fields, key=lambda f: f.kw_only))
        shown = ", ".join(f"{f.name}={value!r}" for f, value in values if value != f.default)
        return f"{type(self).__name__}({shown})"


config = dataclasses.dataclass(frozen=True, repr=False)


def elements(size_in_bytes, dtype):
    return 8 * size_in_bytes // bits(dtype)


def size_in_bytes(count, dtype):
    return count * bits(dtype) // 8


def fitting_swizzle(rng, *row_bytes, inferable=True):
    """None, which leaves the choice to JAX, or a swizzle that divides every row."""
    fitting = [s for s in SWIZZLES if all(row % s == 0 for row in row_bytes)]
    return rng.choice(fitting) if not inferable or rng.random() < 0.55 else None

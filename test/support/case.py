import dataclasses
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt

HOPPER, BLACKWELL = "sm_90a", "sm_100a"


@dataclasses.dataclass(frozen=True)
class Case:
    fn: Callable
    args: tuple
    arch: str = BLACKWELL
    # See `support.examples`.
    example: Callable | None = None
    tolerance: float = 0

    def check(self, **options):
        return mosaic_opt.check(self.fn, *self.args, arch=self.arch, **options)

    def compile(self, **options):
        [kernel] = mosaic_opt.compile(self.fn, *self.args, arch=self.arch, **options)
        return kernel

    def simulate(self, *arrays, **options):
        out = mosaic_opt.simulate(self.fn, *arrays, arch=self.arch, **options)
        return jax.tree.map(np.asarray, out)

    def assert_simulates_right(self, seed=0, **options):
        """Returns the diagnostics: the remarks of rewrites, and warnings."""
        (inputs, expected), diagnostics = self.example(np.random.default_rng(seed)), []
        actual = self.simulate(*inputs, on_diagnostic=diagnostics.append, **options)
        self.assert_equal(actual, expected)
        return diagnostics

    def assert_equal(self, actual, expected):
        for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            wanted = np.asarray(wanted)
            if self.tolerance:
                np.testing.assert_allclose(got, wanted, 0, self.tolerance * np.abs(wanted).max())
            elif wanted.dtype == got.dtype:
                np.testing.assert_array_equal(_patterns(got), _patterns(wanted))
            else:
                np.testing.assert_array_equal(_wide(got), _wide(wanted.astype(got.dtype)))

    def capture(self):
        [text] = mosaic_opt.capture(self.fn, *self.args, arch=self.arch)
        return text


def _patterns(values):
    return values.view(f"u{values.itemsize}")


def _wide(values):
    return values.astype(np.float64)


def array(shape, dtype):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def bits(dtype):
    return jax.dtypes.itemsize_bits(jnp.dtype(dtype))


def swizzled(swizzle, dtype):
    """Transforms for an MMA operand: None leaves them to JAX, and 16 tiles without a swizzle."""
    if swizzle is None:
        return ()
    tiling = plgpu.TilingTransform((8, 8 * swizzle // bits(dtype)))
    return (tiling,) if swizzle == 16 else (tiling, plgpu.SwizzleTransform(swizzle))


def compiler_params(lane=False, auto_barriers=True):
    semantics = plgpu.LoweringSemantics.Lane if lane else plgpu.LoweringSemantics.Warpgroup
    return plgpu.CompilerParams(
        lowering_semantics=semantics, unsafe_no_auto_barriers=not auto_barriers
    )


def line_of(builder, text):
    """The file and the line of the one statement in `builder` that contains `text`."""
    lines, first = inspect.getsourcelines(builder)
    [index] = [i for i, line in enumerate(lines) if text in line]
    return inspect.getsourcefile(builder), first + index

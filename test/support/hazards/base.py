"""What a hazard consists of, and the parts that their kernels share."""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.case import BLACKWELL, HOPPER, Case, array, compiler_params, line_of

ROWS, COLUMNS = TILE = (128, 32)
SQUARE = (COLUMNS, COLUMNS)
TWO_WARPGROUPS = {"num_threads": 2, "thread_name": "wg"}
TWO_BLOCKS = {"cluster": (2,), "cluster_names": ("block",)}
HAZARDS = {}


@dataclasses.dataclass(frozen=True)
class Hazard:
    body: Callable
    rule: str
    # Gets the operands, in a type that holds every product.
    reference: Callable
    scratch: tuple
    operands: tuple = (array(TILE, "float32"),)
    out_dtype: str = "float32"
    arch: str = HOPPER
    mesh: dict = dataclasses.field(default_factory=dict)
    # A part of the message or of a note.
    says: str = ""
    # Either side may run first, and get the note.
    is_symmetric: bool = False
    # JAX lowers it only under Lane semantics.
    needs_lane: bool = False

    def case(self, buggy, lane=False):
        def example(rng):
            inputs = [rng.integers(1, 8, x.shape).astype(x.dtype) for x in self.operands]
            return inputs, self.reference(*(x.astype(np.float64) for x in inputs))

        _, expected = example(np.random.default_rng(0))
        kernel = plgpu.kernel(
            partial(self.body, buggy),
            out_type=array(expected.shape, self.out_dtype),
            scratch_types=self.scratch,
            compiler_params=compiler_params(lane or self.needs_lane),
            **self.mesh,
        )
        return Case(kernel, self.operands, self.arch, example)

    def marked(self, mark):
        comment = f"# {mark}"
        return line_of(self.body, comment) if comment in inspect.getsource(self.body) else None


def hazard(rule, reference, *scratch, **options):
    def register(body):
        HAZARDS[body.__name__] = Hazard(body, rule, reference, scratch, **options)
        return body

    return register


def smem(*slots, dtype="float32"):
    return plgpu.SMEM((*slots, *TILE), jnp.dtype(dtype))


def tmem(columns=COLUMNS, dtype="float32", **options):
    return plgpu.TMEM((ROWS, columns), jnp.dtype(dtype), **options)


def same(x):
    return x


def twice(x):
    return np.stack([x, x])


def unknown(value):
    """`value`, which only a run can tell."""
    return value + jax.lax.axis_index("step")


def fetch(source, destination, barrier):
    plgpu.copy_gmem_to_smem(source, destination, barrier)
    plgpu.barrier_wait(barrier)


def meet(barrier):
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


def drain(source, out):
    out[...] = plgpu.async_load_tmem(source)
    plgpu.wait_load_tmem()


def in_rows(ref):
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)


def in_lanes(ref):
    return plgpu.load(ref, layout=plgpu.Layout.TCGEN05, optimized=False)


def on(axis, index):
    return pl.when(jax.lax.axis_index(axis) == index)


ONE_STEP = {"grid": (1,), "grid_names": ("step",)}
BARRIER, FOR_TWO = plgpu.Barrier(), plgpu.Barrier(num_arrivals=2)
MMA_DONE = plgpu.Barrier(orders_tensor_core=True)
BOTH_BLOCKS = plgpu.ClusterBarrier(collective_axes=("block",))
A, B = smem(dtype="float16"), plgpu.SMEM(SQUARE, jnp.float16)
FACTORS = (array(TILE, "float16"), array(SQUARE, "float16"))
WGMMA = {"operands": FACTORS}
TCGEN05 = {"operands": FACTORS, "arch": BLACKWELL}
ACC = plgpu.ACC(TILE, jnp.float32)
INTEGERS = {"operands": (array(TILE, "int32"),), "out_dtype": "int32"}

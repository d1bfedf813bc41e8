"""Random programs that use TMEM in loops and branches.

One program runs both in Pallas and in NumPy. Each warpgroup has two accumulators, side by side, and
an LHS. Statements multiply into them, move their columns and add them to the result.
"""

import functools
import random

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support import examples
from support.case import Case, array, compiler_params

M, N, K, STAGES = 128, 32, 32, 3
_MOST_DEPTH = 2
_NESTS = ("for", "counted", "while", "if", "switch")


def _statements(rng, depth=0):
    kinds = ["mma", "mma", "mma", "from TMEM", "new LHS", "copy", "negate", "emit", "overlap"]
    kinds += _NESTS * (depth < _MOST_DEPTH)
    return [
        (
            kind,
            [rng.randrange(12) for _ in range(3)],
            [_statements(rng, depth + 1) for _ in range(2 * (kind in _NESTS))],
        )
        for kind in rng.choices(kinds, k=rng.randint(1, 3) + (depth == 0))
    ]


def _run(statements, on, step):
    """`step` differs between warpgroups and between the steps of a loop."""
    for kind, (x, y, z), blocks in statements:
        nested = [functools.partial(_run, block, on) for block in blocks]
        # One accumulator or the other, also by the step, and then half of it.
        acc = N * (0, 0, 1, (step + y) % 2)[x % 4]
        half, flag = acc + N // 2 * (z % 2), (True, False, step > 0, step > 0, step != 1)[y % 5]
        if kind in ("mma", "from TMEM"):
            start, size = (half, N // 2) if z > 8 else (acc, N)
            on.multiply(start, size, (step + z) % STAGES, flag, kind == "from TMEM")
            on.finish()
        elif kind == "overlap":
            on.multiply(0, N, x % STAGES, flag, False)
            on.multiply(N, N, y % STAGES, True, False)
            on.finish(between=lambda: on.emit(on.load(0, N)))
        elif kind == "new LHS":
            on.set_lhs(jnp.clip(on.load(acc, K), -1, 1).astype(jnp.float16))
        elif kind == "copy":
            on.store(N * (y % 2), on.load(N // 2 * (x % 3), N))
        elif kind == "negate":
            on.store(half, 1 - on.load(half, N // 2))
        elif kind == "emit":
            on.emit(on.load(acc, N))
        elif kind in ("if", "switch"):
            on.branch((step + x) % (2 + (kind == "switch")), nested, kind, step)
        else:
            on.loop(kind, 2 + x % 2 if kind == "counted" else (step + x) % 3, nested[0])


class _InPallas:
    def __init__(self, own, out, a, b, acc, lhs, done):
        self._out, self._a, self._b, self._acc, self._own = out.at[own], a, b, acc, own
        self._lhs = lhs.at[:, pl.ds(own * K, K)]
        self._done, self._running = [done.at[2 * own + n] for n in range(2)], 0

    def _columns(self, start, size):
        return self._acc.at[:, pl.ds(self._own * 2 * N + start, size)]

    def multiply(self, start, size, stage, flag, from_tmem):
        a, b = self._lhs if from_tmem else self._a.at[stage], self._b.at[stage, :size].T
        done = self._done[self._running]
        plgpu.tcgen05_mma(self._columns(start, size), a, b, done, accumulate=flag)
        self._running += 1

    def finish(self, between=None):
        plgpu.barrier_wait(self._done[0])
        if between:
            between()
            plgpu.barrier_wait(self._done[1])
        self._running = 0

    def load(self, start, size):
        value = plgpu.async_load_tmem(self._columns(start, size))
        plgpu.wait_load_tmem()
        return value

    def store(self, start, value):
        plgpu.async_store_tmem(self._columns(start, value.shape[1]), value)
        plgpu.commit_tmem()

    def set_lhs(self, value):
        plgpu.async_store_tmem(self._lhs, value)
        plgpu.commit_tmem()

    def emit(self, value, first=False):
        self._out[...] = value if first else value - self._out[...]

    def branch(self, number, blocks, kind, step):
        if kind == "if":
            pl.when(number == 0)(lambda: blocks[0](step))
        else:
            lax.switch(number, [*blocks, lambda _: None], step)

    def loop(self, kind, count, body):
        if kind == "while":
            lax.while_loop(lambda i: i * i < count * count, lambda i: (body(i), i + 1)[1], 0)
        else:
            pl.loop(0, count)(body)


class _InNumpy:
    def __init__(self, a, b):
        self._a, self._b, self._acc = a, b, np.zeros((M, 2 * N))

    def multiply(self, start, size, stage, flag, from_tmem):
        product = (self._lhs if from_tmem else self._a[stage]) @ self._b[stage, :size].T
        self.store(start, product + flag * self.load(start, size))

    def finish(self, between=lambda: None):
        between()

    def load(self, start, size):
        return self._acc[:, start : start + size].copy()

    def store(self, start, value):
        self._acc[:, start : start + value.shape[1]] = value

    def set_lhs(self, value):
        self._lhs = np.asarray(value, np.float64)

    def emit(self, value, first=False):
        self.out = value if first else value - self.out

    def branch(self, number, blocks, kind, step):
        if number < (1 if kind == "if" else 2):
            blocks[number](step)

    def loop(self, kind, count, body):
        for step in range(count):
            body(step)


def _whole(statements, on, own):
    for number in range(2):
        on.store(number * N, jnp.full((M, N), number + 1, jnp.float32))
    on.set_lhs(jnp.ones((M, K), jnp.float16))
    on.emit(on.load(0, N), first=True)
    _run(statements, on, own)
    on.emit(on.load(0, N) + 2 * on.load(N, N))


def program(seed, arch):
    rng = random.Random(seed)
    warpgroups, statements = rng.choice([1, 1, 2]), _statements(rng)
    shapes = array((STAGES, M, K), "float16"), array((STAGES, N, K), "float16")

    def body(a_gmem, b_gmem, out, a, b, loaded, *others):
        own = lax.axis_index("wg")

        @pl.when(own == 0)
        def _():
            plgpu.copy_gmem_to_smem(a_gmem, a, loaded)
            plgpu.copy_gmem_to_smem(b_gmem, b, loaded)

        plgpu.barrier_wait(loaded)
        _whole(statements, _InPallas(own, out, a, b, *others), own)

    def example(rng):
        inputs = [examples.small_integers(rng, x.shape, x.dtype, 1) for x in shapes]
        runs = [_InNumpy(*map(examples.wide, inputs)) for _ in range(warpgroups)]
        for own, on in enumerate(runs):
            _whole(statements, on, own)
        return inputs, np.array([on.out for on in runs])

    def kernel(*arrays):
        return plgpu.kernel(
            body,
            out_type=array((warpgroups, M, N), "float32"),
            scratch_types=[
                *(plgpu.SMEM(x.shape, x.dtype) for x in shapes),
                plgpu.Barrier(num_arrivals=2),
                plgpu.TMEM((M, warpgroups * 2 * N), jnp.float32),
                plgpu.TMEM((M, warpgroups * K), jnp.float16, packed=True),
                plgpu.Barrier(num_barriers=2 * warpgroups, orders_tensor_core=True),
            ],
            num_threads=warpgroups,
            thread_name="wg",
            compiler_params=compiler_params(),
        )(*arrays)

    return Case(kernel, shapes, arch, example)

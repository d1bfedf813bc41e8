"""Random programs that pass `wgmma` accumulators through loops, branches and each other.

One program runs both in Pallas and in NumPy. It has a few values, which statements multiply into,
copy, swap and subtract, so that an old value is often needed after a newer one exists.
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

VALUES, STAGES, K = 2, 3, 32
_MOST_DEPTH = 2


def _on_values(rng, depth=0):
    kinds = ["accumulate", "accumulate", "fresh", "subtract", "copy", "swap"]
    kinds += ["for", "while", "if"] * (depth < _MOST_DEPTH)
    statements = []
    for kind in rng.choices(kinds, k=rng.randint(1, 3)) + ["accumulate"] * (depth == 0):
        inner = _on_ref if kind in ("accumulate", "fresh") else _on_values
        has_blocks = kind not in ("subtract", "copy", "swap")
        blocks = [inner(rng, depth + 1) for _ in range(has_blocks + (kind == "if"))]
        statements.append((kind, rng.randrange(VALUES), rng.randrange(VALUES), *blocks))
    rng.shuffle(statements)
    return statements


def _on_ref(rng, depth):
    kinds = ["mma", "mma", "from registers", "columns", "rows", "halve", "wait"]
    kinds += ["for", "if"] * (depth <= _MOST_DEPTH)
    return [
        (kind, rng.randrange(STAGES), _on_ref(rng, depth + 1) if kind in ("for", "if") else None)
        for kind in rng.choices(kinds, k=rng.randint(1, 3))
    ]


def _run(statements, values, step, on):
    """`step` differs between warpgroups and between the steps of a loop."""
    values = list(values)
    for kind, to, source, *blocks in statements:
        nested = [functools.partial(_run, block, on=on) for block in blocks]
        if kind in ("accumulate", "fresh"):
            body = functools.partial(_run_on_ref, blocks[0], values[to], step, on)
            values[to] = on.accumulate(body, values[source] if kind == "accumulate" else None)
        elif kind == "subtract":
            values[to] = values[to] - values[1 - to]
        elif kind == "copy":
            values[to] = values[1 - to]
        elif kind == "swap":
            values.reverse()
        elif kind == "if":
            values = on.branch(step % 2 == source, *nested, values, step)
        else:
            values = on.loop(kind, (step + source) % 3, nested[0], values)
    return values


def _run_on_ref(statements, value, step, on, acc):
    for kind, number, block in statements:
        a, b = on.operands((step + number) % STAGES)
        (m, n), last = acc.shape, number % 2
        if kind == "mma" or (kind == "rows" and m % 128) or (kind == "columns" and n % 32):
            on.multiply(acc, a, b)
        elif kind == "from registers":
            on.multiply(acc, jnp.clip(on.like_lhs(value, a), -1, 1).astype(jnp.float16), b)
        elif kind == "rows":
            rows = slice(last * m // 2, (last + 1) * m // 2)
            on.multiply(on.part(acc, rows, slice(0, n)), on.part(a, rows, slice(None)), b)
        elif kind == "columns":
            columns = slice(last * n // 2, (last + 1) * n // 2)
            on.multiply(on.part(acc, slice(0, m), columns), a, on.part(b, slice(None), columns))
        elif kind == "halve":
            acc[...] = acc[...] / 2
        elif kind == "wait":
            on.wait(last)
        else:
            inner = functools.partial(_run_on_ref, block, value, on=on, acc=acc)
            on.repeat(kind, step, number, inner)


class _InPallas:
    def __init__(self, a, b):
        self._a, self._b, self._shape = a, b, (a.shape[1], b.shape[2])

    multiply, wait = staticmethod(plgpu.wgmma), staticmethod(plgpu.wgmma_wait)

    def operands(self, stage):
        return self._a.at[stage], self._b.at[stage]

    def part(self, ref, *index):
        return ref.at[index]

    def like_lhs(self, value, a):
        return value[:, :K] if value.shape[1] >= K else a[...]

    def accumulate(self, body, first):
        if first is not None:
            return pl.run_state(body)(plgpu.ACC.init(first))
        return pl.run_scoped(lambda acc: (body(acc), acc[...])[1], plgpu.ACC(self._shape))

    def branch(self, condition, then, otherwise, values, step):
        return lax.cond(condition, then, otherwise, values, step)

    def loop(self, kind, count, body, values):
        if kind == "for":
            return lax.fori_loop(0, count, lambda i, carry: body(carry, i), values)
        steps = lambda carry: (carry[0] + 1, body(carry[1], carry[0]))  # noqa: E731
        return lax.while_loop(lambda carry: carry[0] * carry[0] < count, steps, (0, values))[1]

    def repeat(self, kind, step, number, body):
        if kind == "for":
            pl.loop(0, (step + number) % 3)(body)
        else:
            pl.when(step % 2 == number % 2)(lambda: body(step))


class _InNumpy(_InPallas):
    def operands(self, stage):
        return self._a[stage], self._b[stage]

    def multiply(self, acc, a, b):
        acc += np.asarray(a, np.float64) @ b

    def wait(self, groups):
        pass

    def part(self, matrix, *index):
        return matrix[index]

    def accumulate(self, body, first):
        body(acc := np.zeros(self._shape) if first is None else first.copy())
        return acc

    def branch(self, condition, then, otherwise, values, step):
        return (then if condition else otherwise)(values, step)

    def loop(self, kind, count, body, values):
        for step in range(count):
            values = body(values, step)
        return values

    def repeat(self, kind, step, number, body):
        for each in (
            range((step + number) % 3) if kind == "for" else [step][: step % 2 == number % 2]
        ):
            body(each)


def program(seed, arch):
    rng = random.Random(seed)
    m, n = rng.choice([64, 64, 128, 128, 192, 40]), rng.choice([32, 32, 64, 24])
    warpgroups, statements = rng.randint(1, 2), _on_values(rng)
    shapes = array((STAGES, m, K), "float16"), array((STAGES, K, n), "float16")

    def body(a_gmem, b_gmem, out, a, b, loaded):
        own = lax.axis_index("wg")

        @pl.when(own == 0)
        def _():
            plgpu.copy_gmem_to_smem(a_gmem, a, loaded)
            plgpu.copy_gmem_to_smem(b_gmem, b, loaded)

        plgpu.barrier_wait(loaded)
        first = [jnp.full((m, n), number, jnp.float32) for number in range(VALUES)]
        for number, value in enumerate(_run(statements, first, own, _InPallas(a, b))):
            out[own, number] = value

    def example(rng):
        inputs = [examples.small_integers(rng, x.shape, x.dtype, 1) for x in shapes]
        on = _InNumpy(*map(examples.wide, inputs))
        first = [np.full((m, n), float(number)) for number in range(VALUES)]
        return inputs, np.array([_run(statements, first, own, on) for own in range(warpgroups)])

    kernel = plgpu.kernel(
        body,
        out_type=array((warpgroups, VALUES, m, n), "float32"),
        scratch_types=[
            *(plgpu.SMEM(x.shape, x.dtype) for x in shapes),
            plgpu.Barrier(num_arrivals=2),
        ],
        num_threads=warpgroups,
        thread_name="wg",
        compiler_params=compiler_params(),
    )
    return Case(kernel, shapes, arch, example)

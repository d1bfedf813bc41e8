"""Each kind of MMA behind one interface.

`accumulate(run, scratch)` gives the accumulator's value. It calls `run(multiply, carry)`, which has
to call `multiply(step, operands, carry)` for each step along K, and to return the last carry. The
operands are the LHS and the RHS of each product in turn, and are free once `multiply` returns.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from support.composed.arrays import traced
from support.composed.side_operands import side_operands_of
from support.composed.spec import CLUSTER, Kernel, Value, size_of


@dataclasses.dataclass(frozen=True)
class Engine:
    kernel: Kernel
    acc: Value
    k: int
    dtype: str
    # For each product, whether its LHS is in registers or TMEM.
    leaves_smem: tuple[bool, ...]
    # A chained MMA has none of the kernel's side operands and halves.
    is_first: bool = False

    def scratch(self):
        return {}

    @property
    def layout(self):
        """That of the accumulator's value."""
        return plgpu.Layout.WGMMA

    def _load(self, operand, layout):
        if _is_value(operand):
            return operand
        is_from_gmem = self.kernel.feed.kind == "loads" and not self.kernel.as_jnp
        if self.kernel.states_layouts or is_from_gmem:
            return plgpu.load(operand, layout=layout, optimized=False)
        return operand[...]

    def _zeros(self):
        zeros = jnp.zeros(self.acc.shape, self.acc.dtype)
        return plgpu.layout_cast(zeros, self.layout) if self.kernel.states_layouts else zeros

    def _products(self, operands):
        if len(operands) == len(self.leaves_smem):
            rights = operands if self.kernel.squares else [a.transpose((1, 0)) for a in operands]
            return zip(operands, rights, self.leaves_smem, strict=True)
        return zip(operands[::2], operands[1::2], self.leaves_smem, strict=True)


def _is_value(operand):
    return not hasattr(operand, "transforms") and isinstance(
        jax.typeof(operand), jax.core.ShapedArray
    )


class Wgmma(Engine):
    def accumulate(self, run, scratch):
        layout = plgpu.Layout.WGMMA_8BIT if size_of(self.dtype) == 1 else plgpu.Layout.WGMMA

        def scope(acc):
            def multiply(step, operands, carry):
                for a, b, in_registers in self._products(operands):
                    plgpu.wgmma(acc, self._load(a, layout) if in_registers else a, b)
                plgpu.wgmma_wait(0)

            run(multiply, None)
            return acc[...]

        return pl.run_scoped(scope, plgpu.ACC(self.acc.shape, jnp.dtype(self.acc.dtype)))


class Tcgen05(Engine):
    """With side operands, `scratch` has their arrays too, as "side arrays"."""

    @property
    def layout(self):
        rows, columns = self.acc.shape
        if rows == 64 and self.kernel.paired:
            return plgpu.Layout.TCGEN05_M64_COLLECTIVE(columns)
        return plgpu.Layout.WGMMA if rows == 64 else plgpu.Layout.TCGEN05

    def scratch(self):
        (m, n), dtype, paired = self.acc.shape, jnp.dtype(self.dtype), self.kernel.paired
        k = self.k // 2 if self.is_first and self.kernel.form == "sparse" else self.k
        lhs = plgpu.TMEM((m, k), dtype, packed=dtype.itemsize < 4, collective=paired)
        shape = m, 2 * n if self._halves else n
        together = plgpu.ClusterBarrier(collective_axes=(CLUSTER,), orders_tensor_core=True)
        return {
            "acc": plgpu.TMEM(shape, jnp.dtype(self.acc.dtype), packed=False, collective=paired),
            "lhs": [lhs if in_tmem else None for in_tmem in self.leaves_smem],
            "done": plgpu.Barrier(orders_tensor_core=True),
            "sides": [side.scratch() for side in self._sides],
            "together": together if paired else None,
        }

    def accumulate(self, run, scratch):
        is_narrow = size_of(self.dtype) == 1
        layout = plgpu.Layout.TCGEN05_TMEM_NATIVE(4) if is_narrow else self.layout
        parts = min(2, self.kernel.feed.steps) if self._halves else 1

        def meet():
            if self.kernel.paired:
                plgpu.barrier_arrive(scratch["together"])
                plgpu.barrier_wait(scratch["together"])

        def multiply(step, operands, carry):
            acc, options = self._part(scratch["acc"], step), self._options(scratch, step)
            for index, (a, b, in_tmem) in enumerate(self._products(operands)):
                if in_tmem:
                    plgpu.async_store_tmem(scratch["lhs"][index], self._load(a, layout))
                    plgpu.commit_tmem()
                    a = scratch["lhs"][index]
                meet()
                done = scratch["done"] if index == len(self.leaves_smem) - 1 else None
                plgpu.tcgen05_mma(acc, a, b, done, accumulate=index > 0 or step >= parts, **options)
            plgpu.barrier_wait(scratch["done"])

        run(multiply, None)
        first, *rest = (plgpu.async_load_tmem(self._part(scratch["acc"], i)) for i in range(parts))
        plgpu.wait_load_tmem()
        meet()
        return sum(rest, first)

    @property
    def _halves(self):
        return self.is_first and self.kernel.halves

    @property
    def _sides(self):
        return side_operands_of(self.kernel) if self.is_first else []

    def _part(self, acc, step):
        """The first step takes the second half, which is the one with an offset."""
        if not self._halves:
            return acc
        half, n = (step + 1) & 1, self.acc.shape[1]
        return acc.at[:, pl.ds((traced(half) if self._halves == "dynamic" else half) * n, n)]

    def _options(self, scratch, step):
        sides = zip(self._sides, scratch.get("side arrays", ()), scratch["sides"], strict=True)
        options = {side.keyword: side.fetch(array.at[step], *own) for side, array, own in sides}
        return options | {"collective_axis": CLUSTER if self.kernel.paired else None}


class Mma(Engine):
    @property
    def layout(self):
        return plgpu.Layout.MMA_ACC(jnp.dtype(self.dtype))

    def accumulate(self, run, scratch):
        lhs, rhs = (f(jnp.dtype(self.dtype)) for f in (plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS))

        def multiply(step, operands, acc):
            for a, b, _ in self._products(operands):
                acc = self._multiply(acc, self._load(a, lhs), self._load(b, rhs))
            return acc

        return run(multiply, self._zeros())

    def _multiply(self, acc, a, b):
        match self.kernel.as_jnp:
            case "dot":
                return acc + jnp.dot(a, b, preferred_element_type=acc.dtype)
            case "einsum":
                return jnp.einsum("ik,jk->ij", a, b.T, preferred_element_type=acc.dtype) + acc
            case "matmul" if self.dtype in ("float16", "float32"):
                return acc + (a @ b).astype(acc.dtype)
            case "matmul":  # Its result would have the operands' type, and so be rounded.
                return acc + jnp.matmul(a, b, preferred_element_type=acc.dtype)
        return plgpu.mma(acc, a, b)


class Add(Engine):
    def accumulate(self, run, scratch):
        def add(step, operands, total):
            for a in operands:
                total += self._load(a, self.layout).astype(self.acc.dtype)
            return total

        return run(add, self._zeros())


ENGINES = {"wgmma": Wgmma, "tcgen05": Tcgen05, "mma": Mma, "add": Add}


def first_engine(kernel):
    acc = Value((kernel.m, kernel.k if kernel.op == "add" else kernel.n), kernel.acc_dtype)
    leaves_smem = tuple(product.a.leaves_smem for product in kernel.products)
    return ENGINES[kernel.op](kernel, acc, kernel.k, kernel.dtype, leaves_smem, is_first=True)

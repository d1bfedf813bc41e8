"""Unrewritten Pallas kernels like those that JAX tests on GPUs, which confirm the layouts."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from mosaic_passes.core import releases
from support.case import BLACKWELL, array, bits, compiler_params, swizzled
from support.tensor_cores import assert_follows_the_rules, spread

E4M3, E5M2, FP4, E8M0 = "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "float8_e8m0fnu"
PAIRS = np.array(list(itertools.combinations(range(4), 2)))


def integers(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype("f4").astype(jnp.dtype(dtype))


def tiled_scales(scales):
    """As `async_copy_scales_to_tmem` documents it."""
    padded = np.zeros((-(-len(scales) // 128) * 128, scales.shape[1]), scales.dtype)
    padded[: len(scales)] = scales
    tiles = padded.reshape(len(padded) // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4)
    return tiles.reshape(len(tiles), -1, 32, 16)


def folded_scales(scales):
    """The same, for B's with 64 rows of A in each of two blocks."""
    n, k = scales.shape
    tiles = np.zeros((1, k // 4, 64, 16), scales.dtype)
    halves = scales.reshape(2, n // 64, 32, k // 4, 4).transpose(3, 0, 2, 1, 4)
    tiles[..., : n // 16] = halves.reshape(k // 4, 64, -1)
    return tiles


class Product:
    """`m` rows in each block. Each input has a leading axis, from which a block takes its part."""

    def __init__(
        self, dtype, m=128, n=128, k=256, blocks=1, acc="float32", sparse=False, values=integers
    ):
        self.dtype, self.blocks, self.acc_type = dtype, blocks, array((m, n), acc)
        self.a, self.b = values((blocks * m, k >> sparse), dtype, 0), values((n, k), dtype, 1)
        self.dense_a, self.dense_b = self.a.astype("f8"), self.b.astype("f8")
        # By argument of the MMA: the input, and the shape and layout of its copy in TMEM.
        self.extras = {}
        # For each element of the dense A, and of B.
        self.scales = ()
        if sparse:
            self._spread_a(2 if bits(dtype) == 4 else 1)

    def thinned(self):
        """On sm_107a, a sparse A of 4 bits keeps single elements, and not pairs."""
        self._spread_a(1)
        return self

    def _spread_a(self, width):
        rows, self.dense_a = len(self.a), self.a.astype("f8")
        stored = self.dense_a.reshape(rows, -1, 2, width)
        indices = PAIRS[np.random.default_rng(2).integers(6, size=stored.shape[:2])]
        dense = np.zeros((*stored.shape[:2], 4, width))
        np.put_along_axis(dense, indices[..., None], stored, axis=2)
        self.dense_a = dense.reshape(rows, -1)
        like = jnp.float16 if bits(self.dtype) == 16 else jnp.int8
        tiles = plgpu.format_tcgen05_sparse_metadata(indices.astype(jnp.uint2), like)
        shape = (128, indices[0].size)
        self.extras["a_sparse_metadata"] = (
            tiles[:, None],
            shape,
            plgpu.TMEMLayout.SPARSE_METADATA_LAYOUT,
        )

    def scaled(self, dtype, block, reach=2):
        rng, count = np.random.default_rng(3), self.b.shape[1] // block
        a, b = (2.0 ** rng.integers(-reach, reach + 1, (len(x), count)) for x in (self.a, self.b))
        a, b = (x.astype("f4").astype(jnp.dtype(dtype)) for x in (a, b))
        self.scales = a.repeat(block, axis=1), b.repeat(block, axis=1)
        layout = plgpu.TMEMLayout.SCALES_LAYOUT
        tiles = np.stack([tiled_scales(part) for part in np.split(a, self.blocks)])
        self.extras["a_scale"] = tiles, (128, count), layout
        tiles, rows = tiled_scales(b), -(-len(b) // 128) * 128
        if self.acc_type.shape[0] == 64:
            tiles, rows = folded_scales(b), 256
            layout = plgpu.TMEMLayout.SCALES_M64_COLLECTIVE_LAYOUT
        self.extras["b_scale"] = np.stack([tiles] * self.blocks), (rows, count), layout
        return self

    def check(self, *arguments, **options):
        a, b = [x.astype("f8") for x in self.scales] or (1, 1)
        expected = (self.dense_a * a) @ (self.dense_b * b).T
        np.testing.assert_array_equal(self.simulate(*arguments, **options), expected)

    def check_bits(self, rules, **options):
        d = np.asarray(self.simulate(exact_mma=True, **options))
        a = self.dense_a.astype(self.dtype)
        assert_follows_the_rules(d, a, self.b, scales=self.scales, **rules)

    def simulate(
        self, swizzle=64, transposed="", a_via=None, arch=BLACKWELL, lane=False, **options
    ):
        """`transposed` names the operands that are not K-major. `a_via` puts A into TMEM."""
        is_pair = self.blocks == 2
        axis = "x" if is_pair else None
        a, b = (
            np.stack([part.T if name in transposed else part for part in np.split(x, self.blocks)])
            for name, x in (("a", self.a), ("b", self.b))
        )
        inputs = [a, b, *(tiles for tiles, _, _ in self.extras.values())]

        def body(*refs, staged, extras, a_tmem, acc, loaded, done, both):
            *sources, out = refs
            block = jax.lax.axis_index("x") if is_pair else 0
            for source, smem in zip(sources, staged, strict=True):
                plgpu.copy_gmem_to_smem(source.at[block], smem, loaded)
            plgpu.barrier_wait(loaded)
            lhs = staged[0].transpose((1, 0)) if "a" in transposed else staged[0]
            rhs = staged[1] if "b" in transposed else staged[1].transpose((1, 0))
            if a_via == "registers":
                plgpu.async_store_tmem(a_tmem[0], plgpu.load(lhs, layout=plgpu.Layout.TCGEN05))
                plgpu.commit_tmem()
            if is_pair:
                plgpu.barrier_arrive(both[0])
                plgpu.barrier_wait(both[0])
            if a_via == "copy":
                plgpu.async_copy_smem_to_tmem(lhs, a_tmem[0], collective_axis=axis)
            for name, smem in zip(self.extras, staged[2:], strict=True):
                copy = plgpu.async_copy_sparse_metadata_to_tmem
                copy = plgpu.async_copy_scales_to_tmem if "scale" in name else copy
                copy(smem, extras[name], collective_axis=axis)
            lhs = a_tmem[0] if a_via else lhs
            plgpu.tcgen05_mma(acc, lhs, rhs, done, accumulate=False, collective_axis=axis, **extras)
            plgpu.barrier_wait(done)
            rows = pl.ds(block * acc.shape[0], acc.shape[0])
            plgpu.store(out.at[rows], plgpu.async_load_tmem(acc), optimized=False)
            plgpu.wait_load_tmem()

        def tmem(shape, dtype, **options):
            return plgpu.TMEM(shape, dtype, collective=is_pair, **options)

        transforms = swizzled(swizzle, self.dtype)
        scratch = {
            "staged": [
                plgpu.SMEM(x.shape[1:], x.dtype, transforms=transforms if i < 2 else ())
                for i, x in enumerate(inputs)
            ],
            "extras": {
                name: tmem(shape, tiles.dtype, layout=layout)
                for name, (tiles, shape, layout) in self.extras.items()
            },
            "a_tmem": [tmem(a.shape[1:], a.dtype, packed=True)] if a_via else [],
            "acc": tmem(self.acc_type.shape, self.acc_type.dtype, packed=False),
            "loaded": plgpu.Barrier(num_arrivals=len(inputs)),
            "done": plgpu.Barrier(orders_tensor_core=True),
            "both": [plgpu.ClusterBarrier(collective_axes=("x",), orders_tensor_core=True)]
            if is_pair
            else [],
        }
        kernel = plgpu.kernel(
            body,
            out_type=array((len(self.a), len(self.b)), self.acc_type.dtype),
            scratch_types=scratch,
            compiler_params=compiler_params(lane),
            **({"cluster": (2,), "cluster_names": ("x",)} if is_pair else {}),
        )
        return mosaic_opt.simulate(kernel, *inputs, arch=arch, **options)


@pytest.mark.parametrize(("m", "blocks"), [(64, 1), (128, 1), (64, 2), (128, 2)])
def test_every_data_path(m, blocks):
    Product("bfloat16", m, k=64, blocks=blocks).check(transposed="b")


@pytest.mark.parametrize(
    ("dtype", "acc", "swizzle", "transposed"),
    [("float16", "float16", 32, "a"), (E4M3, "float32", 128, "ab"), ("int8", "int32", 128, "")],
)
def test_types_and_orders(dtype, acc, swizzle, transposed):
    Product(dtype, k=128, acc=acc).check(swizzle, transposed)


@pytest.mark.parametrize(
    ("dtype", "blocks", "a_via"), [("float16", 2, "registers"), (E5M2, 1, "copy")]
)
def test_a_in_tensor_memory(dtype, blocks, a_via):
    Product(dtype, n=64, k=128, blocks=blocks).check(a_via=a_via)


@pytest.mark.parametrize(
    ("dtype", "acc", "blocks", "a_via"),
    [
        ("float16", "float32", 1, None),
        ("bfloat16", "float32", 2, "copy"),
        (E4M3, "float32", 1, None),
        ("int8", "int32", 2, None),
    ],
)
def test_sparse(dtype, acc, blocks, a_via):
    Product(dtype, n=64, blocks=blocks, acc=acc, sparse=True).check(a_via=a_via)


@pytest.mark.parametrize(
    ("dtype", "scale", "block", "m", "n", "blocks"),
    [
        (E5M2, E8M0, 32, 128, 256, 1),
        (E4M3, E8M0, 32, 128, 40, 1),
        (E4M3, E8M0, 32, 64, 192, 2),
        (FP4, E8M0, 32, 128, 128, 1),
        (FP4, E4M3, 16, 128, 256, 2),
    ],
)
def test_scaled(dtype, scale, block, m, n, blocks):
    Product(dtype, m, n, blocks=blocks).scaled(scale, block).check()


@pytest.mark.parametrize(("dtype", "scale", "block"), [(E5M2, E8M0, 64), (FP4, E4M3, 32)])
def test_scaled_and_sparse(dtype, scale, block):
    # Under warpgroup semantics, JAX rejects the shape of the metadata for 4-bit types.
    Product(dtype, n=64, k=512, sparse=True).scaled(scale, block).check(lane=dtype == FP4)


@pytest.mark.parametrize(("scale", "block", "n"), [(E8M0, 32, 64), (E4M3, 16, 256)])
def test_steps_of_96_along_k(scale, block, n):
    Product(FP4, n=n, k=512).scaled(scale, block).check(swizzle=128, arch="sm_103a")


def test_exact_with_a_folded_result():
    Product("bfloat16", 64, n=64, k=64, blocks=2, values=spread).check_bits({})


@pytest.mark.parametrize(
    ("dtype", "scale", "block", "sparse", "rules"),
    [
        (E4M3, E8M0, 32, False, {}),
        (E5M2, E8M0, 64, True, {"step": 64}),
        (FP4, E8M0, 32, False, {"step": 64, "group": 16, "bits": 35}),
        (FP4, E4M3, 16, False, {"step": 64, "group": 16, "bits": 35}),
        (FP4, E4M3, 32, True, {"step": 128, "group": 32, "bits": 35}),
    ],
)
def test_exact_and_scaled(dtype, scale, block, sparse, rules):
    product = Product(
        dtype, n=32, k=8 * block if dtype == FP4 else 4 * block, sparse=sparse, values=spread
    )
    product.scaled(scale, block, reach=8).check_bits(rules, lane=sparse and dtype == FP4)


def test_exact_in_steps_of_96():
    product = Product(FP4, n=32, k=768, values=spread).scaled(E8M0, 32, reach=8)
    product.check_bits({"step": 96, "group": 16, "bits": 35}, swizzle=128, arch="sm_103a")


ON_SM_107 = {
    "e4m3 scales for 32": lambda: Product(FP4, n=64, k=256).scaled(E4M3, 32),
    "fine sparsity": lambda: Product(FP4, n=64, k=256, sparse=True).thinned().scaled(E8M0, 64),
    "576 columns": lambda: Product(E4M3, n=512, k=64),
}


@pytest.mark.skipif(releases.NUMBERS < (0, 12, 1), reason="JAX has these forms from 0.12.1 on")
@pytest.mark.parametrize("form", ON_SM_107)
def test_what_only_sm_107_has(form):
    product, options = ON_SM_107[form](), {"a_via": "copy"} if "576" in form else {}
    product.check(arch="sm_107a", **options)
    with pytest.raises(mosaic_opt.KernelError, match=r"mma-scales|mma-sparse-metadata|tmem-budget"):
        product.check(**options)

"""The kernels that go through every way in, by name.

No two may lower to the same module: the CUDA plugin prints the PTX of a module only once.
"""

from jax.experimental.pallas import mosaic_gpu as plgpu

from support.kernels import dense, plain, shipped, sparse
from support.kernels.transfers import ONE_PER_THREAD, REPLICATED, Swap

VALID = {
    **shipped.CASES,
    "tcgen05": dense.matmul(swizzles=(128, 128)),
    "tcgen05_sm_103a": dense.matmul(swizzles=(32, 32), arch="sm_103a"),
    "tcgen05_lane": dense.matmul(swizzles=(128, 128), lane=True),
    "wgmma": dense.matmul("wgmma", swizzles=(64, 64)),
    "wgmma_no_auto_barriers": dense.matmul("wgmma", auto_barriers=False),
    "mma": dense.register_mma(),
    "sparse_m128": sparse.single(m=128),
    "async_store_128": Swap((128,), layout=ONE_PER_THREAD, tiling=(32,), swizzle=128).case(),
    "async_store_64x32": Swap((64, 32), "uint32", plgpu.Layout.WGMMA, atomic="max").case(),
    "inline_mgpu_descriptor": dense.inline_copy(),
    "in_place_with_semaphore": plain.in_place_with_semaphore(),
    "without_pallas": plain.without_pallas(),
    "dead_fault": plain.dead_fault(),
}

FIXABLE = {
    "sparse_m64": sparse.single(),
    "sparse_m64_sliced_metadata": sparse.single(n=64, metadata_slice=slice(64)),
    "sparse_m64_no_auto_barriers": sparse.single(auto_barriers=False),
    "tcgen05_no_swizzle": dense.matmul(swizzles=(16, 16)),
    "wgmma_no_swizzle": dense.matmul("wgmma", swizzles=(16, 16)),
    "async_store_30": Swap((30,), layout=REPLICATED, tiling=(30,)).case(),
    "async_store_30_slice": Swap((30,), "float32", REPLICATED, (30,), None, (90,), (30,)).case(),
    "async_store_30_no_layout": Swap((30,)).case(),
    "async_store_32": Swap((32,), layout=REPLICATED, tiling=(32,)).case(),
    "async_store_15_f16": Swap((15,), "float16", REPLICATED, (15,)).case(),
    "async_store_signed_max": Swap((30,), "int32", atomic="max").case(),
}

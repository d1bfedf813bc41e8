"""Tensor maps: what the driver refuses, and how JAX's host code describes one."""

import pytest

from mosaic_opt.launch.tensor_maps import BUILDERS
from mosaic_sim import TensorMap, UndefinedBehavior
from mosaic_sim.machine.tensor_map import Traversal, decode

TILED = {"address": 256, "element": "f16", "sizes": (64, 8), "strides": (2, 128), "box": (32, 4)}
IMAGES = {"sizes": (64, 8, 6, 2), "strides": (2, 128, 1024, 6144)}


def images(*traversal, **fields):
    return IMAGES | {"traversals": (Traversal(0, 0), Traversal(*traversal))} | fields


def build(name, *arguments):
    """Calls a builder with each list in a host memory that is addressed by argument."""
    numbers = [i if isinstance(value, list) else value for i, value in enumerate(arguments)]
    return BUILDERS[name](lambda pointer, count, _: arguments[pointer][:count], *numbers)


@pytest.mark.parametrize("fields", [{}, {"swizzle": 64}, images(-128, 127, 8, box=(8, 1024))])
def test_a_map_survives_its_encoding(fields):
    tensor = TensorMap(**TILED | fields)
    assert len(tensor.encode()) == 128
    assert decode(tensor.encode()) == tensor


def test_other_bytes_are_no_map():
    with pytest.raises(UndefinedBehavior, match="holds none"):
        decode(bytes(128))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"address": 264}, "aligned to 16 bytes, but has one 8 bytes past"),
        ({"sizes": (1,) * 6}, "1 to 5 dimensions, but has 6"),
        ({"sizes": (64, 0)}, "sizes from 1"),
        ({"strides": (4, 128)}, "innermost stride of one element, 2 bytes, but has 4"),
        ({"strides": (2, 136)}, "multiples of 16 bytes"),
        ({"strides": (2, -128)}, "from 0 to below"),
        ({"box": (32, 257)}, "1 to 256 elements"),
        ({"box": (12, 4)}, "multiple of 16 bytes, but has 24"),
        ({"swizzle": 32}, "within its 32-byte swizzle, but has 64"),
        ({"swizzle": 96}, "a swizzle of 16, 32, 64 or 128"),
        (images(-129, 0), "corners from -128 to 127"),
        (images(3, -3), "leave some of 6 pixels"),
        (images(0, 0, 9), "strides from 1 to 8"),
        (images(0, 0, box=(8, 1025)), "1 to 1024 pixels"),
    ],
)
def test_the_driver_refuses(fields, message):
    with pytest.raises(UndefinedBehavior, match=message):
        TensorMap(**TILED | fields)


def test_jax_lists_dimensions_from_the_outermost():
    tiled = build("mosaic_gpu_init_tma_desc", 256, 5, 2, [8, 64], [64, 1], 16, [4, 32])
    assert tiled == TensorMap(**TILED)
    tensor = 256, 5, 4, [2, 6, 8, 64], [3072, 512, 64, 1], 16
    im2col = build("mosaic_gpu_init_tma_im2col_desc", *tensor, [-1, 0], [-2, 0], 32, 4, [3, 1])
    assert im2col == TensorMap(**TILED | images(-1, -2, 3))


def test_elements_of_less_than_a_byte_are_packed():
    packed = build("mosaic_gpu_init_tma_desc", 256, 0, 2, [8, 64], [96, 1], 16, [4, 32])
    assert packed == TensorMap(256, "u8", (32, 8), (1, 48), (16, 4))
    with pytest.raises(UndefinedBehavior, match="rows of whole bytes"):
        build("mosaic_gpu_init_tma_desc", 256, 0, 2, [8, 63], [96, 1], 16, [4, 32])

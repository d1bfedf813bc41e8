"""The counts for each Python line. Every expected value follows from the kernel's shapes."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from support import programs
from support.case import BLACKWELL, HOPPER, array, line_of, swizzled
from support.kernels import dots, pipelines, twins

F16, F32 = jnp.float16, jnp.float32


def profiled(case, **options):
    profile = mosaic_opt.Profile()
    case.assert_simulates_right(profile=profile, **options)
    return profile


def counts_at(profile, builder, text):
    [found] = (line for line in profile.lines if (line.file, line.line) == line_of(builder, text))
    return found


def useful_flops(counts):
    return counts.mma_flops - counts.padding_flops


def test_a_pipelines_copies_belong_to_its_call():
    profile = profiled(twins.ALL["wgmma small M"].twin(3))
    assert {line.file for line in profile.lines} <= {pipelines.__file__, None}
    assert counts_at(profile, pipelines.wgmma, "_over_k").gmem_bytes_read == 3 * 192 * 64 * 2
    assert counts_at(profile, pipelines._store, "plgpu.store").gmem_bytes_written == 64 * 128 * 4
    mma = counts_at(profile, pipelines.wgmma, "plgpu.wgmma(")
    assert mma.mma_flops == profile.total.mma_flops == 3 * 2 * 64 * 128 * 64
    assert (profile.total.padding_flops, profile.total.bank_conflicts) == (0, 0)


@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("wgmma N above 256", 0),
        ("wgmma batch 1, swapped", 7 / 8),
        ("tcgen05 collective", 1 / 4),
        ("tcgen05 sparse", 1 / 2),
        ("mma small M", 1 / 2),
    ],
)
def test_all_but_the_padding_is_the_authors_work(name, share):
    pair = twins.ALL[name]
    total = profiled(pair.as_written(2), legalize=True, checks=False).total
    assert useful_flops(total) == 2 * 2 * np.prod(pair.shape)
    assert total.padding_share == share


def products_of_several_shapes(heights):
    """The first is made twice."""

    def multiply(a, b):
        def into(acc):
            plgpu.wgmma(acc, a, b)
            return acc[...]

        return pl.run_scoped(into, plgpu.ACC((a.shape[0], 32), F32))

    def body(*refs):
        *lefts, right, first, second, third, a_tiles, b_tiles, loaded = refs
        for a, out, a_smem, b_smem in zip(
            lefts, (first, second, third), a_tiles, b_tiles, strict=True
        ):
            plgpu.copy_gmem_to_smem(a, a_smem, loaded)
            plgpu.copy_gmem_to_smem(right, b_smem, loaded)
            plgpu.barrier_wait(loaded)

            @pl.loop(0, 1 + (out is first))
            def _(_, a=a_smem, b=b_smem, out=out):
                plgpu.store(out, multiply(a, b), optimized=False)

    scratch = [
        [plgpu.SMEM((m, 32), F16) for m in heights],
        [plgpu.SMEM((32, 32), F16)] * 3,
        plgpu.Barrier(num_arrivals=2),
    ]
    outputs = [array((m, 32), F32) for m in heights]
    return plgpu.kernel(body, out_type=outputs, scratch_types=scratch)


@pytest.mark.parametrize("arch", [HOPPER, BLACKWELL, "sm_120"])
def test_one_line_makes_like_instructions_with_unlike_padding(arch):
    heights, profile = (8, 40, 64), mosaic_opt.Profile()
    arrays = [np.ones((m, 32), F16) for m in (*heights, 32)]
    settings = {"legalize": True, "profile": profile, "on_diagnostic": lambda _: None}
    results = mosaic_opt.simulate(
        products_of_several_shapes(heights), *arrays, arch=arch, **settings
    )
    assert all((result == 32).all() for result in results)
    mma = counts_at(profile, products_of_several_shapes, "plgpu.wgmma(")
    assert mma.mma_flops == 2 * (4 * 64) * 32 * 32
    assert useful_flops(mma) == 2 * (8 + 8 + 40 + 64) * 32 * 32


@pytest.mark.parametrize(
    ("shapes", "dtype", "flops"),
    [
        ([(50, 24), (24, 8), (8, 20)], F16, 2 * 50 * (24 * 8 + 8 * 20)),
        ([(64, 20), (20, 4), (4, 100)], F32, 2 * 64 * (20 * 4 + 4 * 100)),
    ],
)
def test_the_padding_of_dots(shapes, dtype, flops):
    case = dots.of_values(lambda a, b, c: dots.dot(a @ b, c), *shapes, dtype=dtype)
    assert useful_flops(profiled(case, legalize=True).total) == flops


def through_smem(transforms):
    def body(x, out, tile):
        value = plgpu.load(x, layout=plgpu.Layout.WGMMA, optimized=False)
        plgpu.store(tile, value, optimized=False)
        value = plgpu.load(tile, layout=plgpu.Layout.WGMMA, optimized=False)
        plgpu.store(out, value, optimized=False)

    tile = plgpu.SMEM((64, 64), F16, transforms=transforms)
    return plgpu.kernel(body, out_type=array((64, 64), F16), scratch_types=[tile])


def test_a_swizzle_removes_the_conflicts_of_a_line():
    def conflicts(transforms):
        profile, x = mosaic_opt.Profile(), np.ones((64, 64), F16)
        mosaic_opt.simulate(through_smem(transforms), x, profile=profile)
        return counts_at(profile, through_smem, "plgpu.store(tile").bank_conflicts

    # Each of the 64 matrices of 8x8 has all its rows in the same four banks.
    assert conflicts((plgpu.TilingTransform((8, 64)),)) == 64 * 7
    assert conflicts(swizzled(128, F16)) == 0


def test_a_program_adds_up_its_calls():
    profile = mosaic_opt.Profile()
    assert str(profile) == "No kernel has run in the simulator."
    with mosaic_opt.SimulatedGpu(profile=profile):
        jax.lax.fori_loop(0, 3, lambda _, x: programs.double(x), programs.X)
        programs.hang_if_negative(programs.X)
        with pytest.raises(mosaic_opt.KernelError):
            programs.hang_if_negative(programs.X - 1)
    assert [(k.name, k.calls, k.total.gmem_bytes_written) for k in profile.kernels] == [
        ("doubling", 3, 3 * 512),
        ("body", 1, 512),
    ]
    profile.add(pickle.loads(pickle.dumps(profile)))
    [record] = (r for r in profile.to_records() if r["source"] == "out[...] = 2 * x[...]")
    assert (record["kernel"], record["gmem_bytes_read"]) == ("doubling", 6 * 512)
    assert "Kernel doubling, 6 calls" in str(profile)


def test_a_profile_changes_no_instruction_and_no_diagnostic(tmp_path):
    case = twins.ALL["wgmma small M"].as_written(2)
    inputs, _ = case.example(np.random.default_rng(0))

    def run(name, profile):
        remarks, folder = [], tmp_path / name
        settings = {"legalize": True, "dump": folder, "on_diagnostic": remarks.append}
        with mosaic_opt.SimulatedGpu(HOPPER, profile=profile, **settings):
            case.fn(*inputs)
        ptx = (folder / "body.ptx").read_text()
        assert "padding" not in ptx
        return remarks, [line.partition("//")[0] for line in ptx.splitlines() if ";" in line]

    assert run("plain", None) == run("profiled", mosaic_opt.Profile())


def test_a_profile_must_be_one():
    with pytest.raises(TypeError, match=r"profile is a mosaic_opt\.Profile\(\) or None, not True"):
        mosaic_opt.simulate(programs.double, programs.X, profile=True)

"""Where JAX loses the sign of integers, the kernel gets an error, and legalizing mends it."""

import inspect
import re

import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import mosaic_opt
from mosaic_opt.jax_internals.releases.names import MOSAIC
from mosaic_passes.core import releases
from support.case import line_of
from support.kernels import signs
from support.kernels.transfers import Swap
from support.older_pallas import HAS_MMA
from support.without_names import without

MMA, ATOMIC = "mma-unsigned", "atomic-signed"
HAS_TMEM_REDUCTION = "reduce" in inspect.signature(plgpu.async_load_tmem).parameters


def remote(kind):
    return Swap((64, 32), "int32", plgpu.Layout.WGMMA, atomic=kind).case()


# The kernel, its rule, and the instruction as JAX emits it and as it must be.
WRONG = {
    "wgmma": (signs.wgmma(), MMA, ".s32.s8.s8", ".s32.u8.u8"),
    "wgmma_lane": (signs.wgmma(lane=True), MMA, ".s32.s8.s8", ".s32.u8.u8"),
    "wgmma_registers": (signs.wgmma(lhs="registers"), MMA, ".s32.s8.s8", ".s32.u8.u8"),
    "wgmma_union": (signs.wgmma(lhs="union"), MMA, ".s32.s8.s8", ".s32.u8.u8"),
    # The signs of a tcgen05.mma are bits of an operand.
    "tcgen05": (signs.tcgen05(), MMA, "kind::i8", "kind::i8"),
    "tcgen05_lhs": (signs.tcgen05(rhs="int8"), MMA, "kind::i8", "kind::i8"),
    "tcgen05_rhs_lane": (signs.tcgen05(lhs="int8", lane=True), MMA, "kind::i8", "kind::i8"),
    "atomic_min": (signs.atomic("min"), ATOMIC, ".min.u32", ".min.s32"),
    "atomic_max": (signs.atomic("max"), ATOMIC, ".max.u32", ".max.s32"),
    "remote_min": (remote("min"), "async-store-signed", ".min.u32", ".min.s32"),
}
RIGHT = {
    "wgmma": signs.wgmma("int8"),
    "tcgen05_lane": signs.tcgen05("int8", "int8", lane=True),
    "unsigned_max": signs.atomic("max", "uint32"),
    "signed_add": signs.atomic("add"),
    "signed_max_lane": signs.atomic("max", lane=True),
}
PADDED = {
    "ragged_k": signs.wgmma(k=48, swizzle=None),
    "split_n": signs.wgmma(n=272),
    "ragged_k_lane": signs.wgmma(k=48, swizzle=None, lane=True),
}
if HAS_MMA:
    WRONG["mma"] = (signs.mma(), MMA, ".s32.s8.s8", ".s32.u8.u8")
    WRONG["mma_uint4"] = (signs.mma("uint4"), MMA, ".s32.s4.s4", ".s32.u4.u4")
    RIGHT["mma_lane"] = signs.mma(lane=True)
    PADDED |= {"mma_m8": signs.mma(m=8), "mma_m8_lane": signs.mma(m=8, lane=True)}
if HAS_TMEM_REDUCTION:
    RIGHT["tmem_signed"] = signs.tmem_reduction(dtype="int32")
    if releases.NUMBERS < (0, 12, 2):
        WRONG["tmem"] = (signs.tmem_reduction(), "tmem-load-unsigned", ".max.s32", ".max.u32")
    else:
        RIGHT["tmem_unsigned"] = signs.tmem_reduction()


@pytest.mark.parametrize("name", WRONG)
def test_jax_gets_it_wrong_and_the_rule_says_so(name):
    case, rule, instruction, _ = WRONG[name]
    [error] = case.check().diagnostics
    assert (error.rule, error.severity) == (rule, "error")
    assert error.file.endswith(("signs.py", "transfers.py"))
    assert error.notes[-1].message.startswith("this is a fault of JAX")
    assert instruction in case.compile(rules={rule: "off"}).ptx
    inputs, expected = case.example(np.random.default_rng(0))
    with pytest.raises(AssertionError, match="Mismatched elements"):
        case.assert_equal(case.simulate(*inputs, rules={rule: "off"}), expected)


@pytest.mark.parametrize("name", WRONG)
def test_legalizing_mends_it(name):
    case, rule, _, instruction = WRONG[name]
    [remark] = case.assert_simulates_right(legalize=True)
    assert (remark.rule, remark.severity) == (rule, "remark")
    assert instruction in case.compile(legalize=True).ptx


@pytest.mark.parametrize("name", RIGHT)
def test_what_jax_gets_right_is_left_alone(name):
    assert RIGHT[name].assert_simulates_right(legalize=True) == []


@pytest.mark.parametrize("name", PADDED)
def test_the_mend_survives_padding_and_splitting(name):
    rules = {remark.rule for remark in PADDED[name].assert_simulates_right(legalize=True)}
    assert {MMA} < rules


def test_an_unsigned_lhs_in_registers_that_lane_semantics_refuses_is_mended():
    case = signs.wgmma(lhs="registers", lane=True)
    [error] = case.check().diagnostics
    assert (error.rule, error.line) == (MMA, line_of(signs.wgmma, "plgpu.wgmma(")[1])
    case.assert_simulates_right(legalize=True)


@pytest.mark.parametrize("name", ["wgmma", "wgmma_lane", "atomic_max"])
def test_a_captured_file_keeps_the_signs_and_the_mend(name, opt):
    case, rule, wrong, right = WRONG[name]
    text = case.capture()
    assert f"[{rule}]" in opt(text, "--mosaic-verify").err
    mended = opt(text, "--mosaic-keep-signs", "--canonicalize", "--cse")
    assert len(re.findall("remark: made the", mended.err)) == 1
    again = opt(mended.out, "--mosaic-legalize")
    assert (again.status, again.out, again.err) == (0, mended.out, "")
    lowered = opt(mended.out, "--emit=lowered").out
    assert right in lowered
    assert wrong not in lowered


@pytest.mark.filterwarnings("ignore::mosaic_opt.UntestedJaxWarning")
def test_a_mend_that_the_lowering_could_not_follow_is_never_claimed(opt):
    case = signs.atomic()
    mended = opt(case.capture(), "--mosaic-legalize").out
    with without(f"{MOSAIC}.dialect_lowering:_lowerings"):
        assert [error.rule for error in case.check().diagnostics] == [ATOMIC]
        with pytest.raises(mosaic_opt.UnsupportedJaxError, match="_lowerings"):
            case.check(legalize=True)
        assert opt(mended, "--emit=lowered").status == 2

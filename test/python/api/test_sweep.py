"""A sweep in this process. pytest loads this file from its path, so no other can import it."""

import ctypes
import dataclasses
import enum
import functools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import psutil
import pytest
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir
from jaxlib.mlir import ir

import mosaic_opt
from mosaic_opt import Diagnostic, Resources, SweepRow, SweepRows
from support import programs
from support.kernels import sparse


def with_scratch(x, rows):
    def body(x, out, scratch):
        scratch[0] = x[...]
        out[...] = scratch[0]

    scratch = plgpu.SMEM((rows, 128), x.dtype)
    return plgpu.kernel(body, out_type=programs.VECTOR, scratch_types=[scratch])(x)


def guarded(x):
    raise ValueError("the tile must divide the array")


def talkative(x):
    print("on stdout")
    print("on stderr", file=sys.stderr)
    return programs.double(x)


FUNCTIONS = {
    "valid": functools.partial(with_scratch, rows=2),
    "too large": functools.partial(with_scratch, rows=1024),
    "guarded": guarded,
    "two kernels": lambda x: with_scratch(with_scratch(x, 8), 4),
    "no kernel": lambda x: x + 1,
}


def build(name):
    if name == "segfault":
        ctypes.string_at(0)
    if name == "exit":
        os.write(2, b"giving up\n")
        os._exit(3)
    if name == "sys.exit":
        sys.exit("no way")
    if name == "concrete":
        return functools.partial(with_scratch, rows=int(jnp.arange(4).sum()))
    return (FUNCTIONS | {"talkative": talkative, "nothing": None})[name]


def checkers():
    return [p for p in psutil.Process().children() if "checker_process" in "".join(p.cmdline())]


def sweep(*args, **settings):
    """In one process, which saves a start."""
    with ThreadPoolExecutor(1) as executor:
        return mosaic_opt.sweep(*args, executor=executor, **settings)


@pytest.fixture(scope="module")
def rows():
    names = ["segfault", "exit", "sys.exit", "unknown", "nothing", "concrete", *FUNCTIONS]
    found = sweep(build, (name for name in [*names, threading.Lock()]), programs.X)
    assert [row.config for row in found[:-1]] == names
    assert checkers() == []
    return dict(zip([*names, "lock"], found, strict=True))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_row_has_the_diagnostics_of_check(rows, name):
    report = mosaic_opt.check(FUNCTIONS[name], programs.X)
    assert (rows[name].ok, rows[name].diagnostics) == (report.ok, report.diagnostics)


def test_a_row_has_the_resources_of_compile(rows):
    [kernel] = mosaic_opt.compile(FUNCTIONS["valid"], programs.X)
    assert rows["valid"].resources == kernel.resources
    assert rows["too large"].resources is rows["no kernel"].resources is None
    assert (rows["too large"].rule, rows["no kernel"].rule) == ("smem-budget", "no-kernel")


def test_several_kernels_need_what_the_largest_does(rows):
    assert [each.smem_bytes for each in rows["two kernels"].kernel_resources] == [4096, 2048]
    assert rows["two kernels"].resources.smem_bytes == 4096


def test_build_computes_with_values(rows):
    assert rows["concrete"].resources.smem_bytes == 6 * 512


@pytest.mark.parametrize(
    ("name", "rule", "words"),
    [
        ("segfault", "not-checked", ["crashed (Segmentation fault)", "ctypes.string_at(0)"]),
        ("exit", "not-checked", ["crashed (exit status 3)", "last message was: giving up"]),
        ("sys.exit", "not-checked", ["SystemExit: no way"]),
        ("lock", "not-checked", ["cannot be sent", "cannot pickle"]),
        ("unknown", "lowering-failed", ["KeyError: 'unknown'", "return (FUNCTIONS |"]),
        ("nothing", "lowering-failed", ["must return a function, but gave NoneType"]),
    ],
)
def test_a_failure_spoils_its_own_row_and_says_why(rows, name, rule, words):
    assert (rows[name].ok, rows[name].rule, rows[name].resources) == (False, rule, None)
    assert [each for each in words if each not in str(rows[name])] == []


def test_a_hang_in_native_code_is_stopped_at_its_line():
    def hang(config):
        ctypes.PyDLL(None).sleep(1000)  # It keeps the GIL.

    [row] = sweep(hang, [1], timeout=2)
    assert "stopped after 2 s [not-checked]" in str(row)
    assert "sleep(1000)" in str(row)
    assert checkers() == []


def test_the_settings_reach_the_check_and_output_comes_back(capsys):
    case = sparse.single()
    space = [lambda: case.fn(*(jnp.zeros(a.shape, a.dtype) for a in case.args)), lambda: 1]
    space.append(lambda: talkative(jnp.ones(128)))
    found = sweep(lambda fn: fn, space, legalize=True, rules={"no-kernel": "error"})
    verdicts = [(row.verdict, row.rule) for row in found]
    assert verdicts == [("rewritten", "sparse-mma-m"), ("error", "no-kernel"), ("ok", None)]
    assert capsys.readouterr() == ("on stdout\n", "on stderr\n")


def test_the_check_sees_the_callers_options_pytrees_and_target():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Pair:
        array: np.ndarray
        scale: float

    def report(config):
        def fn(pair):
            raise ValueError(pair.array.dtype.name, pair.array.size, pair.scale.weak_type, device)

        device = jax.devices()[0].compute_capability
        return fn

    terabytes = np.broadcast_to(np.float64(0), (2**20, 2**20))
    with jax.enable_x64(True):
        [row] = sweep(report, [1], Pair(terabytes, 2.0), arch="sm_90a")
    assert row.diagnostics[0].message == f"ValueError: ('float64', {2**40}, True, '9.0')"


def test_the_check_has_the_callers_mesh_and_mlir_context():
    def build_plain():
        def body(context, x, out, scratch):
            mgpu.FragmentedArray.load_strided(x).store_untiled(out)

        return mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), *[programs.VECTOR] * 2, ())

    whole = jax.sharding.PartitionSpec()
    sharded = functools.partial(jax.shard_map, in_specs=whole, out_specs=whole, check_vma=False)
    mesh = jax.make_mesh((1,), ("devices",))
    space = [
        build_plain,
        lambda: sharded(programs.double),
        lambda: sharded(programs.double, mesh=mesh),
    ]
    with jax.set_mesh(mesh), mlir.make_ir_context(), ir.Location.unknown():
        found = sweep(lambda make: make(), space, programs.X)
    assert [(row.diagnostics, len(row.kernel_resources)) for row in found] == [((), 1)] * 3


def test_an_empty_space_has_no_rows():
    found = mosaic_opt.sweep(build, iter(()), programs.X)
    assert (found, found.to_records(), str(found)) == ([], [], "no configurations")


@pytest.mark.parametrize(
    ("arguments", "settings", "error", "words"),
    [
        ((None, [1]), {}, TypeError, "function as `build`"),
        ((build, [1], "text"), {}, TypeError, "expected an array"),
        ((functools.partial(build, threading.Lock()), [1]), {}, TypeError, "must be picklable"),
        ((build, [1]), {"executor": 4}, TypeError, "Executor, but got int"),
        ((build, [1]), {"timeout": 0}, ValueError, "timeout is a positive"),
        ((build, [1]), {"time_limit": -1}, ValueError, "time_limit is a positive"),
        ((build, [1]), {"arch": "sm_1"}, ValueError, "sm_1"),
        ((build, [1]), {"rules": {"mma-q": "off"}}, ValueError, "unknown rule"),
    ],
)
def test_bad_arguments_are_refused(arguments, settings, error, words):
    with pytest.raises(error, match=words):
        mosaic_opt.sweep(*arguments, **settings)


class Order(enum.IntEnum):
    ROWS = 0


class Tile(NamedTuple):
    m: int
    dtype: object


@dataclasses.dataclass
class Config:
    tile: Tile
    registers: int
    order: Order = Order.ROWS


TABLE = SweepRows(
    [
        SweepRow((), Config(Tile(64, jnp.float16), 40), (Resources(32, 8, 16, 65536, 128),)),
        SweepRow((Diagnostic("mma-m", "error", "M is 8"),), Config(Tile(8, jnp.float32), 40)),
        SweepRow((), Config(Tile(128, jnp.float16), 232), (Resources(168, 0, 0, 1024, 0),)),
    ]
)


def test_the_rows_print_as_a_table():
    assert str(TABLE).splitlines() == [
        "tile.m  tile.dtype  config.registers  verdict  rule   registers  spills    SMEM  TMEM",
        "64      float16     40                ok                     32      16  65,536   128",
        "8       float32     40                error    mma-m",
        "128     float16     232               ok                    168       0   1,024     0",
        "in every row: order=ROWS",
        "2 of 3 ok",
    ]
    assert str(TABLE[:2]).endswith("1 of 2 ok")


def test_ranking_leaves_out_what_did_not_compile():
    assert TABLE.ranked() == [TABLE[2], TABLE[0]]
    assert TABLE.ranked(lambda row: row.resources.registers) == [TABLE[0], TABLE[2]]


def test_records_make_a_data_frame():
    frame = pandas.DataFrame(TABLE.to_records())
    assert frame[frame.ok]["tile.m"].tolist() == [64, 128]
    assert (frame["config.registers"].max(), frame.registers.max()) == (232, 168)
    assert frame.message[1] == "M is 8"


def test_configurations_of_different_kinds_share_their_columns():
    mixed = SweepRows(SweepRow((), config) for config in ({"m": 1}, Tile(2, "f16"), (3, 4)))
    found = [(record["m"], record["dtype"], record["config"]) for record in mixed.to_records()]
    assert found == [(1, None, None), (2, "f16", None), (None, None, (3, 4))]

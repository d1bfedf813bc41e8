"""`mosaic_add_kernel`, from a project of its own whose paths have spaces."""

import json
import pathlib
import shutil

import pytest

from support import programs
from support.kernels import demanding

ROOT = pathlib.Path(__file__).parents[2]
# Valid only once it is legalized.
STORED = pathlib.Path(__file__).parent / "Inputs" / "capture-v1.mlir"
INCLUDE = f'include("{ROOT.as_posix()}/cmake/MosaicOpt.cmake")'


class Project:
    def __init__(self, folder):
        self.folder, self.built = folder, folder / "the build"
        folder.mkdir()
        self.source = shutil.copy(STORED, folder / "a kernel.mlir")

    def configure(self, *lines, flags=()):
        head = ["cmake_minimum_required(VERSION 3.20)", "project(user LANGUAGES NONE)"]
        (self.folder / "CMakeLists.txt").write_text("\n".join([*head, *lines]))
        program = f"-DMOSAIC_OPT_EXECUTABLE={programs.command('mosaic-opt')}"
        return programs.run(self.folder, "cmake", "-S.", "-B", self.built, program, *flags)

    def build(self, *flags):
        return programs.run(
            self.folder, "cmake", "--build", self.built, *flags, TMPDIR=str(self.folder)
        )


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "a project")


def test_a_kernel_is_rebuilt_when_its_source_changes_and_not_otherwise(project, opt):
    configured = project.configure(
        "find_package(MosaicOpt REQUIRED)",
        'mosaic_add_kernel(swap "a kernel.mlir" LEGALIZE ARCH sm_90a EMIT ptx resources-json',
        '  MAX_SPILL_BYTES 0 OUTPUT_DIRECTORY "out put" FLAGS --canonicalize)',
        'file(GENERATE OUTPUT paths CONTENT "${swap_PTX}|$<TARGET_PROPERTY:swap,MOSAIC_PTX>")',
        flags=[f"-DMosaicOpt_DIR={opt('', '--cmake-dir').out.strip()}"],
    )
    assert configured.returncode == 0, configured.stderr
    built = project.build()
    assert built.returncode == 0, built.stderr
    ptx = project.built / "out put" / "swap.ptx"
    assert (project.built / "paths").read_text() == f"{ptx}|{ptx}"
    assert ".target sm_90a" in ptx.read_text()
    assert json.loads(ptx.with_suffix(".resources.json").read_text())["arch"] == "sm_90a"

    assert "Building" in built.stdout
    assert "Building" not in project.build().stdout
    project.source.write_text("cut off")
    for _ in range(2):
        failed = project.build()
        assert failed.returncode != 0
        assert "[invalid-input]" in failed.stdout + failed.stderr


def test_a_fault_fails_the_build_with_its_diagnostic(project):
    (project.folder / "spills.mlir").write_text(demanding.spilling().capture())
    project.configure(
        INCLUDE,
        'mosaic_add_kernel(invalid "a kernel.mlir" EMIT cubin)',
        "mosaic_add_kernel(spills spills.mlir MAX_SPILL_BYTES 0 EXCLUDE_FROM_ALL)",
    )
    for flags, rule in (((), "async-store-size"), (("--target", "spills"), "spill-budget")):
        failed = project.build(*flags)
        assert failed.returncode != 0
        assert f"[{rule}]" in failed.stdout + failed.stderr
    assert [*project.built.glob("*.cubin"), *project.built.glob("*.ptx")] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("LEGALISE", "unknown arguments: LEGALISE"),
        ("EMIT sass", "not 'sass'"),
        ('MAX_SPILL_BYTES ""', "MAX_SPILL_BYTES needs a value"),
    ],
)
def test_a_wrong_call_stops_the_configuration(project, arguments, cause):
    configured = project.configure(INCLUDE, f"mosaic_add_kernel(k k.mlir {arguments})")
    assert configured.returncode != 0
    assert cause in " ".join(configured.stderr.split())

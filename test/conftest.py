import dataclasses
import os

import pytest

# The suite must give the same results on a machine that has a GPU.
os.environ["JAX_PLATFORMS"] = "cpu"

from mosaic_tools.opt import main


@dataclasses.dataclass
class Run:
    status: int
    out: str
    err: str


@pytest.fixture
def opt(tmp_path, capfd):
    """Runs `mosaic-opt` in this process, on a file that holds `source`."""

    def run(source, *flags):
        path = tmp_path / "input.mlir"
        path.write_bytes(source.encode() if isinstance(source, str) else source)
        capfd.readouterr()
        try:
            status = main([str(path), *map(str, flags)])
        except SystemExit as exit_:
            status = exit_.code
        return Run(status, *capfd.readouterr())

    return run

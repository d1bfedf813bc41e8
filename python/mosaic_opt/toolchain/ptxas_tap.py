"""Keeps the cubin and the report of the ptxas run that ends JAX's pipeline.

The plugin keeps both to itself, and a second run would cost as much as the first. So a worker
gets a CUDA root whose ptxas is a script around the real one.
"""

import contextlib
import os
import pathlib
import shlex
from typing import NamedTuple

_ROOT = "cuda"
_SCRIPT = """\
#!/bin/sh
ptxas={ptxas} kept={kept}
[ "$2" = -o ] || exec "$ptxas" "$@"
log=$("$ptxas" "$@" --verbose 2>&1) || exec "$ptxas" "$@"  # Fail as without this script.
exec 2>/dev/null
ln -f "$1" "$kept/ptx" && ln -f "$3" "$kept/cubin" && printf %s "$log" > "$kept/log"
exit 0
"""


class Assembly(NamedTuple):
    cubin: bytes
    # What `ptxas --verbose` printed.
    log: str


class PtxasTap:
    def __init__(self, ptxas: pathlib.Path, folder: str) -> None:
        """`folder` is the worker's own, which also holds the plugin's temporary files."""
        self._kept = pathlib.Path(folder)
        # What the worker is to run: the real one where no script can be made or executed.
        self.ptxas = ptxas
        # The plugin writes this into a pass pipeline unquoted, where a space would end it. So
        # ours is relative to `folder`, in which the worker runs.
        self.cuda_root = str(ptxas.parents[1])
        with contextlib.suppress(OSError):
            script = self._mirror(ptxas)
            if os.access(script, os.X_OK) and os.access("/bin/sh", os.X_OK):
                self.ptxas, self.cuda_root = script, _ROOT

    def take(self, ptx: str) -> Assembly | None:
        """What ptxas has last made, provided that it made it from `ptx`."""
        paths = [self._kept / name for name in ("ptx", "cubin", "log")]
        try:
            source, cubin, log = (path.read_bytes() for path in paths)
        except OSError:
            return None
        finally:
            for path in paths:
                path.unlink(missing_ok=True)
        if source.decode(errors="replace").strip("\0\n") != ptx.strip("\0\n"):
            return None
        return Assembly(cubin, log.decode(errors="replace"))

    def _mirror(self, ptxas: pathlib.Path) -> pathlib.Path:
        real, root = ptxas.parents[1], self._kept / _ROOT
        script = root / ptxas.relative_to(real)
        script.parent.mkdir(parents=True)
        for path in {*real.iterdir(), *ptxas.parent.iterdir()} - {ptxas.parent, ptxas}:
            (root / path.relative_to(real)).symlink_to(path)
        text = _SCRIPT.format(ptxas=shlex.quote(str(ptxas)), kept=shlex.quote(str(self._kept)))
        script.write_bytes(os.fsencode(text))
        script.chmod(0o700)
        return script

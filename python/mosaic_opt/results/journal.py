"""What has become of the kernels of a whole program."""

import dataclasses
import threading
from collections.abc import Callable

from mosaic_opt.results.dump import Dump
from mosaic_opt.results.errors import KernelError
from mosaic_passes import Diagnostic


@dataclasses.dataclass(eq=False)
class Journal:
    on_diagnostic: Callable[[Diagnostic], object]
    # Gets each fault before the program does, which may catch it.
    on_fault: Callable[[KernelError], object]
    check_only: bool = False
    # Whether a kernel that does not compile gives zeros, in place of an exception.
    keep_going: bool = False
    dump: Dump | None = None
    # How many have been lowered.
    kernels: int = 0
    # The calls that have given zeros in place of results.
    skipped_calls: int = 0
    _reported: set[Diagnostic] = dataclasses.field(default_factory=set)
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def report(self, diagnostic: Diagnostic) -> None:
        """A kernel is lowered again for each function that calls it, and may run many times."""
        with self._lock:
            if diagnostic not in self._reported:
                self._reported.add(diagnostic)
                self.on_diagnostic(diagnostic)

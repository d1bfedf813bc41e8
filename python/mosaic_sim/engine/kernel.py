"""A kernel that is ready to run, under any listeners."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mosaic_sim.engine.execution import Reached, executor
from mosaic_sim.engine.fusing import fused
from mosaic_sim.engine.remembering import Memo
from mosaic_sim.engine.scheduler import Code, Schedule, Scheduler
from mosaic_sim.engine.stretches import stretches
from mosaic_sim.machine.events import Events
from mosaic_sim.machine.launch import Launch
from mosaic_sim.machine.memory import GlobalMemory
from mosaic_sim.machine.state import Device, Outcome, Threads
from mosaic_sim.ops.decoding import Decoded, Step, decode
from mosaic_sim.ptx.errors import SimulationError
from mosaic_sim.ptx.syntax import Module

# Gets the device before it runs anything, and listens to its events.
Listener = Callable[[Device], object]


class Kernel:
    """Each instruction is decoded when a thread first reaches it, once for all runs."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._decoded: dict[int, Decoded] = {}
        self._fused: dict[range, Step] = {}
        self._memo = Memo()

    def decoded(self, pc: int) -> Decoded:
        if pc not in self._decoded:
            self._decoded[pc] = decode(self.module, pc)
        return self._decoded[pc]

    def fused(self, stretch: range) -> Step:
        if stretch not in self._fused:
            formulas = [formula for pc in stretch for formula in self._decoded[pc].formulas]
            self._fused[stretch] = fused(self.module, stretch, formulas, self._memo)
        return self._fused[stretch]


class Runner:
    """A kernel on a device that has its listeners. It may run a grid in several parts."""

    def __init__(
        self,
        kernel: Kernel,
        launch: Launch,
        exact_mma: bool,
        memory: GlobalMemory,
        listeners: Sequence[Listener],
    ) -> None:
        self._kernel = kernel
        self.device = Device(kernel.module, launch, memory, exact_mma)
        size = len(kernel.module.instructions)
        self._code = Code([self._reach] * size, list(range(1, size + 1)), self._fuse)
        # The instructions that have been reached, and have no listener.
        self._unheard: dict[int, Decoded] = {}
        self._has_news = False
        self._buffer_events = [Events() for _ in memory.buffers]
        with self._hearing_buffers():
            for listener in listeners:
                listener(self.device)

    def run(self, schedule: Schedule, share: range | None = None) -> int:
        """Runs the grid, or else these of its clusters one by one. Returns the steps taken."""
        device, steps_before = self.device, self.device.steps
        if share is not None:
            device.confine_to(share)
        try:
            # Threads that do not execute an instruction still compute it, on what they hold.
            with self._hearing_buffers(), np.errstate(all="ignore"):
                Scheduler(device, self._code, schedule).run()
        except SimulationError as error:
            if not error.site:
                error.site = device.instruction.site
                error.threads = device.describe_actor()
            raise
        return device.steps - steps_before

    @contextlib.contextmanager
    def _hearing_buffers(self) -> Iterator[None]:
        """They outlive a run, and may serve other runners in between."""
        buffers = self.device.memory.buffers
        for buffer, events in zip(buffers, self._buffer_events, strict=True):
            buffer.events = events
        try:
            yield
        finally:
            for buffer in buffers:
                buffer.events = Events()

    def _reach(self, t: Threads) -> Outcome:
        decoded, events = self._kernel.decoded(t.pc), Events()
        self.device.events.emit(Reached(self.device.instruction, events))
        if not events:
            self._unheard[t.pc], self._has_news = decoded, True
        step = self._code.steps[t.pc] = executor(decoded, events)
        return step(t)

    def _fuse(self) -> None:
        if self._has_news:
            self._has_news = False
            for stretch in stretches(self._kernel.module, self._unheard):
                self._code.steps[stretch.start] = self._kernel.fused(stretch)
                self._code.following[stretch.start] = stretch.stop

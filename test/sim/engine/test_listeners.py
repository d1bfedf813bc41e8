"""A listener that is none of the checks hears what a run does."""

import collections

import numpy as np

from mosaic_sim import GlobalMemory, Launch
from mosaic_sim.engine.execution import Executed, Executing, Issued, Reached
from mosaic_sim.engine.kernel import Kernel, Runner
from mosaic_sim.engine.scheduler import Schedule
from mosaic_sim.machine.memory import Accessed
from mosaic_sim.machine.state import ClusterFinished, ClusterStarted
from mosaic_sim.ptx.parser import parse
from support.snippets import assemble

# The first three threads of each block store a word.
PTX = """.version 9.2
.target sm_100a
.address_size 64
.visible .entry stores(.param .u64 out)
{
.reg .pred %p;
.reg .b32 %r;
.reg .b64 %d;
ld.param.u64 %d, [out];
mov.u32 %r, %tid.x;
mad.wide.u32 %d, %r, 4, %d;
setp.lt.u32 %p, %r, 3;
@%p st.global.u32 [%d], %r;
}
"""
STORE_LINE = 13


def run(kernel, *listeners, memory=None):
    memory = memory or GlobalMemory()
    launch = Launch([memory.allocate("out", 16).to_bytes(8, "little")], grid=(2, 1, 1))
    Runner(kernel, launch, False, memory, listeners).run(Schedule(None, True, None))


def test_a_listener_hears_who_accesses_global_memory_in_which_cluster():
    assemble(PTX, "sm_100a")
    heard, memory = [], GlobalMemory()

    def listen(device):
        def started(event):
            heard.append(event.cluster.origin)
            event.cluster.events.listen(ClusterFinished, lambda _: heard.append("finished"))

        def accessed(event):
            heard.append((device.instruction.site.ptx_line, event.is_write, event.low, event.high))

        device.events.listen(ClusterStarted, started)
        device.memory.buffers[0].events.listen(Accessed, accessed)

    run(Kernel(parse(PTX)), listen, memory=memory)
    store = STORE_LINE, True, 0, 12
    assert heard == [(0, 0, 0), store, "finished", (1, 0, 0), store, "finished"]
    # The buffer outlives the run, and its listeners do not.
    memory.buffers[0].write(0, np.zeros(4, np.uint8))
    assert len(heard) == 6


def test_an_instruction_tells_its_threads_to_the_listeners_of_that_run_alone():
    kernel, threads = Kernel(parse(PTX)), collections.Counter()

    def reached(event):
        if event.instruction.site.ptx_line == STORE_LINE:
            event.events.listen(Executing, lambda e: threads.update(before=len(e.t.mask.lanes)))
            event.events.listen(Executed, lambda e: threads.update(after=len(e.mask.lanes)))
            event.events.listen(Issued, lambda e: threads.update(issued=len(e.mask.lanes)))

    run(kernel)
    run(kernel, lambda device: device.events.listen(Reached, reached))
    run(kernel)
    assert threads == {"before": 2 * 3, "after": 2 * 3, "issued": 2 * 128}

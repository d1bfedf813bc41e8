"""What the simulator finds while a kernel runs. Its exceptions carry these names."""

from mosaic_passes.rules.rule import Rule

DEADLOCK = Rule(
    "deadlock",
    help="give each wait as many arrivals, bytes or signals as it expects; the notes say what is "
    "missing",
    doc="""In the simulator, no warp of the kernel can go on.

    The message gives the cause where one is known: the grid has more blocks than can be resident at
    once, a semaphore stays below the value awaited, a block has too few registers for a
    `set_max_registers`, or a peer has exited. A note for each line at which warps wait says what
    they lack.
    """,
)
STEP_LIMIT = Rule(
    "step-limit",
    help="if the kernel does end, pass a larger step_limit, or None",
    doc="""In the simulator, a cluster has not ended within `step_limit` steps.

    A step is one instruction, for the threads of a warpgroup that execute it together. The notes
    say where each warp is.
    """,
)
INVALID_ACCESS = Rule(
    "invalid-access",
    doc="""In the simulator, an access is misaligned or outside its memory.

    That memory is one array in GMEM, all the SMEM of a block, or the TMEM that it has allocated.
    """,
)
UNDEFINED_BEHAVIOR = Rule(
    "undefined-behavior",
    doc="""In the simulator, an instruction gets operands for which the PTX ISA defines no result.

    Examples are illegal sparse metadata and an uninitialized barrier.
    """,
)
KERNEL_TRAP = Rule("kernel-trap", doc="In the simulator, the kernel fails an assertion or traps.")
NOT_SIMULATED = Rule(
    "not-simulated",
    doc="""The kernel uses something that the simulator does not model, and may well be right.

    The message names the instruction or the feature. No instruction is ever skipped.
    """,
)
TOO_MANY_ARRIVALS = Rule(
    "too-many-arrivals",
    help="make num_arrivals the number of copies, MMAs and arrivals that one wait is for",
    doc="""In the simulator, an mbarrier gets more arrivals in a phase than it was created for.

    Each copy counts as one arrival. The note gives the arrival before.
    """,
)
# These stop the run.
FAULTS = (
    DEADLOCK,
    STEP_LIMIT,
    INVALID_ACCESS,
    UNDEFINED_BEHAVIOR,
    TOO_MANY_ARRIVALS,
    KERNEL_TRAP,
    NOT_SIMULATED,
)

RACE = Rule(
    "race",
    help="wait for the first access before the second: with barrier_wait, wgmma_wait, "
    "wait_smem_to_gmem, wait_load_tmem or commit_tmem, and with a barrier between warps",
    doc="""Two accesses to the same GMEM, SMEM or TMEM, one of them a write, are not ordered.

    They may be by warps, copies or MMAs, in any blocks. Order is decided by happens-before, so the
    simulated result may well be right. Two atomic accesses do not race, nor do two stores of the
    same bytes, nor does a load from TMEM whose value nothing uses. Initializing an mbarrier and
    freeing TMEM count as writes. A read of the previous kernel's result must come after
    `griddepcontrol_wait`, in a kernel that calls it.

    Two `tcgen05` MMAs need no wait between them only if they have the same accumulator address, M
    and N. An MMA follows an earlier copy to TMEM; loads, stores and copies follow nothing without a
    wait, even in one warp. An arrival at cluster scope hands over a store into another block only
    to a wait at cluster scope.
    """,
)
MISSING_PROXY_FENCE = Rule(
    "missing-proxy-fence",
    help="call plgpu.commit_smem() between the two",
    doc="""A copy or an MMA accesses SMEM that a thread has written, with no proxy fence in between.

    Those go through the async proxy, and may see older data even after a barrier (PTX ISA, "Async
    proxy").
    """,
)
SKIPPED_PHASE = Rule(
    "skipped-phase",
    help="wait for every phase, and signal the barrier again only once all waiters have passed",
    doc="""A warp that waits on an mbarrier can miss one of its phases.

    A wait names only the parity of a phase. If the next phase can end before the wait, the warp
    hangs; if it has not seen the last one end, it may go on too early.
    """,
)
UNINITIALIZED_MEMORY = Rule(
    "uninitialized-memory",
    help="write it first; for an accumulator, pass accumulate=False to the first MMA",
    doc="""SMEM, TMEM or an output that nothing has written reaches an output or an address.

    Reading such memory is no fault if the values are discarded, as with padding. The simulator
    tells the two apart by running the kernel again with other values there.
    """,
)
OUTSIDE_BUFFER = Rule(
    "outside-buffer",
    help="keep dynamic indices within the buffer: slices neither wrap nor clamp",
    doc="""An access is within SMEM or TMEM, but outside the buffers that its statement names.

    Each operand of an MMA is held to its own buffer, and a barrier to its array. This needs
    Warpgroup semantics, under which the buffers are known.
    """,
)
# JAX lets kernels break the rules from here on, and they need not go wrong.
MISSING_TCGEN05_FENCE = Rule(
    "missing-tcgen05-fence",
    severity="warning",
    help="create the barrier between the two with orders_tensor_core=True",
    doc="""Two accesses to TMEM are ordered only by a barrier that does not order the tensor cores.

    The PTX ISA asks for a `tcgen05.fence` on each side of the barrier. Loads and stores are not
    held to this within their own warpgroup, where JAX emits no fences.
    """,
)
WGMMA_REGISTERS = Rule(
    "wgmma-registers",
    severity="warning",
    help="call plgpu.wgmma_wait(0) before the accumulator is read",
    doc="""An accumulator is used before its `wgmma` has been waited for.

    The PTX ISA leaves that undefined, and also a first `wgmma` with no `wgmma.fence` before it.
    Two `wgmma`s of different shapes on the same registers need a fence or a wait between them.

    A use is a store, a branch or another `wgmma` that depends on the value. Arithmetic alone is not
    reported, since LLVM may move it above a wait that the kernel has. ptxas then adds a wait where
    it needs one, and says so in an advisory.
    """,
)
EARLY_EXIT = Rule(
    "early-exit",
    severity="warning",
    help="end the kernel with an arrival at a ClusterBarrier, and a wait for it",
    doc="""A block can exit while another block of its cluster still accesses its SMEM.

    That memory lasts only as long as the block. Arrivals at its mbarriers count too.
    """,
)
UNFINISHED_COPY = Rule(
    "unfinished-copy",
    severity="warning",
    help="call plgpu.wait_smem_to_gmem(0, wait_read_only=True) before the kernel ends",
    doc="""A block can exit while one of its own copies still reads its SMEM.

    The next block may get that memory. The ISA does not say whether the hardware waits. Some of
    JAX's own kernels count on it, and are not reported.
    """,
)
MISSING_CANCEL_FENCE = Rule(
    "missing-cancel-fence",
    severity="warning",
    help="call plgpu.commit_smem() between the two, or use plgpu.dynamic_scheduling_loop",
    doc="""`try_cluster_cancel` overwrites a response that has been read, with no proxy fence since.

    The ISA's example for `clusterlaunchcontrol.try_cancel` has such a fence.
    """,
)
NARROW_SCOPE = Rule(
    "narrow-scope",
    severity="warning",
    help="send the values with plgpu.async_store_smem",
    doc="""A store into another block's SMEM is handed over to that block only at CTA scope.

    The PTX ISA asks for cluster scope on both the arrival and the wait. JAX gives a
    `ClusterBarrier` neither, so this is what a store through `plgpu.cluster_ref` gets. So does a
    store to GMEM that another block reads after such a barrier.
    """,
)
UNWRITTEN_OUTPUT = Rule(
    "unwritten-output",
    severity="warning",
    help="have the grid and the stores cover the whole output, rounding the number of blocks up "
    "with pl.cdiv; if a part is meant to stay as it is, as in a workspace, pass the array as a "
    "ref",
    doc="""The kernel ends, and nothing has written a part of one of its outputs.

    On a GPU, that part holds whatever was in the memory before. The message gives the rows, or the
    indices along each axis. It stands at the last store to the output, or else at the kernel.
    """,
)
LOAD_OUTSIDE_ARRAY = Rule(
    "load-outside-array",
    severity="warning",
    help="check the indices of the copy's source; if the zeros are meant, turn this rule off",
    doc="""A TMA copy from GMEM lies wholly outside its array, and so loads only zeros.

    That is legal, but mostly comes from a wrong index. A copy that reaches only partly beyond the
    edge is not reported, nor is an im2col copy that lies in the padding of its images.
    """,
)
UNFENCED_REFILL = Rule(
    "unfenced-refill",
    severity="warning",
    help="call plgpu.commit_smem() after the read, before the buffer is released or copied into",
    doc="""A TMA copy overwrites SMEM that a thread has read, with no proxy fence in between.

    The copy goes through the async proxy, so a barrier alone does not keep it behind the read.
    `emit_pipeline` leaves the fence out unless it stores an output at each step, and
    `emit_pipeline_warp_specialized` has none before it releases a stage. There, call `commit_smem`
    in the body, after its reads. The kernels that come with JAX are not reported.
    """,
)
UNFENCED_ASYNC_STORE = Rule(
    "unfenced-async-store",
    severity="warning",
    help="call plgpu.commit_smem() after the wait for the data, before the MMA or the copy",
    doc="""An MMA or a TMA copy accesses SMEM that `st.async` or `cp.async` wrote, with no fence.

    `async_store_smem` and copies without TMA use those two. They end on a barrier as a TMA copy
    does, but the PTX ISA does not put them in the async proxy.
    """,
)
MISSING_TMEM_WAIT = Rule(
    "missing-tmem-wait",
    severity="warning",
    help="wait for the first access to TMEM before the second",
    doc="""TMEM is overwritten with no wait for its last read, as many kernels do.

    One is a store by the warp that has loaded the columns and has used their value. The other is a
    copy of scales or sparse metadata behind the MMA that reads the old ones. The PTX ISA orders
    neither pair.
    """,
)
EARLY_ACCESS = Rule(
    "early-access",
    severity="warning",
    help="call plgpu.griddepcontrol_wait() first",
    doc="""A kernel that calls `griddepcontrol_wait` accesses GMEM before that call.

    Such a kernel starts while the previous one still runs. An early write is reported, since its
    buffer can be memory that the other kernel still uses. An early read is reported if the kernel
    keeps no input for after the wait. One of a result that the simulator saw the previous kernel
    give is a `race`.
    """,
)
INPUT_OVERWRITTEN = Rule(
    "input-overwritten",
    severity="warning",
    help="write to an output; to update an array in place, pass it in inout_shape",
    doc="""The kernel writes an input that is not aliased to an output.

    Pallas refuses such a kernel, but `as_gpu_kernel` does not. On a GPU the write changes an array
    that JAX takes to be constant. In the simulator it is lost, and the reads before it are not
    checked for races.
    """,
)
CHECKS = (
    RACE,
    MISSING_PROXY_FENCE,
    SKIPPED_PHASE,
    UNINITIALIZED_MEMORY,
    OUTSIDE_BUFFER,
    MISSING_TCGEN05_FENCE,
    WGMMA_REGISTERS,
    EARLY_EXIT,
    UNFINISHED_COPY,
    MISSING_CANCEL_FENCE,
    NARROW_SCOPE,
    UNWRITTEN_OUTPUT,
    LOAD_OUTSIDE_ARRAY,
    UNFENCED_REFILL,
    UNFENCED_ASYNC_STORE,
    MISSING_TMEM_WAIT,
    EARLY_ACCESS,
    INPUT_OVERWRITTEN,
)

"""Moves the accumulators of all `wgmma`s into TMEM, and multiplies there."""

import itertools

from jaxlib.mlir import ir
from jaxlib.mosaic.python import mosaic_gpu

from mosaic_passes.analysis.runners import groups_that_run
from mosaic_passes.hardware.product import LHS, RHS
from mosaic_passes.hardware.targets import TMEM_LANES, WARPGROUP_THREADS
from mosaic_passes.ir import dialect, vectors
from mosaic_passes.ir.buffers import TMEM_ALLOC
from mosaic_passes.ir.kernel import Kernel
from mosaic_passes.ir.layouts import WGMMA_LAYOUT
from mosaic_passes.ir.mma import WGMMA, Mma
from mosaic_passes.ir.ops import attribute_value, element_bits, position, producer, uses
from mosaic_passes.rewrites.common import emit
from mosaic_passes.rewrites.common.allocator import Allocator
from mosaic_passes.rewrites.common.rewrite import Cost, Declined, Outcome
from mosaic_passes.rewrites.common.staging import fence_store
from mosaic_passes.rewrites.retarget import wgmma_ops
from mosaic_passes.rewrites.retarget.to_tcgen05 import pieces, unlinking
from mosaic_passes.rewrites.retarget.to_tcgen05.completion import Completion, fence
from mosaic_passes.rewrites.retarget.to_tcgen05.homes import Home, Homes, filler_of
from mosaic_passes.rewrites.retarget.to_tcgen05.storage import InSmem, Storage
from mosaic_passes.rewrites.retarget.to_tcgen05.webs import BARRIER, Link, Use, Web, find_webs
from mosaic_passes.rules.layout.layout_inference import REFUSED
from mosaic_passes.rules.layout.wording import pallas_name


def replace_wgmmas(kernel: Kernel) -> Outcome:
    return _Port(kernel).apply()


class _Port:
    """Creating one only plans."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._syncs = kernel, wgmma_ops.syncs_of(kernel)
        mmas = wgmma_ops.wgmmas_of(kernel)
        if not kernel.warpgroups:
            raise Declined("the launch's block is not a known number of warpgroups")
        if any(attribute_value(op, "collective") for op in kernel.ops(TMEM_ALLOC)):
            raise Declined("the kernel's other MMAs are collective, and the two kinds cannot mix")
        self._webs = find_webs(kernel, mmas)
        self._tall = pieces.ops_on_tall_values(self._webs)
        self._obstacle = next(filter(pieces.needs_wgmma_layout, self._tall), None)

        runners = [n for mma in mmas for n in groups_that_run(kernel, mma.op, WARPGROUP_THREADS)]
        self._allocator = allocator = Allocator(kernel)
        self._completion = Completion(allocator, kernel.warpgroups)
        self._storage = Storage(allocator, max(runners, default=0) - min(runners, default=0) + 1)
        most_rows = pieces.WGMMA_ROWS if self._obstacle else TMEM_LANES
        self._homes = Homes(self._webs, self._storage, most_rows)
        allocator.require_fit(new_tmem_columns=self._storage.columns)

    def apply(self) -> Outcome:
        launch, completion = self._kernel.root, self._completion
        cost = Cost(self._allocator.commit().smem_bytes, self._storage.columns)
        outcome = Outcome(self._description(), cost)
        if not self._obstacle and any(map(pieces.is_bound_to_wgmma_layout, self._tall)):
            launch.attributes[REFUSED] = ir.UnitAttr.get()
        waits = [sync.op for sync in self._syncs if sync.kind == "wait" and not sync.running]
        # After a group without an MMA, any wait may be one for the latest MMA.
        waits += wgmma_ops.empty_commits(self._syncs)
        body = launch.regions[0].blocks[0]
        end = body.operations[len(body.operations) - 1].operation
        for op in (*waits, end):
            with ir.InsertionPoint(op), op.location:
                completion.wait_for(None)
        with ir.InsertionPoint.at_block_begin(body):
            completion.set_up()
            self._storage.set_up(end)
        # Where they meet before one op, loads come before stores, and those before the MMA.
        self._load()
        fresh = self._store()
        for web in self._webs:
            for mma, link in web.updates:
                with ir.InsertionPoint(mma.op), mma.op.location:
                    self._multiply(mma, link, web, accumulates=mma.op not in fresh)
        for sync in self._syncs:
            sync.op.erase()
        unlinking.erase_links([link for web in self._webs for link in web.links], body)
        completion.finish(body)
        return outcome

    def _load(self) -> None:
        for web, home in self._homes.of.items():
            for load in web.loads:
                with ir.InsertionPoint(load.before), load.users[0].op.location:
                    self._completion.wait_for(home)
                    loaded = home.load()
                for user, number in load.users:
                    user.operands[number] = loaded

    def _store(self) -> list[ir.Operation]:
        """Returns the MMAs that start from zero, and so need no store."""
        fresh = []
        for web, home in self._homes.of.items():
            for use in web.stores:
                value = _without_fence(use)
                if use.op.name == WGMMA and _is_zero(value):
                    fresh.append(use.op)
                    continue
                with ir.InsertionPoint(use.op), use.op.location:
                    self._completion.wait_for(home)
                    home.store(value)
        return fresh

    def _multiply(self, mma: Mma, link: Link, web: Web, accumulates: bool) -> None:
        home, stage = self._homes.of[web], self._homes.stage_of(mma, link, web)
        lhs, rhs = mma.operand(LHS), mma.operand(RHS)
        if stage:
            self._completion.wait_for(stage)
        if isinstance(stage, InSmem):
            lhs = self._through_smem(lhs, stage)
        elif stage:
            stage.store(lhs)
        if _has_several_kinds(home):
            self._completion.wait_for(home)
        # One thread issues the MMA for all, and none may still be waiting on the barrier it reuses.
        emit.warpgroup_barrier()
        fence("after")
        flag, k = dialect.constant(emit.integer(1), accumulates), rhs.type.shape[0]
        top, left = link.corner
        for rows, columns in itertools.product(*home.grid.covered_by(mma, link)):
            own = range(rows.start - top, rows.stop - top)
            if isinstance(stage, Home):
                a = stage.buffers[own, range(k)].view
            else:
                a = emit.subview(lhs, [own.start, 0], [len(own), k])
            b = emit.subview(rhs, [0, columns.start - left], [k, len(columns)])
            new = mosaic_gpu.tcgen05_mma(home.buffers[rows, columns].view, a, b, flag).operation
            wgmma_ops.copy_marks(mma.op, new)
        self._completion.commit(home, stage or home)

    def _through_smem(self, lhs: ir.Value, stage: InSmem) -> ir.Value:
        is_fast = element_bits(lhs.type) in (16, 32) and WGMMA_LAYOUT.tiles_shape(lhs.type.shape)
        view = stage.own_view()
        fence_store(mosaic_gpu.vector_store(lhs, view, optimized=is_fast), self._kernel)
        emit.ptx("fence.proxy.async.shared::cta;")
        return view

    def _description(self) -> str:
        count = sum(len(web.updates) for web in self._webs)
        parts = [
            f"replaced {count} wgmmas by tcgen05_mma, with their accumulators in TMEM"
            if count > 1
            else "replaced the wgmma by a tcgen05_mma, with its accumulator in TMEM",
            *map(str, self._homes.stages),
        ]
        if op := self._obstacle:
            parts.append(
                f"{TMEM_LANES} rows take two MMAs, since the {pallas_name(op)} on line "
                f"{position(op).line} needs the layout of wgmma"
            )
        return "; ".join(parts)


def _has_several_kinds(home: Home) -> bool:
    """Only MMAs of one kind queue up behind each other."""
    mmas = (mma for web in home.webs for mma, _ in web.updates)
    return len({mma.operand(RHS).type.element_type for mma in mmas}) > 1


def _without_fence(use: Use) -> ir.Value:
    """Pallas hides the first value of an accumulator from LLVM, for the sake of `wgmma.fence`."""
    op = producer(use.value)
    if op and op.name == BARRIER and len(op.operands) == len(uses(op.results[0])) == 1:
        emit.replace(op, op.operands[0])
    return use.value


def _is_zero(value: ir.Value) -> bool:
    op = producer(scalar) if (scalar := filler_of(value)) else None
    if not op or op.name != vectors.CONSTANT:
        return False
    number = op.attributes["value"]
    return isinstance(number, ir.FloatAttr | ir.IntegerAttr) and number.value == 0

"""Whether a block outlives the accesses to its shared memory."""

from mosaic_sim.checks.findings import Checks, Finding
from mosaic_sim.checks.opcodes import Stream
from mosaic_sim.checks.order import ACTOR, Order
from mosaic_sim.checks.races import Place, RaceDetector
from mosaic_sim.checks.reports import Side
from mosaic_sim.checks.shadow import Shadow
from mosaic_sim.machine.masks import WARPS
from mosaic_sim.machine.state import Block
from mosaic_sim.ptx.types import Array

_BECAUSE = "a block must not exit until its peers have completed their accesses to its SMEM"
_OWNED = "shared memory is a block's own only while that block executes"
# Of what completes on an mbarrier, these are taken to come from a peer.
_FROM_PEERS = ("multicast", "st.async", "red.async")


def check_exits(races: RaceDetector, places: list[Place]) -> None:
    """Once the cluster has ended: what a block's warps never learned of can outlast them."""
    order, checks = races.order, races.checks
    for block, shadow, *_ in places:
        warps = order.warps_in(block)
        known = order.clocks[warps].max(axis=0)
        readers = [(Stream.BULK_STORE, w // WARPS) for w in range(warps.start, warps.stop, WARPS)]
        for stamp in shadow.unknown_reads(known, readers):
            message = f"{block.name} can exit while this copy still reads its shared memory"
            site = order.instruction_of(stamp).site
            checks.report(Finding("unfinished-copy", message), site, because=_OWNED)
        if len(order.cluster.blocks) > 1:
            _check_peers(order, checks, block, shadow, known)


def _check_peers(order: Order, checks: Checks, block: Block, shadow: Shadow, known: Array) -> None:
    for stamp, is_write in shadow.unknown_to(known):
        instruction = order.instruction_of(stamp)
        stream, warp = order.owner(stamp & ACTOR)
        if warp is None:
            is_from_peer = any(part in instruction.opcode for part in _FROM_PEERS)
        else:
            is_from_peer = order.block_of(warp) is not block
        if is_from_peer:
            who = None if warp is None else order.describe(warp)
            side = Side(stream, who, is_write, instruction.site)
            message = f"{block.name} can exit while {side} its shared memory"
            checks.report(Finding("early-exit", message), side.site, who, _BECAUSE)
    for guest, (epoch, site) in order.remote_arrivals[block].items():
        if known[order.actor(Stream.WARP, guest)] < epoch:
            who = order.describe(guest)
            message = f"{block.name} can exit before {who} arrives at one of its mbarriers"
            checks.report(Finding("early-exit", message), site, who, _BECAUSE)

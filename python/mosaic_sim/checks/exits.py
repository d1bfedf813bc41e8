"""Whether a block outlives the accesses to its shared memory."""

from mosaic_sim.checks.findings import Checks, Finding
from mosaic_sim.checks.opcodes import Stream
from mosaic_sim.checks.order import ACTOR, Order
from mosaic_sim.checks.races import Place
from mosaic_sim.checks.reports import Side

_BECAUSE = "a block must not exit until its peers have completed their accesses to its SMEM"
_OWNED = "shared memory is a block's own only while that block executes"
# Of what completes on an mbarrier, these are taken to come from a peer.
_FROM_PEERS = ("multicast", "st.async", "red.async")


def check_exits(order: Order, checks: Checks, places: list[Place]) -> None:
    """Once the cluster has ended: what a block's warps never learned of can outlast them."""
    for place in places:
        _check_own_copies(order, checks, place)
        if len(order.cluster.blocks) > 1:
            _check_peers(order, checks, place)


def _check_own_copies(order: Order, checks: Checks, place: Place) -> None:
    block = place.block
    readers = [
        (Stream.BULK_STORE, order.warps_of(group, (0,))[0] // 4) for group in block.warpgroups
    ]
    for stamp in place.shadow.unknown_reads(order.known_to(block), readers):
        message = f"{block.name} can exit while this copy still reads its shared memory"
        checks.report(
            Finding("unfinished-copy", message), order.instruction_of(stamp).site, because=_OWNED
        )


def _check_peers(order: Order, checks: Checks, place: Place) -> None:
    block = place.block
    known = order.known_to(block)
    for stamp, is_write in place.shadow.unknown_to(known):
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

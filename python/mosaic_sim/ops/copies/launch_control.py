"""`clusterlaunchcontrol`, with which a cluster takes over the work of one not yet launched."""

import functools

import numpy as np

from mosaic_sim.machine import spaces
from mosaic_sim.machine.mbarrier import mbarrier_in
from mosaic_sim.machine.state import Block, Cluster, Move, Outcome, Threads, Wait
from mosaic_sim.ops.copies.receivers import COMPLETE_TX, Receivers
from mosaic_sim.ops.decoding import Op, Step, instruction
from mosaic_sim.ops.operands import Reader, address_reader, reader, vector_writer, writer
from mosaic_sim.ptx.errors import UndefinedBehavior
from mosaic_sim.ptx.types import Array

# The response is opaque. Ours is four words: x, y and z of the first block, and one of these.
_CANCELED, _FAILED = 0xC1C0_0001, 0xC1C0_0000
_RESPONSE_BYTES = 16


class _Responses:
    """What a block has learned from them."""

    has_seen_failure = False


def _cancel(cluster: Cluster, receivers: Receivers, has_spare_clusters: bool) -> None:
    origin = cluster.device.take_cluster() if has_spare_clusters else None
    if origin:
        cluster.steps = 0
    response = np.array([*origin, _CANCELED] if origin else [0, 0, 0, _FAILED], np.uint32)
    receivers.deliver(
        response.view(np.uint8), lambda shared, data: shared.write(receivers.offset, data)
    )


def _own_offset(t: Threads, address: int, space: str) -> int:
    block, offset = spaces.locate_shared(t, address, space)
    if block is not t.block:
        raise UndefinedBehavior(f"try_cancel needs its own block's addresses, not {block.name}'s")
    return offset


def _check_request(t: Threads, blocks: list[Block]) -> None:
    if t.block.unit(_Responses).has_seen_failure:
        raise UndefinedBehavior("a block that has seen try_cancel fail must not try again")
    for block in blocks:
        if block.has_exited:
            raise UndefinedBehavior(f"try_cancel is multicast to {block.name}, which has exited")


@instruction("clusterlaunchcontrol.try_cancel")
def _try_cancel(op: Op) -> Step:
    """As on an idle GPU, the clusters that fit at once all start before any can be canceled."""
    op.ignore("async", COMPLETE_TX, "b128")
    space, multicasts = op.space(), op.flag("multicast::cluster::all")
    addresses = [address_reader(operand, space) for operand in op.operands]

    def step(t: Threads) -> Outcome:
        cluster, device = t.block.cluster, t.block.device
        first_wave = device.resident_clusters
        has_spare_clusters = device.cluster_count > first_wave
        if has_spare_clusters and device.clusters_taken < first_wave:
            launched = Wait(
                lambda: device.clusters_taken >= first_wave,
                lambda: "waiting for other clusters to start",
                is_global=True,
            )
            return [Move(t.mask, t.pc, launched)]
        _check_request(t, blocks := cluster.blocks if multicasts else [t.block])
        for lane in t.mask.lanes.tolist():
            offset, barrier = (_own_offset(t, int(read(t)[lane]), space) for read in addresses)
            t.block.shared.check(offset, _RESPONSE_BYTES, "write", alignment=_RESPONSE_BYTES)
            receivers = Receivers(offset, [(b, mbarrier_in(b, barrier)) for b in blocks])
            t.defer(functools.partial(_cancel, cluster, receivers, has_spare_clusters))
        return None

    return step


def _words_reader(op: Op) -> Reader:
    """Gives the four words of a response, each as a row of 128."""
    response = reader(op.operands[1], op.choice("b128"))

    def read(t: Threads) -> Array:
        words = response(t).view(np.uint32).reshape(-1, 4).T
        if not np.isin(words[3, t.mask.lanes], (_CANCELED, _FAILED)).all():
            raise UndefinedBehavior("query_cancel got 16 bytes that are no response of try_cancel")
        return words

    return read


@instruction("clusterlaunchcontrol.query_cancel.is_canceled")
def _is_canceled(op: Op) -> Step:
    write, words = writer(op.operands[0], op.choice("pred")), _words_reader(op)

    def step(t: Threads) -> None:
        write(t, canceled := words(t)[3] == _CANCELED)
        if not canceled[t.mask.lanes].all():
            t.block.unit(_Responses).has_seen_failure = True

    return step


@instruction("clusterlaunchcontrol.query_cancel")
def _first_block(op: Op) -> Step:
    names = [f"get_first_ctaid::{axis}" for axis in "xyz"]
    name = op.choice(*names, "get_first_ctaid")
    rows = [names.index(name)] if name in names else [0, 1, 2, 3]
    op.flag("v4")
    write, words = vector_writer(op.operands[0], op.choice("b32")), _words_reader(op)

    def step(t: Threads) -> None:
        response = words(t)
        if (response[3, t.mask.lanes] == _FAILED).any():
            raise UndefinedBehavior("the request to cancel a cluster failed, so it names no block")
        write(t, response[rows])

    return step

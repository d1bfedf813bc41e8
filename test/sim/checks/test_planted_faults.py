"""The simulator can fail: each way in which a rewrite could compile and be wrong is caught.

A test first sees the kernel come out right, then breaks the rewrite, and runs it again. That run is
without the checks for races, so that the result itself has to show the fault.
"""

import contextlib

import pytest
from jaxlib.mlir import ir

from mosaic_opt import KernelError
from mosaic_passes.analysis import signs
from mosaic_passes.rewrites.common import allocator, copies, emit, remote_stores, staging
from mosaic_passes.rewrites.fit.copies import metadata
from mosaic_passes.rewrites.pad_transfers import rewrite
from support.kernels import sparse
from support.kernels.transfers import Swap


def simulate(case, checks=True):
    assert case.assert_simulates_right(legalize=True, lockstep=False, checks=checks)


def assert_wrong_numbers(case):
    with pytest.raises(AssertionError, match="Mismatched elements"):
        simulate(case, checks=False)


def assert_fault(case, rule, text):
    with pytest.raises(KernelError, match=text) as caught:
        simulate(case, checks=False)
    assert [d.rule for d in caught.value.diagnostics if d.severity == "error"] == [rule]


def test_an_accumulator_that_grows_over_the_metadata(monkeypatch):
    grow = allocator._Arena.grow

    def grow_tmem_in_place(arena, buffer, size, may_overlap=False):
        if arena.alignment != allocator.TMEM_ALIGNMENT:
            return grow(arena, buffer, size, may_overlap)
        arena.size += (added := size - arena.block_of(buffer).size)
        return added

    simulate(case := sparse.single())
    monkeypatch.setattr(allocator._Arena, "grow", grow_tmem_in_place)
    assert_fault(case, "undefined-behavior", "metadata")


def test_zero_metadata_in_the_padding_rows(monkeypatch):
    simulate(case := sparse.single())
    monkeypatch.setattr(metadata.RepeatedCopy, "apply", lambda _: None)
    assert_fault(case, "undefined-behavior", "metadata.* row 64")


def test_more_bytes_copied_than_the_barrier_expects(monkeypatch):
    split = copies.split

    def copy_more(copy, *args):
        if copy.view.value.type.element_type == ir.F16Type.get(copy.op.context):
            [piece] = split(copy, *args)
            return [piece, piece.clone(ir.InsertionPoint(piece))]
        return split(copy, *args)

    simulate(case := sparse.single())
    monkeypatch.setattr(copies, "split", copy_more)
    assert_fault(case, "deadlock", "bytes more than it expects")


def test_a_transfer_that_announces_the_padded_size(monkeypatch):
    arrive = remote_stores._arrive
    simulate(case := Swap((3, 5)).case())
    monkeypatch.setattr(
        remote_stores, "_arrive", lambda what, barrier, _: arrive(what, barrier, 512)
    )
    assert_fault(case, "deadlock", "452 bytes")


def test_padding_over_a_neighbour(monkeypatch):
    simulate(case := Swap((30,), buffer_shape=(200,), corner=(0,)).case())
    monkeypatch.setattr(rewrite, "can_pad", lambda *_: True)
    assert_wrong_numbers(case)


def test_a_missing_permutation(monkeypatch):
    view = staging.Staging.view
    simulate(case := Swap((100,)).case())
    monkeypatch.setattr(staging.Staging, "view", lambda self, *_: view(self))
    assert_wrong_numbers(case)


@pytest.mark.parametrize(
    "case",
    [
        sparse.single(staged=True, auto_barriers=False),
        Swap((256,), "float16", auto_barriers=False).case(),
    ],
    ids=["padded MMA", "transfer"],
)
def test_staging_without_barriers(monkeypatch, case):
    simulate(case)
    monkeypatch.setattr(staging, "fence_store", lambda *_: None)
    monkeypatch.setattr(emit, "between_barriers", contextlib.nullcontext)
    assert_wrong_numbers(case)


def test_an_unsigned_maximum_of_signed_values(monkeypatch):
    simulate(case := Swap((36,), "int32", atomic="max").case())
    monkeypatch.setattr(remote_stores.Transfer, "compares_signed", False)
    # Otherwise mosaic-keep-signs would mend the op that the padded transfer leaves.
    monkeypatch.setattr(signs, "is_signed", lambda op: None)
    assert_wrong_numbers(case)

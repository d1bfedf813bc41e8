"""A seeded sample of `tools/dev.py benchmark mutations`."""

import random

import pytest

from support import mutations
from support.mutation_survivors import reading_of

each_kernel = pytest.mark.parametrize("name", mutations.KERNELS)


def one_of_each_kind(mutants, seed):
    return {m.kind: m for m in random.Random(seed).sample(mutants, len(mutants))}.values()


@each_kernel
def test_a_needed_wait_fence_or_arrival_cannot_be_removed_unnoticed(name):
    recording = mutations.record(name)
    assert recording.without().outcome == mutations.SURVIVED
    needed = [mutant for mutant in recording.mutants if not reading_of(recording.ptx, mutant)]
    sample = one_of_each_kind(needed, seed=name)
    assert len(sample) >= 7
    assert [mutant for mutant in sample if not recording.without(mutant).is_caught] == []


@pytest.mark.parametrize("name", ["hopper", "blackwell"])
def test_the_barriers_around_a_proxy_fence_stand_in_for_each_other(name):
    recording = mutations.record(name)
    mutants = recording.mutants
    twins = next(
        (before, after)
        for before, fence, after in zip(mutants, mutants[1:], mutants[2:], strict=False)
        if (before.kind, fence.kind, after.kind) == ("bar.sync", "fence.proxy.async", "bar.sync")
    )
    assert [recording.without(twin).outcome for twin in twins] == [mutations.SURVIVED] * 2
    assert recording.without(*twins).outcome == mutations.FINDING

import resource

from mosaic_opt.jax_internals.frames import with_room

CALLS = 200


def calls_at_depth(depth):
    """A loop of calls at each depth, so that some lie at the end of a chunk of frames."""
    return sum([(lambda: 1)() for _ in range(CALLS)]) + (calls_at_depth(depth - 1) if depth else 0)


def test_calls_at_any_depth_map_no_new_memory():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    assert with_room(lambda: calls_at_depth(599)) == 600 * CALLS
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < CALLS

import resource

from mosaic_opt.jax_internals.frames import with_room

CALLS = 200


def one(*args, a=0, b=0, c=0, d=0, e=0, f=0, g=0, h=0, i=0, j=0, k=0, m=0, n=0, o=0, p=0, q=0):
    """Its frame is larger than its caller's, so at some depth it begins a new chunk."""
    return 1


def calls_at_depth(depth):
    total = 0
    for _ in range(CALLS):
        total += one()
    return total + (calls_at_depth(depth - 1) if depth else 0)


def test_calls_at_any_depth_map_no_new_memory():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    assert with_room(lambda: calls_at_depth(599)) == 600 * CALLS
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < CALLS

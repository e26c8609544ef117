import gc

from mpkc.support.collector import rare_collections


def test_compiles_that_overlap_leave_the_collector_as_it_was():
    """The first to start also ends first, as may happen with two threads."""
    before = gc.get_threshold()
    first, second = rare_collections(), rare_collections()
    first.__enter__()
    second.__enter__()
    assert gc.get_threshold()[0] > before[0]
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert gc.get_threshold() == before

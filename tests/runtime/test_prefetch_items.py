"""`prefetch_items`, which runs an iterator ahead on another thread."""

import threading
from itertools import count

import pytest

from muap_fast.runtime.threads import prefetch_items


def test_items_and_exception_arrive_in_order():
    def generate_items():
        yield from [0, None, []]
        raise ValueError("broken")

    prefetched = prefetch_items(generate_items(), depth=8)
    assert [next(prefetched) for _ in range(3)] == [0, None, []]
    with pytest.raises(ValueError, match="broken"):
        next(prefetched)


def test_prefetching_is_bounded_by_depth():
    produced = []
    depth_reached = threading.Event()

    def generate_items():
        for index in count():
            produced.append(index)
            if index == 3:
                depth_reached.set()
            yield index

    prefetched = prefetch_items(generate_items(), depth=3)
    assert next(prefetched) == 0
    assert depth_reached.wait(30)
    prefetched.close()
    assert produced == [0, 1, 2, 3]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("loader")]

"""Work that one task shares with the spare core."""

import threading
from contextvars import Context

import pytest

from rilievo.server.cores import has_spare_core, map_with_spare_core


def run_with_spare_core(function, items):
    context = Context()
    context.run(has_spare_core.set, True)
    return context.run(map_with_spare_core, function, items)


def test_items_run_concurrently_without_a_further_spare_core_and_keep_their_order():
    barrier = threading.Barrier(2, timeout=30)

    def process_item(item):
        barrier.wait()
        return item, has_spare_core.get()

    assert run_with_spare_core(process_item, range(4)) == [(index, False) for index in range(4)]


def test_error_is_that_of_the_first_failing_item():
    with pytest.raises(ValueError, match="second"):
        run_with_spare_core(int, ["1", "second", "3", "fourth"])

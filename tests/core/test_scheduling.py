"""The order in which `WorkerPool` runs, pauses and cancels tasks. No assertion depends on a duration."""

import asyncio
import threading
import time
from contextlib import closing

import pytest

from rilievo.errors import OverloadedError
from rilievo.server import scheduler, workers
from rilievo.server.requester import Requester, current_requester
from rilievo.server.scheduler import Scheduler, run_checkpoint
from rilievo.server.workers import MAX_QUEUED_PER_THREAD, MAX_STARTED_PER_THREAD, WorkerPool

TIMEOUT_S = 30


@pytest.fixture
def pool(monkeypatch):
    """A pool for one core, without demotion and starvation prevention unless a test enables them."""
    monkeypatch.setattr(workers, "MAX_SHORT_TASK_S", 3600)
    monkeypatch.setattr(scheduler, "STARVATION_INTERVAL_S", 3600)
    monkeypatch.setattr(scheduler, "TIME_SLICE_S", 0)
    with closing(WorkerPool(1, Scheduler(1))) as worker_pool:
        yield worker_pool


def start_task(pool, key_id, workload, function, *args):
    async def run_as_requester():
        current_requester.set(Requester(key_id, workload))
        return await pool.run(function, *args)

    return asyncio.create_task(run_as_requester())


def run_with_timeout(function):
    return asyncio.run(asyncio.wait_for(function(), TIMEOUT_S))


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def append_endlessly(steps, label, checkpoint=run_checkpoint):
    while True:
        steps.append(label)
        time.sleep(0.001)
        checkpoint()


def count_steps_during_sleep(steps):
    initial_count = len(steps)
    time.sleep(0.05)
    return len(steps) - initial_count


@pytest.mark.parametrize("workload", ["short", "live"])
def test_long_task_pauses_for_short_task_and_then_resumes(pool, workload):
    async def run_scenario():
        start_task(pool, "a", "long", append_endlessly, steps := [], "video")
        await wait_until(lambda: steps)
        assert await start_task(pool, "a", workload, count_steps_during_sleep, steps) <= 1  # until its checkpoint
        steps.clear()
        await wait_until(lambda: len(steps) > 3)

    run_with_timeout(run_scenario)


def test_long_task_advances_while_short_task_occupies_every_core(pool, monkeypatch):
    monkeypatch.setattr(scheduler, "STARVATION_INTERVAL_S", 0.01)
    release_event = threading.Event()

    async def run_scenario():
        short_task = start_task(pool, "a", "short", release_event.wait, TIMEOUT_S)
        await start_task(pool, "a", "long", lambda: [run_checkpoint() for _ in range(3)])
        release_event.set()
        assert await short_task

    run_with_timeout(run_scenario)


def test_slow_unmarked_task_is_demoted(pool, monkeypatch):
    monkeypatch.setattr(workers, "MAX_SHORT_TASK_S", 0.01)
    release_event = threading.Event()

    async def run_scenario():
        blocked_task = start_task(pool, "a", "short", release_event.wait, TIMEOUT_S)
        await start_task(pool, "b", "short", release_event.set)
        assert await blocked_task

    run_with_timeout(run_scenario)


def test_queued_tasks_start_in_round_robin_order_of_keys(pool):
    release_event, order = threading.Event(), []

    async def run_scenario():
        tasks = [start_task(pool, "a", "short", release_event.wait, TIMEOUT_S)]
        tasks += [start_task(pool, key_id, "short", order.append, key_id) for key_id in "aaaabbc"]
        await asyncio.sleep(0)
        release_event.set()
        await asyncio.gather(*tasks)

    run_with_timeout(run_scenario)
    assert "".join(order) == "abcabaa"


def test_key_with_full_queue_does_not_exclude_another_key(pool):
    release_event = threading.Event()

    async def run_scenario():
        keys = "a" * (MAX_QUEUED_PER_THREAD + 2) + "b"
        tasks = [start_task(pool, key_id, "short", release_event.wait, TIMEOUT_S) for key_id in keys]
        await asyncio.sleep(0)
        release_event.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    *_, rejected, accepted = run_with_timeout(run_scenario)
    assert (type(rejected), accepted) == (OverloadedError, True)


def test_keys_share_time_equally_and_each_starts_limited_number_of_long_tasks(pool):
    limit = MAX_STARTED_PER_THREAD["long"]

    async def run_scenario():
        labels, steps = [*(("a", index) for index in range(limit + 2)), ("b", 0)], []
        for label in labels:
            start_task(pool, label[0], "long", append_endlessly, steps, label)
        await wait_until(lambda: len(set(steps)) > limit)
        steps.clear()
        await wait_until(lambda: len(steps) >= 40)
        assert set(steps[:40]) == {*labels[:limit], ("b", 0)}
        assert 15 <= steps[:40].count(("b", 0)) <= 25

    run_with_timeout(run_scenario)


@pytest.mark.parametrize("is_paused", [False, True])
def test_cancellation_propagates_after_task_has_stopped(pool, is_paused):
    release_event, steps = threading.Event(), []

    def run_with_cleanup():
        try:
            append_endlessly(steps, "step")
        finally:
            steps.append("cleanup")

    async def run_scenario():
        task = start_task(pool, "a", "long", run_with_cleanup)
        await wait_until(lambda: steps)
        if is_paused:
            start_task(pool, "a", "short", release_event.wait, TIMEOUT_S)
            await asyncio.sleep(0.02)
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), steps[-1]) == (True, "cleanup")
        release_event.set()

    run_with_timeout(run_scenario)


def test_python_loop_waits_for_short_task_although_a_core_is_free(monkeypatch):
    monkeypatch.setattr(workers, "MAX_SHORT_TASK_S", 3600)
    monkeypatch.setattr(scheduler, "TIME_SLICE_S", 3600)

    async def run_scenario():
        start_task(pool, "a", "long", append_endlessly, steps := [], "import", scheduler.yield_interpreter)
        await wait_until(lambda: steps)
        assert await start_task(pool, "a", "short", count_steps_during_sleep, steps) <= 1
        steps.clear()
        await wait_until(lambda: len(steps) > 3)

    with closing(WorkerPool(2, Scheduler(2))) as pool:
        run_with_timeout(run_scenario)

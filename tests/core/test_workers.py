"""`WorkerPool` and the spare core."""

import asyncio
import gc
import threading
import weakref
from contextlib import closing, suppress

import numpy as np

from rilievo.errors import OverloadedError
from rilievo.server.cores import has_spare_core, run_in_background
from rilievo.server.timing import add_stage_time, stage_times_ms
from rilievo.server.workers import MAX_QUEUED_PER_THREAD, WorkerPool
from testkit.server import wait_until


def test_tasks_run_concurrently_in_caller_context():
    barrier = threading.Barrier(3, timeout=30)

    async def run_scenario(workers):
        stage_times_ms.set(stages_ms := {})
        await workers.run(add_stage_time, "work", 2)
        return stages_ms, sorted(await asyncio.gather(*(workers.run(barrier.wait) for _ in range(6))))

    with closing(WorkerPool(3)) as workers:
        assert asyncio.run(run_scenario(workers)) == ({"work": 2}, [0, 0, 1, 1, 2, 2])


def test_full_queue_rejects_task_and_cancelled_task_does_not_run():
    release_event, completed = threading.Event(), []

    async def run_scenario(workers):
        tasks = [asyncio.create_task(workers.run(release_event.wait, 30))]
        tasks += [asyncio.create_task(workers.run(completed.append, i)) for i in range(MAX_QUEUED_PER_THREAD + 1)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.sleep(0)  # the cancellation reaches the executor in the next iteration of the loop
        release_event.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    with closing(WorkerPool(1)) as workers:
        assert isinstance(asyncio.run(run_scenario(workers))[-1], OverloadedError)
    assert completed == list(range(1, MAX_QUEUED_PER_THREAD))


def test_failed_task_releases_input_without_garbage_collection():
    async def run_scenario(workers):
        upload = np.zeros(3)
        reference = weakref.ref(upload)
        with suppress(IndexError):
            await workers.run(lambda data: data[9], upload)
        del upload
        await workers.run(int)
        return reference()

    gc.disable()
    try:
        with closing(WorkerPool(1)) as workers:
            assert asyncio.run(run_scenario(workers)) is None
    finally:
        gc.enable()


def test_only_task_submitted_to_idle_pool_uses_spare_core():
    def is_run_on_spare_thread():
        has_started = threading.Event()
        wait_for_result = run_in_background(has_started.set)
        is_background = has_started.wait(10 if has_spare_core.get() else 0.05)
        wait_for_result()
        return is_background

    async def run_scenario():
        with closing(WorkerPool(2)) as dual_pool, closing(WorkerPool(1)) as single_pool:
            results = await asyncio.gather(dual_pool.run(is_run_on_spare_thread), dual_pool.run(is_run_on_spare_thread))
            return results, await single_pool.run(is_run_on_spare_thread)

    assert asyncio.run(run_scenario()) == ([True, False], False)


def test_sequential_tasks_reuse_one_thread_which_retains_no_input():
    async def run_scenario(workers):
        await asyncio.gather(*(workers.run(barrier.wait) for _ in range(2)))
        thread_ids = {await workers.run(threading.get_ident) for _ in range(4)}
        upload = np.zeros(3)
        reference = weakref.ref(upload)
        await workers.run(len, upload)
        return thread_ids, reference

    barrier = threading.Barrier(2, timeout=30)
    with closing(WorkerPool(2)) as workers:
        thread_ids, reference = asyncio.run(run_scenario(workers))
        assert len(thread_ids) == 1
        wait_until(lambda: reference() is None, "the idle thread to release the input", 10)

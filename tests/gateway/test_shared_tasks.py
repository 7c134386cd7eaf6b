"""`SharedTasks`, with which identical requests share one fit."""

import asyncio

import pytest

from gateway.storage.shared_tasks import SharedTasks


@pytest.mark.parametrize(("cancelled_count", "expected"), [(1, ["started", "finished"]), (2, ["started"])])
def test_task_runs_once_and_stops_only_when_every_caller_is_cancelled(cancelled_count, expected):
    events = []

    async def run_scenario():
        tasks, start_event, release_event = SharedTasks(), asyncio.Event(), asyncio.Event()

        async def fit_face():
            events.append("started")
            start_event.set()
            await release_event.wait()
            events.append("finished")
            return "face"

        callers = [asyncio.create_task(tasks.run_shared("key", fit_face)) for _ in range(2)]
        await start_event.wait()
        for caller in callers[:cancelled_count]:
            caller.cancel()
            await asyncio.wait([caller])
        release_event.set()
        await asyncio.sleep(0)
        return [await caller for caller in callers[cancelled_count:]]

    assert asyncio.run(run_scenario()) == [("face", False)] * (2 - cancelled_count)
    assert events == expected

"""A job worker in its own process, with real DBOS queues and a handler that crashes or blocks on request."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

from gateway.auth.access import ROOT_KEY
from gateway.jobs import batches, workflows
from gateway.jobs.items import JobItem
from gateway.jobs.manager import JobManager
from gateway.jobs.records import JobSpec, Submission
from gateway.storage.tables import open_tables
from rilievo.schemas.base import PageOptions
from rilievo.server.workers import TOTAL_LIMIT_FACTOR
from rilievo.settings import Settings
from testkit.server import wait_until


async def run_item(task, store):
    if task.item.name == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if task.item.name == "block":
        await asyncio.Future()
    return task.item


async def run_worker(directory):
    """At the first start, fill the worker with blocking items of one key, and submit a job of another key.

    Then wait for the end of that job, and print its errors.
    """
    workflows.HEARTBEAT_TIMEOUT_S, batches.MAX_CRASHES = 0, 1
    workflows.count_usable_cores = lambda: 1
    settings = Settings(data_dir=directory, encryption_key="0" * 64)
    handlers = {"sequence": SimpleNamespace(get_services=lambda _: [], run=run_item)}
    faces = SimpleNamespace(hash_photos=lambda _: ["0"])
    manager = JobManager(settings, open_tables(settings), faces, handlers, run_jobs=True)

    async def submit_item(key_id, name):
        spec = JobSpec(kind="sequence", options={}, pack=None)
        await asyncio.to_thread(manager.submit, Submission(key_id, spec, [JobItem(name, name, b"")], time.time()))

    def find_ended_jobs():
        return [job for job in manager.store.list_jobs(ROOT_KEY, PageOptions(limit=1000)).items if job.state == "done"]

    async with manager.open(None):
        if not manager.store.has_unfinished():
            for _ in range(TOTAL_LIMIT_FACTOR * batches.MIN_BATCHES):
                await submit_item("backlogged", "block")
            await submit_item("other", "crash")
        [job] = await asyncio.to_thread(wait_until, find_ended_jobs, "the end of a job")
        print([(error.item, "crashed" in error.detail) for error in manager.store.get("other", job.id).errors])


def test_item_runs_despite_another_keys_backlog_and_fails_after_repeated_crashes(tmp_path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-u", __file__, tmp_path], env=env, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["exit -9", "exit -9", "[('crash', True)]", "exit 0"], result.stderr


if __name__ == "__main__":
    for _ in range(3):  # a forked worker need not repeat the imports
        process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(run_worker(sys.argv[1])))
        process.start()
        process.join()
        print("exit", process.exitcode)

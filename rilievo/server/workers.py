"""A bounded thread pool that runs numerical work off the event loop, with fair queueing and cancellation."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar, cast

from rilievo.errors import OverloadedError
from rilievo.server.cores import count_usable_cores, has_spare_core
from rilievo.server.fair_queue import FairQueue
from rilievo.server.requester import current_requester
from rilievo.server.scheduler import Scheduler, TaskState, current_task, get_process_scheduler, run_checkpoint

Params = ParamSpec("Params")
Result = TypeVar("Result")

MAX_SHORT_TASK_S = 0.1  # a task that runs for longer is demoted to a long one
# These limits apply to each requester. All together get `TOTAL_LIMIT_FACTOR` times as much, so none excludes another.
MAX_QUEUED_PER_THREAD = 64  # a last resort: the gateway rejects requests sooner when they are slow
MAX_STARTED_PER_THREAD = {"short": 2, "live": 2, "long": 4}  # a paused or demoted task retains its memory
TOTAL_LIMIT_FACTOR = 2


class _Task:
    """One call. Create it on the event loop, in the caller's context."""

    def __init__(self, function: Callable[[], Any], scheduler: Scheduler) -> None:
        self.requester, self.context = current_requester.get(), contextvars.copy_context()
        self.state = TaskState(scheduler, self.requester.key_id, is_long=self.requester.workload == "long")
        self.loop = asyncio.get_running_loop()
        self.waiter, self.is_finished = self.loop.create_future(), False
        self.start_time: float | None = None
        self.demotion_timer: asyncio.TimerHandle | None = None
        self._function = function
        self._result: Any = None
        self._errors: list[BaseException] = []

    def call_function(self) -> None:
        current_task.set(self.state)
        try:
            run_checkpoint()
            self._result = self._function()
        except BaseException as error:
            self._errors.append(error)

    def mark_finished(self) -> None:
        self.is_finished = True
        if not self.waiter.done():
            self.waiter.set_result(None)

    def pop_result(self) -> Any:
        if self._errors:
            raise self._errors.pop()  # its traceback references this task, and a cycle would retain the upload
        return self._result

    def release_references(self) -> None:
        self._errors.clear()
        self._result = None
        if self.demotion_timer:
            self.demotion_timer.cancel()


class WorkerPool:
    """Runs `thread_count` short tasks at a time, by default one for each core, and long tasks on the remaining cores.

    A task is long if its request is marked so (`mark_long_request`), or once it has run for `MAX_SHORT_TASK_S`.
    Queued tasks start in round-robin order of their requesters.
    """

    def __init__(self, thread_count: int | None = None, scheduler: Scheduler | None = None) -> None:
        self.thread_count = thread_count or count_usable_cores()
        self._scheduler = scheduler or get_process_scheduler()
        self._threads: list[threading.Thread] = []
        # The inbox of each idle thread. The last is used first, since its stack and caches are the warmest.
        self._idle_inboxes: list[SimpleQueue[_Task | None]] = []
        self._is_closed = False
        self._lock = threading.Lock()
        self._queue = FairQueue[_Task](lambda task: task.requester)
        self._started: set[_Task] = set()

    async def run(self, function: Callable[Params, Result], *args: Params.args, **kwargs: Params.kwargs) -> Result:
        """Call `function` in a worker thread, with a copy of the caller's context variables.

        If the caller is cancelled, a queued call is dropped. A started call stops at its next `run_checkpoint`, and
        the cancellation propagates once it has stopped.

        Raises:
            OverloadedError: `MAX_QUEUED_PER_THREAD` calls per thread are already queued.
        """
        task = _Task(partial(function, *args, **kwargs), self._scheduler)
        self._enqueue_task(task)
        try:
            self._demote_when_due(task)
            await task.waiter
            return cast(Result, task.pop_result())
        except asyncio.CancelledError:
            with self._lock:
                was_queued = self._queue.remove_item(task)
            if not (was_queued or task.is_finished):
                self._scheduler.cancel_task(task.state)
                task.waiter = task.loop.create_future()
                await task.waiter
            raise
        finally:
            task.release_references()

    def close(self) -> None:
        """Wait for the started calls, then stop the threads."""
        with self._lock:
            self._is_closed = True
            while self._idle_inboxes:
                self._idle_inboxes.pop().put(None)
        for thread in self._threads:
            thread.join()

    def _enqueue_task(self, task: _Task) -> None:
        with self._lock:
            limit, queued_count = self.thread_count * MAX_QUEUED_PER_THREAD, len(self._queue)
            if self._queue.count_group(task) >= limit or queued_count >= TOTAL_LIMIT_FACTOR * limit:
                detail = f"The work queue is full, with {queued_count} pending tasks. Try again shortly."
                raise OverloadedError(detail, retry_after_s=1)
            task.context.run(has_spare_core.set, self.thread_count > 1 and not self._started)
            self._queue.append_item(task)
            self._submit_startable_tasks()

    def _submit_startable_tasks(self) -> None:
        while task := self._start_next_task():
            self._submit_task(task)

    def _start_next_task(self) -> _Task | None:
        if task := self._queue.pop_item(self._is_startable):
            task.start_time = time.monotonic()
            self._started.add(task)
            if not task.state.is_long:
                self._scheduler.acquire_core(task.state)
        return task

    def _submit_task(self, task: _Task) -> None:
        """Pass `task` to an idle or a new thread. `ThreadPoolExecutor` would add 0.1 ms, and use each in turn."""
        if self._idle_inboxes:
            self._idle_inboxes.pop().put(task)
            return
        (inbox := SimpleQueue[_Task | None]()).put(task)
        self._threads.append(threading.Thread(target=self._run_tasks, args=[inbox], name="rilievo-worker", daemon=True))
        self._threads[-1].start()

    def _is_startable(self, task: _Task) -> bool:
        if not task.state.is_long and sum(not other.state.is_long for other in self._started) >= self.thread_count:
            return False
        workload = task.requester.workload
        requesters = [other.requester for other in self._started if other.requester.workload == workload]
        limit = self.thread_count * MAX_STARTED_PER_THREAD[workload]
        return requesters.count(task.requester) < limit and len(requesters) < TOTAL_LIMIT_FACTOR * limit

    def _run_tasks(self, inbox: SimpleQueue[_Task | None]) -> None:
        """Run the tasks in `inbox` until None. A thread takes its own successor, so a full queue needs no switch."""
        while task := inbox.get():
            task.context.run(task.call_function)
            with self._lock:
                self._started.remove(task)
                if successor := self._start_next_task():
                    inbox.put(successor)
                    self._submit_startable_tasks()
                elif self._is_closed:
                    inbox.put(None)
                else:
                    self._idle_inboxes.append(inbox)
            self._scheduler.release_core(task.state)  # after the successor has acquired it, so no long task resumes
            if not task.loop.is_closed():
                task.loop.call_soon_threadsafe(task.mark_finished)
            del task, successor  # an idle thread must not retain an upload

    def _demote_when_due(self, task: _Task) -> None:
        """Use a timer and not the checkpoints, since a task may be in one long call or be waiting for a lock."""
        if task.state.is_long:
            return
        remaining_s = MAX_SHORT_TASK_S - (time.monotonic() - task.start_time if task.start_time else 0)
        if remaining_s > 0:
            task.demotion_timer = task.loop.call_later(remaining_s, self._demote_when_due, task)
            return
        with self._lock:
            self._scheduler.demote_task(task.state)
            self._submit_startable_tasks()

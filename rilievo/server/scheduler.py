"""Cooperative scheduling of a process's cores: long tasks pause at checkpoints while short tasks need the cores.

Thread priorities cannot do this: a thread with low priority that holds the GIL blocks all the others.
"""

import asyncio
import threading
import time
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

from rilievo.server.cores import count_usable_cores, has_spare_core
from rilievo.server.fair_queue import FairQueue

TIME_SLICE_S = 0.05
# While short tasks occupy every core, one long task still gets a time slice in each such interval.
STARVATION_INTERVAL_S = 0.4
_POLL_INTERVAL_S = 0.002  # a notification would cost each short task time


@dataclass(eq=False)
class TaskState:
    """The scheduling state of one call in a worker thread."""

    scheduler: "Scheduler"
    key_id: str
    is_long: bool
    is_cancelled: bool = False
    slice_end: float = 0.0  # on `time.monotonic`
    is_preemptible: bool = True  # false during a time slice that prevents starvation


current_task: ContextVar[TaskState | None] = ContextVar("task", default=None)


def run_checkpoint() -> None:
    """Stop the calling task if it was cancelled, and pause it if it is long and other tasks need its core.

    A loop that may run for more than 50 ms calls this in each iteration, without holding a lock that short tasks need.
    It takes less than a microsecond, and does nothing outside a `WorkerPool`.

    Raises:
        asyncio.CancelledError: The caller of `WorkerPool.run` was cancelled.
    """
    if task := current_task.get():
        if task.is_long:
            task.scheduler.yield_core(task)
        if task.is_cancelled:
            raise asyncio.CancelledError


def yield_interpreter() -> None:
    """Like `run_checkpoint`, but a long task also waits for short tasks while a core is free.

    A loop of pure Python calls this every few milliseconds: it holds the GIL, which a photo acquires very many times.
    """
    run_checkpoint()
    if (task := current_task.get()) and task.is_long:
        deadline = time.monotonic() + TIME_SLICE_S
        while task.scheduler.has_short_task() and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_S)


class Scheduler:
    """Gives long tasks those of `core_count` cores that short tasks do not use, in round-robin order of their keys."""

    def __init__(self, core_count: int) -> None:
        self._core_count = core_count
        self._lock = threading.Lock()
        self._running: set[TaskState] = set()
        self._paused = FairQueue[TaskState](lambda task: task.key_id)
        self._resume_events: dict[TaskState, threading.Event] = {}  # of the paused tasks

    def acquire_core(self, task: TaskState) -> None:
        """Count a short task as running. It does not wait: a long task pauses at its next checkpoint."""
        with self._lock:
            self._running.add(task)

    def has_short_task(self) -> bool:
        """Return whether a short task is running."""
        with self._lock:
            return any(not task.is_long for task in self._running)

    def demote_task(self, task: TaskState) -> None:
        """Make a short task long. It does not count as running until its next checkpoint, since it may be blocked."""
        self.release_core(task)
        task.is_long = True

    def release_core(self, task: TaskState) -> None:
        """Stop counting `task` as running, and resume a paused task if a core is free."""
        with self._lock:
            self._running.discard(task)
            self._resume_tasks()

    def cancel_task(self, task: TaskState) -> None:
        """Make the current or next checkpoint of `task` raise."""
        with self._lock:
            task.is_cancelled = True
            if self._paused.remove_item(task):
                self._start_slice(task)

    def yield_core(self, task: TaskState) -> None:
        """Block until the long `task` may continue."""
        has_core = task in self._running and (len(self._running) <= self._core_count or not task.is_preemptible)
        if not has_core or time.monotonic() > task.slice_end:
            self._pause_task(task)
        has_spare_core.set(len(self._running) == 1 < self._core_count)

    def _pause_task(self, task: TaskState) -> None:
        with self._lock:
            if task.is_cancelled:
                return
            self._running.discard(task)
            self._paused.append_item(task)
            resume_event = self._resume_events[task] = threading.Event()
            self._resume_tasks()
            timeout_s = STARVATION_INTERVAL_S * len(self._paused)
        if not resume_event.wait(timeout_s):
            with self._lock:
                if self._paused.remove_item(task):
                    self._start_slice(task, is_preemptible=False)

    def _resume_tasks(self) -> None:
        while len(self._running) < self._core_count and (task := self._paused.pop_item()):
            self._start_slice(task)

    def _start_slice(self, task: TaskState, *, is_preemptible: bool = True) -> None:
        task.slice_end, task.is_preemptible = time.monotonic() + TIME_SLICE_S, is_preemptible
        self._running.add(task)
        self._resume_events.pop(task).set()


@cache
def get_process_scheduler() -> Scheduler:
    """Return the scheduler that all pools share, since embedded services compete for the same cores."""
    return Scheduler(count_usable_cores())

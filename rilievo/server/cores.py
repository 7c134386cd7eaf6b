"""The number of usable cores, and use of a second core by one task."""

import atexit
import threading
from collections.abc import Callable, Iterable
from contextvars import Context, ContextVar
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# True in a task that was submitted to an idle `WorkerPool`. Under load, splitting a task would only add overhead.
has_spare_core: ContextVar[bool] = ContextVar("spare_core", default=False)


class _Call(Generic[Result]):
    """A call that the first thread to claim it runs. It costs a fraction of a `Future` and its executor."""

    def __init__(self, function: Callable[[], Result]) -> None:
        self._unclaimed = [function]
        self._error: Exception | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def run_if_unclaimed(self) -> None:
        try:
            function = self._unclaimed.pop()  # atomic
        except IndexError:
            return
        try:
            self._result = function()
        except Exception as error:
            self._error = error
        finally:
            self._unfinished.release()

    def get_result(self) -> Result:
        self.run_if_unclaimed()
        with self._unfinished:
            if self._error:
                raise self._error
            return self._result


@cache
def _get_spare_queue() -> SimpleQueue[_Call[Any] | None]:
    """Return the queue of the spare thread, which starts on the first call."""
    calls = SimpleQueue[_Call[Any] | None]()

    def run_calls() -> None:
        while call := calls.get():
            call.run_if_unclaimed()
            del call  # an idle thread must not retain a result

    def stop_thread() -> None:  # a thread that is in native code when the interpreter ends can abort the process
        calls.put(None)
        thread.join()

    (thread := threading.Thread(target=run_calls, name="rilievo-spare", daemon=True)).start()
    atexit.register(stop_thread)
    return calls


def run_in_background(function: Callable[[], Result]) -> Callable[[], Result]:
    """Start `function` on the spare core, and return a callable that waits for its result.

    Without a spare core, or if that has not started it yet, `function` runs on the first call of that callable.
    """
    call = _Call(function)
    if has_spare_core.get():
        _get_spare_queue().put(call)
    return call.get_result


def map_with_spare_core(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `function` of each item, or raise the error of the first item that fails.

    The spare core takes items from the start, once it is free, and this thread takes them from the end.
    """
    items = list(items)
    if len(items) < 2 or not has_spare_core.get():
        return list(map(function, items))
    calls = [_Call(partial(function, item)) for item in items]
    for call in calls:
        _get_spare_queue().put(call)
    for call in reversed(calls):
        Context().run(call.run_if_unclaimed)  # in which no core is spare
    return [call.get_result() for call in calls]


def count_usable_cores() -> int:
    """Count the cores in the process's CPU affinity, limited by its cgroup quota (`docker run --cpus`)."""
    import joblib  # deferred: it loads NumPy, which must follow the CLI's thread limits

    return int(joblib.cpu_count())

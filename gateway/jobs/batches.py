"""Execution of batches, with retries. A batch is a range of one job's items that one worker processes in order."""

import asyncio
import logging
import math
from contextlib import nullcontext

from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from gateway.jobs.crashes import CrashCounter
from gateway.jobs.handlers import JobHandler, JobHandlers
from gateway.jobs.records import Outcome, Task
from gateway.jobs.task_store import DamagedItemError, TaskStore
from rilievo.errors import ConflictError, OverloadedError, RilievoError, UnavailableError
from rilievo.schemas.jobs import ItemError
from rilievo.server import logs
from rilievo.server.database import is_resource_error
from rilievo.server.encryption import DecryptionError
from rilievo.server.requester import Requester, current_requester

MIN_BATCHES = 4  # per job that has enough items; also the minimum concurrency of a worker
_MAX_BATCH_ITEMS = 32
# After this many failures on a healthy service or database, the item itself is considered the cause.
_MAX_FAILURES = 5
MAX_CRASHES = 3  # after the first one, which is not counted
_CRASH_DETAIL = "The worker crashed each time that it ran the item at index {}. Check its memory limit and the file."
_RETRY_DELAY_S = 1
_CANCELLATION_POLL_INTERVAL_S = 0.25  # another process may have cancelled the job
_log = logging.getLogger(__name__)


def split_into_batches(item_count: int) -> list[range]:
    """Return the item positions of each batch of a job."""
    batch_size = min(_MAX_BATCH_ITEMS, math.ceil(item_count / MIN_BATCHES))
    return [range(start, min(start + batch_size, item_count)) for start in range(0, item_count, batch_size)]


async def run_batch(
    handlers: JobHandlers, store: TaskStore, job_id: str, positions: range, crash_counter: CrashCounter | None = None
) -> None:
    """Store an outcome for each item at `positions`. While a service or the database is down, wait without limit.

    With `crash_counter`, an item fails once `MAX_CRASHES` workers have died while they ran it.
    """
    logs.request_id.set(job_id)
    for position in positions:
        await _run_item(handlers, store, job_id, position, crash_counter)


async def _run_item(
    handlers: JobHandlers, store: TaskStore, job_id: str, position: int, crash_counter: CrashCounter | None
) -> None:
    failure_count, path, permanent_error = 0, "", None
    while True:
        try:
            if permanent_error:
                return await asyncio.to_thread(store.finish_item, job_id, position, permanent_error)
            async with crash_counter.record_attempt(job_id, position) if crash_counter else nullcontext(0) as crashes:
                if crashes <= MAX_CRASHES:  # otherwise even loading the input, which has the path, crashes
                    if (task := await asyncio.to_thread(store.begin_item, job_id, position)) is None:
                        return None
                    path, handler = task.item.path, handlers[task.spec.kind]
                if crashes >= MAX_CRASHES:
                    raise RilievoError(_CRASH_DETAIL.format(position))
                assert task
                if all(service.pool.is_up for service in handler.get_services(task)):
                    is_last_attempt = failure_count + 1 >= _MAX_FAILURES
                    outcome = await _attempt_task(handler, store, task, is_last_attempt=is_last_attempt)
                    return await asyncio.to_thread(store.finish_item, job_id, position, outcome)
        except OverloadedError:
            pass
        except UnavailableError:
            failure_count += 1
        except (SQLAlchemyError, DecryptionError) as error:  # DecryptionError: this worker has the wrong key
            _log.warning("job data unavailable, retrying", extra={"fields": {"error": type(error).__name__}})
            if failure_count < _MAX_FAILURES and await _is_caused_by_item(store, job_id, error):
                failure_count += 1
                if failure_count == _MAX_FAILURES:
                    permanent_error = _describe_failure(error, path, position)
        except Exception as error:
            await _cancel_if_exiting()
            permanent_error = _describe_failure(error, path, position)
        await asyncio.sleep(_RETRY_DELAY_S * 2 ** (0 if permanent_error else failure_count) / 2)


async def _cancel_if_exiting() -> None:
    """Leave the batch pending if thread pools are shut down: the exiting interpreter waits for the batch's thread."""
    try:
        await asyncio.to_thread(lambda: None)
    except RuntimeError:
        raise asyncio.CancelledError from None


async def _is_caused_by_item(store: TaskStore, job_id: str, error: Exception) -> bool:
    """Return whether the database rejects this item's data while it accepts other writes."""
    if isinstance(error, DecryptionError | PoolTimeoutError) or is_resource_error(error):
        return False
    try:
        await asyncio.to_thread(store.probe_write, job_id)
    except SQLAlchemyError:
        return False
    return True


def _describe_failure(error: Exception, path: str, position: int) -> ItemError:
    """Convert `error` to the item's outcome. `path` is empty if the item's input cannot be read."""
    if isinstance(error, RilievoError):
        return ItemError(item=path, code=error.code, detail=error.detail)
    _log.error("unexpected failure", exc_info=error)
    if isinstance(error, DamagedItemError):
        detail = f"The stored input of the item at index {position} is damaged. Submit it again."
    elif isinstance(error, DBAPIError):
        detail = f"The database rejected the item at index {position} with {type(error.orig).__name__}."
    else:
        detail = "An internal error occurred. The server's log has the details under the job's id."
    return ItemError(item=path, code=RilievoError.code, detail=detail)


async def _attempt_task(handler: JobHandler, store: TaskStore, task: Task, *, is_last_attempt: bool) -> Outcome:
    current_requester.set(Requester(task.key_id, "long"))
    attempt = asyncio.create_task(handler.run(task, store))
    try:
        while not (await asyncio.wait([attempt], timeout=_CANCELLATION_POLL_INTERVAL_S))[0]:
            if await _is_abandoned(store, task):
                raise ConflictError("The job was cancelled.")  # never stored: the item has no input
        return attempt.result()
    except (OverloadedError, SQLAlchemyError):
        raise
    except Exception as error:
        if isinstance(error, UnavailableError) and not is_last_attempt:
            raise
        await _cancel_if_exiting()
        return _describe_failure(error, task.item.path, task.position)
    finally:
        if attempt.cancel():
            await asyncio.wait([attempt])


async def _is_abandoned(store: TaskStore, task: Task) -> bool:
    try:
        return await asyncio.to_thread(store.is_item_abandoned, task.job_id, task.position)
    except SQLAlchemyError:  # the item continues while the database is down
        return False

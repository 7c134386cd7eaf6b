"""Durable scheduling of batches on DBOS, which stores only ids and indices, never a face or a name."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from typing import Any

from dbos import DBOS, DBOSClient, DBOSConfig, DBOSPortableJSONSerializer, EnqueueOptions
from dbos import error as dbos_errors
from sqlalchemy import Connection, Engine, delete, insert, select, update

from gateway.jobs.batches import MIN_BATCHES, split_into_batches
from gateway.jobs.crashes import CrashCounter
from gateway.storage.queries import execute_write, read_rows
from gateway.storage.tables import workers
from rilievo.server.cores import count_usable_cores
from rilievo.server.workers import TOTAL_LIMIT_FACTOR

# A busy worker with no heartbeat for this long is assumed dead. If it is alive, an item is processed twice.
HEARTBEAT_TIMEOUT_S = 6

_APPLICATION = "rilievo"
_QUEUE = "jobs-by-key"
_UNPARTITIONED_QUEUE = "jobs"  # has only batches that an earlier release enqueued
_WORKFLOW = "batch"
# DBOS resumes only workflows of its own version. Change this only if the workflow's arguments or steps change.
_VERSION = "1"
_ENQUEUE_OPTIONS: EnqueueOptions = {"queue_name": _QUEUE, "workflow_name": _WORKFLOW, "app_version": _VERSION}
_POLL_INTERVAL_S, _WAKE_DELAY_S = 0.5, 0.03
_CANCELLATION_ERRORS = (dbos_errors.DBOSAwaitedWorkflowCancelledError, dbos_errors.DBOSNonExistentWorkflowError)
_log = logging.getLogger(__name__)

BatchRunner = Callable[[str, range, CrashCounter | None], Coroutine[Any, Any, None]]


def _get_database_url(engine: Engine) -> str:
    return engine.url.render_as_string(hide_password=False)


def _format_workflow_id(job_id: str, batch: range) -> str:
    return f"{job_id}-{batch.start}"


def _list_workflow_ids(job_id: str, item_count: int) -> list[str]:
    return [_format_workflow_id(job_id, batch) for batch in split_into_batches(item_count)]


def _is_reportable(record: logging.LogRecord) -> bool:
    """Return False for the error that DBOS logs when a client cancels or deletes a job during one of its batches."""
    error = record.exc_info and record.exc_info[1]
    return not isinstance(error, _CANCELLATION_ERRORS)


class BatchQueue:
    """The DBOS queue, with one workflow for each batch of a job."""

    def __init__(self, engine: Engine) -> None:
        dbos_log = logging.getLogger("dbos")
        dbos_log.handlers, dbos_log.propagate = [logging.NullHandler()], True  # otherwise DBOS adds a non-JSON handler
        dbos_log.addFilter(_is_reportable)
        DBOS.migrate(_get_database_url(engine))
        self._client = DBOSClient(
            system_database_url=_get_database_url(engine),
            serializer=DBOSPortableJSONSerializer(),
            application_name=_APPLICATION,
            retry_connection_errors=False,
        )

    def enqueue(self, connection: Connection, job_id: str, key_id: str, item_count: int) -> None:
        """Enqueue the job's batches in the partition of the API key `key_id`, in the transaction of `connection`."""
        # Lower numbers run first, so a new job's first batches precede a long job's later ones.
        for priority, batch in enumerate(split_into_batches(item_count), 1):
            options = _ENQUEUE_OPTIONS | {"workflow_id": _format_workflow_id(job_id, batch), "priority": priority}
            options["queue_partition_key"] = key_id
            self._client.enqueue_in_transaction(connection, options, job_id, batch.start, batch.stop)

    def cancel(self, job_id: str, item_count: int) -> None:
        """Cancel the job's workflows."""
        self._client.cancel_workflows(_list_workflow_ids(job_id, item_count))

    def delete(self, job_id: str, item_count: int) -> None:
        """Delete the job's workflows."""
        self._client.delete_workflows(_list_workflow_ids(job_id, item_count))

    def close(self) -> None:
        """Close the DBOS client."""
        self._client.destroy()


class _Interrupted(BaseException):
    """Not an `Exception`, so that DBOS leaves the workflow pending for the next worker, as after a kill."""


class Worker:
    """Executes `run_batch` on `loop`. Its methods block, and a process can have only one worker."""

    def __init__(self, engine: Engine, loop: asyncio.AbstractEventLoop, run_batch: BatchRunner) -> None:
        self._engine, self._loop, self._run_batch_async = engine, loop, run_batch
        self._id = secrets.token_hex(8)
        self._futures: set[Future[None]] = set()
        self._is_closing, self._crash_counter = False, CrashCounter(engine)
        self._heartbeats: dict[str, tuple[int, float]] = {}  # by worker id: heartbeat count, and when it last changed
        execute_write(engine, insert(workers).values(id=self._id, heartbeats=0))
        concurrency = max(MIN_BATCHES, 2 * count_usable_cores())
        config: DBOSConfig = {
            "name": _APPLICATION,
            "system_database_url": _get_database_url(engine),
            "application_version": _VERSION,
            "executor_id": self._id,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "WARNING",
            "sys_db_pool_size": min(concurrency, 8) + 4,
        }
        DBOS(config=config)

        @DBOS.workflow(name=_WORKFLOW, max_recovery_attempts=None)
        def run_workflow(job_id: str, start: int, stop: int) -> None:
            DBOS.run_step({"name": "items"}, self._run_batch, job_id, range(start, stop))

        DBOS.launch()
        DBOS.register_queue(_UNPARTITIONED_QUEUE, worker_concurrency=concurrency, polling_interval_sec=_POLL_INTERVAL_S)
        DBOS.register_queue(
            _QUEUE,
            worker_concurrency=TOTAL_LIMIT_FACTOR * concurrency,
            partition_worker_concurrency=concurrency,
            polling_interval_sec=_POLL_INTERVAL_S,
        )

    def notify(self) -> None:
        """Poll the queue immediately."""
        if not self._is_closing:
            DBOS.wake_queue(_QUEUE)

    def recover_dead_workers(self) -> None:
        """Record a heartbeat, and requeue the batches of dead workers. DBOS alone would wait for their restart."""
        pending = DBOS.list_workflows(status="PENDING", name=_WORKFLOW, load_input=False, load_output=False)
        busy_ids = {workflow.executor_id for workflow in pending if workflow.executor_id}
        if self._id in busy_ids:
            heartbeat = update(workers).filter_by(id=self._id).values(heartbeats=workers.c.heartbeats + 1)
            execute_write(self._engine, heartbeat)
        other_ids, now = busy_ids - {self._id}, time.monotonic()
        rows = read_rows(self._engine, select(workers).where(workers.c.id.in_(other_ids)))
        # Heartbeat counters need no synchronised clocks.
        previous, self._heartbeats = self._heartbeats, {}
        for worker_id, count in rows:
            previous_count, changed_at = previous.get(worker_id, (None, now))
            self._heartbeats[worker_id] = (count, changed_at if count == previous_count else now)
        alive_ids = {worker for worker, (_, since) in self._heartbeats.items() if now - since < HEARTBEAT_TIMEOUT_S}
        if dead_ids := other_ids - alive_ids:
            recovered = DBOS.recover_workflows(list(dead_ids))
            _log.warning("recovered the batches of a dead worker", extra={"fields": {"batches": len(recovered)}})

    def close(self) -> None:
        """Interrupt the running batches, which stay pending for another worker, and stop DBOS."""
        self._is_closing = True
        for future in list(self._futures):
            future.cancel()
        DBOS.destroy(destroy_registry=True)
        # Without the row, other workers skip the heartbeat timeout.
        execute_write(self._engine, delete(workers).where(workers.c.id == self._id))

    def _run_batch(self, job_id: str, positions: range) -> None:
        status = DBOS.get_workflow_status(_format_workflow_id(job_id, positions))
        crash_counter = self._crash_counter if status and (status.recovery_attempts or 0) > 1 else None
        future = asyncio.run_coroutine_threadsafe(self._run_batch_async(job_id, positions, crash_counter), self._loop)
        self._futures.add(future)
        if self._is_closing:
            future.cancel()
        try:
            future.result()
            # Start the next batch before the next poll, once DBOS has recorded that this one ended.
            self._loop.call_soon_threadsafe(self._loop.call_later, _WAKE_DELAY_S, self.notify)
        except CancelledError:
            raise _Interrupted from None
        finally:
            self._futures.discard(future)

"""Submission, cancellation, erasure and expiry of jobs."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, ClassVar

# DBOS would import it during requests, and a query in another thread fails while it is partially imported.
import sqlalchemy.orm  # noqa: F401
from pydantic import SecretStr
from sqlalchemy import Engine

from gateway.jobs.backfill import backfill_hashes
from gateway.jobs.batches import run_batch
from gateway.jobs.codec import JobCodec
from gateway.jobs.handlers import JobHandlers
from gateway.jobs.items import JobItem, decompress_item
from gateway.jobs.records import JobSpec, Submission
from gateway.jobs.store import JobStore
from gateway.jobs.task_store import TaskStore
from gateway.storage.face_store import FaceStore
from gateway.storage.job_cancellation import OF_REVOKED_KEY, cancel_jobs, wait_for_leases
from gateway.storage.tables import jobs
from rilievo.errors import UnavailableError
from rilievo.schemas.jobs import Job
from rilievo.schemas.keys import KeyRecord
from rilievo.server.database import truncate_wal
from rilievo.server.encryption import Cipher
from rilievo.server.periodic import run_periodically
from rilievo.settings import Settings

if TYPE_CHECKING:
    from gateway.jobs.workflows import BatchQueue, Worker

_RECOVERY_INTERVAL_S = 1
_SWEEP_INTERVAL_S = 60
_MAX_WAL_TRUNCATIONS = 3


class JobManager:
    """Coordinates the job store, the queue and, if `run_jobs` is true, a worker in this process.

    Its synchronous methods block. DBOS starts with the first job, so a server without jobs avoids its start-up cost.
    DBOS allows one worker in a process, so the managers of several `Local` clients take turns.
    """

    _worker_lock: ClassVar = threading.Lock()
    _worker_owner: ClassVar["JobManager | None"] = None

    def __init__(
        self, settings: Settings, engine: Engine, faces: FaceStore, handlers: JobHandlers, *, run_jobs: bool
    ) -> None:
        self._engine, self._faces, self.handlers, self._ttl_s = engine, faces, handlers, settings.job_ttl_s
        self._run_jobs, self._loop = run_jobs, asyncio.get_running_loop()
        self._codec = JobCodec(Cipher.from_settings(settings, "jobs"))
        self.store = JobStore(engine, self._codec, self._ttl_s)
        self._is_wal_truncation_due = False
        self._queue_lock = threading.Lock()
        self._queue: BatchQueue | None = None
        self._worker: Worker | None = None

    @asynccontextmanager
    async def open(self, root_key: SecretStr | None) -> AsyncIterator[None]:
        """Run the periodic tasks until the block ends. If `root_key` is set, cancel the jobs of earlier root keys."""
        try:
            if root_key:
                await asyncio.to_thread(self.store.set_root_key, os.fsencode(root_key.get_secret_value().strip()))
            await asyncio.to_thread(self._sweep_jobs)
            async with (
                run_periodically(lambda: asyncio.to_thread(self._sweep_jobs), min(_SWEEP_INTERVAL_S, self._ttl_s)),
                run_periodically(lambda: asyncio.to_thread(self._resume_batches), _RECOVERY_INTERVAL_S),
            ):
                yield
        finally:
            try:
                await asyncio.to_thread(self._close)  # meanwhile the interrupted batches release their leases
            except RuntimeError:  # when `atexit` closes a `Local`, thread pools accept no more work
                self._close()

    def submit(self, submission: Submission) -> Job:
        """Store and enqueue a job."""
        subject_hashes = [self._hash_subject(submission.spec, item) for item in submission.items]
        enqueue = partial(self._open_queue().enqueue, key_id=submission.key_id, item_count=len(subject_hashes))
        self.start_worker()
        job = self.store.create(submission, subject_hashes, enqueue)
        if worker := self._worker:
            worker.notify()
        return job

    def _hash_subject(self, spec: JobSpec, item: JobItem) -> bytes | None:
        """Return the hash by which an erasure finds `item`."""
        if spec.kind == "enrol":
            return self._codec.hash_subject(spec.options["gallery"], item.name)
        if item.is_directory:  # the frames of a video
            return None
        return self._codec.hash_photo(*self._faces.hash_photos([decompress_item(item).data]))

    async def cancel_or_erase(self, key: KeyRecord, job_id: str) -> None:
        """Cancel an unfinished job, or delete a job that has ended. Then wait for its in-flight enrolments."""
        await asyncio.to_thread(self._cancel_or_erase, key, job_id)
        await wait_for_leases(self._engine, jobs.c.id == job_id)

    def _cancel_or_erase(self, key: KeyRecord, job_id: str) -> None:
        was_unfinished, item_count = self.store.cancel_or_erase(key, job_id)
        (self._open_queue().cancel if was_unfinished else self._open_queue().delete)(job_id, item_count)

    def purge(self, gallery: str, name: str | None, sample_id: str | None, photo_hashes: Collection[str]) -> bool:
        """Run `JobEraser.erase`, truncate SQLite's write-ahead log, and return whether any job changed."""
        backfill_hashes(self._engine, self._codec)
        changed = self.store.eraser.erase(gallery, name, sample_id, photo_hashes)
        if changed or self._is_wal_truncation_due:
            self._is_wal_truncation_due = not any(truncate_wal(self._engine) for _ in range(_MAX_WAL_TRUNCATIONS))
            if self._is_wal_truncation_due:
                detail = "A long read keeps erased job data in the database's write-ahead log. Repeat the erasure."
                raise UnavailableError(detail, retry_after_s=2)
        return changed

    def start_worker(self) -> None:
        """Start the worker if `run_jobs` is true, unless this process's worker is another manager's and has work."""
        if self._worker or not self._run_jobs:
            return
        self._open_queue()  # creates DBOS's tables

        from gateway.jobs.workflows import Worker

        with self._worker_lock:
            if owner := JobManager._worker_owner:
                if owner is self or owner.store.has_unfinished():
                    return
                owner._stop_worker()
            task_store = TaskStore(self._engine, self._codec, self.store.eraser, self._ttl_s)
            self._worker = Worker(self._engine, self._loop, partial(run_batch, self.handlers, task_store))
            JobManager._worker_owner = self

    def _stop_worker(self) -> None:
        if worker := self._worker:
            self._worker = JobManager._worker_owner = None
            worker.close()

    def _open_queue(self) -> "BatchQueue":
        from gateway.jobs.workflows import BatchQueue

        with self._queue_lock:
            self._queue = self._queue or BatchQueue(self._engine)
            return self._queue

    def _sweep_jobs(self) -> None:
        """Cancel the jobs of revoked keys, delete expired jobs, and resume those that an earlier process left."""
        backfill_hashes(self._engine, self._codec)
        cancel_jobs(self._engine, OF_REVOKED_KEY, self._ttl_s)
        self.store.eraser.delete_expired_tombstones(self.store.read_time())
        for job_id, item_count in self.store.list_expired():
            self._open_queue().delete(job_id, item_count)
            self.store.erase(job_id)
        if self._run_jobs and self.store.has_unfinished():
            self.start_worker()

    def _resume_batches(self) -> None:
        """Requeue the batches of dead workers, or start the worker for jobs that wait for another manager's."""
        with self._worker_lock:
            if self._worker:
                self._worker.recover_dead_workers()
        if self._run_jobs and self._queue and not self._worker and self.store.has_unfinished():
            self.start_worker()

    def _close(self) -> None:
        with self._worker_lock, self._queue_lock:
            self._stop_worker()
            if self._queue:
                self._queue.close()

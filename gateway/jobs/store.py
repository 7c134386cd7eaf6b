"""The queries of the job routes. All content that comes from the client or is returned to it is encrypted."""

import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Engine,
    Row,
    delete,
    func,
    insert,
    select,
    true,
    tuple_,
    update,
)

from gateway.auth.access import ROOT_KEY
from gateway.jobs.codec import JobCodec, read_blob
from gateway.jobs.erasure import JobEraser
from gateway.jobs.items import JobItem, decompress_item
from gateway.jobs.records import Submission
from gateway.jobs.task_store import compute_max_result_bytes
from gateway.storage.job_cancellation import UNFINISHED, cancel_jobs, end_job
from gateway.storage.queries import execute_write, read_rows
from gateway.storage.tables import job_input_chunks, job_inputs, job_outcomes, job_output_chunks, jobs, keys
from rilievo.errors import InvalidRequestError, NotFoundError, OverloadedError, UnauthorizedError
from rilievo.schemas.base import Page, PageOptions
from rilievo.schemas.jobs import ItemError, ItemWarning, Job, JobSummary
from rilievo.schemas.keys import KeyRecord
from rilievo.server.database import begin_read, begin_write, read_database_time, truncate_wal

MAX_UNFINISHED_PER_KEY = 100

_MESSAGES = select(job_outcomes.c.sealed_error, job_outcomes.c.sealed_warning).order_by(job_outcomes.c.position)
_MESSAGES = _MESSAGES.where(job_outcomes.c.sealed_error.is_not(None) | job_outcomes.c.sealed_warning.is_not(None))
_CURSOR = re.compile(r"([0-9]{1,12}\.[0-9]{1,20})-([0-9a-f]{32})")  # the last job's `created_at` and id


class JobStore:
    """Creates, lists and deletes jobs. Its methods block. Results expire `ttl_s` seconds after their job ends."""

    def __init__(self, engine: Engine, codec: JobCodec, ttl_s: int) -> None:
        self._engine, self._codec, self._ttl_s = engine, codec, ttl_s
        self._root_key_hash: bytes | None = None
        self.eraser = JobEraser(engine, codec, ttl_s)

    def set_root_key(self, root_key: bytes) -> None:
        """Cancel the jobs of any earlier root key. Replacing the root key is the only way to revoke it."""
        self._root_key_hash = self._codec.hash_root_key(root_key)
        cancel_jobs(self._engine, jobs.c.root_key_hash != self._root_key_hash, self._ttl_s)
        update_unhashed = update(jobs).where(jobs.c.key_id == ROOT_KEY.id, jobs.c.root_key_hash.is_(None), UNFINISHED)
        execute_write(self._engine, update_unhashed.values(root_key_hash=self._root_key_hash))

    def read_time(self) -> float:
        """Return the database's time in Unix seconds."""
        with begin_read(self._engine) as connection:
            return read_database_time(connection)

    def create(
        self, submission: Submission, subject_hashes: Sequence[bytes | None], enqueue: Callable[[Connection, str], None]
    ) -> Job:
        """Store and enqueue a job in one transaction.

        Args:
            submission: The job to store.
            subject_hashes: For each item, the hash by which an erasure finds it, or None.
            enqueue: Called with the transaction's connection and the new job's id.
        """
        key_id, spec, items, job_id = submission.key_id, submission.spec, submission.items, secrets.token_hex(16)
        row = {"id": job_id, "key_id": key_id, "kind": spec.kind, "state": "queued", "total": len(items), "done": 0}
        row |= {
            "sealed_options": self._codec.encrypt_record(spec, job_id),
            "created_at": submission.submitted_at,
            "gallery_hash": self._codec.hash_subject(spec.options["gallery"]) if spec.kind == "enrol" else None,
            "root_key_hash": self._root_key_hash if key_id == ROOT_KEY.id else None,
            "remaining_result_bytes": compute_max_result_bytes(items),
        }
        with begin_write(self._engine) as connection:
            # The lock makes a revocation wait for this job, and so cancel it.
            if connection.scalar(select(keys.c.revoked_at).where(keys.c.id == key_id).with_for_update(read=True)):
                raise UnauthorizedError("This API key is revoked. `rilievo keys create` makes a new one.")
            job_count = connection.scalar(select(func.count()).where(jobs.c.key_id == key_id, UNFINISHED)) or 0
            if job_count >= MAX_UNFINISHED_PER_KEY:
                detail = f"This key has {job_count} unfinished jobs; the maximum is {MAX_UNFINISHED_PER_KEY}."
                raise OverloadedError(f"{detail} Retry later.", retry_after_s=10)
            connection.execute(insert(jobs).values(row))
            for position, (item, subject_hash) in enumerate(zip(items, subject_hashes, strict=True)):
                ciphertext = self._codec.encrypt_first_chunk(item, job_id, position)
                values = {"job_id": job_id, "position": position, "subject_hash": subject_hash}
                connection.execute(insert(job_inputs), values | {"sealed_item": ciphertext})
                self._codec.insert_chunks(connection, job_input_chunks, item, job_id, position)
            enqueue(connection, job_id)
            self.eraser.apply_tombstones(connection, job_id, submission.submitted_at)
            return self._read_job(connection, key_id, job_id)

    def list_jobs(self, key: KeyRecord, options: PageOptions) -> Page[JobSummary]:
        """Return a page of the jobs that `key` may manage, newest first."""
        query = select(jobs).where(self._filter_managed_by(key), _filter_unexpired())
        if options.cursor:
            if not (cursor := _CURSOR.fullmatch(options.cursor)):
                raise InvalidRequestError("Query parameter 'cursor' is not the `next` of a page of this list.")
            query = query.where(tuple_(jobs.c.created_at, jobs.c.id) < (float(cursor[1]), cursor[2]))
        query = query.order_by(jobs.c.created_at.desc(), jobs.c.id.desc())
        rows = read_rows(self._engine, query.limit(options.limit + 1))
        page = rows[: options.limit]
        next_cursor = f"{page[-1].created_at!r}-{page[-1].id}" if len(rows) > len(page) else None
        return Page(items=[_summarise_job(row) for row in page], next=next_cursor)

    def get(self, key_id: str, job_id: str) -> Job:
        """Return the key's job, or raise `NotFoundError`."""
        with begin_read(self._engine) as connection:
            return self._read_job(connection, key_id, job_id)

    def iter_outputs(self, job_id: str) -> Iterator[JobItem]:
        """Yield the outputs in order, one query each, so that a slow download holds no transaction open."""
        succeeded = (job_outcomes.c.job_id == job_id) & job_outcomes.c.sealed_output.is_not(None)
        positions = select(job_outcomes.c.position).where(succeeded).order_by(job_outcomes.c.position)
        for (position,) in read_rows(self._engine, positions):
            with begin_read(self._engine) as connection:
                ciphertext = read_blob(connection, job_outcomes.c.sealed_output, job_id, position)
                if not ciphertext:  # erased since the download began
                    # Raise if the whole job was deleted.
                    connection.execute(select(jobs.c.id).where(jobs.c.id == job_id)).one()
                    continue
                output = self._codec.read_item(connection, job_output_chunks, ciphertext, job_id, position)
            yield decompress_item(output)

    def cancel_or_erase(self, key: KeyRecord, job_id: str) -> tuple[bool, int]:
        """Cancel an unfinished job, keeping its results, or delete a job that has ended.

        Returns:
            Whether the job was unfinished, and its item count.
        """
        with begin_write(self._engine) as connection:
            job = self._read_row(connection, self._filter_managed_by(key), job_id)
            if job.expires_at is None:
                end_job(connection, job_id, "cancelled", self._ttl_s)
            else:
                connection.execute(delete(jobs).where(jobs.c.id == job_id))
        truncate_wal(self._engine)
        return job.expires_at is None, job.total

    def list_expired(self) -> Sequence[Row[*tuple[Any, ...]]]:
        """Return the id and the item count of each expired job."""
        return read_rows(self._engine, select(jobs.c.id, jobs.c.total).where(jobs.c.expires_at <= time.time()))

    def erase(self, job_id: str) -> None:
        """Delete a job with its inputs and outcomes."""
        execute_write(self._engine, delete(jobs).where(jobs.c.id == job_id))
        truncate_wal(self._engine)

    def has_unfinished(self) -> bool:
        """Return whether any job is queued or running."""
        return bool(read_rows(self._engine, select(jobs.c.id).where(UNFINISHED).limit(1)))

    def _filter_managed_by(self, key: KeyRecord) -> ColumnElement[bool]:
        """Match the key's jobs; for an admin key, all jobs, or those that enrol into its galleries if it has a list."""
        if "admin" not in key.scopes:
            return jobs.c.key_id == key.id
        if key.galleries is None:
            return true()
        gallery_hashes = [self._codec.hash_subject(gallery) for gallery in key.galleries]
        return (jobs.c.key_id == key.id) | jobs.c.gallery_hash.in_(gallery_hashes)

    def _read_row(self, connection: Connection, is_allowed: ColumnElement[bool], job_id: str) -> Any:
        query = select(jobs).where(jobs.c.id == job_id, is_allowed, _filter_unexpired())
        row = connection.execute(query).first() if job_id.isalnum() else None  # PostgreSQL rejects a NUL in text
        if row is None:
            raise NotFoundError("This key has no job with that id. It may have expired.")
        return row

    def _read_job(self, connection: Connection, key_id: str, job_id: str) -> Job:
        row = self._read_row(connection, jobs.c.key_id == key_id, job_id)
        outcomes = connection.execute(_MESSAGES.where(job_outcomes.c.job_id == job_id)).all()
        return Job(
            **_summarise_job(row).model_dump(),
            errors=[self._codec.decrypt_record(ItemError, error, job_id) for error, _ in outcomes if error],
            warnings=[self._codec.decrypt_record(ItemWarning, warning, job_id) for _, warning in outcomes if warning],
        )


def _filter_unexpired() -> ColumnElement[bool]:
    return UNFINISHED | (jobs.c.expires_at > time.time())


def _summarise_job(row: Any) -> JobSummary:
    return JobSummary(
        id=row.id,
        key_id=row.key_id,
        kind=row.kind,
        state=row.state,
        done=row.frames_done if row.frames_total else row.done,
        total=row.frames_total or row.total,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        expires_at=row.expires_at and datetime.fromtimestamp(row.expires_at, UTC),
    )

"""The queries of a worker: it loads an item, reports progress, and stores the outcome."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Engine, delete, exists, insert, select, update

from gateway.jobs.codec import JobCodec, read_blob
from gateway.jobs.erasure import JobEraser, is_erased_since
from gateway.jobs.items import JobItem, compress_item, decompress_item
from gateway.jobs.records import JobSpec, Outcome, Task
from gateway.storage.job_cancellation import UNFINISHED, end_job
from gateway.storage.queries import execute_write, read_rows
from gateway.storage.tables import job_input_chunks, job_inputs, job_leases, job_outcomes, job_output_chunks, jobs
from rilievo.errors import TooLargeError
from rilievo.schemas.jobs import ItemError, ItemWarning
from rilievo.server.database import begin_read, begin_write, truncate_wal
from rilievo.server.encryption import DecryptionError

BASE_RESULT_BYTES = 128 << 20
RESULT_BYTES_PER_INPUT_BYTE = 64


class DamagedItemError(Exception):
    """An input cannot be decrypted, although the encryption key is correct for its job."""


class TaskStore:
    """Replaces the inputs of jobs with outcomes. Its methods block. Results expire `ttl_s` seconds after a job ends."""

    def __init__(self, engine: Engine, codec: JobCodec, eraser: JobEraser, ttl_s: int) -> None:
        self._engine, self._codec, self._eraser, self._ttl_s = engine, codec, eraser, ttl_s

    def begin_item(self, job_id: str, position: int) -> Task | None:
        """Load an item and mark its job as running. Return None if the item has an outcome or was cancelled."""
        query = select(jobs.c.state, jobs.c.sealed_options, jobs.c.key_id).join_from(jobs, job_inputs)
        with begin_read(self._engine) as connection:
            row = connection.execute(query.where(jobs.c.id == job_id, job_inputs.c.position == position)).first()
            if row is None:
                return None
            spec = self._codec.decrypt_record(JobSpec, row.sealed_options, job_id)
            ciphertext = read_blob(connection, job_inputs.c.sealed_item, job_id, position)
            try:
                item = self._codec.read_item(connection, job_input_chunks, ciphertext, job_id, position)
            except DecryptionError as error:
                raise DamagedItemError from error
        if row.state == "queued":
            execute_write(self._engine, update(jobs).where(jobs.c.id == job_id, UNFINISHED).values(state="running"))
        return Task(job_id, position, spec, decompress_item(item), row.key_id)

    def is_item_abandoned(self, job_id: str, position: int) -> bool:
        """Return whether a running item was cancelled, erased or finished elsewhere, and may be interrupted.

        An enrolment that holds a lease must not be: the signature service could commit it after the lease's release.
        """
        has_input = exists().where(job_inputs.c.job_id == job_id, job_inputs.c.position == position)
        has_lease = exists().where(job_leases.c.job_id == job_id)
        return not read_rows(self._engine, select(has_input | has_lease))[0][0]

    def probe_write(self, job_id: str) -> None:
        """Raise unless the database can update the job's row."""
        execute_write(self._engine, update(jobs).where(jobs.c.id == job_id).values(done=jobs.c.done))

    def record_frame_progress(self, job_id: str, done: int, total: int) -> None:
        """Store that `done` of `total` frames are processed."""
        statement = update(jobs).where(jobs.c.id == job_id, UNFINISHED).values(frames_done=done, frames_total=total)
        execute_write(self._engine, statement)

    def finish_item(self, job_id: str, position: int, outcome: Outcome) -> None:
        """Replace an item's input with its outcome. If two workers process one item, the first outcome is stored."""
        deletion = delete(job_inputs).filter_by(job_id=job_id, position=position).returning(job_inputs.c.subject_hash)
        if isinstance(outcome, JobItem):
            outcome = compress_item(outcome)
        with begin_write(self._engine) as connection:
            # The job's row is locked first, here and in `end_job`, so that the two cannot deadlock.
            job = connection.execute(select(jobs).where(jobs.c.id == job_id).with_for_update()).first()
            if job is None:
                return
            if deleted := connection.execute(deletion).first():
                subject_hash = deleted.subject_hash
            elif not (subject_hash := self._hash_unreported_enrolment(connection, job, position, outcome)):
                return
            spec = self._codec.decrypt_record(JobSpec, job.sealed_options, job_id)
            remaining_bytes = job.remaining_result_bytes
            if isinstance(outcome, JobItem) and spec.kind == "enrol":
                gallery = spec.options["gallery"]
                outcome = self._eraser.remove_erased_matches(connection, outcome, gallery, job.created_at)
            elif isinstance(outcome, JobItem) and remaining_bytes is not None:
                if len(outcome.data) > remaining_bytes:
                    outcome = _build_result_limit_error(outcome, remaining_bytes)
                else:
                    remaining_bytes -= len(outcome.data)
            self._insert_outcome(connection, job_id, position, outcome, subject_hash)
            progress = update(jobs).values(done=job.done + 1, remaining_result_bytes=remaining_bytes)
            connection.execute(progress.where(jobs.c.id == job_id))
            if is_last := job.done + 1 == job.total:
                end_job(connection, job_id, "done", self._ttl_s)
        if is_last:
            truncate_wal(self._engine)

    def _hash_unreported_enrolment(
        self, connection: Connection, job: Any, position: int, outcome: Outcome
    ) -> bytes | None:
        """Return the subject hash if `outcome` is an enrolment that was in flight at a cancellation, and not erased."""
        if job.state != "cancelled" or not job.gallery_hash or not isinstance(outcome, JobItem):
            return None
        gallery = self._codec.decrypt_record(JobSpec, job.sealed_options, job.id).options["gallery"]
        has_outcome = exists().where(job_outcomes.c.job_id == job.id, job_outcomes.c.position == position)
        subject_hash = self._codec.hash_subject(gallery, outcome.name)
        is_skipped = connection.scalar(select(has_outcome)) or is_erased_since(connection, subject_hash, job.created_at)
        return None if is_skipped else subject_hash

    def _insert_outcome(
        self, connection: Connection, job_id: str, position: int, outcome: Outcome, subject_hash: bytes | None
    ) -> None:
        row = insert(job_outcomes).values(job_id=job_id, position=position, subject_hash=subject_hash)
        if isinstance(outcome, ItemError):
            connection.execute(row.values(sealed_error=self._codec.encrypt_record(outcome, job_id)))
            return
        if outcome.warning:
            warning = ItemWarning(item=outcome.path, detail=outcome.warning, warning_codes=list(outcome.warning_codes))
            row = row.values(sealed_warning=self._codec.encrypt_record(warning, job_id))
        connection.execute(row.values(sealed_output=self._codec.encrypt_first_chunk(outcome, job_id, position)))
        self._codec.insert_chunks(connection, job_output_chunks, outcome, job_id, position)


def compute_max_result_bytes(inputs: Sequence[JobItem]) -> int:
    """Return the total size of the results that a job with these `inputs` may store."""
    return BASE_RESULT_BYTES + RESULT_BYTES_PER_INPUT_BYTE * sum(len(item.data) for item in inputs)


def _build_result_limit_error(output: JobItem, remaining_bytes: int) -> ItemError:
    detail = (
        f"The result needs {len(output.data)} bytes, and the job has {remaining_bytes} left. A job may store "
        f"{BASE_RESULT_BYTES >> 20} MB plus {RESULT_BYTES_PER_INPUT_BYTE} times the size of its upload. "
        "Split the job, or request a smaller output."
    )
    return ItemError(item=output.path, code=TooLargeError.code, detail=detail)

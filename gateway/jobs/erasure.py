"""Removal of an erased person, sample or gallery from every job.

An erasure also leaves tombstones, which are keyed hashes. Jobs and outcomes that were in flight check them in the
transaction that stores them. All times are by the database's clock.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import orjson
from sqlalchemy import Connection, Engine, Select, delete, func, insert, select, union, update

from gateway.jobs.codec import JobCodec
from gateway.jobs.items import JobItem, decompress_item
from gateway.storage.job_cancellation import end_job
from gateway.storage.queries import delete_if_any
from gateway.storage.tables import job_erasures, job_inputs, job_outcomes, job_output_chunks, jobs
from rilievo.errors import ConflictError
from rilievo.schemas.jobs import ItemError
from rilievo.server.database import begin_write, read_database_time

TOMBSTONE_TTL_S = 86_400
_TOMBSTONE_LOCK = 0x52494C4A  # arbitrary, but equal in all replicas
_ITEM_ERASED = "The item's person or sample was erased after the job was submitted."
_GALLERY_ERASED = "The gallery was erased after the job was submitted."


class JobEraser:
    """Applies erasures to the job tables. Its methods block."""

    def __init__(self, engine: Engine, codec: JobCodec, ttl_s: int) -> None:
        self._engine, self._codec, self._ttl_s = engine, codec, ttl_s

    def erase(self, gallery: str, name: str | None, sample_id: str | None, photo_hashes: Iterable[str]) -> bool:
        """Remove a person, a sample and their photos from all jobs, and return whether any job changed.

        If `name` and `sample_id` are both None, the whole gallery is erased. `photo_hashes` become the parameters of
        one query; an `ErasureReceipt` has at most 1,000.
        """
        is_gallery = name is None and sample_id is None
        subjects = [self._codec.hash_photo(photo_hash) for photo_hash in photo_hashes]
        if is_gallery or name is not None:
            subjects.append(self._codec.hash_subject(gallery, name))
        gallery_jobs = select(jobs.c.id).where(jobs.c.gallery_hash == self._codec.hash_subject(gallery))
        with begin_write(self._engine) as connection:
            _lock_tombstones(connection)
            if subjects:
                erased_at = read_database_time(connection)
                tombstones = [{"subject_hash": subject, "erased_at": erased_at} for subject in subjects]
                connection.execute(insert(job_erasures), tombstones)
            job_ids = connection.scalars(gallery_jobs.with_for_update()).all()
            changed = self._erase_subjects(connection, subjects)
            for job_id in job_ids:
                if is_gallery:
                    self._erase_job_content(connection, job_id)
                changed |= is_gallery or self._erase_mentions(connection, job_id, name, sample_id)
        return changed

    def apply_tombstones(self, connection: Connection, job_id: str, submitted_at: float) -> None:
        """Remove from a new job what was erased during its upload, which began at `submitted_at`."""
        if read_database_time(connection) - submitted_at > TOMBSTONE_TTL_S:
            raise ConflictError(f"The upload took more than the maximum of {TOMBSTONE_TTL_S} s. Split the job.")
        _lock_tombstones(connection)
        subjects = select(job_erasures.c.subject_hash).where(job_erasures.c.erased_at >= submitted_at)
        if connection.scalar(select(jobs.c.id).where(jobs.c.id == job_id, jobs.c.gallery_hash.in_(subjects))):
            self._erase_job_content(connection, job_id)
        else:
            self._erase_items(connection, job_id, subjects)

    def remove_erased_matches(
        self, connection: Connection, output: JobItem, gallery: str, submitted_at: float
    ) -> JobItem:
        """Return an enrolment's `output` without matches to people who were erased since `submitted_at`."""
        return _remove_matches(
            output, lambda name: is_erased_since(connection, self._codec.hash_subject(gallery, name), submitted_at)
        )

    def delete_expired_tombstones(self, now: float) -> None:
        """Delete the tombstones that are more than `TOMBSTONE_TTL_S` older than `now`."""
        delete_if_any(self._engine, job_erasures, job_erasures.c.erased_at < now - TOMBSTONE_TTL_S)

    def _erase_subjects(self, connection: Connection, subjects: list[bytes]) -> bool:
        # One statement, so that an input that is just becoming an outcome is in one of the tables.
        tables = (job_inputs, job_outcomes)
        queries = (select(table.c.job_id).where(table.c.subject_hash.in_(subjects)) for table in tables)
        job_ids = connection.scalars(union(*queries)).all()
        for job_id in job_ids:
            self._erase_items(connection, job_id, subjects)
        return bool(job_ids)

    def _erase_items(self, connection: Connection, job_id: str, subjects: list[bytes] | Select[bytes]) -> None:
        """Replace the inputs and outcomes of `subjects` with an error that contains no name."""
        job = connection.execute(select(jobs).where(jobs.c.id == job_id).with_for_update()).first()
        if job is None:
            return
        done_count = job.done
        for table in (job_outcomes, job_inputs):
            deletion = delete(table).where(table.c.job_id == job_id, table.c.subject_hash.in_(subjects))
            for position in connection.scalars(deletion.returning(table.c.position)).all():
                self._insert_error(connection, job_id, position, _ITEM_ERASED)
                done_count += table is job_inputs
        if done_count != job.done:
            connection.execute(update(jobs).where(jobs.c.id == job_id).values(done=done_count))
            if done_count == job.total:
                end_job(connection, job_id, "done", self._ttl_s)

    def _erase_mentions(self, connection: Connection, job_id: str, name: str | None, sample_id: str | None) -> bool:
        """Remove the result of `sample_id`, and remove `name` from the matches of other results."""
        outputs = select(job_outcomes.c.position, job_outcomes.c.sealed_output).filter_by(job_id=job_id)
        outputs = outputs.where(job_outcomes.c.sealed_output.is_not(None))
        changed = False
        for position, ciphertext in connection.execute(outputs).all():
            output = decompress_item(self._codec.read_item(connection, job_output_chunks, ciphertext, job_id, position))
            is_this_outcome = (job_outcomes.c.job_id == job_id) & (job_outcomes.c.position == position)
            if sample_id is not None and orjson.loads(output.data)["id"] == sample_id:
                connection.execute(delete(job_outcomes).where(is_this_outcome))
                self._insert_error(connection, job_id, position, _ITEM_ERASED)
                changed = True
            elif (remaining := _remove_matches(output, lambda match: match == name)) is not output:
                sealed_output = self._codec.encrypt_first_chunk(remaining, job_id, position)
                connection.execute(update(job_outcomes).where(is_this_outcome).values(sealed_output=sealed_output))
                changed = True
        return changed

    def _erase_job_content(self, connection: Connection, job_id: str) -> None:
        """Keep only the job's record and an error, so that a polling client learns why there are no results."""
        end_job(connection, job_id, "cancelled", self._ttl_s)
        connection.execute(update(jobs).where(jobs.c.id == job_id).values(sealed_options=b"", gallery_hash=b""))
        connection.execute(delete(job_outcomes).where(job_outcomes.c.job_id == job_id))
        self._insert_error(connection, job_id, 0, _GALLERY_ERASED)

    def _insert_error(self, connection: Connection, job_id: str, position: int, detail: str) -> None:
        sealed_error = self._codec.encrypt_record(ItemError(item="", code=ConflictError.code, detail=detail), job_id)
        connection.execute(insert(job_outcomes), {"job_id": job_id, "position": position, "sealed_error": sealed_error})


def is_erased_since(connection: Connection, subject_hash: bytes, start_time: float) -> bool:
    """Return whether the subject has a tombstone from `start_time` or later."""
    tombstones = select(job_erasures).filter_by(subject_hash=subject_hash)
    return connection.execute(tombstones.where(job_erasures.c.erased_at >= start_time)).first() is not None


def _lock_tombstones(connection: Connection) -> None:
    """Ensure that either an erasure sees a new job, or the job sees its tombstones. SQLite has a single writer."""
    if connection.engine.name != "sqlite":
        connection.execute(select(func.pg_advisory_xact_lock(_TOMBSTONE_LOCK)))


def _remove_matches(output: JobItem, is_erased: Callable[[str], bool]) -> JobItem:
    """Return `output` without erased matches; the same object if there are none."""
    enrolment: dict[str, Any] = orjson.loads(output.data)
    matches = [match for match in enrolment["matches"] if not is_erased(match["identity"])]
    if len(matches) == len(enrolment["matches"]):
        return output
    return replace(output, data=orjson.dumps(enrolment | {"matches": matches}))

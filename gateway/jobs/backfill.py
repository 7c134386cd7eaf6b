"""Computation of the hashes that migration 4 leaves empty, because migrations have no encryption key."""

from contextlib import suppress

from sqlalchemy import Connection, Engine, select, update

from gateway.jobs.codec import JobCodec, read_blob
from gateway.jobs.records import JobSpec
from gateway.jobs.splitting import get_person_name
from gateway.storage.queries import read_rows
from gateway.storage.tables import job_input_chunks, job_inputs, job_outcomes, job_output_chunks, jobs
from rilievo.schemas.jobs import ItemError
from rilievo.server.database import begin_write
from rilievo.server.encryption import DecryptionError

_WITHOUT_HASHES = select(jobs.c.id, jobs.c.sealed_options).where(jobs.c.kind == "enrol", jobs.c.gallery_hash.is_(None))


def backfill_hashes(engine: Engine, codec: JobCodec) -> None:
    """Hash the gallery and the people of each `enrol` job from database version 3, so that erasure finds them."""
    for job_id, _ in read_rows(engine, _WITHOUT_HASHES):
        with suppress(DecryptionError), begin_write(engine) as connection:  # left to a process with the correct key
            if job := connection.execute(_WITHOUT_HASHES.where(jobs.c.id == job_id).with_for_update()).first():
                _backfill_job(connection, codec, job_id, codec.decrypt_record(JobSpec, job.sealed_options, job_id))


def _backfill_job(connection: Connection, codec: JobCodec, job_id: str, spec: JobSpec) -> None:
    gallery, skip_count = spec.options["gallery"], spec.options.get("skip_folders") or 0
    for table, column, chunk_table in (
        (job_inputs, job_inputs.c.sealed_item, job_input_chunks),
        (job_outcomes, job_outcomes.c.sealed_output, job_output_chunks),
        (job_outcomes, job_outcomes.c.sealed_error, None),
    ):
        positions = select(table.c.position).where(table.c.job_id == job_id, column.is_not(None))
        for position in connection.scalars(positions).all():
            is_this_item = (table.c.job_id == job_id) & (table.c.position == position)
            ciphertext = read_blob(connection, column, job_id, position)
            with suppress(DecryptionError):  # a damaged row must not hide the others from erasure
                if chunk_table is None:
                    name = get_person_name(codec.decrypt_record(ItemError, ciphertext, job_id).item, skip_count)
                else:
                    name = codec.read_item(connection, chunk_table, ciphertext, job_id, position).name
                subject_hash = codec.hash_subject(gallery, name)
                connection.execute(update(table).where(is_this_item).values(subject_hash=subject_hash))
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(gallery_hash=codec.hash_subject(gallery)))

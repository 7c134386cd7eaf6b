"""The gateway's tables, which `migrations/` creates. Columns named `sealed_*` are encrypted; times are Unix seconds."""

from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import JSON, BigInteger, Column, Double, ForeignKey, Integer, LargeBinary, Table, Text

from rilievo.server.database import enable_auto_vacuum, open_database, run_migrations
from rilievo.settings import Settings

metadata = sa.MetaData()

keys = Table(
    "gateway_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("name", Text, nullable=False),
    Column("scopes", JSON, nullable=False),
    Column("galleries", JSON),
    Column("rate_per_minute", Integer),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
)

packs = Table(
    "gateway_packs",
    metadata,
    Column("name", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("description", Text, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("size_bytes", Integer, nullable=False),
    Column("sealed_file", LargeBinary, nullable=False),
)

jobs = Table(
    "gateway_jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key_id", Text, nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("sealed_options", LargeBinary, nullable=False),
    Column("total", Integer, nullable=False),
    Column("done", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("frames_done", Integer),
    Column("frames_total", Integer),
    Column("gallery_hash", LargeBinary),  # of an `enrol` job; this and the other hashes are keyed
    Column("root_key_hash", LargeBinary),  # of the root key's jobs, to detect that it was replaced
    Column("remaining_result_bytes", BigInteger),  # null for a job that was accepted with no limit
)

# Inputs and outcomes are separate tables, so that storing an outcome never rewrites an input.
job_inputs = Table(
    "gateway_job_inputs",
    metadata,
    Column("job_id", Text, ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("sealed_item", LargeBinary, nullable=False),
    Column("subject_hash", LargeBinary, index=True),  # of the person to enrol, or of the file to fit
)

job_outcomes = Table(
    "gateway_job_outcomes",
    metadata,
    Column("job_id", Text, ForeignKey(jobs.c.id, ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("sealed_error", LargeBinary),
    Column("sealed_output", LargeBinary),
    Column("sealed_warning", LargeBinary),
    Column("subject_hash", LargeBinary, index=True),
)


def _define_chunk_table(name: str, parent: Table) -> Table:
    return Table(
        name,
        metadata,
        Column("job_id", Text, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("chunk_index", Integer, primary_key=True),  # from 1: chunk 0 is in the parent's row
        Column("sealed_chunk", LargeBinary, nullable=False),
        sa.ForeignKeyConstraint(["job_id", "position"], [parent.c.job_id, parent.c.position], ondelete="CASCADE"),
    )


job_input_chunks = _define_chunk_table("gateway_job_input_chunks", job_inputs)
job_output_chunks = _define_chunk_table("gateway_job_output_chunks", job_outcomes)

# A row for each attempt at an item of a recovered batch that is in progress, or during which its process died.
job_attempts = Table(
    "gateway_job_attempts",
    metadata,
    Column("job_id", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("process_id", Text, primary_key=True),
    sa.ForeignKeyConstraint(["job_id", "position"], [job_inputs.c.job_id, job_inputs.c.position], ondelete="CASCADE"),
)

# A row for each enrolment in flight.
job_leases = Table(
    "gateway_job_leases",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job_id", Text, ForeignKey(jobs.c.id, ondelete="CASCADE"), nullable=False),
    Column("heartbeats", Integer, nullable=False),
)

# Recent erasures, for the uploads and items that were in flight at the time.
job_erasures = Table(
    "gateway_job_erasures",
    metadata,
    Column("subject_hash", LargeBinary, nullable=False, index=True),
    Column("erased_at", Double, nullable=False),
)

erased_photos = Table(
    "gateway_erased_photos",
    metadata,
    Column("photo_hash", Text, primary_key=True),
    Column("erasure_id", Text, nullable=False),
    Column("expires_at", Double, nullable=False, index=True),
)

workers = Table(
    "gateway_workers", metadata, Column("id", Text, primary_key=True), Column("heartbeats", Integer, nullable=False)
)


def open_tables(settings: Settings) -> sa.Engine:
    """Open the gateway's database and migrate it to the latest revision."""
    engine = open_database(settings, "gateway")
    run_migrations(engine, Path(__file__).with_name("migrations"), "gateway_version")
    enable_auto_vacuum(engine)
    return engine

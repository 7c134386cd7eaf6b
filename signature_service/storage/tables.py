"""The current SQL schema, which `migrations/` creates. `sealed_` columns are encrypted; `_hash` ones are keyed."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

key_check = Table(
    "signature_key_check",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("sealed_nothing", LargeBinary, nullable=False),
)

galleries = Table(
    "signature_galleries",
    metadata,
    Column("id", Integer, primary_key=True),  # never reused
    Column("name_hash", LargeBinary, nullable=False, unique=True),
    Column("sealed_name", LargeBinary, nullable=False),
    Column("sealed_configuration", LargeBinary, nullable=False),
    Column("revision", BigInteger, nullable=False),  # incremented by each change to the people
    Column("erasures", BigInteger, nullable=False),
    Column("last_erased", JSON, nullable=False),  # for the latest erasures: a person's number, or 0 for a sample
    Column("identities", Integer, nullable=False),
    Column("background", Integer, nullable=False),
    Column("samples", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    sqlite_autoincrement=True,
)

people = Table(
    "signature_people",
    metadata,
    Column("gallery_id", Integer, primary_key=True),
    Column("number", BigInteger, primary_key=True),  # the revision that added them
    Column("revision", BigInteger, nullable=False),  # the revision that last changed them
    Column("is_identity", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("name_hash", LargeBinary, nullable=False),
    Column("sealed_name", LargeBinary, nullable=False),
    Column("sealed_vector", LargeBinary, nullable=False),
    Index("signature_people_by_name", "gallery_id", "name_hash", unique=True),
    Index("signature_people_by_revision", "gallery_id", "revision"),
    Index("signature_people_by_role", "gallery_id", "is_identity", "number"),
)

samples = Table(
    "signature_samples",
    metadata,
    Column("gallery_id", Integer, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("person", BigInteger, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("frames", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("sealed_frames", LargeBinary, nullable=False),
    Column("photo_hashes", LargeBinary),  # 16 bytes for each photo, video or scan that it was fitted from
    Column("input_hash", LargeBinary),  # of the files and options that it was fitted from
    Index("signature_samples_by_person", "gallery_id", "person", "position"),
)

# Keyed hashes of erased sample ids, stored for a day so that a late retry of an enrolment cannot restore them.
spent_requests = Table(
    "signature_spent_requests",
    metadata,
    Column("sample_hash", LargeBinary, primary_key=True),
    Column("expires_at", Double, nullable=False, index=True),
)

tombstones = Table(
    "signature_tombstones",
    metadata,
    Column("sequence", BigInteger, primary_key=True),
    Column("subject_hash", LargeBinary, primary_key=True, index=True),
    Column("gallery_id", Integer),  # set if the subject is a gallery that existed
    Column("photo_hashes", LargeBinary),  # for a repeat of an erasure that the gateway did not complete
    Column("expires_at", Double, index=True),
)

"""Records of erasures, which keep requests that started before an erasure from undoing it.

Each erasure takes the next sequence number. A request carries a marker, the latest number when it started, and is
rejected if one of its subjects has a tombstone with a greater number. No clocks are compared.
"""

import time
from collections.abc import Iterable, Sequence

from sqlalchemy import Connection, bindparam, delete, func, insert, select

from rilievo.arrays import Floats
from rilievo.schemas.erasure import ANY_PHOTO_HASH, TOMBSTONE_TTL_S
from rilievo.server.encryption import Cipher
from signature_service.storage.tables import key_check, tombstones

# Replaces expired tombstones and matches every subject, so a request that is older than them is rejected.
_ANY_SUBJECT_HASH = b""
_PHOTO_HASH_BYTES = 16
_MAX_PHOTO_HASHES = 1000  # in one erasure; more are replaced by ANY_PHOTO_HASH
_MARKER = select(func.coalesce(func.max(tombstones.c.sequence), 0))
_AFTER_MARKER = select(tombstones.c.subject_hash).where(tombstones.c.sequence > bindparam("marker"))
_BY_SUBJECT = select(tombstones).where(tombstones.c.subject_hash == bindparam("subject_hash"))


class Tombstones:
    """The tombstones of one gallery name, within one transaction. A subject is stored only as a keyed hash."""

    def __init__(self, connection: Connection, cipher: Cipher, gallery_name: str) -> None:
        self._connection, self._cipher, self._gallery_name = connection, cipher, gallery_name.encode()
        self.gallery_hash = self._hash_subject(b"gallery")

    def hash_person(self, name: str) -> bytes:
        """Return the subject hash of the person `name`."""
        return self._hash_subject(b"person", name.encode())

    def hash_sample(self, sample_id: str) -> bytes:
        """Return the subject hash of the sample `sample_id`."""
        return self._hash_subject(b"sample", sample_id.encode())

    def hash_capture(self, name: str, vectors: Floats) -> bytes:
        """Return the subject hash of a sample's content, `vectors` (frames, N), whichever request carries it."""
        return self._hash_subject(b"capture", name.encode(), vectors.tobytes())

    def add_erasure(
        self, subject_hashes: Sequence[bytes], photo_hashes: Iterable[str] = (), gallery_id: int | None = None
    ) -> None:
        """Store a tombstone for each subject. Set `gallery_id` when a whole gallery is erased."""
        _lock_sequence(self._connection)
        values = {
            "sequence": read_marker(self._connection) + 1,
            "gallery_id": gallery_id,
            "photo_hashes": bytes.fromhex("".join(photo_hashes)),
            "expires_at": time.time() + TOMBSTONE_TTL_S,
        }
        self._connection.execute(insert(tombstones), [values | {"subject_hash": key} for key in subject_hashes])

    def is_any_erased(self, marker: int, subject_hashes: Iterable[bytes]) -> bool:
        """Return whether any of `subject_hashes` was erased after `marker`."""
        erased = set(self._connection.scalars(_AFTER_MARKER, {"marker": marker}))
        return _ANY_SUBJECT_HASH in erased or (bool(erased) and not erased.isdisjoint(subject_hashes))

    def read_person_marker(self, name: str) -> int:
        """Return the sequence number of the latest erasure of the gallery or of the person `name`, or 0."""
        is_subject = tombstones.c.subject_hash.in_([_ANY_SUBJECT_HASH, self.gallery_hash, self.hash_person(name)])
        return int(self._connection.execute(_MARKER.where(is_subject)).scalar_one())

    def list_erased_gallery_ids(self) -> list[int]:
        """Return the ids of the erased galleries that had this name."""
        rows = self._connection.execute(_BY_SUBJECT, {"subject_hash": self.gallery_hash})
        return [row.gallery_id for row in rows if row.gallery_id is not None]

    def list_photo_hashes(self, subject_hash: bytes) -> list[str]:
        """Return the photo hashes that earlier erasures of the subject reported."""
        rows = self._connection.execute(_BY_SUBJECT, {"subject_hash": subject_hash})
        return merge_photo_hashes((row.photo_hashes for row in rows), source=None)

    def _hash_subject(self, *parts: bytes) -> bytes:
        return self._cipher.compute_keyed_hash(b"tombstone", self._gallery_name, *parts)[:16]


def merge_photo_hashes(columns: Iterable[bytes | None], source: str | None) -> list[str]:
    """Return the distinct hashes in values of the `photo_hashes` column, in hexadecimal.

    A sample has none if it was imported, sent as a mesh or signature, or enrolled before database version 2. If its
    `source` is "image" or "video", any cached face may be from the same file, so it contributes `ANY_PHOTO_HASH`.
    """
    hashes: set[str] = set()
    for column in columns:
        if column:
            hashes.update(column.hex(",", _PHOTO_HASH_BYTES).split(","))
        elif source in ("image", "video"):
            hashes.add(ANY_PHOTO_HASH)
    return sorted(hashes) if len(hashes) <= _MAX_PHOTO_HASHES else [ANY_PHOTO_HASH]


def read_marker(connection: Connection) -> int:
    """Return the sequence number of the latest erasure, or 0."""
    return int(connection.execute(_MARKER).scalar_one())


def find_expired_sequence(connection: Connection) -> int:
    """Return the greatest sequence number of an expired tombstone, or 0."""
    return int(connection.execute(_MARKER.where(tombstones.c.expires_at < time.time())).scalar_one())


def delete_expired_tombstones(connection: Connection) -> None:
    """Replace the expired tombstones with one that matches every subject."""
    _lock_sequence(connection)
    if sequence := find_expired_sequence(connection):
        connection.execute(delete(tombstones).where(tombstones.c.sequence <= sequence))
        connection.execute(insert(tombstones).values(sequence=sequence, subject_hash=_ANY_SUBJECT_HASH))


def _lock_sequence(connection: Connection) -> None:
    """Lock the single row of `key_check` until the commit, so that sequence numbers are committed in order."""
    connection.execute(select(key_check.c.id).with_for_update())

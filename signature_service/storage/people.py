"""Reads and writes the people and samples of one gallery, within one transaction."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sqlalchemy import Connection, Row, Table, bindparam, delete, select, update

from rilievo.arrays import Floats, Ints, Mask
from rilievo.schemas.names import fold_case
from rilievo.server.encryption import Cipher
from signature_service.matching.frames import STORAGE_DTYPE, pool_captures
from signature_service.storage.store import GalleryRow
from signature_service.storage.tables import people, samples

_BATCH_BYTES, _SEARCH_PAGE_SIZE = 4 << 20, 5000
_PERSON = select(people.c.number, people.c.is_identity, people.c.created_at, people.c.name_hash, people.c.sealed_name)
_PERSON = _PERSON.where(people.c.gallery_id == bindparam("gallery"))
_BY_NAME = _PERSON.where(people.c.name_hash == bindparam("name_hash"))
_BY_NUMBERS = _PERSON.where(people.c.number.in_(bindparam("numbers", expanding=True)))
_SAMPLES = select(samples.c.id, samples.c.person, samples.c.frames, samples.c.created_at, samples.c.sealed_frames)
_SAMPLES = _SAMPLES.add_columns(samples.c.photo_hashes, samples.c.input_hash)
_SAMPLES = _SAMPLES.where(samples.c.gallery_id == bindparam("gallery"))
_BY_ID = _SAMPLES.where(samples.c.id == bindparam("id"))
_BY_PEOPLE = _SAMPLES.where(samples.c.person.between(bindparam("first"), bindparam("last")))
_BY_PEOPLE = _BY_PEOPLE.order_by(samples.c.person, samples.c.position)
_FRAMES = select(samples.c.person, samples.c.id, samples.c.sealed_frames).order_by(samples.c.person, samples.c.position)
_FRAMES = _FRAMES.filter_by(gallery_id=bindparam("gallery")).where(
    samples.c.person.in_(bindparam("numbers", expanding=True))
)
_VECTORS = select(people.c.number, people.c.revision, people.c.is_identity, people.c.name_hash, people.c.sealed_vector)
_VECTORS = _VECTORS.where(people.c.gallery_id == bindparam("gallery"))
_UPDATE_PERSON = update(people).filter_by(gallery_id=bindparam("gallery"), number=bindparam("person"))


@dataclass(frozen=True, slots=True)
class PersonRow:
    """A decrypted person. `number` is the gallery revision that added them; `created_at` is Unix time."""

    number: int
    name: str
    is_identity: bool
    created_at: float


@dataclass(frozen=True, slots=True)
class SampleRow:
    """A decrypted sample. `person` is its owner's `number`; `created_at` is Unix time."""

    id: str
    person: int
    frame_count: int  # of the uploaded capture
    created_at: float
    vectors: Floats  # (selected frames, N), from `reduce_frames`
    photo_hashes: bytes | None = None
    input_hash: bytes | None = None


@dataclass(frozen=True)
class VectorBatch:
    """The data that a search needs about some people, sorted by person number."""

    numbers: Ints
    revisions: Ints
    is_identity: Mask
    values: Floats  # (people, N)


class PeopleRepository:
    """Encrypts each value with its gallery and row as associated data, so it cannot be moved to another row."""

    def __init__(self, connection: Connection, cipher: Cipher, gallery: GalleryRow) -> None:
        self._connection, self._cipher, self._gallery_id = connection, cipher, gallery.id
        self._feature_count = gallery.configuration.pin.vector_length if gallery.configuration.pin else 1
        self._scope = gallery.id.to_bytes(8, "big")

    def _execute(self, statement: Any, **parameters: Any) -> Any:
        return self._connection.execute(statement, {"gallery": self._gallery_id, **parameters})

    def find_by_name(self, name: str) -> PersonRow | None:
        """Return the person `name`, whatever their role, or None."""
        row = self._execute(_BY_NAME, name_hash=self._hash_name(name)).first()
        return self._decode_person(row) if row else None

    def get_by_numbers(self, numbers: Sequence[int]) -> list[PersonRow]:
        """Return the people with `numbers`, in that order."""
        by_number = {row.number: self._decode_person(row) for row in self._execute(_BY_NUMBERS, numbers=numbers)}
        return [by_number[number] for number in numbers]

    def list_after(self, number: int, limit: int, is_identity: bool | None = None) -> list[PersonRow]:
        """Return up to `limit` people whose number exceeds `number`, in order, optionally filtered by `is_identity`."""
        statement = _PERSON.where(people.c.number > number).order_by(people.c.number).limit(limit)
        if is_identity is not None:
            statement = statement.where(people.c.is_identity == is_identity)
        return [self._decode_person(row) for row in self._execute(statement)]

    def search_names(self, text: str, number: int, limit: int, is_identity: bool) -> list[PersonRow]:
        """Return the result of `list_after` for only the people whose name contains `text`, ignoring case.

        Names are encrypted, so this decrypts them in order until it has `limit` matches.
        """
        matches: list[PersonRow] = []
        text, page_size = fold_case(text), _SEARCH_PAGE_SIZE if text else limit
        while len(matches) < limit and (page := self.list_after(number, page_size, is_identity)):
            matches += [person for person in page if text in fold_case(person.name)]
            number = page[-1].number
        return matches[:limit]

    def find_sample(self, sample_id: str) -> SampleRow | None:
        """Return the sample `sample_id`, or None."""
        row = self._execute(_BY_ID, id=sample_id).first()
        return self._decode_sample(row) if row else None

    def list_samples(
        self, first: int, last: int | None = None, max_count: int | None = None
    ) -> dict[int, list[SampleRow]]:
        """Return the samples, oldest first, of each person with a number from `first` to `last` (by default `first`).

        If `max_count` is given, only that many of each person's newest samples are returned.
        """
        samples_by_person: dict[int, list[SampleRow]] = {}
        statement = _BY_PEOPLE if last is None else _BY_PEOPLE.execution_options(yield_per=500)
        for row in self._execute(statement, first=first, last=last or first):
            person_samples = samples_by_person.setdefault(row.person, [])
            person_samples.append(self._decode_sample(row))
            if max_count and len(person_samples) > max_count:
                del person_samples[0]
        return samples_by_person

    def list_newest_vectors(self, numbers: Sequence[int], max_count: int) -> list[list[Floats]]:
        """Return the vectors of the newest `max_count` samples, oldest first, of each person in `numbers`."""
        rows_by_person: dict[int, deque[Row[*tuple[Any, ...]]]] = {
            number: deque(maxlen=max_count) for number in numbers
        }
        for row in self._execute(_FRAMES, numbers=numbers):
            rows_by_person[row[0]].append(row)
        return [[self._decrypt_frames(*row) for row in rows_by_person[number]] for number in numbers]

    def iter_vectors(self, since_revision: int) -> Iterator[VectorBatch]:
        """Yield, in batches, the people who were added or changed after `since_revision`."""
        batch_size = max(1, _BATCH_BYTES // (STORAGE_DTYPE.itemsize * self._feature_count))
        if since_revision:
            # With ORDER BY, the database would scan the whole gallery in index order to avoid a sort.
            changed = _VECTORS.where(people.c.revision > bindparam("since"))
            rows = sorted(self._execute(changed, since=since_revision), key=lambda row: row.number)
            batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        else:
            statement = _VECTORS.order_by(people.c.number).execution_options(yield_per=batch_size)
            batches = self._execute(statement).partitions()
        for batch in batches:
            numbers, revisions, is_identity, hashes, ciphertexts = zip(*batch, strict=True)
            contexts = (b"vector" + name_hash for name_hash in hashes)
            plaintext = b"".join(map(self._cipher.decrypt, ciphertexts, contexts))
            values = np.frombuffer(plaintext, STORAGE_DTYPE).reshape(len(batch), -1)
            yield VectorBatch(np.array(numbers), np.array(revisions), np.array(is_identity), values)

    def add_people(self, entries: Sequence[tuple[PersonRow, Sequence[SampleRow]]]) -> None:
        """Insert new people with their samples and pooled vectors."""
        rows = []
        for person, sample_rows in entries:
            name_hash = self._hash_name(person.name)
            sealed = self._cipher.encrypt(person.name.encode(), name_hash), self._encrypt_vector(sample_rows, name_hash)
            number = revision = person.number
            rows.append((self._gallery_id, number, revision, person.is_identity, person.created_at, name_hash, *sealed))
        self._insert_rows(people, rows)
        # A later sample's position is its revision, so these positions are negative.
        self._insert_samples([entry for _, group in entries for entry in enumerate(group, -len(group))])

    def add_sample(self, person: PersonRow, existing: Sequence[SampleRow], sample: SampleRow, revision: int) -> None:
        """Insert `sample`, and recompute the person's pooled vector from it and the `existing` samples."""
        self._insert_samples([(revision, sample)])
        self._update_vector(person, [*existing, sample], revision)

    def delete_sample(self, person: PersonRow, sample_id: str, remaining: Sequence[SampleRow], revision: int) -> None:
        """Delete a sample, and recompute the person's pooled vector from the `remaining` samples."""
        self._connection.execute(delete(samples).filter_by(gallery_id=self._gallery_id, id=sample_id))
        self._update_vector(person, remaining, revision)

    def delete_person(self, person: PersonRow) -> None:
        """Delete `person` and all their samples."""
        self._connection.execute(delete(samples).filter_by(gallery_id=self._gallery_id, person=person.number))
        self._connection.execute(delete(people).filter_by(gallery_id=self._gallery_id, number=person.number))

    def _insert_samples(self, entries: Sequence[tuple[int, SampleRow]]) -> None:
        rows = []
        for position, sample in entries:
            context = self._build_context(sample.id, sample.person)
            ciphertext = self._cipher.encrypt(sample.vectors.tobytes(), context)
            row = (self._gallery_id, sample.id, sample.person, position, sample.frame_count, sample.created_at)
            rows.append((*row, ciphertext, sample.photo_hashes, sample.input_hash))
        self._insert_rows(samples, rows)

    def _insert_rows(self, table: Table, rows: Sequence[tuple[Any, ...]]) -> None:
        """Insert tuples in column order through the driver. SQLAlchemy's binding takes a third of a large import's
        time.
        """
        placeholders = ["?" if self._connection.dialect.paramstyle == "qmark" else "%s"] * len(table.columns)
        statement = f"INSERT INTO {table.name} ({', '.join(table.columns.keys())}) VALUES ({', '.join(placeholders)})"
        self._connection.exec_driver_sql(statement, rows)

    def _update_vector(self, person: PersonRow, sample_rows: Sequence[SampleRow], revision: int) -> None:
        sealed = self._encrypt_vector(sample_rows, self._hash_name(person.name))
        self._execute(_UPDATE_PERSON, person=person.number, revision=revision, sealed_vector=sealed)

    def _encrypt_vector(self, sample_rows: Sequence[SampleRow], name_hash: bytes) -> bytes:
        vector = pool_captures([sample.vectors for sample in sample_rows])
        return self._cipher.encrypt(vector.tobytes(), b"vector" + name_hash)

    def _hash_name(self, name: str) -> bytes:
        return self._cipher.compute_keyed_hash(self._scope + name.encode())[:16]

    def _build_context(self, sample_id: str, person: int) -> bytes:
        return f"{self._gallery_id} {person} {sample_id}".encode()

    def _decode_person(self, row: Row[*tuple[Any, ...]]) -> PersonRow:
        number, is_identity, created_at, name_hash, sealed_name = row
        return PersonRow(number, self._cipher.decrypt(sealed_name, name_hash).decode(), is_identity, created_at)

    def _decode_sample(self, row: Row[*tuple[Any, ...]]) -> SampleRow:
        sample_id, person, frames, created_at, sealed, photo_hashes, input_hash = row
        vectors = self._decrypt_frames(person, sample_id, sealed)
        return SampleRow(sample_id, person, frames, created_at, vectors, photo_hashes, input_hash)

    def _decrypt_frames(self, person: int, sample_id: str, sealed: bytes) -> Floats:
        values = np.frombuffer(self._cipher.decrypt(sealed, self._build_context(sample_id, person)), STORAGE_DTYPE)
        return values.reshape(-1, self._feature_count)

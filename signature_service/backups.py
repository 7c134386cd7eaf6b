"""Exports a consistent snapshot of a gallery, and imports one in a single transaction."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO

from sqlalchemy.exc import IntegrityError

from rilievo.errors import ConflictError
from rilievo.server.scheduler import yield_interpreter
from signature_service.enrolment import check_matcher
from signature_service.storage.backup_file import BackupReader, BackupWriter, Batch, build_corrupt_backup_error
from signature_service.storage.people import PeopleRepository
from signature_service.storage.store import GalleryRow, GalleryStore
from signature_service.storage.tombstones import Tombstones

_BATCH_SIZE = 100  # of samples in an export, and of people in an import; it takes a few milliseconds


def export_gallery(store: GalleryStore, name: str, passphrase: str, file: IO[bytes]) -> None:
    """Write the gallery `name` to `file`, encrypted with a key derived from `passphrase`."""
    writer = BackupWriter(file, passphrase)
    with store.begin_read() as connection:
        gallery = store.get_gallery(connection, name)
        writer.write(gallery.configuration, _iter_batches(PeopleRepository(connection, store.cipher, gallery), gallery))


def _iter_batches(people: PeopleRepository, gallery: GalleryRow) -> Iterator[Batch]:
    if gallery.configuration.pin is None:
        return
    samples_per_person = gallery.samples / (gallery.identities + gallery.background)
    last_number = 0
    while page := people.list_after(last_number, math.ceil(_BATCH_SIZE / samples_per_person)):
        yield_interpreter()
        last_number = page[-1].number
        samples = people.list_samples(page[0].number, last_number)
        yield [(person, samples[person.number]) for person in page]


def import_gallery(
    store: GalleryStore, name: str, passphrase: str, file: IO[bytes], erasure_marker: int | None = None
) -> None:
    """Import the backup in `file` as the gallery `name`, which is created if it does not exist.

    Raises:
        ConflictError: The gallery has samples; or it, or a person or sample in the backup, was erased after
            `erasure_marker`.
        InvalidRequestError: The passphrase is wrong, or the backup is corrupt.
    """
    backup = BackupReader(file, passphrase)
    with store.begin_write() as connection:
        store.create_gallery(connection, name)
        gallery = store.get_gallery(connection, name, lock=True)
        if gallery.samples:
            raise ConflictError(f"The gallery has {gallery.samples} samples. Import under a new name, or delete it.")
        people = PeopleRepository(connection, store.cipher, replace(gallery, configuration=backup.configuration))
        tombstones = Tombstones(connection, store.cipher, name)
        _reject_erased(tombstones, erasure_marker, [tombstones.gallery_hash])
        person_count = identity_count = sample_count = 0
        for batch in _split_batches(backup.iter_batches(gallery.revision)):
            yield_interpreter()
            _reject_erased(tombstones, erasure_marker, _hash_subjects(tombstones, batch))
            try:
                people.add_people(batch)
            except IntegrityError:  # a duplicate name or sample id
                raise build_corrupt_backup_error() from None
            person_count += len(batch)
            identity_count += sum(person.is_identity for person, _ in batch)
            sample_count += sum(len(person_samples) for _, person_samples in batch)
        if backup.configuration.pin and not sample_count:
            raise build_corrupt_backup_error()
        check_matcher(backup.configuration, identity_count)
        counts = {"identities": identity_count, "background": person_count - identity_count, "samples": sample_count}
        revision = gallery.revision + person_count
        store.update_gallery(connection, gallery, configuration=backup.configuration, revision=revision, **counts)
    store.try_truncate_log(attempts=3)  # it has grown to the size of the import


def _split_batches(batches: Iterable[Batch]) -> Iterator[Batch]:
    """An earlier release wrote batches of up to 5,000 people."""
    return (batch[start : start + _BATCH_SIZE] for batch in batches for start in range(0, len(batch), _BATCH_SIZE))


def _hash_subjects(tombstones: Tombstones, batch: Batch) -> Iterator[bytes]:
    for person, samples in batch:
        yield tombstones.hash_person(person.name)
        yield from (tombstones.hash_sample(sample.id) for sample in samples)


def _reject_erased(tombstones: Tombstones, erasure_marker: int | None, subject_hashes: Iterable[bytes]) -> None:
    if erasure_marker is not None and tombstones.is_any_erased(erasure_marker, subject_hashes):
        raise ConflictError(
            "The gallery, or a person or sample in the backup, was erased after this import started, so nothing was "
            "imported. A new import would restore the erased data."
        )

"""Adds and erases the people and samples of a gallery. Each change is one transaction."""

import math
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from sqlalchemy import Connection, func, select

from rilievo.errors import ConflictError, NotFoundError
from rilievo.schemas.erasure import ErasureReceipt
from rilievo.schemas.galleries import Role
from signature_service.captures import AnyCapture
from signature_service.configuration import Configuration
from signature_service.matching import ecoc
from signature_service.matching.frames import reduce_frames
from signature_service.person_check import PersonCheck
from signature_service.storage.people import PeopleRepository, PersonRow, SampleRow
from signature_service.storage.store import GalleryRow, GalleryStore
from signature_service.storage.tables import samples, spent_requests
from signature_service.storage.tombstones import Tombstones, merge_photo_hashes

MAX_SAMPLES = 1000  # per person
_MAX_RECENT_ERASURES = 64  # a replica that is more erasures behind reloads the gallery
_SPENT_KEY_TTL_S = 24 * 3600
_SPENT_BATCH_SIZE = 10_000
_ROUNDING_TOLERANCE = 0.01  # of any value of a vector, relative to the median value
_LATEST_EXPIRY = select(func.max(spent_requests.c.expires_at))


@dataclass(frozen=True)
class Provenance:
    """The properties of an enrolment request that erasures and retries depend on."""

    erasure_marker: int  # the latest erasure when the request started
    photo_hashes: bytes = b""
    input_hash: bytes | None = None  # of the files and options, if the server fitted the capture


def enrol_sample(
    store: GalleryStore,
    gallery_name: str,
    role: Role,
    name: str,
    capture: AnyCapture,
    request_key: str | None,
    provenance: Provenance | None = None,
    person_check: PersonCheck | None = None,
) -> SampleRow:
    """Store `capture` as a sample of the person `name`, who is created if necessary.

    Args:
        store: The database.
        gallery_name: An existing gallery.
        role: Whether the person is an identity or a member of the cohort (`background`).
        name: The person's name.
        capture: The capture, which must match the gallery's pin.
        request_key: The idempotency key. A repeated request with the same key returns the first one's sample.
        provenance: If given, the enrolment is rejected when it predates an erasure of its subject.
        person_check: If given, it compares the capture with the person's samples. It runs while the gallery is
            locked, so of two concurrent enrolments under a new name, the second is compared with the first.

    Raises:
        IdentityMismatchError: `person_check` rejects the capture.
        ConflictError: The request conflicts with the gallery or with an erasure. Its `retry_after_s` is set only if
            `request_key` is spent, to the seconds until the key can be used again.
    """
    request_key = request_key or secrets.token_hex()
    with store.begin_write() as connection:
        gallery = store.get_gallery(connection, gallery_name, lock=True)
        configuration, pin = gallery.configuration, gallery.configuration.resolve_pin(capture)
        if configuration.pin is None:
            configuration = configuration.model_copy(update={"pin": pin})
        people = PeopleRepository(connection, store.cipher, replace(gallery, configuration=configuration))
        revision, person = gallery.revision + 1, people.find_by_name(name)
        vectors = pin.compute_vectors(capture)
        if person and person.is_identity != (role == "identities"):
            actual_role = "an identity" if person.is_identity else "a background person"
            raise ConflictError(f"`name` is {actual_role} in this gallery. Erase that person, or use another name.")

        sample_id, number = _derive_sample_id(store, gallery.id, request_key), person.number if person else revision
        hashes = (provenance.photo_hashes, provenance.input_hash) if provenance else (None, None)
        sample = SampleRow(sample_id, number, len(vectors), time.time(), reduce_frames(vectors), *hashes)
        if existing := people.find_sample(sample_id):
            if not _is_same_capture(existing, sample):
                raise ConflictError("The Idempotency-Key was used for another capture or person. Use a new key.")
            return existing
        tombstones = Tombstones(connection, store.cipher, gallery_name)
        capture_hash = tombstones.hash_capture(name, sample.vectors)
        subjects = [tombstones.gallery_hash, tombstones.hash_person(name), capture_hash]
        if provenance and tombstones.is_any_erased(provenance.erasure_marker, subjects):
            _mark_spent(store, connection, [sample_id])
            connection.commit()  # the rejection must not roll back the spent key
            raise ConflictError(
                "The gallery, the person or an identical sample was erased after this enrolment was submitted, so "
                "nothing was enrolled. To enrol the person again, send a new request."
            )
        gallery_ids = [gallery.id, *tombstones.list_erased_gallery_ids()]
        spent_hashes = [_hash_spent_id(store, _derive_sample_id(store, id_, request_key)) for id_ in gallery_ids]
        if expires_at := connection.scalar(_LATEST_EXPIRY.where(spent_requests.c.sample_hash.in_(spent_hashes))):
            # Among an enrolment's conflicts only this one has `Retry-After`, so clients can branch on the header.
            detail = "The sample of that Idempotency-Key has been erased. To enrol again, use a new key."
            raise ConflictError(detail, retry_after_s=max(1, math.ceil(expires_at - time.time())))

        changes = {"revision": revision, "samples": gallery.samples + 1}
        if person:
            existing_samples = people.list_samples(person.number)[person.number]
            if len(existing_samples) >= MAX_SAMPLES:
                raise ConflictError(f"The person has the maximum of {MAX_SAMPLES} samples. Erase some of them first.")
            if person_check:
                person_check.require_same_person(pin, [row.vectors for row in existing_samples], sample.vectors)
            people.add_sample(person, existing_samples, sample, revision)
        else:
            changes[role] = getattr(gallery, role) + 1
            check_matcher(configuration, changes.get("identities", 0))
            people.add_people([(PersonRow(revision, name, role == "identities", sample.created_at), [sample])])
        store.update_gallery(connection, gallery, configuration=configuration, **changes)
    return sample


def _is_same_capture(stored: SampleRow, sample: SampleRow) -> bool:
    """Compare a repeated request with the first. Another processor or release fits equal input differently."""
    if stored.person != sample.person:
        return False
    if stored.input_hash and stored.input_hash == sample.input_hash:
        return True
    if stored.frame_count != sample.frame_count:
        return False
    tolerance = _ROUNDING_TOLERANCE * np.median(np.abs(stored.vectors))
    return stored.vectors.shape == sample.vectors.shape and np.allclose(stored.vectors, sample.vectors, 0, tolerance)


def check_matcher(configuration: Configuration, identity_count: int) -> None:
    """Raise `ConflictError` if the configured matcher does not support `identity_count` identities."""
    if configuration.matcher == "ecoc" and identity_count > ecoc.MAX_PEOPLE:
        detail = f"Matcher `ecoc` supports at most {ecoc.MAX_PEOPLE} identities; got {identity_count}."
        raise ConflictError(f"{detail} Use `plda`, which has no limit.")


def find_person(people: PeopleRepository, role: Role, name: str) -> PersonRow:
    """Return the person `name`, or raise `NotFoundError` if there is none with `role`."""
    person = people.find_by_name(name)
    if person is None or person.is_identity != (role == "identities"):
        raise NotFoundError(f"This gallery's `{role}` has no person of that name. GET that list to see the names.")
    return person


def erase_person(store: GalleryStore, gallery_name: str, role: Role, name: str) -> ErasureReceipt:
    """Erase a person and their samples. If `name` has the other role, raise `NotFoundError` and change nothing."""
    with store.begin_write() as connection:
        tombstones = Tombstones(connection, store.cipher, gallery_name)
        subject_hash, people = tombstones.hash_person(name), None
        try:
            gallery = store.get_gallery(connection, gallery_name, lock=True)
            people = PeopleRepository(connection, store.cipher, gallery)
            person = find_person(people, role, name)
        except NotFoundError as error:
            if people and people.find_by_name(name):
                raise
            receipt = _record_absent_subject(tombstones, subject_hash, error)
        else:
            receipt = _erase_samples(store, connection, gallery, person, None)
            tombstones.add_erasure([subject_hash], receipt.photo_hashes)
    return _truncate_log(store, receipt)


def erase_sample(
    store: GalleryStore, gallery_name: str, sample_id: str, owner: tuple[Role, str] | None = None
) -> ErasureReceipt:
    """Erase a sample, and its person if it is their last. Raise `NotFoundError` if it does not belong to `owner`."""
    with store.begin_write() as connection:
        tombstones = Tombstones(connection, store.cipher, gallery_name)
        subject_hash, sample = tombstones.hash_sample(sample_id), None
        try:
            gallery = store.get_gallery(connection, gallery_name, lock=True)
            people = PeopleRepository(connection, store.cipher, gallery)
            sample = people.find_sample(sample_id)
            if sample is None or (owner and find_person(people, *owner).number != sample.person):
                raise NotFoundError("No sample has that `sample_id`. GET a person to list their samples.")
        except NotFoundError as error:
            if sample:
                raise
            receipt = _record_absent_subject(tombstones, subject_hash, error)
        else:
            (person,) = people.get_by_numbers([sample.person])
            receipt = _erase_samples(store, connection, gallery, person, sample_id)
            capture_hash = tombstones.hash_capture(person.name, sample.vectors)
            content_hash = tombstones.hash_person(person.name) if receipt.name else capture_hash
            tombstones.add_erasure([subject_hash, content_hash], receipt.photo_hashes)
    return _truncate_log(store, receipt)


def erase_gallery(store: GalleryStore, gallery_name: str) -> ErasureReceipt:
    """Erase a gallery with all its people, and mark the idempotency keys of its samples as spent."""
    with store.begin_write() as connection:
        tombstones = Tombstones(connection, store.cipher, gallery_name)
        try:
            gallery = store.get_gallery(connection, gallery_name, lock=True)
        except NotFoundError as error:
            receipt = _record_absent_subject(tombstones, tombstones.gallery_hash, error)
        else:
            query = select(samples.c.id, samples.c.photo_hashes).where(samples.c.gallery_id == gallery.id)
            rows = connection.execute(query).all()
            for start in range(0, len(rows), _SPENT_BATCH_SIZE):
                _mark_spent(store, connection, (row.id for row in rows[start : start + _SPENT_BATCH_SIZE]))
            store.delete_gallery(connection, gallery)
            receipt = ErasureReceipt(photo_hashes=_merge_photo_hashes(gallery, (row.photo_hashes for row in rows)))
            tombstones.add_erasure([tombstones.gallery_hash], receipt.photo_hashes, gallery.id)
    return _truncate_log(store, receipt)


def _record_absent_subject(tombstones: Tombstones, subject_hash: bytes, error: NotFoundError) -> ErasureReceipt:
    """Add a tombstone anyway: the subject may be in a request in flight, or this may retry an incomplete erasure."""
    tombstones.add_erasure([subject_hash])
    return ErasureReceipt(not_found_detail=error.detail, photo_hashes=tombstones.list_photo_hashes(subject_hash))


def _truncate_log(store: GalleryStore, receipt: ErasureReceipt) -> ErasureReceipt:
    return receipt.model_copy(update={"is_log_truncated": store.truncate_log()})


def _erase_samples(
    store: GalleryStore, connection: Connection, gallery: GalleryRow, person: PersonRow, sample_id: str | None
) -> ErasureReceipt:
    """Erase the sample `sample_id` of `person`, or all their samples if it is None."""
    people, revision = PeopleRepository(connection, store.cipher, gallery), gallery.revision + 1
    samples_before = people.list_samples(person.number)[person.number]
    erased_ids = [sample_id] if sample_id else [sample.id for sample in samples_before]
    counts = {"samples": gallery.samples - len(erased_ids)}
    if remaining := [sample for sample in samples_before if sample_id not in (None, sample.id)]:
        people.delete_sample(person, erased_ids[0], remaining, revision)
    else:
        people.delete_person(person)
        role = "identities" if person.is_identity else "background"
        counts[role] = getattr(gallery, role) - 1
    _mark_spent(store, connection, erased_ids)
    changes = {"revision": revision, "erasures": gallery.erasures + 1, **counts}
    configuration = gallery.configuration
    if not counts["samples"]:
        configuration = configuration.model_copy(update={"pin": None})
    last_erased = [*gallery.last_erased, 0 if remaining else person.number][-_MAX_RECENT_ERASURES:]
    store.update_gallery(connection, gallery, configuration=configuration, last_erased=last_erased, **changes)
    hashes = _merge_photo_hashes(gallery, (sample.photo_hashes for sample in samples_before if sample.id in erased_ids))
    return ErasureReceipt(name=None if remaining else person.name, photo_hashes=hashes)


def _merge_photo_hashes(gallery: GalleryRow, columns: Iterable[bytes | None]) -> list[str]:
    pin = gallery.configuration.pin
    if gallery.configuration.features == "appearance":  # it may have photos, whatever the source of its first capture
        return merge_photo_hashes(columns, "image")
    return merge_photo_hashes(columns, pin.source if pin else None)


def _derive_sample_id(store: GalleryStore, gallery_id: int, request_key: str) -> str:
    return store.cipher.compute_keyed_hash(b"sample", f"{gallery_id} {request_key}".encode())[:16].hex()


def _mark_spent(store: GalleryStore, connection: Connection, sample_ids: Iterable[str]) -> None:
    expires_at = time.time() + _SPENT_KEY_TTL_S
    if rows := [{"sample_hash": _hash_spent_id(store, id_), "expires_at": expires_at} for id_ in sample_ids]:
        connection.execute(store.build_insert_if_new(spent_requests), rows)


def _hash_spent_id(store: GalleryStore, sample_id: str) -> bytes:
    return store.cipher.compute_keyed_hash(b"spent", sample_id.encode())[:16]

"""The operations on galleries, as blocking calls that accept and return the wire schemas."""

from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any

from rilievo.errors import InvalidRequestError
from rilievo.io.group_archive import decode_group_archive
from rilievo.schemas import galleries as schemas
from rilievo.schemas.base import Page, PageOptions
from rilievo.schemas.erasure import ErasureReceipt
from rilievo.schemas.galleries import Decision, Gallery, GallerySettings, GallerySummary, PersonSummary, Role, Sample
from rilievo.schemas.groups import GroupDecision
from rilievo.server.timing import time_stage
from rilievo.server.uploads import Upload
from rilievo.settings import Settings
from signature_service import enrolment
from signature_service.captures import AnyCapture, read_capture
from signature_service.configuration import Pin
from signature_service.group_decisions import identify_group
from signature_service.person_check import PersonCheck
from signature_service.search import decisions
from signature_service.search.index import GalleryIndex
from signature_service.search.index_cache import IndexCache
from signature_service.storage.people import PeopleRepository
from signature_service.storage.store import GalleryRow, GalleryStore
from signature_service.storage.tombstones import Tombstones, read_marker


class GalleryService:
    """One replica's access to galleries: the database, and the in-memory indexes that follow it.

    The parameter `gallery` of each method is a gallery's name.
    """

    def __init__(self, settings: Settings) -> None:
        self.store = GalleryStore(settings)
        self._indexes = IndexCache(self.store)

    def close(self) -> None:
        """Stop background refits, and close the database connections."""
        self._indexes.close()
        self.store.close()

    def purge_expired(self) -> None:
        """Remove what remains of erased data. Call it every few seconds: the interval bounds how long that lasts."""
        self._indexes.apply_erasures()
        self.store.purge_expired()

    def get_row(self, gallery: str) -> GalleryRow:
        """Return the gallery's database row, without loading its index."""
        with self.store.begin_read() as connection:
            return self.store.get_gallery(connection, gallery)

    def _open_index(self, gallery: str) -> AbstractContextManager[GalleryIndex]:
        return self._indexes.synchronize_by_name(gallery)

    def upsert_gallery(self, gallery: str, settings: GallerySettings) -> bool:
        """Create the gallery or update its settings, and return whether it was created."""
        with self.store.begin_write() as connection:
            is_created = self.store.create_gallery(connection, gallery)
            row = self.store.get_gallery(connection, gallery, lock=True)
            configuration = row.configuration.with_settings(settings)
            enrolment.check_matcher(configuration, row.identities)
            self.store.update_gallery(connection, row, configuration=configuration)
        return is_created

    def describe_gallery(self, gallery: str) -> Gallery:
        """Return the gallery's record with its calibration, which loads the index and may fit its model."""
        with self._open_index(gallery) as index:
            configuration = index.gallery.configuration
            selection = configuration.pin.selection if isinstance(configuration.pin, Pin) else configuration.selection
            calibration = decisions.describe_calibration(index)
            return Gallery(**_build_summary(index.gallery), selection=selection, calibration=calibration)

    def get_summary(self, gallery: str) -> GallerySummary:
        """Return the gallery's settings and counts, without loading its index."""
        return GallerySummary(**_build_summary(self.get_row(gallery)))

    def list_pinned_packs(self) -> schemas.PinnedPacks:
        """Return the SHA-256 of each face pack and embedding network that a gallery pins."""
        with self.store.begin_read() as connection:
            pins = [row.configuration.pin for row in self.store.list_galleries_after(connection, 0, limit=None)]
        return schemas.PinnedPacks(sha256=sorted({pin.model_sha256 for pin in pins if pin and pin.model_sha256}))

    def list_galleries(self, options: PageOptions) -> Page[GallerySummary]:
        """Return a page of galleries, in order of creation."""
        with self.store.begin_read() as connection:
            rows = self.store.list_galleries_after(connection, _parse_cursor(options), options.limit + 1)
        items = [GallerySummary(**_build_summary(row)) for row in rows[: options.limit]]
        return Page(items=items, next=str(rows[-2].id) if len(rows) > options.limit else None)

    def erase_gallery(self, gallery: str) -> ErasureReceipt:
        """Erase the gallery from the database and from this replica's memory."""
        return self._sync_after_erasure(gallery, enrolment.erase_gallery(self.store, gallery))

    def erase_person(self, gallery: str, role: Role, name: str) -> ErasureReceipt:
        """Erase the person from the database and from this replica's memory."""
        return self._sync_after_erasure(gallery, enrolment.erase_person(self.store, gallery, role, name))

    def erase_sample(self, gallery: str, sample_id: str, owner: tuple[Role, str] | None = None) -> ErasureReceipt:
        """Erase the sample from the database and from this replica's memory. If given, `owner` must own it."""
        return self._sync_after_erasure(gallery, enrolment.erase_sample(self.store, gallery, sample_id, owner))

    def _sync_after_erasure(self, gallery: str, receipt: ErasureReceipt) -> ErasureReceipt:
        self._indexes.sync_gallery(gallery)
        return receipt

    def read_erasure_marker(self) -> int:
        """Return the sequence number of the latest erasure in any gallery."""
        with self.store.begin_read() as connection:
            return read_marker(connection)

    def read_person_marker(self, gallery: str, name: str) -> int:
        """Return the sequence number of the latest erasure of the gallery, or of the person `name` in it."""
        with self.store.begin_read() as connection:
            return Tombstones(connection, self.store.cipher, gallery).read_person_marker(name)

    def list_people(self, gallery: str, role: Role, options: schemas.PeopleOptions) -> Page[PersonSummary]:
        """Return a page of the people with `role` whose names contain `options.q`, in order of enrolment."""
        with self.store.begin_read() as connection:
            people = PeopleRepository(connection, self.store.cipher, self.store.get_gallery(connection, gallery))
            rows = people.search_names(options.q or "", _parse_cursor(options), options.limit + 1, role == "identities")
        items = [PersonSummary(name=row.name, created_at=_to_datetime(row.created_at)) for row in rows[: options.limit]]
        return Page(items=items, next=str(rows[-2].number) if len(rows) > options.limit else None)

    def get_person(self, gallery: str, role: Role, name: str) -> schemas.Person:
        """Return a person and their samples, oldest first."""
        with self.store.begin_read() as connection:
            people = PeopleRepository(connection, self.store.cipher, self.store.get_gallery(connection, gallery))
            person = enrolment.find_person(people, role, name)
            rows = people.list_samples(person.number)[person.number]
        samples = [Sample(id=row.id, frames=row.frame_count, created_at=_to_datetime(row.created_at)) for row in rows]
        return schemas.Person(name=person.name, created_at=_to_datetime(person.created_at), samples=samples)

    def enrol(
        self,
        gallery: str,
        role: Role,
        name: str,
        capture: AnyCapture,
        request_key: str | None = None,
        provenance: enrolment.Provenance | None = None,
        *,
        check_person: bool = True,
    ) -> schemas.Enrolment:
        """Store a sample with `enrolment.enrol_sample`, and report the other identities that it matches."""
        with time_stage("search"), self._open_index(gallery) as index:
            matches = decisions.find_other_matches(index, capture, name)
            check = PersonCheck(index.gallery.configuration.pin, index.get_recent_model()) if check_person else None
        with time_stage("store"):
            sample = enrolment.enrol_sample(self.store, gallery, role, name, capture, request_key, provenance, check)
        return schemas.Enrolment(id=sample.id, frames=sample.frame_count, matches=matches)

    def identify(self, gallery: str, capture: AnyCapture, options: schemas.IdentifyOptions) -> Decision:
        """Search for `capture` among all identities (1:N)."""
        with self._open_index(gallery) as index:
            return decisions.identify_capture(index, capture, options.top, options.false_accept_rate)

    def identify_group(self, gallery: str, archive: bytes, options: schemas.IdentifyOptions) -> GroupDecision:
        """Search for each capture of a group archive."""
        with time_stage("read"):
            files, manifest = decode_group_archive(archive)
            captures = {index: read_capture([Upload("sequence", "", data)]) for index, data in files.items()}
        with self._open_index(gallery) as index:
            return identify_group(index, captures, manifest, options)

    def verify(self, gallery: str, name: str, capture: AnyCapture, options: schemas.VerifyOptions) -> Decision:
        """Compare `capture` with the identity `name` (1:1)."""
        with self._open_index(gallery) as index:
            return decisions.verify_capture(index, capture, name, options.false_accept_rate)


def _parse_cursor(options: PageOptions) -> int:
    cursor = options.cursor or "0"
    if not (cursor.isascii() and cursor.isdecimal() and len(cursor) < 16):
        raise InvalidRequestError("`cursor` is invalid for this list. Pass the `next` value of the previous page.")
    return int(cursor)


def _to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _build_summary(row: GalleryRow) -> dict[str, Any]:
    configuration, pin = row.configuration, row.configuration.pin
    return {
        "name": row.name,
        "features": configuration.features,
        "matcher": configuration.matcher,
        "srr": configuration.srr,
        "false_accept_rate": configuration.false_accept_rate,
        "topology": pin.topology.name if isinstance(pin, Pin) else None,
        "source": pin.source if pin else None,
        "model": pin.model if pin else None,
        "model_sha256": pin.model_sha256 if pin else None,
        "identities": row.identities,
        "background": row.background,
        "samples": row.samples,
        "created_at": _to_datetime(row.created_at),
    }

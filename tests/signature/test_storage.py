"""Tests of gallery storage on SQLite and PostgreSQL: replicas, encryption and erasure."""

import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, text

from rilievo.errors import ConflictError, NotFoundError, SetupError
from rilievo.schemas.erasure import ANY_PHOTO_HASH
from rilievo.schemas.galleries import GallerySettings, IdentifyOptions, PeopleOptions
from signature_service import backups
from signature_service.backups import export_gallery, import_gallery
from signature_service.enrolment import Provenance, erase_person
from signature_service.matching import ecoc, model
from signature_service.matching.memory import MemoryGallery
from signature_service.storage import backup_file, store, tables, tombstones
from testkit.populations import SmallPopulation
from testkit.server import wait_until
from tests.signature.service_helpers import open_service, parse_capture

POPULATION = SmallPopulation()


@pytest.fixture(params=["sqlite", "postgresql"])
def open_replica(request, tmp_path):
    """A factory that opens another service on the test's database."""
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(open_service(tmp_path, url, **options))


def enrol_all(service, people, session=0, gallery="g", **fitter):
    service.upsert_gallery(gallery, GallerySettings())
    for person in people:
        capture = parse_capture(POPULATION.generate_npz(person, session, **fitter))
        service.enrol(gallery, "identities", f"person {person}", capture)
    return service


def identify_person(service, person, gallery="g"):
    return service.identify(gallery, parse_capture(POPULATION.generate_npz(person, 9)), IdentifyOptions(top=100))


def erase_by_index(service, person):
    erase_person(service.store, "g", "identities", f"person {person}")


def read_stored_values(service):
    """Return every encrypted or hashed value in the rows of people and samples."""
    with service.store.begin_read() as connection:
        rows = [row for table in (tables.people, tables.samples) for row in connection.execute(select(table))]
    return {value for row in rows for value in row if isinstance(value, bytes)}


def test_migrations_produce_declared_schema(open_replica):
    with open_replica().store.begin_read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "signature_version"})
        assert compare_metadata(context, tables.metadata) == []


def test_replica_reads_other_replicas_changes_immediately(open_replica):
    first, second = enrol_all(open_replica(), range(5)), open_replica()
    assert identify_person(second, 5).identity is None
    enrol_all(first, [5])
    assert identify_person(second, 5).identity == "person 5"
    erase_by_index(second, 2)
    enrol_all(second, [3], session=1)
    assert identify_person(first, 2).identity is None
    assert identify_person(first, 3) == identify_person(second, 3) == identify_person(open_replica(), 3)
    first.erase_gallery("g")
    enrol_all(first, range(6, 11))
    assert [identify_person(second, person).identity for person in (3, 7)] == [None, "person 7"]
    first.erase_gallery("g")
    with pytest.raises(NotFoundError):
        identify_person(second, 3)


def test_replica_reloads_after_more_erasures_than_are_listed(open_replica):
    active, idle = enrol_all(open_replica(), range(70)), open_replica()
    assert identify_person(idle, 0).identity == "person 0"
    for person in range(66):
        erase_by_index(active, person)
    assert identify_person(idle, 69) == identify_person(active, 69)
    assert len(identify_person(idle, 69).candidates) == 4


def test_service_scores_equal_memory_gallery_scores(open_replica):
    expected = MemoryGallery(POPULATION.generate_people(8))
    decision = identify_person(enrol_all(enrol_all(open_replica(), range(8)), range(8), session=1), 3)
    scores = sorted(expected.compute_scores([POPULATION.generate_selected_frames(3, 9)])[0], reverse=True)
    assert [candidate.score for candidate in decision.candidates] == pytest.approx(scores, abs=1e-3)
    assert decision.threshold == pytest.approx(expected.compute_threshold(0.01))


@pytest.mark.parametrize("training_size", [2000, 6], ids=["small gallery", "large gallery"])
def test_model_after_erasure_equals_model_without_that_person(open_replica, monkeypatch, training_size):
    monkeypatch.setattr(model, "_MAX_TRAINING_PEOPLE", training_size)
    service, other = enrol_all(open_replica(), range(9)), open_replica()
    enrol_all(service, range(1, 9), gallery="clean")
    expected = identify_person(other, 4, "clean")
    assert identify_person(other, 4).threshold != expected.threshold
    erase_by_index(service, 0)
    assert identify_person(other, 4) == expected
    assert "person 0" not in [candidate.identity for candidate in identify_person(other, 0).candidates]


def test_purge_removes_erased_person_from_idle_replica(open_replica):
    service, idle = enrol_all(open_replica(), range(5)), open_replica()
    identify_person(idle, 0)
    erase_by_index(service, 0)
    idle.purge_expired()
    (index,) = idle._indexes._loaded.values()
    assert not index.vectors.get_vectors(index.vectors.numbers[:1] - 1).any()
    wait_until(lambda: index._fit.model.person_count == 4, "the refit")


def test_erasure_deletes_all_rows_of_person(open_replica):
    service = enrol_all(open_replica(), range(3))
    before = read_stored_values(service)
    enrol_all(enrol_all(service, [3]), [3], session=1)
    erase_by_index(service, 3)
    assert read_stored_values(service) == before


def test_sqlite_files_contain_no_plaintext_and_no_erased_data(tmp_path):
    def read_files():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    with open_service(tmp_path) as service:
        other_values = read_stored_values(enrol_all(service, range(20)))
        values = read_stored_values(enrol_all(service, [20])) | read_stored_values(enrol_all(service, [20], session=1))
        fragments = [fragment for value in values - other_values for fragment in (value[:16], value[-16:])]
        enrol_all(service, range(21, 40))
        assert all(fragment in read_files() for fragment in fragments)
        assert b"person 1" not in read_files()
        assert POPULATION.generate_selected_frames(1).tobytes()[:16] not in read_files()
        erase_by_index(service, 20)
        assert not any(fragment in read_files() for fragment in fragments)


def test_erasing_replica_drops_person_and_gallery_from_memory_before_returning(open_replica):
    service = enrol_all(open_replica(), range(5))
    identify_person(service, 0)
    (index,) = service._indexes._loaded.values()
    service.erase_person("g", "identities", "person 0")
    assert (index._fit, index.vectors.get_vectors(index.vectors.numbers[:1] - 1).any()) == (None, False)
    service.erase_gallery("g")
    assert not service._indexes._loaded


def test_receipt_reports_log_that_a_reader_keeps_from_being_truncated(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "TRUNCATE_TIMEOUT_S", 0)
    with open_service(tmp_path) as service:
        enrol_all(service, range(2))
        with service.store.begin_read() as connection:
            connection.execute(select(tables.people)).all()
            assert not service.erase_person("g", "identities", "person 0").is_log_truncated
        receipt = service.erase_person("g", "identities", "person 0")
        assert receipt.is_log_truncated
        assert receipt.not_found_detail
        assert (tmp_path / "galleries.db-wal").stat().st_size == 0
        assert b"person 0" not in (tmp_path / "galleries.db").read_bytes()


def test_concurrent_erasures_get_distinct_markers_and_truncate_log(open_replica):
    replicas = [open_replica(), open_replica()]
    with ThreadPoolExecutor(4) as executor:
        receipts = list(executor.map(lambda index: replicas[index % 2].erase_gallery(f"gallery {index}"), range(20)))
    assert all(receipt.is_log_truncated for receipt in receipts)
    assert replicas[0].read_erasure_marker() == 20


def test_request_older_than_expired_tombstones_is_rejected(open_replica, monkeypatch):
    monkeypatch.setattr(tombstones, "TOMBSTONE_TTL_S", -1)
    service, capture = enrol_all(open_replica(), range(2)), parse_capture(POPULATION.generate_npz(0))
    old_marker = service.read_erasure_marker()
    erase_by_index(service, 0)
    service.purge_expired()
    with service.store.begin_read() as connection:
        assert connection.scalars(select(tables.tombstones.c.subject_hash)).all() == [b""]
    with pytest.raises(ConflictError, match="erased after"):
        service.enrol("g", "identities", "person 0", capture, provenance=Provenance(old_marker))
    service.enrol("g", "identities", "person 0", capture, provenance=Provenance(service.read_erasure_marker()))


def test_repeated_key_with_equal_input_hash_returns_first_sample_although_the_fit_differs(open_replica):
    service = enrol_all(open_replica(), [])

    def enrol_session(name, session, input_hash):
        capture, provenance = parse_capture(POPULATION.generate_npz(0, session)), Provenance(0, b"", input_hash)
        return service.enrol("g", "identities", name, capture, "key", provenance).id

    assert enrol_session("ada", 0, b"video") == enrol_session("ada", 1, b"video") == enrol_session("ada", 0, b"copy")
    for name, session, input_hash in (("ada", 1, b"other"), ("ada", 1, None), ("bo", 0, b"video")):
        with pytest.raises(ConflictError, match="Idempotency-Key"):
            enrol_session(name, session, input_hash)


def test_sample_from_database_version_1_invalidates_every_cached_face(open_replica):
    with enrol_all(open_replica(), range(2), source="image").store.begin_write() as connection:
        connection.execute(text("ALTER TABLE signature_samples DROP COLUMN photo_hashes"))
        connection.execute(text("ALTER TABLE signature_samples DROP COLUMN input_hash"))
        connection.execute(text("DROP TABLE signature_tombstones"))
        connection.execute(text("UPDATE signature_version SET version_num = '1'"))
    upgraded = open_replica()
    assert upgraded.erase_person("g", "identities", "person 0").photo_hashes == [ANY_PHOTO_HASH]
    assert len(upgraded.get_person("g", "identities", "person 1").samples) == 1


@pytest.mark.parametrize(("key", "message"), [("another key", "another encryption key"), (None, "no encryption key")])
def test_wrong_or_missing_key_raises_setup_error(open_replica, key, message):
    enrol_all(open_replica(), range(3))
    with pytest.raises(SetupError, match=message):
        open_replica(key=key)
    assert open_replica().describe_gallery("g").identities == 3


def test_concurrent_changes_are_all_applied(open_replica):
    replicas = [enrol_all(open_replica(), range(4)), open_replica()]

    def run_changes(person):
        service = enrol_all(replicas[person % 2], [person, 0], session=person)
        assert identify_person(service, person).candidates[0].identity == f"person {person}"
        if person % 3 == 0:
            erase_by_index(service, person)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_changes, range(10, 22)))
    record = replicas[0].describe_gallery("g")
    samples = replicas[1].get_person("g", "identities", "person 0").samples
    assert (record.identities, record.samples, len(samples)) == (12, 24, 13)
    assert identify_person(replicas[0], 1) == identify_person(replicas[1], 1) == identify_person(open_replica(), 1)


def test_backup_round_trips_between_sqlite_and_postgresql(tmp_path, postgres_url):
    def read_contents(service):
        names = [person.name for person in service.list_people("g", "identities", PeopleOptions()).items]
        return [service.get_person("g", "identities", name) for name in names], identify_person(service, 2)

    with ExitStack() as stack:
        databases = (tmp_path / "a", None, "key a"), (tmp_path, postgres_url, "key b"), (tmp_path / "c", None, "key c")
        source, *targets = (stack.enter_context(open_service(*database)) for database in databases)
        enrol_all(enrol_all(source, range(5)), range(3), session=1)
        source.enrol("g", "background", "b", parse_capture(POPULATION.generate_npz(7)))
        expected = read_contents(source)
        for target in targets:
            export_gallery(source.store, "g", "a passphrase", file := io.BytesIO())
            assert b"person 1" not in file.getvalue()
            import_gallery(target.store, "g", "a passphrase", file)
            assert (read_contents(target), target.describe_gallery("g").background) == (expected, 1)
            source = target


def test_ecoc_rejects_more_than_max_people(open_replica, monkeypatch):
    monkeypatch.setattr(ecoc, "MAX_PEOPLE", 3)
    service = enrol_all(open_replica(), range(3))
    service.upsert_gallery("g", GallerySettings(matcher="ecoc"))
    with pytest.raises(ConflictError, match="at most 3"):
        enrol_all(service, [3])
    service.upsert_gallery("g", GallerySettings(matcher="plda"))
    with pytest.raises(ConflictError, match="at most 3"):
        enrol_all(service, [3]).upsert_gallery("g", GallerySettings(matcher="ecoc"))


def test_pack_is_pinned_until_last_sample_is_erased(open_replica):
    service = enrol_all(enrol_all(open_replica(), [0], source="scan", model_sha256="a" * 64), [0], gallery="external")
    assert open_replica().list_pinned_packs().sha256 == ["a" * 64]
    erase_by_index(service, 0)
    assert service.list_pinned_packs().sha256 == []


def test_backup_round_trips_whatever_its_batch_size(tmp_path, monkeypatch):
    monkeypatch.setattr(backup_file, "_SCRYPT_COST_LOG2", 4)
    with open_service(tmp_path) as service:
        enrol_all(enrol_all(service, range(5)), range(3), session=1)
        for export_size, import_size in (100, 2), (2, 100):
            monkeypatch.setattr(backups, "_BATCH_SIZE", export_size)
            export_gallery(service.store, "g", "a passphrase", file := io.BytesIO())
            monkeypatch.setattr(backups, "_BATCH_SIZE", import_size)
            import_gallery(service.store, name := f"copy {import_size}", "a passphrase", file)
            assert (service.get_row(name).identities, service.get_row(name).samples) == (5, 8)
            assert identify_person(service, 4, name) == identify_person(service, 4)

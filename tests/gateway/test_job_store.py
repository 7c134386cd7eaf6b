"""Chunks, result limits, permanent errors, revocation and erasure in the job tables of both databases."""

import asyncio
import json
import random
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from sqlalchemy import delete, event, func, insert, select, update
from sqlalchemy.exc import OperationalError

from gateway.auth.access import ROOT_KEY
from gateway.auth.keys import create_key, revoke_key
from gateway.jobs import batches, codec
from gateway.jobs.backfill import backfill_hashes
from gateway.jobs.codec import JobCodec
from gateway.jobs.crashes import CrashCounter
from gateway.jobs.handlers import create_job_handlers
from gateway.jobs.items import JobItem
from gateway.jobs.records import JobSpec, Submission
from gateway.jobs.store import JobStore
from gateway.jobs.task_store import TaskStore
from gateway.storage import job_cancellation, tables
from gateway.storage.job_cancellation import hold_lease, wait_for_leases
from rilievo.errors import ConflictError, UnauthorizedError
from rilievo.schemas.base import PageOptions
from rilievo.schemas.galleries import Candidate
from rilievo.schemas.jobs import EnrolledItem, ItemError
from rilievo.server.database import begin_write, open_database, run_migrations
from rilievo.server.encryption import Cipher
from rilievo.settings import Settings
from testkit.server import wait_until

CIPHER = Cipher(bytes(32), "jobs")
CODEC = JobCodec(CIPHER)
TTL_S = 600


@pytest.fixture(params=["sqlite", "postgresql"])
def database_settings(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgresql" else None
    return Settings(data_dir=tmp_path, database_url=url)


@pytest.fixture
def database(database_settings):
    engine = tables.open_tables(database_settings)
    yield engine
    engine.dispose()


@pytest.fixture
def job_store(database):
    return JobStore(database, CODEC, TTL_S)


@pytest.fixture
def task_store(database, job_store):
    return TaskStore(database, CODEC, job_store.eraser, TTL_S)


def create_job(job_store, items, gallery=None, key_id="root", submitted_at=None):
    """Create an `enrol` job if `gallery` is set, else a `mesh` job, and return its id."""
    spec = JobSpec(kind="enrol" if gallery else "mesh", options={"gallery": gallery} if gallery else {}, pack=None)
    hashes = [CODEC.hash_subject(gallery, item.name) if gallery else CODEC.hash_photo(item.name) for item in items]
    return job_store.create(Submission(key_id, spec, items, submitted_at or time.time()), hashes, lambda *_: None).id


def count_rows(engine, table):
    with engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def make_item(name, data=b"input"):
    return JobItem(f"{name}/1.npz", name, data)


def make_enrolment(name, *matched_names):
    matches = [Candidate(identity=matched_name, score=1, votes=1) for matched_name in matched_names]
    result = EnrolledItem(item=f"{name}/1.npz", name=name, id=f"sample-{name}", frames=1, matches=matches)
    return make_item(name, result.model_dump_json().encode())


def dump_job(job_store, job_id):
    """Return the job's record and outputs as text."""
    return job_store.get("root", job_id).model_dump_json() + repr(list(job_store.iter_outputs(job_id)))


@pytest.fixture
def run_batch(job_store, task_store, monkeypatch):
    """A function that runs a mesh job whose result is its input, with no retry delay."""

    async def copy_input(task, store):
        return task.item

    handlers = {"mesh": SimpleNamespace(get_services=lambda _: [], run=copy_input)}
    monkeypatch.setattr(batches, "_RETRY_DELAY_S", 0)

    def run_job(job_id, crash_counter=None):
        positions = range(job_store.get("root", job_id).total)
        asyncio.run(asyncio.wait_for(batches.run_batch(handlers, task_store, job_id, positions, crash_counter), 60))
        return job_store.get("root", job_id)

    return run_job


def test_items_of_any_size_round_trip_through_chunks(database, job_store, run_batch, monkeypatch):
    monkeypatch.setattr(codec, "CHUNK_BYTES", 100)
    items = [make_item(str(size), random.Random(size).randbytes(size)) for size in (0, 99, 100, 101, 200, 1234)]
    job_id = create_job(job_store, items)
    assert count_rows(database, tables.job_input_chunks) == 14
    assert run_batch(job_id).errors == []
    assert list(job_store.iter_outputs(job_id)) == items
    assert (count_rows(database, tables.job_input_chunks), count_rows(database, tables.job_output_chunks)) == (0, 14)
    job_store.erase(job_id)
    assert count_rows(database, tables.job_output_chunks) == 0


def test_result_over_job_limit_fails_and_compressible_result_fits(job_store, task_store, monkeypatch):
    monkeypatch.setattr("gateway.jobs.task_store.BASE_RESULT_BYTES", 50_000)
    noise = random.Random(0).randbytes(30_000)
    outputs = [make_item("a", noise), make_item("b", noise), make_item("c", bytes(2 << 20))]
    job_id = create_job(job_store, [make_item(output.name) for output in outputs])
    for position, output in enumerate(outputs):
        task_store.finish_item(job_id, position, output)
    assert [(error.item, error.code) for error in job_store.get("root", job_id).errors] == [("b/1.npz", "too_large")]
    assert list(job_store.iter_outputs(job_id)) == [outputs[0], outputs[2]]


def test_result_that_the_database_rejects_fails_the_item(database, job_store, run_batch):
    job_id = create_job(job_store, [make_item("large", bytes(5000)), make_item("small")])
    with begin_write(database) as connection:
        connection.exec_driver_sql(
            "ALTER TABLE gateway_job_outcomes ADD COLUMN unused INTEGER CHECK (length(sealed_output) < 1000)"
        )
    job = run_batch(job_id)
    assert (job.state, [error.item for error in job.errors]) == ("done", ["large/1.npz"])
    assert "The database rejected the item at index 0" in job.errors[0].detail
    assert [output.name for output in job_store.iter_outputs(job_id)] == ["small"]


def test_database_outage_fails_no_item(database, job_store, run_batch):
    job_id = create_job(job_store, [make_item("ada")])
    failures = iter(range(50))

    @event.listens_for(database, "before_cursor_execute")
    def reject_writes(connection, cursor, statement, *_):
        if statement.startswith(("UPDATE", "INSERT", "DELETE")) and next(failures, None) is not None:
            raise OperationalError(statement, None, OSError("read-only"))

    assert run_batch(job_id).errors == []
    assert next(failures, None) is None


def test_corrupt_input_fails_only_its_item(database, job_store, run_batch, monkeypatch):
    monkeypatch.setattr(codec, "CHUNK_BYTES", 100)
    job_id = create_job(job_store, [make_item("a"), make_item("b", bytes(300)), make_item("c")])
    with begin_write(database) as connection:
        connection.execute(update(tables.job_inputs).filter_by(position=0).values(sealed_item=b"damaged"))
        connection.execute(delete(tables.job_input_chunks).filter_by(chunk_index=2))
    job = run_batch(job_id)
    assert (job.state, ["is damaged" in error.detail for error in job.errors]) == ("done", [True, True])
    assert [output.name for output in job_store.iter_outputs(job_id)] == ["c"]


def test_cancelling_job_interrupts_its_running_item(job_store, task_store, monkeypatch):
    monkeypatch.setattr(batches, "_CANCELLATION_POLL_INTERVAL_S", 0.01)
    job_id, events = create_job(job_store, [make_item("ada"), make_item("bob")]), []

    async def cancel_and_wait(task, store):
        job_store.cancel_or_erase(ROOT_KEY, job_id)
        try:
            await asyncio.Future()
        finally:
            events.append(f"{task.item.name} stopped")

    handlers = {"mesh": SimpleNamespace(get_services=lambda _: [], run=cancel_and_wait)}
    asyncio.run(asyncio.wait_for(batches.run_batch(handlers, task_store, job_id, range(2)), 60))
    job = job_store.get("root", job_id)
    assert (events, job.state, job.done, job.errors) == (["ada stopped"], "cancelled", 0, [])


def test_item_fails_after_it_crashed_several_workers(database, job_store, run_batch):
    job_id = create_job(job_store, [make_item(name) for name in ("retried", "crashing", "unloadable")])
    rows = [
        {"job_id": job_id, "position": position, "process_id": str(index)}
        for position in range(3)
        for index in range(batches.MAX_CRASHES - 1 + position)
    ]
    with begin_write(database) as connection:
        connection.execute(insert(tables.job_attempts), rows)
    job = run_batch(job_id, CrashCounter(database))
    assert [(error.item, "crashed" in error.detail) for error in job.errors] == [("crashing/1.npz", True), ("", True)]
    assert [output.name for output in job_store.iter_outputs(job_id)] == ["retried"]
    assert (job.state, count_rows(database, tables.job_attempts)) == ("done", 0)


def test_revocation_waits_for_enrolment_in_flight_and_blocks_new_ones(database, job_store):
    key_id = create_key(database, "door", ["enrol"], None, None)[1].id
    job_id = create_job(job_store, [make_item("ada"), make_item("bob")], "staff", key_id)
    other_job_id = create_job(job_store, [make_item("eve")], "staff")

    def is_cancelled():
        return job_store.get(key_id, job_id).state == "cancelled"

    async def revoke_during_lease():
        async with hold_lease(database, job_id, 0):
            revocation = asyncio.create_task(asyncio.to_thread(revoke_key, database, key_id, TTL_S))
            await asyncio.to_thread(wait_until, is_cancelled, "cancellation")
            with pytest.raises(ConflictError):
                async with hold_lease(database, job_id, 1):
                    pass
            assert not (await asyncio.wait([revocation], timeout=0.3))[0]
        await revocation

    asyncio.run(revoke_during_lease())
    assert (job_store.get("root", other_job_id).state, count_rows(database, tables.job_inputs)) == ("queued", 1)
    with pytest.raises(UnauthorizedError):  # an upload that was authenticated before the revocation
        create_job(job_store, [make_item("ada")], "staff", key_id)


@pytest.mark.parametrize(("erased_name", "expected_names"), [("eve", ["ada"]), ("ada", []), (None, [])])
def test_enrolment_in_flight_is_in_the_cancelled_jobs_result_unless_erased(
    database, job_store, task_store, erased_name, expected_names
):
    job_id, cancellations = create_job(job_store, [make_item("ada"), make_item("bob")], "staff"), []

    async def read_result_after_leases():
        await wait_for_leases(database, tables.jobs.c.id == job_id)
        return [output.name for output in job_store.iter_outputs(job_id)]

    async def cancel_during_enrolment(request):
        job_store.cancel_or_erase(ROOT_KEY, job_id)
        job_store.eraser.erase("staff", erased_name, None, [])
        cancellations.append(asyncio.create_task(read_result_after_leases()))
        return SimpleNamespace(content=make_enrolment("ada").data)

    async def run_job():
        signature = SimpleNamespace(send=cancel_during_enrolment, pool=SimpleNamespace(is_up=True))
        handlers = create_job_handlers(database, None, signature, None, None)
        await batches.run_batch(handlers, task_store, job_id, range(2))
        return await asyncio.gather(*cancellations)

    assert asyncio.run(asyncio.wait_for(run_job(), 60)) == [expected_names]
    job = job_store.get("root", job_id)
    assert (job.state, job.done) == ("cancelled", len(expected_names))


def test_lease_of_a_dead_worker_times_out(database, job_store, monkeypatch):
    monkeypatch.setattr(job_cancellation, "LEASE_TIMEOUT_S", 0.1)
    job_id = create_job(job_store, [make_item("ada")], "staff")
    with begin_write(database) as connection:
        connection.execute(insert(tables.job_leases).values(id="dead", job_id=job_id, heartbeats=3))
    asyncio.run(asyncio.wait_for(wait_for_leases(database, tables.jobs.c.id == job_id), 60))
    assert count_rows(database, tables.job_leases) == 1


def test_replacing_the_root_key_cancels_only_its_jobs(job_store):
    job_ids = [create_job(job_store, [make_item("unhashed")]), create_job(job_store, [make_item("a")], key_id="other")]
    job_store.set_root_key(b"first")
    job_ids.append(create_job(job_store, [make_item("hashed")]))

    def get_states():
        states = {job.id: job.state for job in job_store.list_jobs(ROOT_KEY, PageOptions()).items}
        return [states[job_id] for job_id in job_ids]

    job_store.set_root_key(b"first")
    assert get_states() == ["queued"] * 3
    job_store.set_root_key(b"second")
    assert get_states() == ["cancelled", "queued", "cancelled"]


def test_pagination_lists_each_job_once_with_equal_timestamps(job_store):
    now = time.time()
    job_ids = [create_job(job_store, [make_item("a")], submitted_at=now - index // 3) for index in range(7)]
    jobs, cursor = [], None
    for _ in range(4):
        page = job_store.list_jobs(ROOT_KEY, PageOptions(limit=2, cursor=cursor))
        jobs, cursor = jobs + page.items, page.next
    assert (sorted(job.id for job in jobs), cursor) == (sorted(job_ids), None)
    assert jobs == sorted(jobs, key=lambda job: job.created_at, reverse=True)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_erased_person_is_removed_from_inputs_results_errors_and_matches(job_store, task_store, is_cancelled):
    decomposed = "Zoe\u0308"
    job_id = create_job(job_store, [make_item(name) for name in (decomposed, "Zoë", "bob", "Zoë", "eve")], "staff")
    other_gallery_job_id = create_job(job_store, [make_item("Zoë")], "visitors")
    task_store.finish_item(job_id, 0, make_enrolment("Zoë"))
    task_store.finish_item(job_id, 1, ItemError(item="Zoë/1.npz", code="no_face", detail="Zoë/1.npz has no face."))
    task_store.finish_item(job_id, 2, make_enrolment("bob", "Zoë", "carl"))
    if is_cancelled:
        job_store.cancel_or_erase(ROOT_KEY, job_id)

    assert [job_store.eraser.erase("staff", "Zoë", None, []) for _ in range(2)] == [True, False]
    assert task_store.begin_item(job_id, 3) is None
    task_store.finish_item(job_id, 3, make_enrolment("Zoë"))  # these two were in flight
    task_store.finish_item(job_id, 4, make_enrolment("eve", "Zoë"))

    job = job_store.get("root", job_id)
    assert (job.state, job.done, len(job.errors)) == (("cancelled", 4, 2) if is_cancelled else ("done", 5, 3))
    assert "Zo" not in dump_job(job_store, job_id)
    matches = json.loads(next(job_store.iter_outputs(job_id)).data)["matches"]
    assert matches == [{"identity": "carl", "score": 1, "votes": 1}]
    assert task_store.begin_item(other_gallery_job_id, 0).item.name == "Zoë"


def test_erasure_during_an_upload_applies_to_that_job_and_not_to_a_later_one(job_store, task_store):
    items, submitted_at = [make_item("ada"), make_item("bob")], time.time()
    job_store.eraser.erase("staff", "ada", None, [])
    job_store.eraser.erase("visitors", None, None, [])
    for gallery, expected in (("staff", [False, True]), ("visitors", [False, False])):
        earlier_job_id = create_job(job_store, items, gallery, submitted_at=submitted_at)
        later_job_id = create_job(job_store, items, gallery)
        assert [task_store.begin_item(earlier_job_id, position) is not None for position in (0, 1)] == expected
        assert [task_store.begin_item(later_job_id, position).item for position in (0, 1)] == items


def test_erased_gallery_is_removed_from_its_jobs(database, job_store, task_store):
    job_id = create_job(job_store, [make_item("Ada"), make_item("Bob")], "staff")
    task_store.finish_item(job_id, 0, make_enrolment("Ada"))
    assert [job_store.eraser.erase("staff", None, None, []) for _ in range(2)] == [True, False]
    assert (job_store.get("root", job_id).state, count_rows(database, tables.job_inputs)) == ("cancelled", 0)
    assert "Ada" not in dump_job(job_store, job_id)
    with database.connect() as connection:
        assert connection.scalar(select(tables.jobs.c.sealed_options)) == b""


def test_erased_sample_is_removed_from_results_and_its_photo_from_mesh_jobs(job_store, task_store):
    enrol_job_id = create_job(job_store, [make_item("ada"), make_item("bob")], "staff")
    mesh_job_id = create_job(job_store, [make_item("Photo1"), make_item("Photo1"), make_item("Photo2")])
    for position, name in enumerate(("ada", "bob")):
        task_store.finish_item(enrol_job_id, position, make_enrolment(name))
    task_store.finish_item(mesh_job_id, 0, JobItem("Photo1.jpg", "Photo1.glb", b"mesh", "The face is small."))
    assert job_store.eraser.erase("staff", None, "sample-ada", ["Photo1"])
    assert [output.name for output in job_store.iter_outputs(enrol_job_id)] == ["bob"]
    assert "Photo1" not in dump_job(job_store, mesh_job_id)
    assert [task_store.begin_item(mesh_job_id, position) is not None for position in (1, 2)] == [False, True]


def open_version_3(settings):
    migrations = settings.data_dir / "version_3"
    source = Path(tables.__file__).with_name("migrations")
    shutil.copytree(source, migrations, ignore=shutil.ignore_patterns("job_chunks_*", "job_attempts*", "__pycache__"))
    engine = open_database(settings, "gateway")
    run_migrations(engine, migrations, "gateway_version")
    return engine


def insert_version_3_job(connection, job_id, key_id, data):
    """Insert a job in the first release's format: Ada and Bob enrolled, one item of Ada failed, two items queued."""

    def encrypt_item(position, name, content):
        header = json.dumps({"path": f"all/{name}/1.npz", "name": name}).encode()
        return CIPHER.encrypt(header + b"\n" + content, f"{job_id} {position}".encode())

    def encrypt_record(**fields):
        return CIPHER.encrypt(json.dumps(fields).encode(), job_id.encode())

    spec = encrypt_record(kind="enrol", options={"gallery": "staff", "skip_folders": 1}, pack=None)
    job = {"id": job_id, "key_id": key_id, "kind": "enrol", "state": "running", "total": 5, "done": 3}
    connection.execute(insert(tables.jobs).values(**job, sealed_options=spec, created_at=time.time()))
    rows = [
        (tables.job_outcomes, {"sealed_output": encrypt_item(0, "Ada", make_enrolment("Ada").data)}),
        (tables.job_outcomes, {"sealed_output": encrypt_item(1, "Bob", make_enrolment("Bob", "Ada").data)}),
        (tables.job_outcomes, {"sealed_error": encrypt_record(item="all/Ada.jpg", code="no_face", detail="")}),
        (tables.job_inputs, {"sealed_item": encrypt_item(3, "Ada", data)}),
        (tables.job_inputs, {"sealed_item": encrypt_item(4, "Eve", data)}),
    ]
    for position, (table, values) in enumerate(rows):
        connection.execute(insert(table).values(job_id=job_id, position=position, **values))


def test_version_3_jobs_open_and_follow_erasure_and_revocation(database_settings, request, monkeypatch):
    monkeypatch.setattr(codec, "READ_SLICE_BYTES", 7)
    engine = open_version_3(database_settings)
    key_id = create_key(engine, "door", ["enrol"], None, None)[1].id
    with begin_write(engine) as connection:
        connection.execute(update(tables.keys).values(revoked_at=time.time()))
        insert_version_3_job(connection, "active", "root", b"line 1\nline 2")
        insert_version_3_job(connection, "revoked", key_id, b"")
    engine.dispose()

    database, job_store, task_store = map(request.getfixturevalue, ("database", "job_store", "task_store"))
    backfill_hashes(database, CODEC)
    job_cancellation.cancel_jobs(database, job_cancellation.OF_REVOKED_KEY, TTL_S)
    assert (job_store.get(key_id, "revoked").state, task_store.begin_item("revoked", 4)) == ("cancelled", None)
    assert [output.name for output in job_store.iter_outputs("active")] == ["Ada", "Bob"]
    assert job_store.eraser.erase("staff", "Ada", None, [])
    assert "Ada" not in dump_job(job_store, "active")
    assert task_store.begin_item("active", 3) is None
    assert task_store.begin_item("active", 4).item == JobItem("all/Eve/1.npz", "Eve", b"line 1\nline 2")
    task_store.finish_item("active", 4, make_enrolment("Eve"))
    assert [output.name for output in job_store.iter_outputs("active")] == ["Bob", "Eve"]


def test_sqlite_file_shrinks_at_the_upgrade_and_after_each_job(tmp_path):
    def measure_megabytes():
        return sum(path.stat().st_size for path in tmp_path.glob("gateway.db*")) >> 20

    settings = Settings(data_dir=tmp_path)
    engine = open_version_3(settings)
    with begin_write(engine) as connection:
        insert_version_3_job(connection, "expired", "root", bytes(5 << 20))
        connection.execute(delete(tables.jobs))
    engine.dispose()
    assert measure_megabytes() >= 10

    engine = tables.open_tables(settings)
    assert measure_megabytes() == 0
    job_store = JobStore(engine, CODEC, TTL_S)
    job_id = create_job(job_store, [make_item("ada", bytes(10 << 20))])
    assert measure_megabytes() >= 10
    job_store.cancel_or_erase(ROOT_KEY, job_id)
    assert measure_megabytes() == 0
    engine.dispose()

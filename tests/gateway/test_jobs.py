"""Submitting, running, cancelling and resuming jobs through `/v1/jobs`."""

import resource
import sqlite3
from contextlib import closing

import pytest

from rilievo.io.archives import write_zip
from testkit import server_calls
from testkit.photos import encode_image, load_sample_image, make_blank_photo, read_sample_photo
from testkit.requirements import require_or_skip
from testkit.server import run_server, wait_until
from testkit.server_calls import get_error_code, make_capture, read_result_files, submit_job, wait_for_job_end


def make_photos_zip(photo_count):
    return write_zip({f"Ada Lovelace/{index}.jpg": read_sample_photo() for index in range(photo_count)})


def count_rows(server, table):
    with closing(sqlite3.connect(server.data_dir / "gateway.db")) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_each_photo_gets_synchronous_result_or_error(api):
    photo = read_sample_photo()
    files = dict.fromkeys(("trip/Zoë.jpg", "a.jpg", "a.png"), photo)
    files |= {"wall.jpg": make_blank_photo(), "notes.txt": b"hello", "__MACOSX/._a.jpg": b"x", ".DS_Store": b"x"}
    job_id = submit_job(api, write_zip(files), kind="mesh", format="ply")
    job = wait_for_job_end(api, job_id)
    assert (job["state"], job["done"], job["total"]) == ("done", 5, 5)
    errors = {error["item"]: error["code"] for error in job["errors"]}
    assert errors == {"wall.jpg": "no_face", "notes.txt": "unsupported_media"}
    expected_mesh = api.post("/v1/mesh?format=ply", content=photo).content
    expected_names = ("trip/Zoë.ply", "a.jpg.ply", "a.png.ply")
    assert read_result_files(api, job_id) == dict.fromkeys(expected_names, expected_mesh)


def test_low_quality_fit_has_result_and_warning(api):
    files = {"near.jpg": read_sample_photo(), "far.jpg": encode_image(load_sample_image().reduce(10))}
    job_id = submit_job(api, write_zip(files), kind="mesh")
    (warning,) = wait_for_job_end(api, job_id)["warnings"]
    assert warning["item"] == "far.jpg"
    assert "pixels across" in warning["detail"]
    assert set(read_result_files(api, job_id)) == {"near.glb", "far.glb"}


def test_depth_job_applies_depth_options(api):
    options = {"format": "npy", "view": "crop", "size": 64}
    job_id = submit_job(api, read_sample_photo(), "me.jpeg", kind="depth", **options)
    wait_for_job_end(api, job_id)
    expected = api.post("/v1/depth", params=options, content=read_sample_photo()).content
    assert read_result_files(api, job_id) == {"me.npy": expected}


@pytest.mark.parametrize(
    ("query", "expected_field"),
    [("kind=mesh&view=crop", "view"), ("kind=depth&format=glb", "format"), ("kind=enrol", "gallery"), ("", "kind")],
)
def test_invalid_option_for_job_kind_is_rejected_at_submission(api, query, expected_field):
    response = api.post(f"/v1/jobs?{query}", content=read_sample_photo())
    assert get_error_code(response) == (422, "invalid_request")
    assert f"'{expected_field}'" in response.json()["detail"]


def test_empty_or_invalid_job_request_is_rejected(api):
    assert get_error_code(api.post("/v1/jobs?kind=mesh", content=write_zip({}))) == (422, "invalid_request")
    assert get_error_code(api.post("/v1/jobs?kind=mesh", content=make_photos_zip(1)[:-30])) == (
        415,
        "unsupported_media",
    )
    assert get_error_code(api.post("/v1/jobs?kind=enrol&gallery=absent", content=make_capture(0))) == (404, "not_found")
    assert get_error_code(api.get("/v1/jobs/%00")) == (404, "not_found")


def test_bulk_enrolment_stores_samples_and_reports_errors(api):
    gallery = server_calls.create_gallery(api)
    triangle = "v 0 0 0\nv 4 0 0\nv 0 {} 0\nf 1 2 3\n"
    files = dict.fromkeys(("ada/1.npz", "ada/2.npz"), make_capture(0))
    files |= {"Zoë.npz": make_capture(1), "bob/bad.npz": b"broken"}
    job_id = submit_job(api, write_zip(files), kind="enrol", gallery=gallery)
    assert [error["item"] for error in wait_for_job_end(api, job_id)["errors"]] == ["bob/bad.npz"]
    enrolled = {(item["name"], item["id"]) for item in api.get(f"/v1/jobs/{job_id}/result").json()["items"]}
    people = [api.get(f"/v1/galleries/{gallery}/identities/{name}").json() for name in ("ada", "Zoë")]
    assert enrolled == {(person["name"], sample["id"]) for person in people for sample in person["samples"]}
    assert len(enrolled) == 3

    frames = write_zip({f"all/eve/monday/{index}.obj": triangle.format(index).encode() for index in (1, 2, 3)})
    gallery = server_calls.create_gallery(api)
    wait_for_job_end(api, submit_job(api, frames, kind="enrol", gallery=gallery, role="background", skip_folders=1))
    assert [sample["frames"] for sample in api.get(f"/v1/galleries/{gallery}/background/eve").json()["samples"]] == [3]


def test_first_delete_cancels_and_keeps_results_and_second_erases_them(api):
    job_id = submit_job(api, make_photos_zip(400), kind="mesh", format="ply", texture=False)
    url = f"/v1/jobs/{job_id}"
    assert get_error_code(api.get(f"{url}/result")) == (409, "conflict")
    assert server_calls.wait_for_job(api, job_id, lambda job: job["done"])["state"] == "running"
    assert api.delete(url).status_code == 204
    cancelled = api.get(url).json()
    assert cancelled["state"] == "cancelled"
    wait_for_job_end(api, submit_job(api, read_sample_photo(), "next.jpg", kind="mesh"))
    assert len(read_result_files(api, job_id)) == api.get(url).json()["done"] == cancelled["done"] < 400
    assert api.delete(url).status_code == 204
    assert api.get(url).status_code == api.get(f"{url}/result").status_code == 404


def test_full_disk_rejects_job_atomically_and_next_job_succeeds(local_server, api):
    prlimit = require_or_skip(getattr(resource, "prlimit", None), "Linux")
    wait_for_job_end(api, submit_job(api, read_sample_photo(), "a.jpg", kind="mesh"))
    pid, job_count = local_server.process.pid, count_rows(local_server, "gateway_jobs")
    paths = [*local_server.data_dir.iterdir(), local_server.process.log]
    max_file_bytes = max(path.stat().st_size for path in paths) + 100_000
    previous_limits = prlimit(pid, resource.RLIMIT_FSIZE, (max_file_bytes, resource.RLIM_INFINITY))
    try:
        response = api.post("/v1/jobs?kind=mesh", content=read_sample_photo() + bytes(2 * max_file_bytes))
    finally:
        prlimit(pid, resource.RLIMIT_FSIZE, previous_limits)
    assert (get_error_code(response), "disk is full" in response.json()["detail"]) == ((503, "unavailable"), True)
    assert count_rows(local_server, "gateway_jobs") == job_count
    assert wait_for_job_end(api, submit_job(api, read_sample_photo(), "a.jpg", kind="mesh"))["errors"] == []


def test_job_survives_stop_and_kill_stays_encrypted_and_expires(tmp_path):
    with run_server(tmp_path) as server, server.create_client() as api:
        job_id = submit_job(api, make_photos_zip(150), kind="mesh", format="ply", texture=False)
        done_at_stop = server_calls.wait_for_job(api, job_id, lambda job: job["done"])["done"]
        assert server.process.stop() == 0
    stored_bytes = b"".join(path.read_bytes() for path in server.data_dir.iterdir())
    assert count_rows(server, "gateway_job_inputs") > 0
    for plaintext in (read_sample_photo()[2000:2032], b"Lovelace", b"element vertex"):
        assert plaintext not in stored_bytes

    with run_server(tmp_path) as server, server.create_client() as api:
        done_at_restart = api.get(f"/v1/jobs/{job_id}").json()["done"]
        server_calls.wait_for_job(api, job_id, lambda job: job["done"] > done_at_restart >= done_at_stop)
        server.process.kill()
    assert count_rows(server, "gateway_job_inputs") > 0

    with run_server(tmp_path, job_ttl_s=3) as server, server.create_client() as api:
        job = wait_for_job_end(api, job_id)
        assert (job["state"], job["errors"], len(read_result_files(api, job_id))) == ("done", [], 150)
        assert count_rows(server, "gateway_job_inputs") == 0
        wait_until(lambda: api.get(f"/v1/jobs/{job_id}").status_code == 404, "the job to expire")
        wait_until(lambda: count_rows(server, "gateway_job_outcomes") == 0, "the results to be deleted")
        assert count_rows(server, "workflow_status") == 0
    assert [line for line in server.process.read_log_lines() if line["level"] == "error"] == []


def test_enrol_job_takes_the_gallerys_model_and_reports_a_damaged_photo_as_a_photo(api):
    gallery = server_calls.create_gallery(api)
    api.post(f"/v1/galleries/{gallery}/identities/ada/samples", content=read_sample_photo()).raise_for_status()
    options = {"kind": "enrol", "gallery": gallery, "model": api.get(f"/v1/galleries/{gallery}").json()["model"]}
    job_id = submit_job(api, write_zip({"ada.jpg": read_sample_photo(), "bob.jpg": b"damaged"}), **options)
    (error,) = wait_for_job_end(api, job_id)["errors"]
    assert (error["item"], error["detail"]) == ("bob.jpg", api.post("/v1/mesh", content=b"damaged").json()["detail"])
    response = api.post("/v1/jobs", params=options | {"model": "missing"}, content=read_sample_photo())
    assert get_error_code(response) == (404, "not_found")

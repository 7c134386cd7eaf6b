"""An erasure over HTTP also applies to the jobs that were submitted before it."""

from rilievo.io.archives import write_zip
from testkit import server_calls
from testkit.captures import generate_scan
from testkit.clips import encode_video, make_portrait
from testkit.server_calls import create_gallery, make_capture, make_uncached_photo, submit_job, wait_for_job_end


def read_job_text(api, job_id):
    return api.get(f"/v1/jobs/{job_id}").text + api.get(f"/v1/jobs/{job_id}/result").raise_for_status().text


def test_erased_person_is_neither_enrolled_nor_named_by_an_earlier_job(api):
    gallery = create_gallery(api)
    person_url = f"/v1/galleries/{gallery}/identities/Zelda"
    files = {"Zelda/1.npz": make_capture(0), "Zelda/2.npz": b"broken", "Bob/1.npz": make_capture(1)}
    ended_job_id = submit_job(api, write_zip(files), kind="enrol", gallery=gallery)
    wait_for_job_end(api, ended_job_id)
    files = {f"Person{index}.npz": make_capture(index) for index in range(2, 40)} | {"Zelda.npz": make_capture(40)}
    queued_job_id = submit_job(api, write_zip(files), kind="enrol", gallery=gallery)

    assert api.delete(person_url).status_code == 204
    job = wait_for_job_end(api, queued_job_id)
    assert (job["done"], [error["code"] for error in job["errors"]]) == (39, ["conflict"])
    assert server_calls.get_error_code(api.get(person_url)) == (404, "not_found")
    text = read_job_text(api, ended_job_id) + read_job_text(api, queued_job_id)
    assert ("Zelda" in text, "Bob" in text) == (False, True)

    later_job_id = submit_job(api, make_capture(41), "Zelda.npz", kind="enrol", gallery=gallery)
    assert wait_for_job_end(api, later_job_id)["errors"] == []
    assert api.get(person_url).status_code == 200


def test_job_does_not_fill_a_gallery_that_was_erased_and_created_again(api):
    gallery = create_gallery(api)
    files = {f"Person{index}.npz": make_capture(index) for index in range(200)}
    job_id = submit_job(api, write_zip(files), kind="enrol", gallery=gallery)
    assert api.delete(f"/v1/galleries/{gallery}").status_code == 204
    api.put(f"/v1/galleries/{gallery}").raise_for_status()
    wait_for_job_end(api, job_id)
    assert "Person" not in read_job_text(api, job_id)
    assert api.get(f"/v1/galleries/{gallery}/identities").json()["items"] == []


def test_mesh_of_erased_persons_enrolled_photo_is_removed_from_job(api):
    gallery = create_gallery(api, features="shape")
    photo, other_photo = make_uncached_photo(), make_uncached_photo()
    mesh_job_id = submit_job(api, write_zip({"Zelda.jpg": photo, "other.jpg": other_photo}, compress=True), kind="mesh")
    assert wait_for_job_end(api, submit_job(api, photo, "Zelda.jpg", kind="enrol", gallery=gallery))["errors"] == []
    assert wait_for_job_end(api, mesh_job_id)["errors"] == []
    # A sample that is sent as a mesh has no known photo, which must not hide the known one.
    mesh = api.post("/v1/mesh?format=npz&expression=neutral", content=photo).content
    api.post(f"/v1/galleries/{gallery}/identities/Zelda/samples", content=mesh).raise_for_status()
    assert api.delete(f"/v1/galleries/{gallery}/identities/Zelda").status_code == 204
    assert list(server_calls.read_result_files(api, mesh_job_id)) == ["other.glb"]


def test_erasure_removes_cached_face_and_job_results_of_enrolled_video(api):
    video = encode_video([make_portrait(height=400)] * 3)
    gallery_url, files = f"/v1/galleries/{create_gallery(api, features='appearance')}", {"video": video}
    face_url = api.post("/v1/faces", files=files).raise_for_status().headers["location"]
    other_face_url = api.post("/v1/faces", content=make_uncached_photo()).raise_for_status().headers["location"]
    job_ids = [submit_job(api, video, "Zelda.mp4", kind=kind) for kind in ("mesh", "sequence")]
    assert [wait_for_job_end(api, job_id)["errors"] for job_id in job_ids] == [[], []]
    api.post(f"{gallery_url}/identities/Zelda/samples", files=files).raise_for_status()

    api.delete(f"{gallery_url}/identities/Zelda").raise_for_status()
    assert [api.get(url).status_code for url in (face_url, other_face_url)] == [404, 200]
    assert server_calls.read_result_files(api, job_ids[0]) == {}
    assert server_calls.get_error_code(api.get(f"/v1/jobs/{job_ids[1]}/result")) == (409, "conflict")


def test_erasure_removes_measurements_of_enrolled_scan(api):
    scan, gallery_url = generate_scan(0), f"/v1/galleries/{create_gallery(api)}"
    job_url = f"/v1/jobs/{submit_job(api, scan, 'Zelda.ply', kind='measurements')}"
    api.post(f"{gallery_url}/identities/Zelda/samples", files={"scan": scan}).raise_for_status()
    wait_for_job_end(api, job_url.rpartition("/")[2])
    assert "Zelda" in api.get(f"{job_url}/result").text
    api.delete(f"{gallery_url}/identities/Zelda").raise_for_status()
    assert "Zelda" not in api.get(f"{job_url}/result").text + api.get(job_url).text

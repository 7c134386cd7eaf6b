"""Photos, videos and cached faces on gallery routes, and the packs that galleries pin."""

import sqlite3
from contextlib import closing

import pytest

from rilievo.io.archives import write_zip
from rilievo.io.media_kinds import detect_source
from testkit import server_calls
from testkit.clips import encode_video, generate_moving_frames, make_portrait
from testkit.photos import encode_image, load_sample_image, make_blank_photo, read_sample_photo
from testkit.server_calls import create_gallery, get_error_code, make_capture, make_face_pack, submit_job

PHOTO_FORM = {"image": read_sample_photo()}


def get_top_score(response):
    return response.raise_for_status().json()["candidates"][0]["score"]


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"])
def test_photo_is_detected_by_content(file_format):
    assert detect_source(encode_image(load_sample_image().resize((16, 16)), file_format)) == "image"


def test_video_is_detected_by_content_and_mesh_is_not():
    for container, codec in (("mp4", "libx264"), ("mov", "libx264"), ("webm", "libvpx"), ("avi", "mjpeg")):
        assert detect_source(encode_video(generate_moving_frames(1), container, codec)) == "video", container
    for mesh in (make_capture(0), b"ply\n", b"v 0 0 0\n", b'{"vertices": []}', b"BMW face, made in Blender\n", b""):
        assert detect_source(mesh) is None


def test_score_is_independent_of_request_encoding(api):
    gallery = f"/v1/galleries/{create_gallery(api, features='shape')}"
    assert api.post(f"{gallery}/identities/ada/samples", files=PHOTO_FORM).status_code == 201
    assert api.get(gallery).json()["source"] == "image"
    face_id = api.post("/v1/faces", files=PHOTO_FORM).json()["id"]
    photo_requests = [{"files": PHOTO_FORM}, {"files": {"sequence": ("", b""), **PHOTO_FORM}}]
    photo_requests.append({"content": read_sample_photo()})
    face_requests = [{encoding: {"face_id": face_id}} for encoding in ("data", "json", "params")]
    face_requests.append({"files": {"face_id": (None, face_id)}})
    for requests in (photo_requests, face_requests):
        assert len({get_top_score(api.post(f"{gallery}/identify", **request)) for request in requests}) == 1
    signature = api.post("/v1/signatures", params={"gallery": gallery.rpartition("/")[2]}, files=PHOTO_FORM).content
    scores = [
        get_top_score(api.post(f"{gallery}/identify", files=files)) for files in (PHOTO_FORM, {"signature": signature})
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_invalid_capture_returns_specific_error_code(api):
    gallery = f"/v1/galleries/{create_gallery(api, features='shape')}"
    api.post(f"{gallery}/identities/ada/samples", files=PHOTO_FORM).raise_for_status()
    for request, expected_code in [
        ({"files": {"sequence": make_capture(0), **PHOTO_FORM}}, "invalid_request"),
        ({"files": {**PHOTO_FORM, "sequence": make_capture(0)}}, "invalid_request"),
        ({"files": {**PHOTO_FORM, "scan": b"ply"}}, "invalid_request"),
        ({"files": PHOTO_FORM, "params": {"face_id": "x"}}, "invalid_request"),
        ({"content": make_capture(0), "params": {"face": 1}}, "invalid_request"),
        ({"params": {"face_id": "x", "face": 1}}, "invalid_request"),
        ({"params": {"face_id": "x"}}, "not_found"),
        ({"content": make_blank_photo()}, "no_face"),
        ({"files": {"video": b"never decoded"}}, "source_mismatch"),
    ]:
        assert get_error_code(api.post(f"{gallery}/identify", **request))[1] == expected_code, request.keys()


def test_bulk_enrolment_fits_photos_and_videos(api):
    gallery = create_gallery(api)
    files = dict.fromkeys(("ada.jpg", "bo/visit/1.jpg", "bo/visit/2.jpg"), read_sample_photo())
    archive = write_zip(files | {"wall.jpg": make_blank_photo()})
    job = server_calls.wait_for_job_end(api, submit_job(api, archive, kind="enrol", gallery=gallery))
    assert [(error["item"], error["code"]) for error in job["errors"]] == [("wall.jpg", "no_face")]
    assert [api.get(f"/v1/galleries/{gallery}").json()[key] for key in ("source", "identities")] == ["image", 2]

    gallery = create_gallery(api)
    clip = encode_video([make_portrait(height=480)] * 4)
    assert (
        server_calls.wait_for_job_end(api, submit_job(api, clip, "ada.mp4", kind="enrol", gallery=gallery))["errors"]
        == []
    )
    assert api.get(f"/v1/galleries/{gallery}").json()["source"] == "video"


def test_input_hash_depends_on_file_and_fitting_options_but_not_on_request_encoding(local_server, api):
    gallery = create_gallery(api)
    clip, other_clip = (encode_video([make_portrait(height=480)] * frame_count) for frame_count in (4, 5))
    requests = [{"content": clip}, {"files": {"video": ("a.mp4", clip)}, "params": {"check_person": False}}]
    requests += [{"content": clip, "params": {"face": 0}}, {"content": other_clip}]
    responses = [api.post(f"/v1/galleries/{gallery}/identities/ada/samples", **request) for request in requests]
    sample_ids = [response.raise_for_status().json()["id"] for response in responses]
    job = server_calls.wait_for_job_end(api, submit_job(api, clip, "ada.mp4", kind="enrol", gallery=gallery))
    sample_ids.append(api.get(f"/v1/jobs/{job['id']}/result").json()["items"][0]["id"])
    with closing(sqlite3.connect(local_server.data_dir / "galleries.db")) as database:
        stored_hashes = dict(database.execute("SELECT id, input_hash FROM signature_samples"))
    hashes = [stored_hashes[sample_id] for sample_id in sample_ids]
    assert [hashes.index(input_hash) for input_hash in hashes] == [0, 0, 2, 3, 0]


def test_gallery_pins_uploaded_pack_until_erased(api):
    gallery, name = f"/v1/galleries/{create_gallery(api, features='shape')}", server_calls.make_unique_name("pinned")
    model_url, pack = f"/v1/models/{name}", make_face_pack(name, width_scale=1.05)
    sha256 = api.put(model_url, content=pack).json()["sha256"]
    api.post(f"{gallery}/identities/ada/samples", params={"model": name}, files=PHOTO_FORM).raise_for_status()
    assert api.get(gallery).json()["model_sha256"] == sha256
    assert api.post(f"{gallery}/identify", files=PHOTO_FORM).status_code == 200
    assert get_error_code(api.post(f"{gallery}/identify?model=face-1", files=PHOTO_FORM)) == (409, "source_mismatch")
    for response in (api.delete(model_url), api.put(model_url, content=make_face_pack("other"))):
        assert get_error_code(response) == (409, "conflict")
    assert api.put(model_url, content=pack).status_code == 200
    api.delete(gallery).raise_for_status()
    assert api.delete(model_url).status_code == 204

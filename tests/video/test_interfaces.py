"""Video fitting through the HTTP API, jobs and the CLI."""

import numpy as np
import pytest
from PIL import Image

from rilievo.schemas.sequences import MAX_FRAMES_PER_REQUEST
from testkit.clips import compose_frame, encode_video, generate_moving_frames, make_portrait
from testkit.payloads import load_numpy, write_files
from testkit.photos import encode_image
from testkit.server_calls import submit_job, wait_for_job_end


@pytest.mark.topology
def test_synchronous_request_and_job_give_the_same_sequence(api):
    clip = encode_video([*generate_moving_frames(5), compose_frame()], fps=20)
    response = api.post("/v1/sequences", files={"video": ("clip.mp4", clip)})
    sync_result = load_numpy(response)
    assert (response.headers["x-frames"], response.headers["x-frames-found"]) == ("6", "5")
    assert "1 of 6 frames" in response.headers["x-fit-warning"]
    assert response.headers["x-fit-warning-codes"] == "frames_without_face"
    assert (sync_result["vertices"].shape[::2], sync_result["rotation"].shape) == ((6, 3), (6, 3, 3))
    np.testing.assert_allclose(sync_result["times"], np.arange(6) / 20)

    job = wait_for_job_end(api, submit_job(api, clip, "clip.mp4", kind="sequence"))
    assert job["errors"] == []
    detail, codes = response.headers["x-fit-warning"], ["frames_without_face"]
    assert job["warnings"] == [{"item": "clip.mp4", "detail": detail, "warning_codes": codes}]
    job_result = load_numpy(api.get(f"/v1/jobs/{job['id']}/result"))
    np.testing.assert_allclose(job_result["vertices"], sync_result["vertices"], atol=1e-3)


def test_truncated_mp4_has_a_warning(api):
    def write_index_first(stream):
        stream.container.container_options["movflags"] = "frag_keyframe+empty_moov"

    clip = encode_video(generate_moving_frames(5), prepare=write_index_first)
    response = api.post("/v1/sequences", content=clip[: clip.rindex(b"mfra") - 20])
    assert response.headers["x-fit-warning-codes"].startswith("truncated_video")


def test_video_of_two_people_has_a_warning_unless_face_is_set(api):
    clip = encode_video([compose_frame((make_portrait(), 130), (make_portrait(height=220), 360))] * 2)
    assert api.post("/v1/sequences", content=clip).headers["x-fit-warning-codes"] == "multiple_faces"
    assert "x-fit-warning-codes" not in api.post("/v1/sequences?face=0", content=clip).raise_for_status().headers


@pytest.mark.parametrize("route", ["/v1/mesh", "/v1/faces"])
def test_selfie_video_may_be_the_whole_body(api, route):
    response = api.post(route, content=encode_video(generate_moving_frames(2), "mpegts"))
    assert "small_head_turn" in response.headers.get("x-fit-warning-codes", response.text)


def test_uploaded_images_are_fitted_as_frames(api):
    images = map(Image.fromarray, generate_moving_frames(3))
    files = [("image", (f"{index}.jpg", encode_image(image))) for index, image in enumerate(images)]
    assert load_numpy(api.post("/v1/sequences?fps=10", files=files))["times"].tolist() == [0, 0.1, 0.2]
    response = api.post("/v1/sequences?format=glb", files=files)
    assert (response.headers["content-type"], response.content[:4]) == ("model/gltf-binary", b"glTF")


def test_invalid_upload_returns_specific_error(api):
    clip = encode_video([compose_frame()] * 2)
    oversized = encode_video([np.zeros((16, 16, 3), np.uint8)] * (MAX_FRAMES_PER_REQUEST + 1))
    for files, code, message in [
        ([("video", clip)], "no_face", "None of the 2 frames"),
        ([("video", b"not a video")], "unsupported_media", "MP4"),
        ([("video", oversized)], "too_large", "kind=sequence"),
        ([("video", clip), ("video", clip)], "invalid_request", "one at a time"),
        ([("video", clip), ("image", clip)], "invalid_request", "only one"),
        ([("clip", clip)], "invalid_request", "'video' or 'image'"),
    ]:
        response = api.post("/v1/sequences", files=files)
        assert (response.json()["code"], message in response.json()["detail"]) == (code, True)


def test_sequence_command_accepts_videos_and_frame_directories(cli):
    write_files({"in/ada/talk.mp4": encode_video([*generate_moving_frames(4), compose_frame()])})
    for index, frame in enumerate(generate_moving_frames(3)):
        Image.fromarray(frame).save(f"in/ada/{index}.jpg")
    report = cli("sequence", "in", "-o", "out/", "--json").json["results"][0]
    assert report["found"] == 4
    assert report["warning_codes"] == ["frames_without_face"]
    cli("sequence", "in", "-o", "out/", "--by-folder")
    for path, frame_count in (("out/ada/talk.npz", 5), ("out/ada.npz", 3)):
        with np.load(path) as result:
            assert len(result["vertices"]) == frame_count

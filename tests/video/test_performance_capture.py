"""Blendshapes and gaze in a sequence's npz, GLB and CSV, and one mesh from a selfie video."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from depth_service.fitting.smoothing import smooth_blendshapes
from depth_service.geometry.cameras import FACING_CAMERA, build_head_rotation
from depth_service.io.images import decode_image
from depth_service.pipelines.video import VideoPipeline
from depth_service.quality.key_frames import KeyFrameSelector
from rilievo.client.results import FitWarning, MeshSequence
from rilievo.errors import InvalidRequestError
from rilievo.io.meshes.animation import Animation
from rilievo.schemas.blendshapes import BLENDSHAPE_INDICES, BLENDSHAPE_NAMES
from rilievo.schemas.sequences import SequenceOptions
from testkit.clips import encode_video, generate_moving_frames
from testkit.engines import get_shared_engine
from testkit.fits import add_occluder, fit_photos
from testkit.gltf import read_accessor, read_document
from testkit.payloads import load_numpy, write_files
from testkit.photos import encode_image, load_sample_image
from testkit.requirements import get_shared_path
from testkit.scan_clips import render_turn
from testkit.server_calls import submit_job, wait_for_job_end

BLINK, JAW, CLOSE = (BLENDSHAPE_INDICES[name] for name in ("eyeBlinkLeft", "jawOpen", "mouthClose"))


@pytest.fixture(scope="module")
def speech():
    """A real clip of speech, with one blink at frames 21 and 22."""
    video = get_shared_path("data/videos/grid/brbk7n.mpg").read_bytes()
    return Animation.decode(
        VideoPipeline(get_shared_engine(), [("clip", video)], SequenceOptions()).finish()[0].encode()
    )


@pytest.fixture(scope="module")
def still_clip():
    return encode_video(generate_moving_frames(3))


def read_csv_rows(animation):
    return list(csv.DictReader(io.StringIO(b"".join(animation.iter_chunks("csv")).decode())))


def test_npz_shows_the_blink_and_the_speech_in_weights_and_mesh(speech):
    sequence = MeshSequence.from_npz(b"".join(speech.iter_chunks("npz")))
    assert tuple(sequence.blendshape_names) == BLENDSHAPE_NAMES
    assert (sequence.blendshapes.shape, sequence.gaze.shape, sequence.expression.shape) == (
        (75, 52),
        (75, 2, 2),
        (75, 32),
    )
    assert 0 <= sequence.blendshapes.min() < sequence.blendshapes.max() <= 1
    assert {21, 22} <= set(np.flatnonzero(sequence.blendshapes[:, BLINK] > 0.6)) <= {21, 22, 23}
    heights_mm = sequence.vertices[..., 1]
    lid_gaps_mm, lip_gaps_mm = heights_mm[:, 2311] - heights_mm[:, 2315], heights_mm[:, 97] - heights_mm[:, 75]
    assert -0.3 < lid_gaps_mm.min() < 0.1 * np.median(lid_gaps_mm)
    openings_mm = lip_gaps_mm - (speech.neutral[97, 1] - speech.neutral[75, 1])
    assert -1 < openings_mm.min() < 1 < 8 < openings_mm.max()


def test_csv_has_the_timecodes_units_and_signs_of_live_link_face(speech):
    rotation = np.tile(FACING_CAMERA @ build_head_rotation(20, 10, 5), (75, 1, 1))
    gaze, found = np.tile([(12.0, 6.0), (14.0, 6.0)], (75, 1, 1)), np.arange(75) != 30
    weights = np.where(found[:, None], speech.blendshapes, np.nan)
    rows = read_csv_rows(replace(speech, rotation=rotation, gaze=gaze, found=found, blendshapes=weights))
    columns = list(rows[0])
    assert (len(rows), len(columns), rows[0]["BlendShapeCount"]) == (75, 63, "61")
    assert columns[:4] == ["Timecode", "BlendShapeCount", "EyeBlinkLeft", "EyeLookDownLeft"]
    assert columns[53:58] == ["TongueOut", "HeadYaw", "HeadPitch", "HeadRoll", "LeftEyeYaw"]
    assert [rows[index]["Timecode"] for index in (0, 1, 27)] == [
        "00:00:00:00.000",
        "00:00:00:02.400",
        "00:00:01:04.800",
    ]
    angles = np.degrees([float(rows[0][name]) for name in columns[54:]])
    np.testing.assert_allclose(angles, [-20, 10, 5, -12, -6, 0, -14, -6, 0], atol=1e-3)
    jaw = [float(row["JawOpen"]) for row in rows]
    np.testing.assert_allclose(jaw[29:32], np.linspace(*speech.blendshapes[[29, 31], JAW], 3), atol=1e-5)


def test_glb_turns_each_eye_by_its_gaze(engine, still_clip):
    options = SequenceOptions(format="glb", region="head")
    animation = VideoPipeline(engine, [("clip", still_clip)], options).finish()[0]
    gaze = {"eye_left": (20.0, 10.0), "eye_right": (-5.0, -15.0)}
    data = b"".join(replace(animation, gaze=np.tile(list(gaze.values()), (3, 1, 1))).iter_chunks("glb"))
    document = read_document(data)
    (capture,) = document["animations"]
    for name, angles in gaze.items():
        (channel,) = (c for c in capture["channels"] if document["nodes"][c["target"]["node"]]["name"] == name)
        quaternion = read_accessor(data, document, capture["samplers"][channel["sampler"]]["output"])[0]
        np.testing.assert_allclose(
            Rotation.from_quat(quaternion.copy()).as_matrix(), build_head_rotation(*angles, 0), atol=1e-6
        )


def test_request_job_and_command_give_the_same_csv(api, cli, still_clip):
    response = api.post("/v1/sequences?format=csv", files={"video": still_clip})
    assert response.headers["content-type"].startswith("text/csv")
    assert len(response.text.splitlines()) == 4
    job = wait_for_job_end(api, submit_job(api, still_clip, "clip.mp4", kind="sequence", format="csv"))
    assert api.get(f"/v1/jobs/{job['id']}/result").text == response.text
    write_files({"clip.mp4": still_clip})
    cli("sequence", "clip.mp4", "-o", "take.csv")
    assert Path("take.csv").read_text() == response.text


def test_pack_without_blendshapes_keeps_its_components_and_has_no_csv(api, still_clip):
    arrays = load_numpy(api.post("/v1/sequences?model=face-1", files={"video": still_clip}))
    assert ("blendshapes" in arrays, arrays["expression"].shape) == (False, (3, 32))
    problem = api.post("/v1/sequences?model=face-1&format=csv", files={"video": still_clip}).json()
    assert (problem["code"], "'face-1' has none" in problem["detail"]) == ("invalid_request", True)


def test_smoothing_removes_jitter_but_keeps_a_blink_of_one_frame(engine):
    rng, expected = np.random.default_rng(0), np.full((90, 52), 0.1, np.float32)
    expected[40, BLINK], expected[:, JAW] = 1, 0.2 + 0.2 * np.sin(np.arange(90))
    noisy, gaze = expected + rng.normal(0, 0.005, expected.shape), rng.normal(0, 0.5, (90, 4))
    weights, smooth_gaze = smooth_blendshapes(np.arange(90) / 30, noisy, gaze, engine.default.pack.template.blendshapes)
    errors = weights - expected
    errors[:, JAW] -= errors[:, CLOSE] / 0.85  # the jaw may open further behind the same lips
    assert np.abs(np.delete(errors, CLOSE, axis=1)).max() < 0.04
    assert weights[45:, BLINK].std() < 0.5 * noisy[45:, BLINK].std()
    assert smooth_gaze.std() < 0.5 * gaze.std()


def test_jaw_stays_open_while_the_lips_meet_for_one_frame(engine):
    targets, weights = engine.default.pack.template.blendshapes, np.zeros((9, 52), np.float32)
    weights[:, JAW] = 0.3 * (np.arange(9) != 4)
    actual, _ = smooth_blendshapes(np.arange(9) / 25, weights.copy(), np.zeros((9, 4)), targets)
    gaps_mm = targets[:, 97, 1] - targets[:, 75, 1]
    assert actual[4, JAW] > 0.15
    np.testing.assert_allclose(actual @ gaps_mm, weights @ gaps_mm, atol=0.1)


@pytest.mark.parametrize("clear_index", [0, 1])
def test_key_frame_is_not_an_occluded_one(engine, clear_index):
    photo = encode_image(load_sample_image().reduce(2))
    landmarks = fit_photos(photo).capture.observations[0].landmarks
    selector = KeyFrameSelector(predict_content=engine.default.fitter.predict_content)
    for index in range(2):
        data = photo if index == clear_index else add_occluder(photo, "a mask")
        selector.add_candidate(index, decode_image(data, short_side_px=320), landmarks)
    assert [key_frame.input_index for key_frame in selector.selected] == [clear_index]


def test_key_frame_has_no_hand_on_the_chin(engine):
    data = get_shared_path("data/videos/intel/thanks.mkv").read_bytes()
    video = VideoPipeline(engine, [("clip", data)], SequenceOptions())
    video.advance()
    assert video.fitter.detect_key_frames()[0].input_index not in range(11, 25)


def test_selfie_video_fits_frames_from_both_sides(client):
    yaws = np.linspace(-27, 27, 13)
    video = encode_video(render_turn("lee-perry-smith", yaws, 350, (300, 400)))
    face = client.fit(video=video)
    fitted_yaws, expected_yaws = [view.pose.yaw for view in face.views], yaws[[view.frame for view in face.views]]
    np.testing.assert_allclose(fitted_yaws, expected_yaws, atol=6)
    assert abs(fitted_yaws[0]) < 8
    assert min(fitted_yaws) < -15 < 15 < max(fitted_yaws)
    assert "small_head_turn" not in face.warning_codes
    assert client.mesh(face, photo=2).vertices.shape == (4599, 3)


def test_selfie_video_without_a_turn_has_a_warning(client, cli, still_clip):
    with pytest.warns(FitWarning, match="Turn the head"):
        mesh = client.mesh(video=still_clip)
    write_files({"selfie.mp4": still_clip})
    report = cli("mesh", "selfie.mp4", "-o", "face.npz", "--json").json["results"][0]
    assert report["warning_codes"] == ["small_head_turn"]
    with np.load("face.npz") as arrays:
        np.testing.assert_allclose(arrays["vertices"], mesh.vertices, atol=1e-3)
    with pytest.raises(InvalidRequestError, match="exactly one of `photos` and `video`"):
        client.mesh(still_clip, video=still_clip)


@pytest.mark.parametrize("path", ["/v1/mesh", "/v1/faces"])
def test_invalid_selfie_video_returns_specific_error(api, still_clip, path):
    for files, code in [
        ([("video", b"not a video")], "unsupported_media"),
        ([("video", still_clip)] * 2, "invalid_request"),
        ([("video", still_clip), ("image", still_clip)], "invalid_request"),
    ]:
        assert api.post(path, files=files).json()["code"] == code

"""Face tracking, temporal smoothing and export of the resulting animation."""

import io

import numpy as np
import pytest
from PIL import Image

from depth_service.fitting import smoothing
from depth_service.fitting.smoothing import smooth_track
from depth_service.geometry.cameras import Pose
from depth_service.io.pyramid import ImagePyramid
from depth_service.io.video import Frame
from depth_service.pipelines import sequence_fitter
from rilievo.errors import NoFaceError
from rilievo.io.meshes.animation import Animation
from rilievo.io.meshes.readers import read_sequence
from rilievo.schemas.sequences import SequenceOptions
from testkit.clips import add_noise, compose_frame, generate_moving_frames, make_portrait
from testkit.gltf import read_document, validate_gltf
from testkit.requirements import get_shared_path

WIDE_SIZE = (800, 270)


def fit_frames(engine, frames, **options):
    fitter = sequence_fitter.SequenceFitter(engine.default, SequenceOptions(**options))
    for index, pixels in enumerate(frames):
        fitter.add_frame(Frame(index / 30, ImagePyramid.from_pixels(pixels)))
    return fitter.finish()[0]


def project_nose(animation):
    fx, _, *centre = animation.extras["camera"]
    return fx * animation.translation[:, :2] / animation.translation[:, 2:] + centre


def load_portrait(name, expression="neutral"):
    image = Image.open(get_shared_path(f"data/london/{name}/{expression}_front.jpg"))
    return make_portrait(image.crop((300, 150, 1050, 1150)))


def load_two_portraits():
    return [load_portrait(path.name) for path in sorted(get_shared_path("data/london").glob("0*"))[:2]]


def test_translation_and_roll_are_tracked_without_lag(engine):
    xs, rolls = np.r_[[180] * 10, 180 + 9 * np.arange(10), [270] * 10], np.r_[[0] * 15, 4 * np.arange(5), [20] * 10]
    face = make_portrait()
    translated = fit_frames(engine, add_noise(compose_frame((face, x, 0)) for x in xs))
    assert np.abs(project_nose(translated)[:, 0] - project_nose(translated)[0, 0] - (xs - 180)).max() < 1.2
    rotated = fit_frames(engine, add_noise(compose_frame((face, 240, float(roll))) for roll in rolls))
    fitted_rolls = np.array([pose.euler_degrees[2] for pose in map(Pose, rotated.rotation, rotated.translation)])
    assert np.abs(fitted_rolls - fitted_rolls[0] - rolls).max() < 1.5


def test_smoothing_reduces_jitter_of_static_head(engine, monkeypatch):
    frames = list(add_noise([compose_frame((make_portrait(), 240))] * 30, sigma=8))
    smoothed = fit_frames(engine, frames)
    monkeypatch.setattr(smoothing, "smooth_track", lambda times, values, max_jitter_mm: values)
    raw = fit_frames(engine, frames)
    for measure in (project_nose, lambda animation: animation.compute_vertices(slice(None))):
        assert np.abs(np.diff(measure(smoothed), axis=0)).mean() < 0.25 * np.abs(np.diff(measure(raw), axis=0)).mean()


def test_smooth_track_preserves_ramps_steps_and_blinks():
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.uniform(0.02, 0.05, 200))
    blink = 2.0 * np.isin(np.arange(200), (50, 51))
    for expected in (3 * times, 3.0 * (times > 3), blink):
        result = smooth_track(times, expected[:, None] * (1, 0, 0) + rng.normal(0, 0.03, (200, 3)), 0.5)
        assert np.abs(result[:, 0] - expected).max() < 0.1
        assert result[:, 1].std() < 0.02


def test_expression_changes_at_the_exact_frame(engine):
    name = min(get_shared_path("data/london").glob("0*")).name
    neutral, smiling = (compose_frame((load_portrait(name, expression), 240)) for expression in ("neutral", "smiling"))
    animation = fit_frames(engine, [neutral] * 5 + [smiling] * 5)
    steps = np.linalg.norm(np.diff(animation.compute_vertices(slice(None)), axis=0), axis=2).max(axis=1)
    assert steps[4] > 3
    assert np.delete(steps, 4).max() < 0.3 * steps[4]


def test_faceless_frames_are_reported_and_track_recovers(engine):
    empty, left, right = compose_frame(), compose_frame((make_portrait(), 130)), compose_frame((make_portrait(), 350))
    animation = fit_frames(engine, [empty] * 2 + [left] * 3 + [empty] * 3 + [right] * 2)
    assert animation.found.tolist() == [False] * 2 + [True] * 3 + [False] * 3 + [True] * 2
    assert np.array_equal(np.isnan(animation.compute_vertices(slice(None))).any(axis=(1, 2)), ~animation.found)
    with pytest.raises(NoFaceError, match="None of the 3 frames shows a face"):
        fit_frames(engine, [compose_frame()] * 3)


def test_track_does_not_switch_identity_at_a_cut(engine):
    target, distractor = (compose_frame((portrait, 240)) for portrait in load_two_portraits())
    animation = fit_frames(engine, [target] * 4 + [distractor] * 20 + [target] * 3)
    assert animation.found.tolist() == [True] * 4 + [False] * 20 + [True] * 3


def test_track_does_not_switch_to_an_occluding_face(engine):
    target, distractor = load_two_portraits()
    distractor = make_portrait(Image.fromarray(distractor), 220)
    frames = [compose_frame((target, 400), (distractor[:, 20:-20], x), size=WIDE_SIZE) for x in range(120, 700, 12)]
    animation = fit_frames(engine, frames)
    assert np.abs(project_nose(animation)[animation.found, 0] - 400).max() < 25
    assert animation.found[:8].all()
    assert animation.found[-8:].all()
    assert not animation.found[23]


def test_track_does_not_switch_to_an_identical_face(engine):
    large, small = make_portrait(height=270), make_portrait(height=230)
    frames = [compose_frame((large, 200), (small, 600), size=WIDE_SIZE)] * 4
    frames += [compose_frame((small, 600), size=WIDE_SIZE)] * 20
    assert fit_frames(engine, frames).found.tolist() == [True] * 4 + [False] * 20
    second = fit_frames(engine, frames, face=1)
    assert second.found.all()
    assert np.abs(project_nose(second)[:, 0] - 600).max() < 25


def test_chunked_fit_matches_single_fit(engine, monkeypatch):
    frames = generate_moving_frames(12)
    expected = fit_frames(engine, frames)
    monkeypatch.setattr(sequence_fitter, "_MAX_PENDING_FRAMES", 5)
    assert np.abs(project_nose(fit_frames(engine, frames)) - project_nose(expected)).max() < 1


def test_ipd_mm_scales_mesh_without_changing_projection(engine):
    small, large = (fit_frames(engine, generate_moving_frames(3), ipd_mm=ipd_mm) for ipd_mm in (55, 66))
    expected = 1.2 * small.compute_vertices(slice(None))
    np.testing.assert_allclose(large.compute_vertices(slice(None)), expected, atol=1e-3)
    np.testing.assert_allclose(project_nose(large), project_nose(small), atol=1e-2)


def test_npz_and_glb_contain_the_same_frames(engine):
    frames = list(add_noise(generate_moving_frames(20)))
    animation = Animation.decode(fit_frames(engine, [*frames[:9], compose_frame(), *frames[9:]], format="glb").encode())
    npz, glb = (b"".join(animation.iter_chunks(file_format)) for file_format in ("npz", "glb"))
    with np.load(io.BytesIO(npz)) as arrays:
        np.testing.assert_allclose(arrays["vertices"], animation.compute_vertices(slice(None)), atol=1e-4)
        assert (arrays["source"], arrays["found"].sum(), len(arrays["times"])) == ("video", 20, 21)
    from_npz, from_glb = (read_sequence([("", data)]).vertices for data in (npz, glb))
    np.testing.assert_allclose(1000 * from_glb, from_npz, atol=1e-3)


def test_glb_is_valid_and_animates_head_pose(engine):
    frames = [compose_frame((make_portrait(), 200 + 4 * roll, 3.0 * roll)) for roll in range(5)]
    animation = fit_frames(engine, frames, format="glb")
    glb = b"".join(animation.iter_chunks("glb"))
    assert validate_gltf(glb) == []
    document = read_document(glb)
    samplers = document["animations"][0]["samplers"]
    rotation, translation = (document["accessors"][sampler["output"]] for sampler in samplers[1:])
    assert rotation["max"][2] == pytest.approx(np.sin(np.radians(12) / 2), abs=0.02)  # anticlockwise, about +z
    expected_range_m = np.ptp(animation.translation[:, 0]) / 1000
    assert translation["max"][0] - translation["min"][0] == pytest.approx(expected_range_m, abs=1e-5)

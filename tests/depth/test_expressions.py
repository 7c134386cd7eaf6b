"""Blendshapes, gaze, pupils and the pupil distance of photos."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from depth_service.api.photo_routes import create_face_archive
from depth_service.detection.landmarks import Landmarks
from depth_service.export.face_archive import decode_face
from depth_service.fitting.expression.eyes import IRIS_DISTANCE_MM, summarize_eyes
from depth_service.fitting.expression.pupil_distance import measure_pupil_distance
from depth_service.fitting.view import ViewParameters
from depth_service.geometry.cameras import FACING_CAMERA, build_head_rotation
from depth_service.morphable_model.expression_model import LOWER_LIDS, LOWER_LIP, UPPER_LIDS, UPPER_LIP
from depth_service.morphable_model.face_pack import FacePack
from rilievo.errors import InvalidRequestError
from rilievo.io.packs import load_builtin_pack
from rilievo.schemas.blendshapes import BLENDSHAPE_INDICES, BLENDSHAPE_NAMES
from rilievo.schemas.faces import FitOptions
from testkit.fits import fit_photos, read_london_photos
from testkit.photos import encode_image, read_sample_photo
from testkit.requirements import get_shared_path
from testkit.winks import compose_wink, load_clip_frames

# Pairs of template vertices across the left eye, the right eye and the lips, with the upper one first.
LEFT_EYE, RIGHT_EYE, LIPS = (2311, 2315), (4571, 4572), (97, 75)
BLINKS = [BLENDSHAPE_INDICES["eyeBlinkLeft"], BLENDSHAPE_INDICES["eyeBlinkRight"]]
IS_GAZE_SHAPE = np.array([name.startswith("eyeLook") for name in BLENDSHAPE_NAMES])


def measure_gap_mm(vertices, pair):
    return vertices[..., pair[0], 1] - vertices[..., pair[1], 1]


def build_weights(**weights):
    return np.array([weights.get(name, 0.0) for name in BLENDSHAPE_NAMES])


def build_view(yaw=0, distance_mm=800, scale=2.0):
    rotation = FACING_CAMERA @ build_head_rotation(yaw, 0, 0)
    translation_mm, size = -(rotation @ (0, 33, -35))[:2], (640, 640)
    return ViewParameters(rotation, translation_mm, scale, 1000 / distance_mm, np.zeros(0), size, scale * distance_mm)


@pytest.fixture
def subject(engine):
    template = engine.default.pack.template
    return engine.default.expressions.solver.bind_subject(template.surface.mean)


def project_landmarks(subject, view, weights, gaze=((0, 0), (0, 0)), closed_eyes=()):
    """Return the exact landmarks of the mean face. Lips at rest coincide, as do the lids of `closed_eyes`."""
    model, points = subject.solver.model, np.zeros((468, 3))
    points[model.landmark_indices] = subject.points
    points[LOWER_LIP] = points[UPPER_LIP]
    points[model.landmark_indices] += model.anchors.interpolate(
        np.tensordot(weights, subject.solver.template.blendshapes, 1)
    )
    for eye in closed_eyes:
        points[UPPER_LIDS[eye]] = points[LOWER_LIDS[eye]]
    centres = summarize_eyes(subject.points)[:2] + model.eyeball_offset * [(1, 1, 1), (-1, 1, 1)]
    irises = centres + [IRIS_DISTANCE_MM * build_head_rotation(*angles, 0)[:, 2] for angles in gaze]
    return Landmarks(view.to_screen(points), 20, view.to_screen(irises)[::-1, None].repeat(5, axis=1))


@pytest.mark.parametrize("seed", range(5))
def test_blink_closes_the_lids_of_any_face_without_crossing(engine, seed):
    template = engine.default.pack.template
    neutral = template.compute_neutral(1.3 * np.random.default_rng(seed).standard_normal(120))
    closed = neutral + template.compute_blendshape_targets(neutral)[BLINKS[0]]
    assert -0.5 < measure_gap_mm(closed, LEFT_EYE) < 0.5
    assert measure_gap_mm(closed, RIGHT_EYE) == pytest.approx(measure_gap_mm(neutral, RIGHT_EYE), abs=0.01)
    assert neutral[LEFT_EYE[0], 0] > 0


def test_coefficients_give_the_same_mesh_as_the_morph_targets(engine):
    template, rng = engine.default.pack.template, np.random.default_rng(0)
    neutral, weights = template.compute_neutral(rng.standard_normal(120)), rng.random(52) ** 4
    coefficients = engine.default.expressions.solver.bind_subject(neutral).compute_coefficients(weights)
    expected = np.tensordot(weights, template.compute_blendshape_targets(neutral), 1)
    np.testing.assert_allclose(template.compute_expression_offsets(coefficients), expected, atol=0.01)


@pytest.mark.parametrize("yaw", [0, 25])
@pytest.mark.parametrize("name", ["jawOpen", "mouthSmileLeft", "mouthPucker", "mouthRight", "browOuterUpRight"])
def test_solver_recovers_a_single_shape(subject, name, yaw):
    view = build_view(yaw)
    weights = subject.solve(project_landmarks(subject, view, build_weights(**{name: 0.7})), view).blendshapes
    assert BLENDSHAPE_NAMES[weights.argmax()] == name
    assert 0.3 < weights.max() < 0.75


@pytest.mark.parametrize(
    ("closed_eye", "closed_pair", "open_pair"), [(0, LEFT_EYE, RIGHT_EYE), (1, RIGHT_EYE, LEFT_EYE)]
)
def test_wink_in_a_smile_closes_one_eye_and_hides_its_pupil(subject, closed_eye, closed_pair, open_pair):
    view, template = build_view(), subject.solver.template
    smile = build_weights(mouthSmileLeft=0.9, mouthSmileRight=0.9, cheekSquintLeft=0.4, cheekSquintRight=0.4)
    expression = subject.solve(project_landmarks(subject, view, smile, closed_eyes=[closed_eye]), view)
    vertices = template.compute_vertices(np.zeros(0), subject.compute_coefficients(expression.blendshapes))
    assert -0.4 < measure_gap_mm(vertices, closed_pair) < 0.6
    assert measure_gap_mm(vertices, open_pair) > 6
    assert expression.blendshapes[BLINKS[1 - closed_eye]] == 0
    assert np.isnan(expression.pupils_px[:, 0]).tolist() == [closed_eye == 0, closed_eye == 1]


@pytest.mark.parametrize(
    ("gap_ratio", "scale", "expected_blink"),
    [(0.5, 2.0, 1), (0.8, 2.0, 0), (0.5, 0.3, 0), (0.2, 0.3, 1)],  # a scale of 0.3 is a face of about 55 pixels
)
def test_wink_follows_the_ratio_of_the_lid_gaps_unless_the_face_is_small(subject, gap_ratio, scale, expected_blink):
    view = build_view(scale=scale)
    landmarks = project_landmarks(subject, view, build_weights())
    upper, lower = landmarks.points[UPPER_LIDS[0]], landmarks.points[LOWER_LIDS[0]]
    landmarks.points[UPPER_LIDS[0]] = lower + gap_ratio * (upper - lower)
    expression = subject.solve(landmarks, view)
    np.testing.assert_allclose(expression.blendshapes[BLINKS], (expected_blink, 0), atol=0.1)
    assert np.isnan(expression.pupils_px[:, 0]).tolist() == [bool(expected_blink), False]


@pytest.mark.parametrize(("side", "closed_pair", "open_pair"), [(0, LEFT_EYE, RIGHT_EYE), (1, RIGHT_EYE, LEFT_EYE)])
def test_composite_wink_closes_that_eye_of_the_mesh(side, closed_pair, open_pair):
    pixels = compose_wink(load_clip_frames("brbk7n")[40], side, "brbk7n")
    vertices = fit_photos(encode_image(Image.fromarray(pixels))).face.views[0].vertices
    assert -0.5 < measure_gap_mm(vertices, closed_pair) < 0.7
    assert measure_gap_mm(vertices, open_pair) > 6


@pytest.mark.parametrize("head_yaw", [0, -20])
def test_gaze_is_in_the_head_frame_and_sets_the_look_shapes(subject, head_yaw):
    view, gaze = build_view(head_yaw), [(14, -7)] * 2
    expression = subject.solve(project_landmarks(subject, view, build_weights(), gaze), view)
    np.testing.assert_allclose(expression.gaze, gaze, atol=1)
    expected = build_weights(eyeLookOutLeft=0.4, eyeLookInRight=0.4, eyeLookDownLeft=0.2, eyeLookDownRight=0.2)
    np.testing.assert_allclose(expression.blendshapes, expected, atol=0.04)


def test_pupil_distance_is_independent_of_gaze_and_vergence(subject):
    def measure_distance_mm(view, gaze):
        landmarks = project_landmarks(subject, view, build_weights(), gaze)
        expression = subject.solve(landmarks, view)
        return measure_pupil_distance(subject, expression.pupils_px, expression.gaze, view).value_mm

    expected = measure_distance_mm(build_view(distance_mm=8000), [(0, 0), (0, 0)])
    assert measure_distance_mm(build_view(distance_mm=270), [(-5.8, 0), (5.8, 0)]) == pytest.approx(expected, abs=0.25)
    assert measure_distance_mm(build_view(15, 400), [(25, 0), (25, 0)]) == pytest.approx(expected, abs=0.25)


@pytest.mark.parametrize(("photo_count", "detail"), [(1, True), (1, False), (2, True)])
def test_closed_eyes_close_the_mesh_but_not_the_neutral_shape(photo_count, detail):
    photo = get_shared_path("data/failing/eyes-closed.jpg").read_bytes()
    face = fit_photos(*[photo] * photo_count, detail=detail).face
    for pair in (LEFT_EYE, RIGHT_EYE):
        assert -0.5 < measure_gap_mm(face.views[0].vertices, pair) < 1
        assert measure_gap_mm(face.neutral, pair) > 4
    assert face.views[0].expression.blendshapes[BLINKS].min() > 0.8
    assert np.isnan(face.views[0].expression.pupils_px).all()


def test_real_faces_are_at_rest_until_they_smile():
    faces = [fit_photos(*read_london_photos(person, "front")).face for person in range(1, 72, 12)]
    weights = np.array([face.views[0].expression.blendshapes for face in faces])
    assert np.median(weights[:, ~IS_GAZE_SHAPE].max(axis=1)) < 0.2
    assert weights[:, BLINKS].max() < 0.1
    assert all(abs(measure_gap_mm(face.views[0].vertices - face.neutral, LIPS)) < 1 for face in faces)

    face = fit_photos(get_shared_path("data/photos/astronaut.png").read_bytes()).face
    smile = dict(zip(BLENDSHAPE_NAMES, face.views[0].expression.blendshapes, strict=True))
    assert min(smile["mouthSmileLeft"], smile["mouthSmileRight"]) > 0.5
    assert max(smile["eyeBlinkLeft"], smile["eyeBlinkRight"]) < 0.1
    assert measure_gap_mm(face.views[0].vertices - face.neutral, LIPS) > 4


def test_ipd_mm_sets_the_distance_between_annotated_pupils():
    with np.load(get_shared_path("data/london/landmarks189.npz")) as annotations:
        all_pupils_px = annotations["points"][:, :2]
    errors_mm = []
    for person in range(1, 72, 12):
        (view,) = fit_photos(*read_london_photos(person, "front"), ipd_mm=63).face.views
        depth_mm = view.pose.to_camera(view.vertices[[LEFT_EYE[0], RIGHT_EYE[0]]])[:, 2].mean()
        errors_mm.append(np.linalg.norm(np.diff(all_pupils_px[person], axis=0)) * depth_mm / view.camera.focal_px - 63)
    assert np.sqrt(np.mean(np.square(errors_mm))) < 0.9


def test_record_has_the_expression_with_the_subjects_left_and_right(api):
    (view,) = api.post("/v1/faces", content=read_sample_photo()).json()["views"]
    assert tuple(view["blendshapes"]) == BLENDSHAPE_NAMES
    assert all(0 <= weight <= 1 for weight in view["blendshapes"].values())
    assert view["blendshapes"]["tongueOut"] == 0
    for side, corners in (("left", (362, 263)), ("right", (33, 133))):
        first, last = (view["landmarks"][index][0] for index in corners)
        assert first < view["pupils"][side][0] < last
        assert view["gaze"][side].keys() == {"yaw", "pitch"}
    assert view["pupils"]["left"][0] > view["pupils"]["right"][0]


def test_pack_without_blendshapes_reports_null(api):
    (view,) = api.post("/v1/faces?model=face-1", content=read_sample_photo()).json()["views"]
    assert (view["blendshapes"], view["pupils"], view["gaze"]) == (None, None, None)


def test_cached_face_keeps_the_expression(engine):
    expected = fit_photos(read_sample_photo()).face.views[0].expression
    actual = decode_face(create_face_archive(engine, [read_sample_photo()], FitOptions(), None)).views[0].expression
    for name in ("blendshapes", "gaze", "pupils_px"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=0.01)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("blendshape_covariance", np.ones((52, 52)), "positive definite"),
        ("blendshape_covariance", np.zeros((52, 52)), "positive definite"),
        ("left_eye_opening", np.arange(501), "500 entries, not 501"),
        ("landmark_network", np.zeros(1, int), "attention landmark network"),
    ],
)
def test_invalid_expression_model_is_rejected(name, values, message):
    pack = load_builtin_pack("face-2")
    with pytest.raises(InvalidRequestError, match=message):
        FacePack.from_pack(replace(pack, arrays={**pack.arrays, name: values}))

"""Property tests of the projection, landmark fit, rasteriser and PNG writer."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial import Delaunay

from depth_service.export.png import CanvasRegion, write_png
from depth_service.fitting.landmark_fit import LandmarkObservation, compute_reprojection_error_mm, fit_landmarks
from depth_service.fitting.view import ViewParameters
from depth_service.fitting.view_vectors import POSE_PARAMETER_COUNT, apply_step
from depth_service.geometry.cameras import (
    FACING_CAMERA,
    Camera,
    Pose,
    build_head_rotation,
    estimate_similarity,
    rotation_vector_to_matrix,
)
from depth_service.geometry.linear_algebra import compute_gram_matrix, find_nearest_rotation, solve_positive_definite
from depth_service.geometry.rasterizer import rasterize_triangles
from rilievo.errors import BadFitError

SEEDS = range(8)


def sample_view(rng, expression_count, focal_px=None):
    rotation = FACING_CAMERA @ build_head_rotation(*rng.uniform(-35, 35, 3))
    translation_mm, expression = rng.normal(0, 30, 2), rng.normal(0, 0.3, expression_count)
    return ViewParameters(rotation, translation_mm, 3.0, 1.5, expression, (900, 700), focal_px).clamp()


@pytest.mark.parametrize("seed", SEEDS)
def test_euler_degrees_inverts_build_head_rotation(seed):
    angles = np.random.default_rng(seed).uniform(-85, 85, 3)
    pose = Pose(FACING_CAMERA @ build_head_rotation(*angles), np.zeros(3))
    np.testing.assert_allclose(pose.euler_degrees, angles, atol=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_estimate_similarity_recovers_known_transform(seed):
    rng = np.random.default_rng(seed)
    points, rotation = rng.normal(size=(9, 3)), build_head_rotation(*rng.uniform(-180, 180, 3))
    translation = rng.normal(size=3)
    estimate = estimate_similarity(points, 2.5 * points @ rotation.T + translation)
    for value, expected in zip(estimate, (2.5, rotation, translation), strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-9)


@pytest.mark.parametrize("points", [np.eye(3)[:2], np.ones((5, 3)), np.outer(range(5), (1, 0, 0))])
def test_similarity_of_degenerate_points_raises_bad_fit(points):
    with pytest.raises(BadFitError, match="non-collinear"):
        estimate_similarity(points, points)


@pytest.mark.parametrize("focal_px", [None, 1500])
@pytest.mark.parametrize("seed", range(3))
def test_jacobian_matches_finite_differences(engine, seed, focal_px):
    rng, points = np.random.default_rng(seed), engine.default.pack.landmark_model.points
    view, identity = sample_view(rng, points.expression_count, focal_px), rng.normal(size=points.identity_count)
    pixels, jacobian = view.linearize(points, identity)
    step = rng.normal(size=jacobian.shape[2]) * np.r_[[1e-3] * 3, 0.1, 0.1, 1e-3, 0.03, [0.02] * points.basis.shape[2]]
    pose_step, identity_step, expression_step = np.split(step, np.cumsum([POSE_PARAMETER_COUNT, len(identity)]))
    apply_step(vector := view.vector.copy(), np.r_[pose_step, expression_step])
    updated = ViewParameters.from_vector(vector)
    change = updated.to_screen(points.evaluate(identity + identity_step, updated.expression))[:, :2] - pixels
    np.testing.assert_allclose(jacobian @ step, change, atol=0.02 * np.abs(change).max())


@pytest.mark.parametrize("seed", range(4))
def test_exact_landmarks_recover_their_pose(engine, seed):
    model = engine.default.pack.landmark_model
    view = sample_view(np.random.default_rng(seed), model.points.expression_count, 1500)
    view = replace(view, expression=0 * view.expression)
    landmarks = np.zeros((468, 3))
    landmarks[model.indices] = view.to_screen(model.points.mean)
    landmarks[model.indices, 2] = view.scale * model.points.mean @ view.rotation[2]
    (fitted,) = fit_landmarks(model, [LandmarkObservation(landmarks, view.size, 1500)], iterations=5).views
    np.testing.assert_allclose(fitted.pose.euler_degrees, view.pose.euler_degrees, atol=0.05)
    np.testing.assert_allclose(fitted.pose.translation, view.pose.translation, atol=0.5)


def test_fit_converges_for_any_face_position_and_unknown_focal_length(engine):
    rng, model = np.random.default_rng(0), engine.default.pack.landmark_model
    points, landmarks = model.points.mean, np.zeros((468, 3))
    for _ in range(150):
        side, scale = int(np.exp(rng.uniform(6.5, 9.7))), np.exp(rng.uniform(-1.3, 1.1))
        translation_mm = rng.uniform(-0.5, 0.5, 2) * (side / scale - 200)
        rotation = FACING_CAMERA @ build_head_rotation(*rng.uniform(-25, 25, 3))
        orthographic = ViewParameters(rotation, translation_mm, scale, 0, np.zeros(0), (side, side))
        view = orthographic.with_inverse_depth(1000 * scale / (side * np.exp(rng.uniform(-0.4, 1.7))))
        landmarks[model.indices] = view.to_screen(points) + rng.normal(0, 0.3 * scale, points.shape)
        landmarks[model.indices, 2] = scale * points @ orthographic.rotation[2]
        fit = fit_landmarks(model, [LandmarkObservation(landmarks, view.size)], iterations=2)
        assert compute_reprojection_error_mm(model, fit.identity, fit.views[0], landmarks) < 0.7


@pytest.mark.parametrize("seed", SEEDS)
def test_tilted_plane_is_rasterized_without_holes_at_exact_depth(seed):
    rng, camera = np.random.default_rng(seed), Camera(100, 40, 30)
    xy = np.r_[rng.uniform(-150, 150, (60, 2)), [(-150, -150), (150, -150), (-150, 150), (150, 150)]]
    slope = rng.uniform(-0.5, 0.5, 2)
    points = np.c_[xy, 300 + xy @ slope]
    raster = rasterize_triangles(camera.to_screen(points), Delaunay(xy).simplices, 40, 30, perspective=True)
    rays = (np.dstack(np.mgrid[:30, :40][::-1]) - camera.centre) / 100
    depth = 300 / (1 - rays @ slope)
    np.testing.assert_allclose(1 / raster.inverse_depth, depth, rtol=1e-5)
    np.testing.assert_allclose(raster.interpolate(xy), rays * depth[..., None], atol=1e-3)


@pytest.mark.parametrize("spacing_px", [1, 7, 150])
def test_edges_through_pixel_centres_leave_no_holes_and_nothing_wraps_to_the_next_row(spacing_px):
    rng, size = np.random.default_rng(0), 12 * spacing_px
    corners = [(0, 0), (12, 0), (0, 12), (12, 12)]
    xy = np.unique(np.r_[rng.integers(0, 13, (40, 2)), corners], axis=0) * spacing_px + (2, 0)
    raster = rasterize_triangles(np.c_[xy, np.ones(len(xy))], Delaunay(xy).simplices, size, size, perspective=False)
    assert raster.covered[:, 2:].all()
    assert not raster.covered[:, :2].any()


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_nearer_triangle_is_visible_in_either_draw_order(order):
    screen = np.array([(x, y, z) for z in (1, 2) for x, y in ((-1, -1), (20, -1), (-1, 20))], float)
    raster = rasterize_triangles(screen, np.arange(6).reshape(2, 3)[order], 4, 4, perspective=False)
    assert (raster.inverse_depth == 2).all()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("dtype", "channels"), [(np.uint16, ()), (np.uint8, (3,)), (np.uint8, (4,))])
def test_png_of_canvas_region_round_trips_through_pillow(seed, dtype, channels):
    rng = np.random.default_rng(seed)
    (height, width), (left, top, right, bottom) = rng.integers(1, 40, 2), rng.choice([0, 3, 400], 4).tolist()
    pixels = rng.integers(np.iinfo(dtype).max, size=(height, width, *channels), dtype=dtype)
    region = CanvasRegion(pixels, left, top, int(left + width + right), int(top + height + bottom))
    np.testing.assert_array_equal(Image.open(io.BytesIO(write_png(region))), region.to_canvas(0))


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (33, 17), (442, 160)])
def test_gram_matrix_and_its_solution_match_numpy(shape):
    rng = np.random.default_rng(shape)
    rows, expected = rng.standard_normal(shape, np.float32), rng.standard_normal(shape[1])
    matrix = rows.T.astype(float) @ rows
    np.testing.assert_allclose(np.triu(compute_gram_matrix(rows)), np.triu(matrix), atol=1e-3)
    vector = matrix @ expected
    assert solve_positive_definite(np.triu(matrix), vector)
    np.testing.assert_allclose(vector, expected, atol=1e-9)


@pytest.mark.parametrize("matrix", [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[np.nan, 0], [0, 1]]])
def test_matrix_that_is_not_positive_definite_has_no_solution(matrix):
    assert not solve_positive_definite(np.array(matrix, float), np.array([1.0, 2.0]))


@pytest.mark.parametrize("singular_values", [(3, 2, 1), (1, 1, 1), (5, 1e-4, 0), (3, 2, -1)])
def test_nearest_rotation_is_that_of_the_singular_vectors(singular_values):
    for seed in range(20):
        left, right = map(rotation_vector_to_matrix, 2 * np.random.default_rng(seed).standard_normal((2, 3)))
        rotation, *values = find_nearest_rotation(left * singular_values @ right)
        np.testing.assert_allclose(rotation, left @ right, atol=1e-9)
        np.testing.assert_allclose(values, singular_values[:2], atol=1e-9)

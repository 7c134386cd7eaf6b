"""Refines the inferred skull and neck by the person's outline in side photos."""

from collections.abc import Sequence

import cv2
import numpy as np
import scipy

from depth_service.geometry.rasterizer import rasterize_triangles
from depth_service.head.crops import SegmentedView, sample_pixels
from depth_service.head.model import HeadModel
from depth_service.head.scalp import compute_skin_difference, get_hair_fractions, list_scalp_points
from depth_service.morphable_model.fitted_face import FaceView
from rilievo.arrays import Floats
from rilievo.io.meshes.mesh import compute_vertex_normals

_MIN_YAW_SINE = 0.7  # 45 degrees
_SEARCH_MM, _SKIN_DEPTHS_MM = 22, np.array([4.0, 7.0, 10.0, 13.0])
_MAX_SKIN_DIFFERENCE, _MAX_SKIN_ROUGHNESS, _MAX_SKIN_YELLOWNESS = 0.3, 0.03, 0.05
# The errors of neighbouring points are correlated, so the noise of each is well above the segmenter's error.
_NOISE_MM, _OUTLIER_MM = 5.0, 7.0
_MIN_HAIR_MM = 1.0
_PITCH_STD_RADIANS = 0.025  # the face alone sets a view's pose, and its error grows toward the back of the head
_ITERATIONS = 4
_MAX_MISSING_SCALP_FRACTION = 0.05


def is_side_view(view: FaceView) -> bool:
    """Return whether `view` has a crop that shows the back of the head in outline."""
    direction = view.pose.camera_in_head
    return view.crop is not None and bool(abs(direction[0]) > _MIN_YAW_SINE * np.linalg.norm(direction))


def fit_outlines(model: HeadModel, points: Floats, views: Sequence[SegmentedView]) -> Floats:
    """Return (P, 3) offsets in mm for the neutral `points`, from one or more side views. They are 0 on the face.

    Where the outline is bare skin, the head moves to it. Where it is hair or clothing, the head only stays inside it.
    """
    normals = compute_vertex_normals(points, model.skin_triangles)
    tables = [_measure_outline(model, points, normals, view) for view in views]
    rows = np.concatenate(tables)
    jacobian = np.c_[rows[:, 3:], scipy.linalg.block_diag(*(table[:, 2:3] for table in tables))]
    is_skin, coefficients = rows[:, 1] > 0, np.zeros(jacobian.shape[1])
    distances_mm = rows[:, 0] - _MIN_HAIR_MM * ~is_skin
    for outlier_mm in np.geomspace(2 * _OUTLIER_MM, _OUTLIER_MM / 2, _ITERATIONS):
        residuals_mm = distances_mm - jacobian @ coefficients
        weights = (is_skin | (residuals_mm < 1)) / (1 + (residuals_mm / outlier_mm) ** 2) / _NOISE_MM**2
        weighted = jacobian.T * weights
        coefficients = np.linalg.solve(weighted @ jacobian + np.eye(len(coefficients)), weighted @ distances_mm)
    return np.tensordot(coefficients[: len(model.outline_modes)].astype(np.float32), model.outline_modes, 1)


def _measure_outline(model: HeadModel, points: Floats, normals: Floats, view: SegmentedView) -> Floats:
    """Return a row for each point on the head's silhouette whose normal meets the person's outline.

    It has the outline's distance in mm, 1 if that is skin, and the point's outward motion in mm for one standard
    deviation of the view's pitch and of each of `outline_modes`.
    """
    cosines, screen = view.compute_view_cosines(points, normals), view.to_screen(points)
    indices = model.inferred_indices[~model.is_ear[model.inferred_indices]]
    indices = indices[np.abs(cosines[indices]) < 0.15]
    steps = (view.to_screen(points[indices] + normals[indices]) - screen[indices])[:, None, :2]  # pixels per mm

    def sample_along_normals(image: Floats, offsets_mm: Floats) -> Floats:
        return sample_pixels(image, screen[indices, None, :2] + steps * offsets_mm[..., None])

    if not len(indices) or _is_skull_incomplete(view, points, normals):
        return np.zeros((0, len(model.outline_modes) + 3))
    head = rasterize_triangles(screen, model.skin_triangles, *view.person.shape, perspective=True).covered
    offsets_mm = np.arange(-_SEARCH_MM, _SEARCH_MM + 1.0)
    person = sample_along_normals(view.person, offsets_mm)
    distances_mm = ((person - 0.5) * 4 + 0.5).clip(0, 1).sum(axis=1) - _SEARCH_MM - 0.5
    is_valid = (person[:, 0] > 0.8) & (person[:, -1] < 0.2)
    is_valid &= sample_along_normals(head.astype(np.float32), np.array([3.0]))[:, 0] < 0.5
    is_valid &= sample_along_normals(view.is_in_photo.astype(np.float32), distances_mm[:, None] + 4)[:, 0] > 0.99

    # Skin has the colour of the cheek that faces the camera.
    x, y, _ = model.face_mean.T
    cheek = np.flatnonzero((np.abs(x) > 35) & (np.abs(y) < 15) & (cosines[: len(x)] > 0))
    skin = np.median(sample_pixels(view.pixels, screen[None, cheek])[0], axis=0)
    colours = sample_along_normals(view.pixels.astype(np.float32), distances_mm[:, None] - _SKIN_DEPTHS_MM)
    is_skin = compute_skin_difference(colours.mean(axis=1), skin) < _MAX_SKIN_DIFFERENCE
    scalp = list_scalp_points()
    if not _is_bare(view, screen[scalp[cosines[scalp] > 0.3]], skin):
        is_skin &= get_hair_fractions()[indices] < 0.1
    pitch_mm = _PITCH_STD_RADIANS * np.cross(points[indices], normals[indices])[:, 0]
    jacobian = np.einsum("jnc,nc->nj", model.outline_modes[:, indices], normals[indices])
    return np.asarray(np.c_[distances_mm, is_skin, pitch_mm, jacobian][is_valid])


def _is_skull_incomplete(view: SegmentedView, points: Floats, normals: Floats) -> bool:
    """Return whether the mask lacks a part that every skull has, as for dark hair against a dark backdrop.

    The edge of such a mask is not the person's outline, and would shrink the head.
    """
    scalp = list_scalp_points()
    screen = view.to_screen(points[scalp] - _SEARCH_MM * normals[scalp])[None]
    is_missing = (sample_pixels(view.person, screen) < 0.5) & (sample_pixels(view.is_in_photo, screen) > 0)
    return bool(is_missing.mean() > _MAX_MISSING_SCALP_FRACTION)


def _is_bare(view: SegmentedView, scalp: Floats, skin: Floats) -> bool:
    """Return whether the (N, 2 or more) pixels `scalp` are skin. Fair hair is as bright, but rougher and yellower."""
    brightness = np.log(cv2.cvtColor(view.pixels, cv2.COLOR_RGB2GRAY) + np.float32(12))
    roughness = sample_pixels(np.abs(brightness - cv2.GaussianBlur(brightness, (5, 5), 0)), scalp[None]).mean()
    colour = np.median(sample_pixels(view.pixels, scalp[None])[0], axis=0)
    ratios = np.log((colour + 12) / (skin + 12))
    is_similar = compute_skin_difference(colour, skin) < _MAX_SKIN_DIFFERENCE
    return bool(is_similar and roughness < _MAX_SKIN_ROUGHNESS and ratios[1] - ratios[2] < _MAX_SKIN_YELLOWNESS)

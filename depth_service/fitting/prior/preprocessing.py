"""Builds the input of the prior's networks from one photo and its landmark fit."""

import math
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numba import njit

from depth_service.fitting.landmark_fit import compare_landmarks
from depth_service.fitting.view import ViewParameters
from depth_service.fitting.view_vectors import EXPRESSION, FOCAL_PX, INVERSE_DEPTH, SCALE, X_MM, Y_MM, project_points
from depth_service.geometry.rasterizer import Raster
from depth_service.io.pyramid import ImagePyramid
from depth_service.morphable_model.face_pack import LandmarkArrays, LandmarkModel
from depth_service.morphable_model.model import MorphableModel
from depth_service.morphable_model.regions import PRIOR_GRID
from rilievo.arrays import Floats, Ints, Pixels

CAMERA_FEATURE_COUNT = 5  # part of the pack format
MIN_INVERSE_DEPTH = 0.3  # in 1/m, of the networks' training examples
_MAX_DISPLACEMENT_MM = 3.0


@dataclass(frozen=True)
class PriorInput:
    """The input of the prior's networks for one photo."""

    image: Pixels  # (H, W, 3) on `PRIOR_GRID`, warped to the mean face
    features: Floats  # float32: camera features, identity, expression, and each fitted landmark's (3,) residual

    @cached_property
    def tensors(self) -> dict[str, Floats]:
        """The float32 batches of size 1, by the input names that the pack format fixes."""
        return {"picture": self.image[None].astype(np.float32), "facts": self.features[None]}


class PriorPreprocessor:
    """Converts between a photo's landmark fit and the grid on which the prior's networks work."""

    def __init__(self, template: MorphableModel, model: LandmarkModel) -> None:
        self._template, self._model = template, model
        self.chart = PRIOR_GRID.rasterize(template.surface.mean, template.triangles)
        self._barycentrics = _compute_barycentrics(self.chart)
        self.vertex_coordinates = PRIOR_GRID.to_screen(template.surface.mean)[None, :, :2].astype(np.float32)
        # The normals fall off to zero where the surface is not visible from the front.
        normals = template.normals
        self.displacement_normals = (np.interp(normals[:, 2:], (0.15, 0.5), (0, 1)) * normals).astype(np.float32)

    def __call__(self, image: ImagePyramid, landmarks: Floats, identity: Floats, view: ViewParameters) -> PriorInput:
        """Build the input from the (468, 3) `landmarks` in pixels and the `identity` and `view` fitted to them."""
        vertices = self._template.compute_vertices(identity, view.expression)
        pixels, to_level = image.get_level(PRIOR_GRID.mm_per_px * view.scale)
        coordinates = _interpolate_pixels(view.vector, vertices, to_level, *self._barycentrics)
        warped = np.asarray(cv2.remap(pixels, coordinates, None, cv2.INTER_LINEAR), np.uint8)
        arrays = np.ascontiguousarray(identity, float), view.vector, np.ascontiguousarray(landmarks, float)
        return PriorInput(warped, _compute_features(self._model.arrays, *arrays))

    def compute_vertex_offsets(self, displacement_mm: Floats) -> Floats:
        """Convert an (H, W) displacement map on `PRIOR_GRID` to (V, 3) vertex offsets in mm."""
        clipped_mm = displacement_mm.clip(-_MAX_DISPLACEMENT_MM, _MAX_DISPLACEMENT_MM)
        heights_mm = cv2.remap(clipped_mm, self.vertex_coordinates, None, cv2.INTER_LINEAR)
        return np.asarray(heights_mm, np.float32).T * self.displacement_normals


@njit(cache=True, error_model="numpy")
def _compute_features(model: LandmarkArrays, identity: Floats, view: Floats, landmarks: Floats) -> Floats:
    """Return `PriorInput.features`, which start with x and y of the head-frame direction to the camera."""
    x, y, z = view[X_MM], view[Y_MM], 1000 / view[INVERSE_DEPTH]
    distance_mm, camera = math.sqrt(x * x + y * y + z * z), np.empty(CAMERA_FEATURE_COUNT)
    for axis in range(2):
        camera[axis] = -(x * view[axis] + y * view[3 + axis] + z * view[6 + axis]) / distance_mm
    camera[2], camera[3] = math.log(max(view[INVERSE_DEPTH], MIN_INVERSE_DEPTH)), view[FOCAL_PX] != 0
    camera[4] = min(view[SCALE], 1.0)
    residuals = compare_landmarks(model, identity, view, landmarks)[0]
    return np.concatenate((camera, identity, view[EXPRESSION:], residuals.ravel())).astype(np.float32)


def _compute_barycentrics(chart: Raster) -> tuple[Ints, Floats]:
    """Return each pixel's (H, W, 3) vertex indices and weights, which are 0 for an uncovered pixel.

    A triangle covers about one pixel of this chart, so `Raster.interpolate` would spend its time on finding them.
    """
    indices = chart.triangles[chart.triangle_index]
    corners = chart.screen[indices, :2] - np.indices(indices.shape[:2])[::-1].transpose(1, 2, 0)[:, :, None]
    following, previous = np.roll(corners, -1, axis=2), np.roll(corners, -2, axis=2)
    areas = following[..., 0] * previous[..., 1] - following[..., 1] * previous[..., 0]
    weights = np.divide(areas, areas.sum(axis=2, keepdims=True), np.zeros_like(areas), where=chart.covered[..., None])
    return indices.astype(np.uint32), weights.astype(np.float32)


@njit(cache=True, nogil=True, fastmath=True)
def _interpolate_pixels(view: Floats, vertices: Floats, transform: Floats, indices: Ints, weights: Floats) -> Floats:
    """Return the (H, W, 2) float32 interpolation of the projected `vertices`, after the affine (3, 3) `transform`."""
    screen = project_points(view, vertices)
    points, coordinates = np.empty((len(screen), 2), np.float32), np.empty((*indices.shape[:2], 2), np.float32)
    for vertex in range(len(screen)):
        x, y = screen[vertex, 0], screen[vertex, 1]
        for axis in range(2):
            points[vertex, axis] = transform[axis, 0] * x + transform[axis, 1] * y + transform[axis, 2]
    for row in range(indices.shape[0]):
        for column in range(indices.shape[1]):
            x = y = np.float32(0)
            for corner in range(3):
                vertex, weight = indices[row, column, corner], weights[row, column, corner]
                x, y = x + weight * points[vertex, 0], y + weight * points[vertex, 1]
            coordinates[row, column, 0], coordinates[row, column, 1] = x, y
    return coordinates

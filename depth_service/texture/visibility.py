"""Measures how well one photo shows each vertex of its fitted mesh."""

from typing import NamedTuple

import numpy as np
from numba import njit

from depth_service.fitting.unwrapping import FittedImage
from depth_service.geometry.rasterizer import rasterize_triangles
from rilievo.arrays import Floats, Ints

_DEPTH_BUFFER_PX, _PADDING_PX = 160, 2
# A vertex this far behind the depth buffer is occluded, and a larger step between its pixels is an occluding contour.
_DEPTH_TOLERANCE_MM, _DEPTH_STEP_MM = 3.0, 7.0
# The cost of a straight and of a diagonal step, whose sums approximate the Euclidean distance (Borgefors, 1986).
_STRAIGHT_STEP_PX, _DIAGONAL_STEP_PX = 0.955, 1.3693


class ContourDistances(NamedTuple):
    """The distances of V vertices from the contours in one photo. They are measured in the image, in mm on the face."""

    silhouette_mm: Floats  # (V,) from the outline of the mesh
    occluder_mm: Floats  # (V,) from an inner contour, such as the nose's; 0 if hidden or cropped


def measure_contour_distances(fitted_image: FittedImage, triangles: Ints) -> ContourDistances:
    """Return the contour distances of the vertices of `fitted_image`."""
    image, view, vertices = fitted_image
    screen, size = view.to_screen(vertices), _DEPTH_BUFFER_PX
    is_visible, xy = image.contains_points(screen), np.ascontiguousarray(screen[:, :2].T)
    scale = (size - 1 - 2 * _PADDING_PX) / np.ptp(xy, axis=1).max()
    screen[:, 0], screen[:, 1] = (xy - xy.min(axis=1, keepdims=True)) * scale + _PADDING_PX
    raster = rasterize_triangles(screen, triangles, size, size, perspective=True)
    silhouette_mm, occluder_mm = _measure_distances_px(raster.screen, 1 / raster.inverse_depth) / (scale * view.scale)
    return ContourDistances(silhouette_mm, occluder_mm * is_visible)


@njit(cache=True, nogil=True, error_model="numpy")
def _measure_distances_px(screen: Floats, depths_mm: Floats) -> Floats:
    """Return the (2, V) `ContourDistances` in pixels of the depth buffer, which is NaN outside the mesh."""
    size = len(depths_mm)
    maps = np.zeros((2, size, size), np.float32)
    maps[1] = size
    for row in range(1, size):
        depths, depths_above, silhouette, occluder = depths_mm[row], depths_mm[row - 1], maps[0, row], maps[1, row]
        for column in range(1, size):
            depth_mm = depths[column]
            # A comparison with NaN is false, so the outline is not a step.
            is_step = abs(depth_mm - depths[column - 1]) > _DEPTH_STEP_MM
            is_step |= abs(depth_mm - depths_above[column]) > _DEPTH_STEP_MM
            silhouette[column], occluder[column] = size * (depth_mm > 0), size * (not is_step)
    _propagate_distances(maps[0])
    _propagate_distances(maps[1])
    distances_px = np.empty((2, len(screen)))
    for vertex in range(len(screen)):
        column, row = int(screen[vertex, 0] + 0.5), int(screen[vertex, 1] + 0.5)
        is_occluded = 1 / screen[vertex, 2] - depths_mm[row, column] > _DEPTH_TOLERANCE_MM
        distances_px[0, vertex] = maps[0, row, column]
        distances_px[1, vertex] = 0 if is_occluded else maps[1, row, column]
    return distances_px


@njit(cache=True, nogil=True, fastmath=True)
def _propagate_distances(distances_px: Floats) -> None:
    """Replace each inner value of a square map with its distance from a 0, in a fraction of the time of OpenCV."""
    size, straight, diagonal = len(distances_px), np.float32(_STRAIGHT_STEP_PX), np.float32(_DIAGONAL_STEP_PX)
    for direction in (1, -1):
        indices = range(1, size - 1) if direction > 0 else range(size - 2, 0, -1)
        for row in indices:
            current, previous = distances_px[row], distances_px[row - direction]
            for column in range(1, size - 1):
                nearest = min(previous[column] + straight, min(previous[column - 1], previous[column + 1]) + diagonal)
                current[column] = min(current[column], nearest)
            distance_px = np.float32(size)
            for column in indices:
                current[column] = distance_px = min(current[column], distance_px + straight)

"""Interpolates vertex values over the template's UV layout."""

import cv2
import numpy as np
from numba import njit

from depth_service.fitting.unwrapping import rasterize_uv_chart
from rilievo.arrays import Floats, Ints


class UvChart:
    """A square of `size_px` pixels. One outside the layout repeats the nearest one inside, so that no filter bleeds.

    Attributes:
        is_inside: The (size_px, size_px) mask of the layout.
        corners, weights: The (size_px, size_px, 3) vertex indices and barycentric weights of each pixel.
        vertex_coordinates: The (V, 2) column and row of each vertex.
    """

    def __init__(self, uv: Floats, triangles: Ints, size_px: int) -> None:
        raster = rasterize_uv_chart(uv, triangles, size_px)
        self.size_px, self.is_inside, self.vertex_coordinates = size_px, raster.covered, raster.screen[:, :2]
        is_outside = (~self.is_inside).view(np.uint8)
        # The labels number the pixels inside from 1, in row-major order.
        labels = cv2.distanceTransformWithLabels(is_outside, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)[1]
        nearest = np.flatnonzero(self.is_inside).take(np.asarray(labels, np.int32) - 1)
        self.corners = triangles.astype(np.uint32).take(raster.triangle_index.take(nearest), axis=0)
        corners = self.corners.transpose(2, 0, 1)
        row, column = np.divmod(nearest, size_px)
        x, y = raster.screen[:, 0].take(corners) - column, raster.screen[:, 1].take(corners) - row
        areas = np.abs([x[index - 2] * y[index - 1] - x[index - 1] * y[index - 2] for index in range(3)]) + 1e-12
        self.weights = np.ascontiguousarray(np.moveaxis(areas / areas.sum(axis=0), 0, 2), np.float32)

    def interpolate(self, values: Floats) -> Floats:
        """Interpolate (..., V) values to (..., size_px, size_px) float32 images."""
        rows = np.array(values, np.float32, order="C", ndmin=2)
        images = _interpolate_rows(rows, self.corners.reshape(-1), self.weights.reshape(-1))
        return images.reshape(*values.shape[:-1], self.size_px, self.size_px)


@njit(cache=True, nogil=True, fastmath=True)
def _interpolate_rows(rows: Floats, corners: Ints, weights: Floats) -> Floats:
    images = np.empty((len(rows), len(corners) // 3), np.float32)
    for index in range(len(rows)):
        values, image = rows[index], images[index]
        for pixel in range(len(image)):
            a, b, c = np.uint64(3 * pixel), np.uint64(3 * pixel + 1), np.uint64(3 * pixel + 2)  # skips wraparound
            partial_sum = weights[a] * values[corners[a]] + weights[b] * values[corners[b]]
            image[pixel] = partial_sum + weights[c] * values[corners[c]]
    return images

"""A compiled z-buffer rasteriser.

A screen point is (column, row, inverse depth), with the centre of the top left pixel at (0, 0). The third coordinate is
linear in screen space and larger for nearer points: 1 / z for a perspective camera, and the height toward the viewer
for an orthographic camera.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit

from depth_service.geometry import simd
from rilievo.arrays import Floats, Ints, Mask

# A bound on the relative rounding error of a plane in float32. Triangles grow by it, so that a shared edge has no gaps.
_EDGE_TOLERANCE = 2.5e-7
_MAX_WEIGHT_ERROR = 0.25  # a triangle with a larger error is so thin that its neighbours cover it
_LANE_OFFSETS = np.arange(simd.LANE_COUNT, dtype=np.float32)


@dataclass(frozen=True)
class Raster:
    """The visible triangle and its inverse depth at each pixel."""

    screen: Floats  # (V, 3)
    triangles: Ints  # (F, 3)
    triangle_index: Ints  # (H, W); -1 where nothing is drawn
    inverse_depth: Floats  # (H, W); NaN where nothing is drawn
    perspective: bool

    @property
    def covered(self) -> Mask:
        """The (H, W) mask of the pixels that a triangle covers."""
        return self.triangle_index >= 0

    def interpolate(self, values: Floats) -> Floats:
        """Interpolate (V, C) vertex values to an (H, W, C) float32 image, which is 0 at uncovered pixels."""
        values = np.array(values, np.float32, order="C")
        return _interpolate_values(self.screen, self.triangles, self.triangle_index, values, self.perspective)


def rasterize_triangles(screen: Floats, triangles: Ints, width: int, height: int, *, perspective: bool) -> Raster:
    """Rasterise the (F, 3) `triangles` over the (V, 3) `screen` points, without back-face culling."""
    screen, triangles = np.array(screen, np.float64, order="C"), np.array(triangles, np.int32, order="C")
    size = height * width
    # The last vector of a row extends beyond it.
    indices, depths = np.full(size + simd.LANE_COUNT, -1, np.int32), np.full(size + simd.LANE_COUNT, np.nan, np.float32)
    _draw_triangles(screen, triangles, indices, depths, int(width), int(height), perspective)
    index_buffer, z_buffer = indices[:size].reshape(height, width), depths[:size].reshape(height, width)
    return Raster(screen, triangles, index_buffer, z_buffer, perspective)


@njit(cache=True, nogil=True, error_model="numpy")
def _draw_triangles(
    screen: Floats, triangles: Ints, index_buffer: Ints, z_buffer: Floats, width: int, height: int, perspective: bool
) -> None:
    """Test all pixels of each bounding box with vectors. For small triangles, that is faster than finding spans."""
    for index in range(len(triangles)):
        a, b, c = triangles[index, 0], triangles[index, 1], triangles[index, 2]
        ax, ay, az = screen[a, 0], screen[a, 1], screen[a, 2]
        bx, by, bz = screen[b, 0] - ax, screen[b, 1] - ay, screen[b, 2]
        cx, cy, cz = screen[c, 0] - ax, screen[c, 1] - ay, screen[c, 2]
        area = bx * cy - cx * by
        if not abs(area) > 1e-12 or (perspective and min(az, bz, cz) <= 0):
            continue
        left, right = max(np.ceil(ax + min(0.0, bx, cx)), 0.0), min(np.floor(ax + max(0.0, bx, cx)), width - 1.0)
        top, bottom = max(np.ceil(ay + min(0.0, by, cy)), 0.0), min(np.floor(ay + max(0.0, by, cy)), height - 1.0)
        scale = 1 / area
        bx, by, cx, cy = bx * scale, by * scale, cx * scale, cy * scale
        error = _EDGE_TOLERANCE * (1 + (abs(by) + abs(cy)) * (right - left) + (abs(bx) + abs(cx)) * (bottom - top))
        if not (left <= right and top <= bottom and error < _MAX_WEIGHT_ERROR):
            continue
        # The barycentric weights and the depth: each at the top left pixel, and its derivatives by column and row.
        weight_b, weight_c = (left - ax) * cy - (top - ay) * cx, (top - ay) * bx - (left - ax) * by
        plane_a = 1 - weight_b - weight_c + error, by - cy, cx - bx
        plane_b, plane_c, bz, cz = (weight_b + error, cy, -cx), (weight_c + error, -by, bx), bz - az, cz - az
        plane_z = az + weight_b * bz + weight_c * cz, cy * bz - by * cz, bx * cz - cx * bz
        zeros, indices = simd.get_zeros(), simd.fill(index)
        for column in range(0, int(right - left) + 1, simd.LANE_COUNT):
            x = simd.add(simd.load(_LANE_OFFSETS, 0), simd.fill(float(column)))
            for row in range(int(bottom - top) + 1):
                y, offset = simd.fill(float(row)), (int(top) + row) * width + int(left) + column
                z, old_z = _evaluate_plane(plane_z, x, y), simd.load(z_buffer, offset)
                # This is positive where the pixel is in the triangle, in the image, and nearer than the buffer.
                margin = simd.take_minimum(_evaluate_plane(plane_a, x, y), _evaluate_plane(plane_b, x, y))
                margin = simd.take_minimum(margin, _evaluate_plane(plane_c, x, y))
                margin = simd.select_if_greater(x, simd.fill(right - left), zeros, margin)
                margin = simd.select_if_greater(z, old_z, margin, zeros)
                new_index = simd.select_if_greater(margin, zeros, indices, simd.load(index_buffer, offset))
                simd.store(z_buffer, offset, simd.select_if_greater(margin, zeros, z, old_z))
                simd.store(index_buffer, offset, new_index)


@njit(cache=True, nogil=True, inline="always")
def _evaluate_plane(plane: tuple[float, float, float], x: Any, y: Any) -> Any:
    """Return the vector `plane[0] + plane[1] * x + plane[2] * y`."""
    return simd.multiply_add(simd.fill(plane[2]), y, simd.multiply_add(simd.fill(plane[1]), x, simd.fill(plane[0])))


@njit(cache=True, nogil=True, error_model="numpy")
def _interpolate_values(
    screen: Floats, triangles: Ints, index_buffer: Ints, values: Floats, perspective: bool
) -> Floats:
    (height, width), channels = index_buffer.shape, values.shape[1]
    result = np.zeros((height, width * channels), np.float32)
    for row in range(height):
        indices, scanline, stop = index_buffer[row], result[row], 0
        while stop < width:
            start, index = stop, indices[stop]
            while stop < width and indices[stop] == index:
                stop += 1
            if index < 0:
                continue
            # Unnormalised barycentric weights at the span's first pixel, and their derivatives along the row.
            a, b, c = triangles[index, 0], triangles[index, 1], triangles[index, 2]
            ax, ay = screen[a, 0] - start, screen[a, 1] - row
            bx, by = screen[b, 0] - start, screen[b, 1] - row
            cx, cy = screen[c, 0] - start, screen[c, 1] - row
            az, bz, cz = (screen[a, 2], screen[b, 2], screen[c, 2]) if perspective else (1.0, 1.0, 1.0)
            weight_a, weight_b = (bx * cy - cx * by) * az, (cx * ay - ax * cy) * bz
            weight_c = (ax * by - bx * ay) * cz
            da, db, dc = (by - cy) * az, (cy - ay) * bz, (ay - by) * cz
            total, total_slope = weight_a + weight_b + weight_c, da + db + dc
            for channel in range(channels):
                value_a, value_b, value_c = values[a, channel], values[b, channel], values[c, channel]
                weighted_sum = weight_a * value_a + weight_b * value_b + weight_c * value_c
                slope = da * value_a + db * value_b + dc * value_c
                for step in range(stop - start):
                    position = np.uint64((start + step) * channels + channel)  # unsigned skips index wraparound
                    scanline[position] = (weighted_sum + slope * step) / (total + total_slope * step)
    return result.reshape(height, width, channels)

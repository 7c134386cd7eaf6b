"""Kernels on the planes of a square YCbCr 4:2:0 image, which has half the samples of an RGB one.

They take smooth maps (M, N, N) of float32, and interpolate them row by row, so no map is stored at full resolution.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numba import njit

from rilievo.arrays import Floats, Ints, Mask, Pixels


class Planes(NamedTuple):
    """An image as JPEG stores it. S is a power of two."""

    luma: Pixels  # (S, S)
    blue_chroma: Pixels  # (S / 2, S / 2)
    red_chroma: Pixels  # (S / 2, S / 2)


def sample_planes(pixels: Pixels, coordinates: Floats, size_px: int) -> Planes:
    """Sample (H, W, 3) RGB `pixels` bilinearly at the (2, N, N) columns and rows, for N up to `size_px` / 2."""
    if min(pixels.shape[:2]) < 2:
        pixels = np.pad(pixels, ((0, 1), (0, 1), (0, 0)), "edge")
    planes = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb))
    luma, red_chroma, blue_chroma = (np.asarray(plane, np.uint8) for plane in planes)
    chromas = (_sample_plane(chroma, coordinates, size_px // 2) for chroma in (blue_chroma, red_chroma))
    return Planes(_sample_plane(luma, coordinates, size_px), *chromas)


@njit(cache=True, nogil=True, fastmath=True)
def sum_planes(bands: Pixels, is_mirrored: Mask, maps: Floats, top: int) -> Pixels:
    """Return the first of `maps` plus `bands` (M - 1, H, S) times the others. The bands start at row `top`."""
    band_count, height, size = bands.shape
    result, total, mirrored = np.empty((height, size), np.uint8), np.empty(size, np.float32), np.empty(size, np.uint8)
    buffer, buffered_rows = np.empty((2, len(maps), size), np.float32), np.full(2, -1)
    for row in range(height):
        upper, lower, fraction = _load_map_rows(maps, top + row, buffer, buffered_rows)
        above, below = upper[0], lower[0]
        for column in range(size):
            total[column] = above[column] + fraction * (below[column] - above[column])
        for index in range(band_count):
            above, below, levels = upper[index + 1], lower[index + 1], bands[index, row]
            if is_mirrored[index]:
                for column in range(size):
                    mirrored[column] = levels[np.uint64(size - 1 - column)]
                levels = mirrored
            for column in range(size):
                gain = above[column] + fraction * (below[column] - above[column])
                total[column] += gain * np.float32(levels[column])
        target = result[row]
        for column in range(size):
            target[column] = np.int32(min(max(total[column] + np.float32(0.5), np.float32(0)), np.float32(255)))
    return result


@njit(cache=True, nogil=True, fastmath=True)
def _sample_plane(source: Pixels, coordinates: Floats, size: int) -> Pixels:
    """Sample a `source` of at least 2 by 2 pixels. The reads have their own loop, so that the others are vectorised."""
    (height, width), values = source.shape, source.reshape(-1)
    result, zero = np.empty((size, size), np.uint8), np.float32(0)
    buffer, buffered_rows = np.empty((2, 2, size), np.float32), np.full(2, -1)
    offsets, corners = np.empty(size, np.uint32), np.empty(size, np.uint32)
    fractions_x, fractions_y = np.empty(size, np.float32), np.empty(size, np.float32)
    last_x, last_y, right, down = np.float32(width - 1), np.float32(height - 1), np.uint64(1), np.uint64(width)
    for row in range(size):
        upper, lower, fraction = _load_map_rows(coordinates, row, buffer, buffered_rows)
        upper_x, upper_y, lower_x, lower_y, target = upper[0], upper[1], lower[0], lower[1], result[row]
        for column in range(size):
            x = min(max(upper_x[column] + fraction * (lower_x[column] - upper_x[column]), zero), last_x)
            y = min(max(upper_y[column] + fraction * (lower_y[column] - upper_y[column]), zero), last_y)
            left = min(np.uint32(np.int32(x)), np.uint32(width - 2))
            top = min(np.uint32(np.int32(y)), np.uint32(height - 2))
            fractions_x[column], fractions_y[column] = x - np.float32(np.int32(left)), y - np.float32(np.int32(top))
            offsets[column] = top * np.uint32(width) + left
        for column in range(size):
            offset = np.uint64(offsets[column])
            upper_pair = values[offset] | values[offset + right] << 8
            corners[column] = upper_pair | (values[offset + down] | values[offset + down + right] << 8) << 16
        for column in range(size):
            a, b = np.float32(np.uint8(corners[column])), np.float32(np.uint8(corners[column] >> 8))
            c, d = np.float32(np.uint8(corners[column] >> 16)), np.float32(np.uint8(corners[column] >> 24))
            above, below = a + fractions_x[column] * (b - a), c + fractions_x[column] * (d - c)
            target[column] = np.int32(above + fractions_y[column] * (below - above) + np.float32(0.5))
    return result


@njit(cache=True, nogil=True, fastmath=True)
def _load_map_rows(maps: Floats, row: int, buffer: Floats, buffered_rows: Ints) -> tuple[Floats, Floats, np.float32]:
    """Return the two (M, S) rows of `maps` around the image's `row` at the image's width, and the second one's weight.

    The (2, M, S) `buffer` holds the last even and odd row, whose indices are `buffered_rows`.
    """
    map_size, factor = maps.shape[1], buffer.shape[2] // maps.shape[1]
    position = min(max((row + 0.5) / factor - 0.5, 0), map_size - 1)
    upper = min(int(position), map_size - 2)
    for map_row in range(upper, upper + 2):
        if buffered_rows[map_row % 2] != map_row:
            buffered_rows[map_row % 2] = map_row
            for index in range(len(maps)):
                _upsample_row(maps[index, map_row], buffer[map_row % 2, index])
    return buffer[upper % 2], buffer[1 - upper % 2], np.float32(position - upper)


@njit(cache=True, nogil=True, fastmath=True)
def _upsample_row(values: Floats, target: Floats) -> None:
    factor = len(target) // len(values)
    target[: factor // 2], target[len(target) - (factor + 1) // 2 :] = values[0], values[-1]
    for phase in range(factor // 2, factor // 2 + factor):
        fraction = np.float32((phase + 0.5) / factor - 0.5)
        for index in range(len(values) - 1):
            target[np.uint64(index * factor + phase)] = values[index] + fraction * (values[index + 1] - values[index])

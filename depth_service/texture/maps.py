"""Operations on maps: square float32 images in the UV layout, with channels first."""

from functools import cache

import cv2
import numpy as np
from numba import njit

from depth_service.morphable_model.texture_prior import PRIOR_SIZE_PX
from rilievo.arrays import Array, Floats, Pixels

# Weights and colour corrections are smooth, so they are computed at this size: about 1.5 mm per pixel.
MAP_SIZE_PX = PRIOR_SIZE_PX
# Colours are processed as log(level + offset), in which lighting is additive. The offset limits the noise of shadows.
LEVEL_OFFSET = 16.0
_LOG_LEVELS = np.log(np.arange(256, dtype=np.float32) + LEVEL_OFFSET)


def to_log_colours(pixels: Pixels) -> Floats:
    """Convert (N, N, 3) pixels to a (3, N, N) map of log colours."""
    return np.asarray(cv2.LUT(np.concatenate(cv2.split(pixels)), _LOG_LEVELS), np.float32).reshape(3, *pixels.shape[:2])


def to_levels(log_colours: Floats) -> Floats:
    """Return the exponential of a (3, N, N) float32 map. OpenCV's is several times as fast as NumPy's."""
    return np.asarray(cv2.exp(log_colours.reshape(-1, MAP_SIZE_PX)), np.float32).reshape(log_colours.shape)


def compute_ramp(values: Floats, start: float, stop: float) -> Floats:
    """Return the smoothstep of `values`: 0 at `start` and 1 at `stop`, which may be less than `start`."""
    return _apply_smoothstep(np.array(values, np.float32).ravel(), float(start), float(stop)).reshape(values.shape)


def mirror_map(values: Floats) -> Floats:
    """Swap the left and right side of the face in a (..., N, N) map."""
    return values[..., ::-1]


def extrapolate_map(values: Floats, weights: Floats, size_px: int) -> Floats:
    """Low-pass filter (3, N, N) `values` to about `size_px` pixels, and extend them to where `weights` (N, N) are 0.

    This is the push-pull algorithm. The result has the shape of `values`, and is 0 if all weights are.
    """
    values, weights = np.ascontiguousarray(values, np.float32), np.ascontiguousarray(weights, np.float32)
    levels: list[Array] = [_reduce_weighted(values, weights, size_px)]
    while len(levels[-1]) > 2:
        levels.append(cv2.pyrDown(levels[-1]))
    result = levels.pop()
    result /= np.maximum(result[..., 3:], 1e-9)
    for level in reversed(levels):
        result = level + cv2.pyrUp(result) * cv2.merge([1 - level[..., 3]] * 4)
    return _upsample_colours(result, _get_upsampling_matrix(size_px))


@cache
def _get_upsampling_matrix(size_px: int) -> Floats:
    """Return the (N, `size_px`) matrix that smooths one axis of a map and interpolates it to `MAP_SIZE_PX`."""
    distances = np.subtract.outer((np.arange(MAP_SIZE_PX) + 0.5) * size_px / MAP_SIZE_PX - 0.5, np.arange(size_px))
    weights = np.exp(-(distances**2)) * (np.abs(distances) < 3)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@njit(cache=True, nogil=True, fastmath=True)
def _reduce_weighted(values: Floats, weights: Floats, size_px: int) -> Floats:
    """Return the (`size_px`, `size_px`, 4) block means of the (3, N, N) `values` times `weights`, and of `weights`."""
    size = len(weights)
    factor, reduced = size // size_px, np.zeros((size_px, size_px, 4), np.float32)
    for block_row in range(size_px):
        sums = np.zeros((4, size), np.float32)
        for row in range(block_row * factor, (block_row + 1) * factor):
            for channel in range(3):
                for column in range(size):
                    sums[channel, column] += values[channel, row, column] * weights[row, column]
            for column in range(size):
                sums[3, column] += weights[row, column]
        for offset in range(factor):
            for block in range(size_px):
                for channel in range(4):
                    reduced[block_row, block, channel] += sums[channel, block * factor + offset] / np.float32(factor**2)
    return reduced


@njit(cache=True, nogil=True, fastmath=True)
def _upsample_colours(reduced: Floats, matrix: Floats) -> Floats:
    """Return the first three channels of (n, n, 4) `reduced` as a map, resampled by the (N, n) `matrix`."""
    size, reduced_size = matrix.shape
    wide, result = np.zeros((3, reduced_size, size), np.float32), np.zeros((3, size, size), np.float32)
    transposed = np.ascontiguousarray(matrix.T)
    for channel in range(3):
        for row in range(reduced_size):
            for index in range(reduced_size):
                _add_scaled(wide[channel, row], transposed[index], reduced[row, index, channel])
        for row in range(size):
            for index in range(reduced_size):
                if matrix[row, index]:
                    _add_scaled(result[channel, row], wide[channel, index], matrix[row, index])
    return result


@njit(cache=True, nogil=True, fastmath=True, inline="always")
def _add_scaled(total: Floats, values: Floats, factor: float) -> None:
    for index in range(len(total)):
        total[index] += factor * values[index]


@njit(cache=True, nogil=True, fastmath=True)
def _apply_smoothstep(values: Floats, start: float, stop: float) -> Floats:
    offset, gain = np.float32(start), np.float32(1 / (stop - start))
    for index in range(len(values)):
        fraction = min(max((values[index] - offset) * gain, np.float32(0)), np.float32(1))
        values[index] = fraction * fraction * (np.float32(3) - fraction - fraction)
    return values

"""The stages of MediaPipe's attention landmarker that lie between and after its trunk and its three heads.

The heads refine the lips, the right eye and the left eye, each from a rotated crop of the trunk's feature map.
"""

import math

import numpy as np
from numba import njit

from depth_service.geometry.simd import allocate_aligned
from depth_service.inference.convolution import COUNTER_STRIDE, run_layers
from rilievo.arrays import Array, Floats, Ints

LANDMARK_COUNT, IRIS_POINT_COUNT = 468, 5  # the latter for each eye

# Input pixels per cell of the feature map, the side of a head's crop in cells, and its size relative to its landmarks.
_FEATURE_STRIDE, _CROP_CELLS, _CROP_MARGIN = 4, 16, 1.5
_FEATURE_CELLS, _CHANNEL_COUNT = 48, 32
_EYELID_POINT_COUNT = 16  # an eye's landmarks start with its lids


@njit(cache=True, nogil=True)
def refine_mesh(
    mesh: Floats, features: Floats, regions: tuple[Ints, ...], heads: tuple[Array, Floats, int, Ints, Ints]
) -> Floats:
    """Run the heads, and return the (478, 3) landmarks and irises in input pixels.

    Args:
        mesh: A flat array that starts with the trunk's (468, 3) landmarks.
        features: A flat array that starts with the trunk's feature map.
        regions: For each head, the two landmarks that define its crop's x axis, and then those that it refines.
        heads: The fields of the heads' `Network`. It is too small to gain from a second thread.
    """
    layers, parameters, memory_size, input_offsets, output_indices = heads
    points, memory = np.empty((LANDMARK_COUNT + 2 * IRIS_POINT_COUNT, 3), np.float32), allocate_aligned(memory_size)
    for index in range(3 * LANDMARK_COUNT):
        points[index // 3, index % 3] = mesh[index]
    transforms = [
        _crop_features(features, points, region[2:], region[:2], memory[input_offsets[head] :])
        for head, region in enumerate(regions)
    ]
    run_layers(layers, parameters, memory, np.zeros(COUNTER_STRIDE * len(layers), np.int64), False)
    output: Floats = memory[output_indices].reshape(-1, 2)
    start = 0
    for head, region in enumerate(regions):
        end = start + len(region) - 2 + IRIS_POINT_COUNT * (head > 0)
        iris_row = LANDMARK_COUNT + IRIS_POINT_COUNT * (head - 1)
        _scatter_head_output(points, output[start:end], region[2:], transforms[head], iris_row)
        start = end
    return points


@njit(fastmath=True)
def _crop_features(features: Floats, mesh: Floats, indices: Ints, corners: Ints, crop: Floats) -> Floats:
    """Sample the box around the landmarks `indices` bilinearly into `crop`, with zeros outside the feature map.

    Args:
        features: A flat array that starts with the trunk's (48, 48, 32) feature map.
        mesh: The trunk's (468, 3) landmarks, in input pixels.
        indices: The landmarks that the head refines.
        corners: The (2,) landmarks that define the box's x axis.
        crop: A flat array that starts with the head's (16, 16, 32) input tensor.

    Returns:
        The (2, 3) transform from the head's output coordinates to input pixels.
    """
    angle = math.atan2(mesh[corners[1], 1] - mesh[corners[0], 1], mesh[corners[1], 0] - mesh[corners[0], 0])
    cos, sin = math.cos(angle), math.sin(angle)
    left, top, right, bottom = 1e9, 1e9, -1e9, -1e9
    for index in indices:
        u, v = cos * mesh[index, 0] + sin * mesh[index, 1], cos * mesh[index, 1] - sin * mesh[index, 0]
        left, top, right, bottom = min(left, u), min(top, v), max(right, u), max(bottom, v)
    width, height = _CROP_MARGIN * (right - left), _CROP_MARGIN * (bottom - top)
    left, top = (left + right - width) / 2, (top + bottom - height) / 2
    step_u, step_v = width / (_FEATURE_STRIDE * _CROP_CELLS), height / (_FEATURE_STRIDE * _CROP_CELLS)
    transform = np.array(
        ((cos * step_u, -sin * step_v, cos * left - sin * top), (sin * step_u, cos * step_v, sin * left + cos * top))
    )
    last_cell, row_length = _FEATURE_CELLS - 1, _FEATURE_CELLS * _CHANNEL_COUNT
    for row in range(_CROP_CELLS):
        for column in range(_CROP_CELLS):
            x = transform[0, 0] * column + transform[0, 1] * row + transform[0, 2] / _FEATURE_STRIDE
            y = transform[1, 0] * column + transform[1, 1] * row + transform[1, 2] / _FEATURE_STRIDE
            gain = np.float32(0 <= x <= last_cell and 0 <= y <= last_cell)
            x0, y0 = min(max(int(x), 0), last_cell - 1), min(max(int(y), 0), last_cell - 1)
            weight_x, weight_y = np.float32(x - x0), np.float32(y - y0)
            top_row = features[y0 * row_length + x0 * _CHANNEL_COUNT :]
            bottom_row, cell = top_row[row_length:], crop[(row * _CROP_CELLS + column) * _CHANNEL_COUNT :]
            for channel in range(_CHANNEL_COUNT):
                a, b = top_row[channel], top_row[_CHANNEL_COUNT + channel]
                c, d = bottom_row[channel], bottom_row[_CHANNEL_COUNT + channel]
                upper = a + weight_x * (b - a)
                cell[channel] = gain * (upper + weight_y * (c + weight_x * (d - c) - upper))
    return transform


@njit(nogil=True)
def _scatter_head_output(points: Floats, output: Floats, indices: Ints, transform: Floats, first_iris_row: int) -> None:
    """Write the x and y of a head's (N, 2) `output` to the rows `indices` of the (478, 3) `points`.

    Any further rows of `output` are an iris. They are written from `first_iris_row` on, at the mean depth of the lids.
    """
    lid_depth = sum([points[index, 2] for index in indices[:_EYELID_POINT_COUNT]]) / _EYELID_POINT_COUNT
    for source in range(len(output)):
        target = indices[source] if source < len(indices) else first_iris_row + source - len(indices)
        for axis in range(2):
            points[target, axis] = (
                transform[axis, 0] * output[source, 0] + transform[axis, 1] * output[source, 1] + transform[axis, 2]
            )
        if source >= len(indices):
            points[target, 2] = lid_depth

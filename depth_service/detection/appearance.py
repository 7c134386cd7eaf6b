"""A fast descriptor that recognises a face within one shot. It does not recognise a person across sessions.

It is the band-pass filtered log luminance of the aligned face, normalised in each cell of a grid. So it is insensitive
to exposure, colour and blur, and comparing only the most similar cells makes it insensitive to partial occlusion.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property

import cv2
import numpy as np
from numba import njit

from depth_service.detection.landmarks import Landmarks
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from rilievo.arrays import Array, Floats

# Landmarks that expressions hardly move. The crop's side is a multiple of their RMS distance from their centroid.
_RIGID_INDICES = np.array([
    33, 133, 98, 234, 127, 116, 50, 70, 105, 263, 362, 327, 454, 356, 345, 280, 300, 334,
    10, 151, 9, 168, 6, 197, 4, 2, 164,
])  # fmt: skip
_CROP_RADII, _CELLS_PER_SIDE, _CELL_PX, _COMPARED_CELL_COUNT = 4.0, 4, 8, 9
_BAND_SIGMAS_PX, _BLUR_LENGTHS_PX = (0.7, 2.5), (3.5, 5, 7)
_SIDE_INDICES, _FOREHEAD_INDEX, _CHIN_INDEX = (234, 454), 10, 152
_SUFFICIENT_SIZE_PX = 120
_ECC_CRITERIA = cv2.TERM_CRITERIA_COUNT, 4, 0
# Registration halves the distance between different people. This factor restores the scale, so that thresholds apply.
_REGISTERED_DISTANCE_FACTOR = 2.0


class Appearance:
    """The texture of one face in one frame, and the direction in which it faces."""

    def __init__(self, image: ImagePyramid, face: Landmarks) -> None:
        rigid = face.points[_RIGID_INDICES]
        centroid, size = rigid.mean(axis=0), _CELLS_PER_SIDE * _CELL_PX
        radius_px = math.sqrt(np.square(rigid - centroid).sum() / len(rigid))
        region = RegionOfInterest(centroid[0], centroid[1], _CROP_RADII * radius_px, face.region.angle)
        grey = cv2.cvtColor(image.crop(region, 2 * size, repeat_edge=True).astype(np.float32), cv2.COLOR_RGB2GRAY)
        grey = cv2.resize(grey, (size, size), interpolation=cv2.INTER_AREA)
        skin_level = cv2.mean(grey[size // 3 : -size // 3, size // 3 : -size // 3])[0]
        self._grey = grey + np.float32(0.1 * skin_level + 0.01)  # the offset limits the noise of shadows
        self._cells = _compute_cells([self._grey])
        self.quality = skin_level * min(face.size_px, _SUFFICIENT_SIZE_PX)  # higher for a brighter or larger face
        self.direction = _compute_direction(face)

    def measure_distances(self, others: Sequence["Appearance"]) -> Floats:
        """Return the distance to each of `others`: 0 for equal textures, and about 1 for unrelated ones."""
        return _compare_cells(np.concatenate([other._cells for other in others]), self._cells)

    def measure_distance(self, other: "Appearance") -> float:
        """Return the distance to one other face, as `measure_distances` does."""
        return float(_compare_cells(other._cells, self._cells)[0])

    def measure_blurred_distance(self, other: "Appearance") -> float:
        """Return the distance after the motion blur of either face that brings it closest to the other. It is slow.

        Blur also displaces the landmarks, so the crops are registered first.
        """
        pairs = (self, other), (other, self)
        distances = [_compare_cells(first._blurred_cells, first._register_cells(second)) for first, second in pairs]
        return _REGISTERED_DISTANCE_FACTOR * float(np.min(distances))

    def _register_cells(self, other: "Appearance") -> Floats:
        """Return the cells of `other` after the affine warp that best aligns it with this face."""
        warp = np.eye(2, 3, dtype=np.float32)
        with suppress(cv2.error):  # it does not converge for unrelated crops
            cv2.findTransformECC(
                _filter_band(self._grey), _filter_band(other._grey), warp, cv2.MOTION_AFFINE, _ECC_CRITERIA
            )
        flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, other._grey.shape
        return _compute_cells([cv2.warpAffine(other._grey, warp, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)])

    @cached_property
    def _blurred_cells(self) -> Floats:
        return _compute_cells([cv2.filter2D(self._grey, -1, kernel) for kernel in _build_blur_kernels()])

    def measure_pose_difference(self, other: "Appearance") -> float:
        """Return the angle between the two faces' directions, in radians."""
        return math.acos(min(max(float(self.direction @ other.direction), -1), 1))


def _filter_band(grey: Array) -> Array:
    log_grey = np.log(grey)
    fine, coarse = (cv2.GaussianBlur(log_grey, (0, 0), sigma) for sigma in _BAND_SIGMAS_PX)
    return np.asarray(fine - coarse)


def _compute_cells(crops: Sequence[Array]) -> Floats:
    """Return the (N, 16, 64) normalised cells of N grey `crops`."""
    return _normalize_cells(np.array([_filter_band(crop) for crop in crops]))


@njit(cache=True, fastmath=True)
def _normalize_cells(bands: Floats) -> Floats:
    cells = np.empty((len(bands), _CELLS_PER_SIDE**2, _CELL_PX**2), np.float32)
    for index in range(len(bands)):
        energies = np.zeros(_CELLS_PER_SIDE**2)
        for row in range(bands.shape[1]):
            for column in range(bands.shape[2]):
                cell, value = row // _CELL_PX * _CELLS_PER_SIDE + column // _CELL_PX, bands[index, row, column]
                cells[index, cell, row % _CELL_PX * _CELL_PX + column % _CELL_PX] = value
                energies[cell] += value * value
        offset = 0.1 * sum(energies) / len(energies) + 1e-9  # keeps a flat cell from amplifying its noise
        for cell in range(len(energies)):
            for pixel in range(_CELL_PX**2):
                cells[index, cell, pixel] /= math.sqrt(energies[cell] + offset)
    return cells


@njit(cache=True, fastmath=True)
def _compare_cells(first: Floats, second: Floats) -> Floats:
    """Return the (N,) distances between the cells `first` (N, 16, 64) and `second` (1, 16, 64)."""
    distances, cell_distances = np.empty(len(first)), np.empty(first.shape[1])
    for index in range(len(first)):
        for cell in range(len(cell_distances)):
            error, energy = 0.0, 0.2  # two flat cells are similar
            for pixel in range(first.shape[2]):
                a, b = first[index, cell, pixel], second[0, cell, pixel]
                error, energy = error + (a - b) ** 2, energy + a * a + b * b
            cell_distances[cell] = error / energy
        distances[index] = sum(np.sort(cell_distances)[:_COMPARED_CELL_COUNT]) / _COMPARED_CELL_COUNT
    return distances


@cache
def _build_blur_kernels() -> list[Floats]:
    """Return a line for each of `_BLUR_LENGTHS_PX` in each of four directions."""
    rows, columns = np.mgrid[-4:5, -4:5]
    kernels = []
    for length_px, angle in itertools.product(_BLUR_LENGTHS_PX, np.radians([0, 45, 90, 135])):
        along, across = columns * np.cos(angle) + rows * np.sin(angle), rows * np.cos(angle) - columns * np.sin(angle)
        kernel = np.clip((length_px + 1) / 2 - np.abs(along), 0, 1) * np.clip(1 - np.abs(across), 0, 1)
        kernels.append((kernel / kernel.sum()).astype(np.float32))
    return kernels


def _compute_direction(face: Landmarks) -> Floats:
    """Return the (3,) unit normal of the face, in the axes of its crop, so that it does not depend on the roll."""
    points, cos, sin = face.points, math.cos(face.region.angle), math.sin(face.region.angle)
    ax, ay, az = (points[_SIDE_INDICES[1]] - points[_SIDE_INDICES[0]]).tolist()
    bx, by, bz = (points[_CHIN_INDEX] - points[_FOREHEAD_INDEX]).tolist()
    x, y, z = ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx
    return np.asarray(np.divide([cos * x + sin * y, cos * y - sin * x, z], max(math.hypot(x, y, z), 1e-9)))

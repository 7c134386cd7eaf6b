"""Aligned face crops, from which any embedding network takes its input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import njit

from depth_service.detection.landmarks import Landmarks
from depth_service.geometry.linear_algebra import compute_cross
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from depth_service.quality.sharpness import measure_sharpness
from rilievo.arrays import Floats, Ints, Pixels

# The crop's side, and the eye centres of a frontal face in it. Cached faces store crops, so these cannot change.
CROP_PX, EYE_DISTANCE_PX, EYE_ROW_PX = 192, 54.6, 82.7
FACE_WINDOW = np.s_[61:171, 46:146]  # the rows and the columns from the brows to the chin

# Landmarks that expressions hardly move: pairs on the subject's left and right, and the midline from top to bottom.
_LEFT_INDICES = np.array([263, 362, 327, 454, 356, 345, 280, 300, 334])
_RIGHT_INDICES = np.array([33, 133, 98, 234, 127, 116, 50, 70, 105])
_MIDLINE_INDICES = np.array([10, 151, 9, 168, 6, 197, 4, 2, 164])
_RIGID_INDICES = np.concatenate([_LEFT_INDICES, _RIGHT_INDICES, _MIDLINE_INDICES])
_LOWER_INDICES = np.array([2, 164, 98, 327])  # below the nose
# Of these landmarks in the crop of a frontal face: the RMS distance from their centroid, and the centroid's row.
_RADIUS_PX, _CENTROID_ROW_PX = 48.4, 88.1
# The crop follows a point this far in front of the centroid. That moves the nose of a turned face toward the centre.
_PIVOT_OFFSET_PX = 14.0


@dataclass(frozen=True)
class CaptureConditions:
    """The pose and the image quality of a face, on which a gallery conditions its scores."""

    pose: Floats  # (3,) yaw, pitch and roll in degrees
    size_px: float
    sharpness: float  # as `measure_sharpness` returns it


@dataclass(frozen=True)
class FaceCrop:
    """The aligned pixels of one face."""

    label: str  # names the image in messages
    pixels: Pixels  # (CROP_PX, CROP_PX, 3) RGB
    conditions: CaptureConditions


def measure_conditions(image: ImagePyramid, face: Landmarks) -> CaptureConditions:
    """Measure the conditions from the landmarks only, so that they do not depend on the face pack's shape model."""
    return _measure_conditions(image, face, _measure_head(np.ascontiguousarray(face.points, float))[0])


def _measure_conditions(image: ImagePyramid, face: Landmarks, axes: Floats) -> CaptureConditions:
    _, down, forward = axes.tolist()
    roll = math.atan2(down[0], down[1])
    lateral = forward[0] * math.cos(roll) - forward[1] * math.sin(roll)
    pose = np.degrees([math.atan2(lateral, -forward[2]), math.asin(-down[2]), roll])
    return CaptureConditions(pose, face.size_px, measure_sharpness(image, face))


def stack_conditions(conditions: Sequence[CaptureConditions]) -> dict[str, Floats]:
    """Return the arrays of a capture's npz: `pose` (N, 3), and `quality` (N, 2) with the size and the sharpness."""
    return {
        "pose": np.array([row.pose for row in conditions], np.float32),
        "quality": np.array([(row.size_px, row.sharpness) for row in conditions], np.float32),
    }


def crop_face(image: ImagePyramid, face: Landmarks, label: str = "The image") -> FaceCrop:
    """Crop `face` by its 3D pose. Unlike a 2D alignment, this gives a turned face the scale of a frontal one."""
    axes, (centroid_x, centroid_y, _), radius_px = _measure_head(np.ascontiguousarray(face.points, float))
    _, (down_x, down_y, _), (forward_x, forward_y, _) = axes.tolist()
    scale, angle, row_offset = radius_px / _RADIUS_PX, math.atan2(-down_x, down_y), (CROP_PX - 1) / 2 - _CENTROID_ROW_PX
    x = centroid_x + scale * (_PIVOT_OFFSET_PX * forward_x - row_offset * math.sin(angle))
    y = centroid_y + scale * (_PIVOT_OFFSET_PX * forward_y + row_offset * math.cos(angle))
    pixels = image.crop(RegionOfInterest(x, y, scale * CROP_PX, angle), CROP_PX, repeat_edge=True)
    return FaceCrop(label, pixels, _measure_conditions(image, face, axes))


@njit(cache=True, error_model="numpy")
def _measure_head(points: Floats) -> tuple[Floats, Floats, float]:
    """Return the axes of the (468, 3) landmarks, and the (3,) centroid and the RMS radius of the rigid ones.

    The axes are the (3, 3) unit vectors toward the subject's left, down and forward.
    """
    axes = np.empty((3, 3))
    left = _average_points(points, _LEFT_INDICES) - _average_points(points, _RIGHT_INDICES)
    left /= math.sqrt(sum(left * left))
    down = _average_points(points, _LOWER_INDICES) - _average_points(points, _MIDLINE_INDICES[:3])
    down -= left * sum(down * left)
    down /= math.sqrt(sum(down * down))
    for axis in range(3):
        axes[0, axis], axes[1, axis], axes[2, axis] = left[axis], down[axis], compute_cross(down, left, axis)
    centroid = _average_points(points, _RIGID_INDICES)
    return axes, centroid, math.sqrt(sum(np.square(points[_RIGID_INDICES] - centroid).ravel()) / len(_RIGID_INDICES))


@njit(nogil=True)
def _average_points(points: Floats, indices: Ints) -> Floats:
    mean = np.zeros(3)
    for index in indices:
        mean += points[index] / len(indices)
    return mean

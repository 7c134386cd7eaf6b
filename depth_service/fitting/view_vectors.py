"""Kernels on the vector form of `ViewParameters`: bounds, Gauss-Newton steps and the Jacobian of the projection.

The vector has the rotation matrix by rows, then the values that the indices below name.
"""

import math

import numpy as np
from numba import njit

from depth_service.geometry.cameras import apply_rotation_vector
from rilievo.arrays import Floats

X_MM, Y_MM, SCALE, INVERSE_DEPTH, WIDTH, HEIGHT, FOCAL_PX, EXPRESSION = range(9, 17)  # an unknown focal length is 0
# A step and a Jacobian start with a rotation vector, x, y, the log scale and the inverse depth.
POSE_PARAMETER_COUNT, ROTATION, INVERSE_DEPTH_PARAMETER = 7, slice(0, 3), 6
_MAX_DEPTH_M, _MIN_DEPTH_M = 8.0, 0.12
# Focal length divided by the image's long side. The minimum is an 80-degree field of view, as in a selfie camera.
_MIN_FOCAL_RATIO, _DEFAULT_FOCAL_RATIO, _MAX_FOCAL_RATIO = 0.6, 1.2, 6.0
# In 1/m, for an unknown focal length: most portraits are taken from 0.5 to 3 m, and selfies from closer.
DEFAULT_INVERSE_DEPTH = 0.9


@njit(inline="always")
def _to_inverse_depth(view: Floats, focal_ratio: float) -> float:
    """Return the inverse depth, in 1/m, for a focal length of `focal_ratio` times the image's long side."""
    return float(1000 * view[SCALE] / (focal_ratio * max(view[WIDTH], view[HEIGHT])))


@njit(cache=True, error_model="numpy")
def compute_default_inverse_depth(view: Floats) -> float:
    """Return the prior mean of the inverse depth, in 1/m."""
    return min(DEFAULT_INVERSE_DEPTH, _to_inverse_depth(view, _DEFAULT_FOCAL_RATIO))


@njit(cache=True, error_model="numpy")
def clamp_inverse_depth(view: Floats, inverse_depth: float) -> float:
    """Return the inverse depth of a known focal length, or else the nearest plausible one to `inverse_depth`."""
    if view[FOCAL_PX]:
        return float(1000 * view[SCALE] / view[FOCAL_PX])
    lower_bound = min(1 / _MAX_DEPTH_M, _to_inverse_depth(view, _MAX_FOCAL_RATIO))
    return min(max(inverse_depth, lower_bound), 1 / _MIN_DEPTH_M, _to_inverse_depth(view, _MIN_FOCAL_RATIO))


@njit(cache=True, error_model="numpy")
def compute_off_axis_rotation(view: Floats) -> tuple[float, float]:
    """Return x and y of the rotation vector, in radians, from the optical axis to the line of sight to the face."""
    radius_mm = max(math.hypot(view[X_MM], view[Y_MM]), 1e-9)
    radians_per_mm = math.atan(radius_mm * view[INVERSE_DEPTH] / 1000) / radius_mm
    return -view[Y_MM] * radians_per_mm, view[X_MM] * radians_per_mm


@njit(cache=True)
def set_inverse_depth(view: Floats, inverse_depth: float) -> None:
    """Move `view` to the clamped `inverse_depth`, preserving the face's image position and apparent orientation."""
    old_x, old_y = compute_off_axis_rotation(view)
    view[INVERSE_DEPTH] = clamp_inverse_depth(view, inverse_depth)
    x, y = compute_off_axis_rotation(view)
    apply_rotation_vector(view, x - old_x, y - old_y, 0.0)


@njit(cache=True)
def apply_step(view: Floats, step: Floats) -> None:
    """Add a Gauss-Newton `step` of the pose and the expression to `view`, and clamp it."""
    apply_rotation_vector(view, step[0], step[1], step[2])
    scale_factor = math.exp(min(max(step[5], -1.0), 1.0))
    for axis in range(2):
        # Projects the origin to the pixel that the linear step predicts, even metres from the optical axis.
        view[X_MM + axis] = (view[X_MM + axis] * (1 + step[5]) + step[3 + axis]) / scale_factor
    view[SCALE] *= scale_factor
    view[INVERSE_DEPTH] = clamp_inverse_depth(view, view[INVERSE_DEPTH] + step[INVERSE_DEPTH_PARAMETER])
    for index in range(len(view) - EXPRESSION):
        view[EXPRESSION + index] += step[POSE_PARAMETER_COUNT + index]


@njit(cache=True, fastmath=True)
def evaluate_points(view: Floats, mean: Floats, basis: Floats, identity: Floats) -> Floats:
    """Return (N, 3) head-frame points in mm: `mean` plus the (N, 3, K) `basis` times identity and expression."""
    coefficients, points = np.zeros(basis.shape[2], np.float32), np.empty((len(mean), 3))
    for index in range(min(len(coefficients), len(identity) + len(view) - EXPRESSION)):
        coefficients[index] = identity[index] if index < len(identity) else view[EXPRESSION + index - len(identity)]
    for point in range(len(mean)):
        for axis in range(3):
            total = np.float32(0)
            for index in range(len(coefficients)):
                total += basis[point, axis, index] * coefficients[index]
            points[point, axis] = mean[point, axis] + total
    return points


@njit(inline="always")
def rotate_point(view: Floats, points: Floats, index: int) -> tuple[float, float, float]:
    """Return the head-frame `points[index]` along the camera's axes."""
    x, y, z = points[index, 0], points[index, 1], points[index, 2]
    rotated_x, rotated_y = view[0] * x + view[1] * y + view[2] * z, view[3] * x + view[4] * y + view[5] * z
    return rotated_x, rotated_y, view[6] * x + view[7] * y + view[8] * z


@njit(cache=True, error_model="numpy")
def project_points(view: Floats, points: Floats) -> Floats:
    """Return (N, 3): the column and the row of the head-frame `points`, and their depth behind the origin in pixels."""
    projected = np.empty((len(points), 3))
    for point in range(len(points)):
        x, y, z = rotate_point(view, points, point)
        scale = view[SCALE] / max(1 + view[INVERSE_DEPTH] / 1000 * z, 0.05)
        projected[point, 0] = scale * (x + view[X_MM]) + (view[WIDTH] - 1) / 2
        projected[point, 1] = scale * (y + view[Y_MM]) + (view[HEIGHT] - 1) / 2
        projected[point, 2] = view[SCALE] * z
    return projected


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def compute_jacobian(view: Floats, points: Floats, basis: Floats, weights: Floats) -> Floats:
    """Return the (N, 2, 7 + K + 1) float32 derivatives of the pixels of `points`, times the (N,) `weights`.

    The columns are the pose parameters and the K coefficients of `basis`. The last one is left for the residual.
    """
    component_count, per_mm = basis.shape[2], view[INVERSE_DEPTH] / 1000
    jacobian = np.empty((len(points), 2, POSE_PARAMETER_COUNT + component_count + 1), np.float32)
    for point in range(len(points)):
        x, y, z = rotate_point(view, points, point)
        perspective = 1 / max(1 + per_mm * z, 0.05)
        scale = weights[point] * view[SCALE] * perspective
        for axis in range(2):
            # This pixel coordinate, u, and its derivatives with respect to the camera-frame position.
            u, du_dx, du_dy = scale * ((y if axis else x) + view[X_MM + axis]), scale * (1 - axis), scale * axis
            du_dz, du_dinverse = -u * per_mm * perspective, -u * z * perspective / 1000
            row = jacobian[point, axis]
            row[0], row[1], row[2] = y * du_dz - z * du_dy, z * du_dx - x * du_dz, x * du_dy - y * du_dx
            row[3], row[4], row[5], row[6] = du_dx, du_dy, u, du_dinverse
            if view[FOCAL_PX]:  # the inverse depth is then a function of the scale
                row[5], row[6] = u + view[INVERSE_DEPTH] * du_dinverse, 0
            head_x = np.float32(du_dx * view[0] + du_dy * view[3] + du_dz * view[6])
            head_y = np.float32(du_dx * view[1] + du_dy * view[4] + du_dz * view[7])
            head_z = np.float32(du_dx * view[2] + du_dy * view[5] + du_dz * view[8])
            shape_row, offsets = row[POSE_PARAMETER_COUNT:], basis[point]
            for k in range(component_count):
                shape_row[k] = head_x * offsets[0, k] + head_y * offsets[1, k] + head_z * offsets[2, k]
    return jacobian


@njit(cache=True, nogil=True, error_model="numpy")
def compute_view_cosines(view: Floats, points: Floats, normals: Floats) -> Floats:
    """Return the (N,) cosines between the head-frame `normals` and the directions from `points` to the camera."""
    cosines = np.empty(len(points))
    for index in range(len(points)):
        x, y, z = rotate_point(view, points, index)
        x, y, z = x + view[X_MM], y + view[Y_MM], z + 1000 / view[INVERSE_DEPTH]
        normal_x, normal_y, normal_z = rotate_point(view, normals, index)
        cosines[index] = -(x * normal_x + y * normal_y + z * normal_z) / math.sqrt(x * x + y * y + z * z)
    return cosines

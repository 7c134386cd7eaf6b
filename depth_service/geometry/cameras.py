"""Cameras and poses. docs/frames.md defines the head frame and the camera frame."""

import math
from dataclasses import dataclass

import numpy as np
import scipy
from numba import njit

from depth_service.geometry.linear_algebra import find_nearest_rotation
from rilievo.arrays import Array, Floats
from rilievo.errors import BadFitError

# Head-to-camera rotation of a frontal head: its up and forward axes map to the camera's -y and -z.
FACING_CAMERA = np.diag([1.0, -1.0, -1.0])


@dataclass(frozen=True)
class Camera:
    """A pinhole camera with square pixels."""

    focal_px: float
    width: int
    height: int
    principal_point: tuple[float, float] | None = None  # None for the image centre

    @property
    def centre(self) -> tuple[float, float]:
        """The principal point, in pixels."""
        return self.principal_point or ((self.width - 1) / 2, (self.height - 1) / 2)

    @property
    def matrix(self) -> Floats:
        """The (3, 3) intrinsic matrix."""
        cx, cy = self.centre
        return np.array([(self.focal_px, 0, cx), (0, self.focal_px, cy), (0, 0, 1)], float)

    def measure_off_axis_angle(self, x: float, y: float) -> float:
        """Return the angle in radians between the optical axis and the ray through the pixel (`x`, `y`)."""
        return math.atan2(math.dist((x, y), self.centre), self.focal_px)

    def to_screen(self, points: Floats, pose: "Pose | None" = None) -> Floats:
        """Project (N, 3) points in mm to (N, 3) screen coordinates: column, row and inverse depth (1 / z).

        `points` are in the head frame if `pose` is passed, and in the camera frame otherwise.
        """
        rotation, translation = (pose.rotation, pose.translation) if pose else (np.eye(3), np.zeros(3))
        points, rotation, translation = map(_to_float64, (points, rotation, translation))
        return _project_points(points, rotation, translation, float(self.focal_px), *self.centre)


@dataclass(frozen=True)
class Pose:
    """A rigid transform from the head frame to the camera frame."""

    rotation: Floats  # (3, 3) head to camera
    translation: Floats  # (3,) mm

    def to_camera(self, points: Floats) -> Floats:
        """Transform (N, 3) points in mm from the head frame to the camera frame."""
        return points @ self.rotation.T + self.translation

    @property
    def camera_in_head(self) -> Floats:
        """The (3,) camera position in the head frame, in mm."""
        return -self.translation @ self.rotation

    @property
    def euler_degrees(self) -> tuple[float, float, float]:
        """Yaw, pitch and roll in degrees, in the convention of `build_head_rotation`."""
        rotation = FACING_CAMERA @ self.rotation
        yaw = math.atan2(-rotation[2, 0], math.hypot(rotation[0, 0], rotation[1, 0]))
        pitch, roll = -math.atan2(rotation[2, 1], rotation[2, 2]), math.atan2(rotation[1, 0], rotation[0, 0])
        return math.degrees(yaw), math.degrees(pitch), math.degrees(roll)


def rotation_vector_to_matrix(vector: Floats) -> Floats:
    """Return the (3, 3) rotation about the (3,) `vector` by its norm in radians."""
    matrix = np.eye(3)
    apply_rotation_vector(matrix.reshape(-1), *map(float, vector))
    return matrix


@njit(cache=True)
def apply_rotation_vector(matrix: Floats, x: float, y: float, z: float) -> None:
    """Rotate the columns of the 3 x 3 matrix at the start of the flat `matrix`, by Rodrigues' formula."""
    angle = max(math.sqrt(x * x + y * y + z * z), 1e-30)
    x, y, z, cos, sin = x / angle, y / angle, z / angle, math.cos(angle), math.sin(angle)
    for column in range(3):
        a, b, c = matrix[column], matrix[3 + column], matrix[6 + column]
        along = (1 - cos) * (x * a + y * b + z * c)
        matrix[column] = cos * a + sin * (y * c - z * b) + along * x
        matrix[3 + column] = cos * b + sin * (z * a - x * c) + along * y
        matrix[6 + column] = cos * c + sin * (x * b - y * a) + along * z


def build_head_rotation(yaw: float, pitch: float, roll: float) -> Floats:
    """Return the (3, 3) rotation in the head frame for Euler angles in degrees.

    They are applied in the order pitch (nose up), yaw (nose to the right), roll.
    """
    rotation: Floats = scipy.spatial.transform.Rotation.from_euler("xyz", (-pitch, yaw, roll), degrees=True).as_matrix()
    return rotation


def estimate_similarity(source: Floats, target: Floats) -> tuple[float, Floats, Floats]:
    """Return the least-squares similarity transform from the (N, 3) `source` points to `target` (Umeyama 1991).

    Returns:
        The scale, the (3, 3) rotation (never a reflection) and the (3,) translation, in the units of `target`.

    Raises:
        BadFitError: The rotation is undetermined, because there are fewer than 3 points or they are collinear.
    """
    scale, rotation, translation = solve_similarity(_to_float64(source), _to_float64(target))
    if not scale:
        raise BadFitError(f"Cannot align {len(source)} points; at least 3 must be non-collinear.")
    return scale, rotation, translation


@njit(cache=True, error_model="numpy")
def solve_similarity(source: Floats, target: Floats) -> tuple[float, Floats, Floats]:
    """The kernel of `estimate_similarity`, with a scale of 0 for degenerate points. OpenCV takes ten times as long."""
    means, covariance, variance = np.zeros((2, 3)), np.zeros((3, 3)), 0.0
    for point, axis in np.ndindex(source.shape):
        means[0, axis] += source[point, axis] / len(source)
        means[1, axis] += target[point, axis] / len(source)
    for point, axis in np.ndindex(source.shape):
        centred = source[point, axis] - means[0, axis]
        variance += centred * centred
        for row in range(3):
            covariance[row, axis] += (target[point, row] - means[1, row]) * centred
    rotation, largest, middle = find_nearest_rotation(covariance)
    if not middle > 1e-12 * largest + 1e-24:
        return 0.0, rotation, means[1]
    scale = sum((rotation * covariance).ravel()) / variance
    for row, column in np.ndindex(3, 3):
        means[1, row] -= scale * rotation[row, column] * means[0, column]
    return scale, rotation, means[1]


def _to_float64(values: Array) -> Floats:
    """Convert to a single dtype and memory layout, so that Numba compiles the kernel only once."""
    return np.array(values, np.float64, order="C")


@njit(cache=True, nogil=True, error_model="numpy")
def _project_points(points: Floats, rotation: Floats, offset: Floats, focal_px: float, cx: float, cy: float) -> Floats:
    screen = np.empty_like(points)
    for index in range(len(points)):
        x, y, z = points[index, 0], points[index, 1], points[index, 2]
        inverse_depth = 1 / (rotation[2, 0] * x + rotation[2, 1] * y + rotation[2, 2] * z + offset[2])
        camera_x = rotation[0, 0] * x + rotation[0, 1] * y + rotation[0, 2] * z + offset[0]
        camera_y = rotation[1, 0] * x + rotation[1, 1] * y + rotation[1, 2] * z + offset[1]
        screen[index, 0] = camera_x * focal_px * inverse_depth + cx
        screen[index, 1] = camera_y * focal_px * inverse_depth + cy
        screen[index, 2] = inverse_depth
    return screen

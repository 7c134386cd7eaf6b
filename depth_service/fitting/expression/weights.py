"""Solves for bounded, sparse blendshape weights that explain the landmarks of one image."""

import math

import numpy as np
from numba import njit

from depth_service.geometry.linear_algebra import compute_gram_matrix
from depth_service.morphable_model.expression_model import LEADING_LANDMARKS, UPPER_LIDS, UPPER_LIP, ExpressionModel
from rilievo.arrays import Floats, Ints
from rilievo.schemas.blendshapes import BLENDSHAPE_COUNT, BLENDSHAPE_NAMES

_LIP_PAIR_COUNT = len(UPPER_LIP)
# The landmarks of closed lips are this far apart. That bias decays as the lips part.
_CLOSED_LIP_GAP_MM, _LIP_BIAS_RANGE_MM = 0.8, 8.0
_LIP_GAP_NOISE_MM, _LIP_GAP_RELATIVE_NOISE = 0.6, 0.05  # the gap is more precise than either lip's position
# The prior's negative log is a quadratic term, which shares a movement among shapes that occur together, plus a
# linear one, which keeps a weight at exactly 0 without clear evidence. Both are relative to the weights' RMS.
_QUADRATIC_PENALTY, _LINEAR_PENALTY = 1.0, 0.7
_RELAXATION_WEIGHT = 0.1
# Only the larger of each pair is kept: together they would cancel, and deform the lips.
_OPPOSITE_SHAPES, _EXCLUSION_PENALTY = (("mouthLeft", "mouthRight"), ("jawLeft", "jawRight")), 1e6
_MAX_SWEEPS, _TOLERANCE = 200, 2e-4
# The landmarks' basis of error modes and shapes, their normals and precisions; the prior's quadratic and linear terms;
# the index of each weight's upper limit; the pairs of opposite shapes.
_Model = tuple[Floats, Floats, Floats, Floats, Floats, Ints, Ints]


class WeightSolver:
    """Fits the blendshapes of mouth, jaw, cheeks, brows and lower lids. It is thread-safe."""

    def __init__(self, model: ExpressionModel, shapes: Floats, normals: Floats) -> None:
        """Take the (N, 3, 52) offsets in mm and the (N, 3) normals of the model's landmarks."""
        self._solved = np.flatnonzero(model.covariance.diagonal() > 0)
        covariance = model.covariance[np.ix_(self._solved, self._solved)].astype(float)
        basis = np.ascontiguousarray(np.dstack([model.error_modes, shapes[..., self._solved]]), np.float32)
        precisions, prior, count = 1 / model.noise_mm.astype(float), np.eye(basis.shape[2]), len(self._solved)
        precisions[len(LEADING_LANDMARKS) - UPPER_LIDS.size : len(LEADING_LANDMARKS)] = 0
        prior[len(prior) - count :, len(prior) - count :] = _QUADRATIC_PENALTY * np.linalg.pinv(covariance)
        penalties = _LINEAR_PENALTY / np.sqrt(covariance.diagonal())
        # `mouthClose` undoes the parting of the lips by `jawOpen`, and would make them cross if it were larger.
        limit_indices, rows = (
            np.full(count, -1),
            {BLENDSHAPE_NAMES[index]: row for row, index in enumerate(self._solved)},
        )
        if "jawOpen" in rows and "mouthClose" in rows:
            limit_indices[rows["mouthClose"]] = rows["jawOpen"]
        pairs = np.array([(rows[a], rows[b]) for a, b in _OPPOSITE_SHAPES if a in rows and b in rows], np.int64)
        normals = np.array(normals, float, order="C")
        self._model: _Model = basis, normals, precisions, prior, penalties, limit_indices, pairs.reshape(-1, 2)

    def solve(self, points: Floats, rays: Floats, rotation: Floats, translation: Floats) -> Floats:
        """Return the (52,) weights.

        Args:
            points: (N, 3) the landmarks' head-frame positions in mm on the face at rest.
            rays: (N, 2) the detected landmarks as camera-frame x / z and y / z.
            rotation: (3, 3) head to camera.
            translation: (3,) in mm.
        """
        weights = np.zeros(BLENDSHAPE_COUNT)
        weights[self._solved] = _solve_weights(self._model, points, rays, rotation, translation)
        return weights


@njit(cache=True, nogil=True, error_model="numpy")
def _solve_weights(model: _Model, points: Floats, rays: Floats, rotation: Floats, translation: Floats) -> Floats:
    basis, normals, precisions, prior, penalties, limit_indices, opposite_rows = model
    size, count = len(prior), len(penalties)
    rows = np.empty((2 * len(points) + _LIP_PAIR_COUNT, size + 1), np.float32)
    _fill_landmark_rows(rows, basis, points, rays, rotation, translation, normals, precisions)
    _fill_lip_rows(rows[2 * len(points) :], basis, points, rays, rotation, translation)
    gram, system = compute_gram_matrix(rows), np.empty((size, size + 1))
    for row in range(size):
        for column in range(size + 1):
            prior_term = prior[row, column] if column < size else 0.0
            system[row, column] = gram[min(row, column), max(row, column)] + prior_term
    _eliminate_modes(system, size - count)
    hessian, weights, gradient = system[size - count :, size - count :].copy(), np.zeros(count), np.empty(count)
    for index in range(count):
        gradient[index] = penalties[index] - hessian[index, count]
    _run_coordinate_descent(hessian, gradient, weights, limit_indices)
    # The linear penalty also shrinks a clear expression, so it is then reduced for the shapes that it has selected.
    for index in range(count):
        gradient[index] -= penalties[index] * weights[index] / (weights[index] + _RELAXATION_WEIGHT)
    for first, second in opposite_rows:
        gradient[first if weights[first] < weights[second] else second] += _EXCLUSION_PENALTY
    _run_coordinate_descent(hessian, gradient, weights, limit_indices)
    return weights


@njit(fastmath=True, error_model="numpy")
def _fill_landmark_rows(
    rows: Floats,
    basis: Floats,
    points: Floats,
    rays: Floats,
    rotation: Floats,
    translation: Floats,
    normals: Floats,
    precisions: Floats,
) -> None:
    """Write two whitened equations for each landmark, with the right-hand side as the last column.

    A point lies on its ray if x - z * ray = 0 in the camera frame, which is linear even under perspective.
    """
    (tx, ty, tz), to_camera = translation, np.empty(3)
    for axis in range(3):
        along = tx * rotation[0, axis] + ty * rotation[1, axis] + tz * rotation[2, axis]
        to_camera[axis] = -along / math.sqrt(tx * tx + ty * ty + tz * tz)
    for point in range(len(points)):
        # The network errs more on a turned face, and extrapolates the landmarks that face away from the camera.
        cosine = normals[point, 0] * to_camera[0] + normals[point, 1] * to_camera[1] + normals[point, 2] * to_camera[2]
        weight = precisions[point] * min(max(0.6 + 1.5 * cosine, 0.15), 1.0) / (1 + to_camera[0] * to_camera[0])
        for axis in range(2):
            ray, row = rays[point, axis], rows[2 * point + axis]
            x = np.float32(weight * (rotation[axis, 0] - ray * rotation[2, 0]))
            y = np.float32(weight * (rotation[axis, 1] - ray * rotation[2, 1]))
            z = np.float32(weight * (rotation[axis, 2] - ray * rotation[2, 2]))
            for column in range(basis.shape[2]):
                row[column] = x * basis[point, 0, column] + y * basis[point, 1, column] + z * basis[point, 2, column]
            at_rest = x * points[point, 0] + y * points[point, 1] + z * points[point, 2]
            row[-1] = weight * (ray * translation[2] - translation[axis]) - at_rest


@njit(fastmath=True, error_model="numpy")
def _fill_lip_rows(
    rows: Floats, basis: Floats, points: Floats, rays: Floats, rotation: Floats, translation: Floats
) -> None:
    """Write one equation for the gap of each pair of lip landmarks, which is 0 on every face at rest."""
    for upper in range(len(rows)):
        lower, u, v = upper + len(rows), rays[upper, 0], rays[upper, 1]
        angle = math.atan2(rotation[1, 1] - v * rotation[2, 1], rotation[0, 1] - u * rotation[2, 1])
        up_u, up_v, depth_mm = math.cos(angle), math.sin(angle), translation[2]
        for axis in range(3):
            depth_mm += rotation[2, axis] * points[upper, axis]
        gap_mm = max(depth_mm * (up_u * (u - rays[lower, 0]) + up_v * (v - rays[lower, 1])), 0.0)
        gap_mm = max(gap_mm - _CLOSED_LIP_GAP_MM * math.exp(-gap_mm / _LIP_BIAS_RANGE_MM), 0.0)
        weight = 1 / (_LIP_GAP_NOISE_MM + _LIP_GAP_RELATIVE_NOISE * gap_mm)
        for column in range(basis.shape[2]):
            total = 0.0
            for axis in range(3):
                along = up_u * rotation[0, axis] + up_v * rotation[1, axis] - (up_u * u + up_v * v) * rotation[2, axis]
                total += along * (basis[upper, axis, column] - basis[lower, axis, column])
            rows[upper, column] = weight * total
        rows[upper, -1] = weight * gap_mm


@njit(fastmath=True, error_model="numpy")
def _eliminate_modes(system: Floats, mode_count: int) -> None:
    """Run Gaussian elimination in place on the first `mode_count` unknowns, which leaves a system of the others."""
    for pivot in range(mode_count):
        pivot_row = system[pivot, pivot + 1 :]
        for index in range(pivot + 1, len(system)):
            factor, row = system[index, pivot] / system[pivot, pivot], system[index, pivot + 1 :]
            for column in range(len(row)):
                row[column] -= factor * pivot_row[column]


@njit(fastmath=True, error_model="numpy")
def _run_coordinate_descent(hessian: Floats, gradient: Floats, weights: Floats, limit_indices: Ints) -> None:
    """Run coordinate descent in place. A weight is from 0 to 1, or to the weight that `limit_indices` names."""
    for _ in range(_MAX_SWEEPS):
        max_step = 0.0
        for index in range(len(weights)):
            limit = 1.0 if limit_indices[index] < 0 else weights[limit_indices[index]]
            step = min(max(weights[index] - gradient[index] / hessian[index, index], 0.0), limit) - weights[index]
            if step != 0:
                weights[index] += step
                max_step = max(max_step, abs(step))
                for column in range(len(weights)):
                    gradient[column] += step * hessian[index, column]
        if max_step < _TOLERANCE:
            break

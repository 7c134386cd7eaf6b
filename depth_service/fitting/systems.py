"""Kernels that build and solve the linear system of one Gauss-Newton step. `NormalEquations` is their interface.

A `System` has a (P + 1, P) matrix, the (K,) identity, and each view's vector. The matrix is the Hessian, of which
only the upper triangle is read, and the gradient as its last row.
The P parameters are the identity coefficients, then each view's pose and expression.
"""

import numpy as np
from numba import njit

from depth_service.fitting.view_vectors import (
    EXPRESSION,
    FOCAL_PX,
    INVERSE_DEPTH,
    INVERSE_DEPTH_PARAMETER,
    POSE_PARAMETER_COUNT,
    apply_step,
    clamp_inverse_depth,
)
from depth_service.geometry.linear_algebra import compute_gram_matrix, solve_positive_definite
from rilievo.arrays import Floats, Ints

System = tuple[Floats, Floats, Floats]
_DAMPING = 1e-4


@njit(inline="always")
def _get_view_offset(identity: Floats, views: Floats, index: int) -> int:
    return int(len(identity) + index * (POSE_PARAMETER_COUNT + views.shape[1] - EXPRESSION))


@njit(cache=True, nogil=True, fastmath=True)
def create_system(identity: Floats, views: Floats, prior_mean: Floats, prior_precision: Floats) -> System:
    """Return the system with only a Gaussian prior on the leading identity coefficients."""
    size = _get_view_offset(identity, views, len(views))
    matrix = np.zeros((size + 1, size))
    for row in range(len(prior_mean)):
        total = 0.0
        for column in range(len(prior_mean)):
            matrix[row, column] = prior_precision[row, column]
            total += prior_precision[row, column] * (identity[column] - prior_mean[column])
        matrix[size, row] = total
    for row in range(size):
        matrix[row, row] += _DAMPING
    return matrix, identity, views


@njit(cache=True, nogil=True)
def add_rows(system: System, view_indices: Ints, rows: Floats) -> None:
    """Add the least-squares `rows`: the Jacobian columns of `NormalEquations.add_residuals`, and the residual."""
    (matrix, identity, views), gram = system, compute_gram_matrix(rows)
    count, indices = rows.shape[1] - 1, np.empty(rows.shape[1], np.uint64)
    view_size = (count - len(identity)) // len(view_indices)
    for column in range(count):
        coefficient = column - POSE_PARAMETER_COUNT
        if 0 <= coefficient < len(identity):
            indices[column] = coefficient
        else:
            position, index = divmod(column - len(identity) * (coefficient >= 0), view_size)
            indices[column] = _get_view_offset(identity, views, view_indices[position]) + index
    for row in range(count):
        matrix[-1, indices[row]] += gram[row, count]
        for column in range(row, count):
            matrix[min(indices[row], indices[column]), max(indices[row], indices[column])] += gram[row, column]


@njit(cache=True)
def add_expression_prior(system: System, index: int, std: float, mean: Floats, other_index: int) -> None:
    """Add an isotropic Gaussian prior on a view's expression. An empty `mean` is 0.

    Unless `other_index` is negative, `mean` is that view's expression, and so also a parameter.
    """
    matrix, identity, views = system
    offset = _get_view_offset(identity, views, index) + POSE_PARAMETER_COUNT
    other_offset = _get_view_offset(identity, views, other_index) + POSE_PARAMETER_COUNT
    for k in range(views.shape[1] - EXPRESSION):
        matrix[offset + k, offset + k] += 1 / (std * std)
        matrix[-1, offset + k] += (views[index, EXPRESSION + k] - (mean[k] if len(mean) else 0.0)) / (std * std)
        if other_index >= 0:
            matrix[offset + k, other_offset + k] -= 1 / (std * std)


@njit(cache=True, error_model="numpy")
def add_inverse_depth_prior(system: System, index: int, mean: float, std: float) -> None:
    """Add a Gaussian prior on a view's inverse depth, in 1/m."""
    matrix, identity, views = system
    parameter = _get_view_offset(identity, views, index) + INVERSE_DEPTH_PARAMETER
    matrix[parameter, parameter] += 1 / (std * std)
    matrix[-1, parameter] += (views[index, INVERSE_DEPTH] - mean) / (std * std)


@njit(cache=True, nogil=True)
def _compute_step(matrix: Floats, step: Floats) -> bool:
    for index in range(len(step)):
        step[index] = -matrix[-1, index]
    return solve_positive_definite(matrix, step)


@njit(cache=True, nogil=True)
def solve_system(system: System) -> bool:
    """Apply the step to the identity and the views in place. Return False if it has no finite solution."""
    matrix, identity, views = system
    step = np.empty(matrix.shape[1])
    is_finite = _compute_step(matrix, step)
    # Enforce the inverse depth bounds by solving again: clamping afterwards would leave the pose compensating for the
    # unclamped step.
    for index in range(len(views)):
        parameter = _get_view_offset(identity, views, index) + INVERSE_DEPTH_PARAMETER
        proposed = views[index, INVERSE_DEPTH] + step[parameter]
        clamped = clamp_inverse_depth(views[index], proposed)
        if is_finite and not views[index, FOCAL_PX] and clamped != proposed:
            add_inverse_depth_prior(system, index, clamped, 1e-4 * clamped)
            is_finite = _compute_step(matrix, step)
    for index in range(len(identity)):
        identity[index] += step[index]
    for index in range(len(views)):
        apply_step(views[index], step[_get_view_offset(identity, views, index) :])
    return is_finite

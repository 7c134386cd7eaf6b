"""Fits the morphable model to the x and y of landmarks. Their z is unused: it is no better than a constant shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import njit

from depth_service.fitting import systems, view_vectors
from depth_service.fitting.equations import FitState, IdentityPrior, NormalEquations
from depth_service.fitting.view import ViewParameters
from depth_service.fitting.view_vectors import EXPRESSION, FOCAL_PX, HEIGHT, INVERSE_DEPTH, SCALE, WIDTH, X_MM, Y_MM
from depth_service.geometry.cameras import solve_similarity
from depth_service.morphable_model.face_pack import LandmarkArrays, LandmarkModel
from rilievo.arrays import Floats
from rilievo.errors import BadFitError

_MAX_ITERATIONS, _OFF_AXIS_RADIANS, _TOLERANCE_RADIANS = 8, 0.25, 0.03
_INVERSE_DEPTH_RELATIVE_STD = 2 / 3  # of the prior for portraits, as a fraction of its mean
_NO_PREDICTION = np.zeros(0)


@dataclass(frozen=True)
class LandmarkObservation:
    """The landmarks detected in one image, with the image's size and focal length, if known."""

    landmarks: Floats  # (468, 3) pixels
    size: tuple[int, int]  # image width and height in pixels
    focal_px: float | None = None


def fit_landmarks(model: LandmarkModel, observations: Sequence[LandmarkObservation], iterations: int = 3) -> FitState:
    """Fit one identity, and a pose, camera and expression for each observation, in at least `iterations` steps."""
    prior = IdentityPrior.get_standard_normal(model.points.identity_count)
    initial = prior.mean.copy(), np.array([_initialize_vector(model, observation) for observation in observations])
    landmarks = [observation.landmarks for observation in observations]
    return _run_steps(model, landmarks, initial, prior, _NO_PREDICTION, (iterations, _MAX_ITERATIONS))


def fit_view(model: LandmarkModel, landmarks: Floats, view: ViewParameters, iterations: int) -> ViewParameters:
    """Return `view` after exactly `iterations` steps toward the (468, 3) `landmarks`. `model` has no identity basis."""
    prior = IdentityPrior.get_standard_normal(0)
    initial = FitState(prior.mean, (view,)).to_arrays()
    return _run_steps(model, [landmarks], initial, prior, _NO_PREDICTION, (iterations, iterations)).views[0]


def refine_prediction(
    model: LandmarkModel, observation: LandmarkObservation, prediction: FitState, prior: IdentityPrior
) -> FitState:
    """Refine a predicted single-view fit, whose pose is approximately correct, against its landmarks."""
    initial, predicted_view = prediction.to_arrays(), prediction.views[0].vector
    return _run_steps(model, [observation.landmarks], initial, prior, predicted_view, (1, _MAX_ITERATIONS))


def build_refinement_equations(
    model: LandmarkModel, observation: LandmarkObservation, prediction: FitState, prior: IdentityPrior, fit: FitState
) -> NormalEquations:
    """Return the landmark residuals and the priors of `refine_prediction`, linearised at `fit`."""
    equations = NormalEquations(fit, prior)
    add_landmark_residuals(equations, 0, model, observation.landmarks)
    add_predicted_view_prior(equations, 0, prediction.views[0])
    return equations


def initialize_view(model: LandmarkModel, observation: LandmarkObservation) -> ViewParameters:
    """Return an initial view from the similarity transform between the mean face and the 3D landmarks."""
    return ViewParameters.from_vector(_initialize_vector(model, observation))


def _initialize_vector(model: LandmarkModel, observation: LandmarkObservation) -> Floats:
    view = np.zeros(EXPRESSION + model.points.expression_count)
    (view[WIDTH], view[HEIGHT]), view[FOCAL_PX] = observation.size, observation.focal_px or 0
    if not _align_mean_face(view, model.arrays, np.ascontiguousarray(observation.landmarks, float)):
        raise BadFitError("The face's landmarks are collinear. Use a clear photo, taken from the front.")
    return view


@njit(cache=True, error_model="numpy")
def _align_mean_face(view: Floats, model: LandmarkArrays, landmarks: Floats) -> bool:
    """Set the pose in the vector `view`. Return False if the `landmarks` do not determine one."""
    indices, mean = model[2:4]
    scale, rotation, (x, y, _) = solve_similarity(mean, landmarks[indices])
    for index in range(X_MM):
        view[index] = rotation[index // 3, index % 3]
    view[X_MM], view[Y_MM] = (x - (view[WIDTH] - 1) / 2) / scale, (y - (view[HEIGHT] - 1) / 2) / scale
    view[SCALE] = scale
    view_vectors.set_inverse_depth(view, view_vectors.compute_default_inverse_depth(view))
    return bool(scale)


def add_landmark_residuals(
    equations: NormalEquations, index: int, model: LandmarkModel, landmarks: Floats, weight: float = 1.0
) -> None:
    """Add the reprojection residuals of the (468, 3) `landmarks`, in pixels, for view `index`, scaled by `weight`."""
    _add_landmark_rows(equations.system, index, model.arrays, np.array(landmarks, float, order="C"), float(weight))


def add_predicted_view_prior(equations: NormalEquations, index: int, prediction: ViewParameters) -> None:
    """Add priors on a view's expression and inverse depth around `prediction`, weaker for a stronger expression."""
    _add_view_priors(equations.system, index, prediction.vector)


def compute_reprojection_error_mm(
    model: LandmarkModel, identity: Floats, view: ViewParameters, landmarks: Floats
) -> float:
    """Return the mean distance, in mm on the face, between the (468, 3) `landmarks` and their fitted projections."""
    padded = np.zeros(model.points.identity_count)
    padded[: len(identity)] = identity
    return compare_landmarks(model.arrays, padded, view.vector, np.ascontiguousarray(landmarks, float))[1]


@njit(cache=True, error_model="numpy")
def compare_landmarks(model: LandmarkArrays, identity: Floats, view: Floats, landmarks: Floats) -> tuple[Floats, float]:
    """Return the (N, 3) mm along the head's axes from the fitted points to `landmarks`, and the reprojection error.

    The origin of the landmarks' z is arbitrary, so the mean offset along the camera's axis is removed.
    """
    mean, basis, indices = model[:3]
    residuals = view_vectors.project_points(view, view_vectors.evaluate_points(view, mean, basis, identity))
    mean_z = mean_distance = 0.0
    for point in range(len(residuals)):
        for axis in range(3):
            residuals[point, axis] = (landmarks[indices[point], axis] - residuals[point, axis]) / view[SCALE]
        mean_z += residuals[point, 2] / len(residuals)
        mean_distance += math.hypot(residuals[point, 0], residuals[point, 1]) / len(residuals)
    for point in range(len(residuals)):
        x, y, z = residuals[point, 0], residuals[point, 1], residuals[point, 2] - mean_z
        for axis in range(3):
            residuals[point, axis] = x * view[axis] + y * view[3 + axis] + z * view[6 + axis]
    return residuals, mean_distance


def _run_steps(
    model: LandmarkModel,
    landmarks: Sequence[Floats],
    arrays: tuple[Floats, Floats],
    prior: IdentityPrior,
    prediction: Floats,
    iteration_range: tuple[int, int],
) -> FitState:
    """Iterate from `arrays`, which are those of `FitState.to_arrays`, and overwrite them."""
    points = np.array(landmarks, float, order="C")
    is_finite = _iterate_steps(model.arrays, points, *arrays, *prior.to_arrays(), prediction, *iteration_range)
    return FitState.from_arrays(*arrays, is_finite=is_finite)


@njit(cache=True, nogil=True)
def _iterate_steps(
    model: LandmarkArrays,
    landmarks: Floats,
    identity: Floats,
    views: Floats,
    prior_mean: Floats,
    prior_precision: Floats,
    prediction: Floats,
    min_iterations: int,
    max_iterations: int,
) -> bool:
    """Update `identity` and `views` until the off-axis rotations converge. Return False if a step is not finite.

    Far from the optical axis, the focal length also rotates and stretches the face, which requires more iterations.
    """
    rotations, is_off_axis = np.empty((len(views), 2)), False
    for iteration in range(1, max_iterations + 1):
        system = systems.create_system(identity, views, prior_mean, prior_precision)
        for index in range(len(views)):
            x, y = rotations[index, 0], rotations[index, 1] = view_vectors.compute_off_axis_rotation(views[index])
            is_off_axis |= iteration == 1 and math.hypot(x, y) > _OFF_AXIS_RADIANS
            # The network's errors are correlated across images of one person, so the total weight is held constant.
            _add_landmark_rows(system, index, model, landmarks[index], 1 / math.sqrt(len(views)))
            _add_view_priors(system, index, prediction)
        if not systems.solve_system(system):
            return False
        has_converged = iteration >= min_iterations + 2 * is_off_axis
        for index in range(len(views)):
            x, y = view_vectors.compute_off_axis_rotation(views[index])
            has_converged &= math.hypot(x - rotations[index, 0], y - rotations[index, 1]) < _TOLERANCE_RADIANS
        if has_converged:
            break
    return True


@njit(cache=True, nogil=True, error_model="numpy")
def _add_landmark_rows(
    system: systems.System, index: int, model: LandmarkArrays, landmarks: Floats, weight: float
) -> None:
    (mean, basis, indices, mean_points, normals, noise_mm), view = model, system[2][index]
    points = view_vectors.evaluate_points(view, mean, basis, system[1])
    weights = view_vectors.compute_view_cosines(view, mean_points, normals)
    for point in range(len(points)):
        # Landmarks that face away from the camera are extrapolated by the network, so they get less weight.
        weights[point] = weight * min(max(1 + 1.5 * weights[point], 0.25), 1.0) / (noise_mm[point] * view[SCALE])
    pixels, rows = (
        view_vectors.project_points(view, points),
        view_vectors.compute_jacobian(view, points, basis, weights),
    )
    for point in range(len(points)):
        for axis in range(2):
            rows[point, axis, -1] = weights[point] * (pixels[point, axis] - landmarks[indices[point], axis])
    systems.add_rows(system, np.full(1, index), rows.reshape(2 * len(points), rows.shape[2]))


@njit(cache=True, nogil=True)
def _add_view_priors(system: systems.System, index: int, prediction: Floats) -> None:
    """Add the priors around the view vector `prediction`, or if that is empty, those of a portrait."""
    view, squared_norm = prediction if len(prediction) else system[2][index], 0.0
    for value in view[EXPRESSION:]:
        squared_norm += value * value
    if len(prediction):
        expression_std, mean, relative_std = 0.03 + 0.15 * math.sqrt(squared_norm), prediction[INVERSE_DEPTH], 0.2
    else:
        # Most faces are near neutral, so the standard deviation is small, and grows with the expression.
        expression_std, relative_std = math.sqrt(0.12 + 0.12 * squared_norm), _INVERSE_DEPTH_RELATIVE_STD
        mean = view_vectors.compute_default_inverse_depth(view)
    systems.add_expression_prior(system, index, expression_std, prediction[EXPRESSION:], -1)
    systems.add_inverse_depth_prior(system, index, mean, relative_std * mean)

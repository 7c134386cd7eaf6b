"""Fits the pose and the expression of one video frame, given the subject's identity."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from depth_service.detection.landmarks import Landmarks
from depth_service.fitting import landmark_fit
from depth_service.fitting.expression.solver import ExpressionSolver
from depth_service.fitting.view import ViewParameters
from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.fitted_face import Expression
from depth_service.morphable_model.model import LinearShapeModel
from rilievo.arrays import Floats
from rilievo.errors import BadFitError

_ITERATIONS, _MAX_REPROJECTION_ERROR_MM, _MAX_WARM_START_MM = 3, 4.5, 8.0
_NO_IDENTITY = np.zeros(0)


@dataclass(frozen=True)
class FrameFit:
    """The result for one frame."""

    view: ViewParameters  # the pose, and the coefficients of the template's leading expression components
    expression: Expression | None  # None if the pack has no blendshapes
    points: Floats  # (468, 3) the landmarks that were fitted


class FrameSolver:
    """Fits the frames of one subject. It keeps no state, and no frame constrains the next, so there is no lag."""

    def __init__(
        self, pack: FacePack, solver: ExpressionSolver | None, identity: Floats, hidden_regions: Collection[str] = ()
    ) -> None:
        """Take the pack's expression `solver`, if it has one, and the subject's (K,) `identity` coefficients.

        The `hidden_regions` stay at rest in every frame.
        """
        self._hidden_regions = hidden_regions
        points = pack.full_landmark_model.points
        expression_basis = np.ascontiguousarray(points.basis[..., points.identity_count :])
        subject_points = LinearShapeModel(points.evaluate(identity), expression_basis, 0)
        self._model = replace(pack.full_landmark_model, points=subject_points)
        self._subject = solver.bind_subject(pack.template.compute_neutral(identity)) if solver else None

    def solve_frame(
        self, landmarks: Landmarks, size: tuple[int, int], focal_px: float, previous: FrameFit | None = None
    ) -> FrameFit | None:
        """Fit a frame of `size` (width, height) whose principal point is its centre. Return None if nothing fits.

        The fit of a `previous` frame saves two thirds of the iterations if the face has hardly moved since.
        """
        model, points = self._model, landmarks.points
        if previous and _is_near(previous, points, size, focal_px):
            view, iteration_count = previous.view, 1
        else:
            observation = landmark_fit.LandmarkObservation(points, size, focal_px)
            view, iteration_count = landmark_fit.initialize_view(model, observation), _ITERATIONS
        try:
            view = landmark_fit.fit_view(model, points, view, iteration_count)
        except BadFitError:
            return None
        error_mm = landmark_fit.compute_reprojection_error_mm(model, _NO_IDENTITY, view, points)
        if not error_mm < _MAX_REPROJECTION_ERROR_MM:
            return None
        expression = self._subject.solve(landmarks, view, self._hidden_regions) if self._subject else None
        return FrameFit(view, expression, points)


def _is_near(previous: FrameFit, points: Floats, size: tuple[int, int], focal_px: float) -> bool:
    """Return whether one Gauss-Newton step from `previous` converges for the (468, 3) landmarks `points`."""
    view = previous.view
    is_same_camera = (view.size, view.known_focal_px) == (size, focal_px)
    return is_same_camera and bool(np.abs(points - previous.points).max() < _MAX_WARM_START_MM * view.scale)

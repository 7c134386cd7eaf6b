"""The stage that solves the blendshapes, gaze and pupil distance of a fitted capture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from depth_service.detection.detector import FaceDetector
from depth_service.detection.landmarks import Landmarks
from depth_service.detection.observations import Capture, FaceObservation
from depth_service.fitting.equations import FitState
from depth_service.fitting.expression import pupil_distance
from depth_service.fitting.expression.solver import ExpressionSolver
from depth_service.fitting.guided import FitResult
from depth_service.fitting.view import ViewParameters
from depth_service.inference.sessions import MediaPipeSessions
from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.fitted_face import Expression
from depth_service.quality.issues import IssueCode, QualityReport
from rilievo.arrays import Floats
from rilievo.schemas.blendshapes import BLENDSHAPE_INDICES, SIDES

# A photo does not determine scale, so it is the mean for the shape. The mesh's own pupils are less accurate than
# detected ones.
PRIOR_SCALE_ERROR, MESH_PUPIL_SCALE_ERROR = 0.05, 0.02
_SMILES, _SMILE_WEIGHTS = [BLENDSHAPE_INDICES[f"mouthSmile{side}"] for side in SIDES], (0.15, 0.35)
_LIPS = [13, 14]  # the landmarks of their inner edges, on the midline
_NO_PUPILS = np.full((2, 2), np.nan)


@dataclass(frozen=True)
class ExpressionStage:
    """With a pack that has no expression model, views keep their expression and have no blendshapes."""

    pack: FacePack
    detector: FaceDetector
    solver: ExpressionSolver | None

    @classmethod
    def from_pack(cls, sessions: MediaPipeSessions, pack: FacePack) -> "ExpressionStage":
        """Construct the solver of `pack`."""
        solver = ExpressionSolver(pack.template, pack.expression_model) if pack.expression_model else None
        return cls(pack, FaceDetector(sessions, pack.landmarks), solver)

    def solve_capture(
        self, capture: Capture, result: FitResult, quality: QualityReport, neutral: Floats
    ) -> tuple[Sequence[ViewParameters], Sequence[Expression | None]]:
        """Return the views with the coefficients to render, and the expressions, with pupils in each photo.

        `neutral` has the (V, 3) vertices of `result.identity`. A profile view takes the most frontal view's expression.
        """
        if not self.solver:
            return result.views, [None] * len(result.views)
        subject, solved = self.solver.bind_subject(neutral), {}
        for index, (face, view) in enumerate(zip(capture.observations, result.views, strict=True)):
            if isinstance(face.features, Landmarks):
                expression = subject.solve(face.features, view, find_hidden_regions(face, quality))
                solved[index] = replace(expression, pupils_px=face.to_photo_points(expression.pupils_px))
        expressions = list(solved.values())
        if len(solved) < len(result.views):
            frontal = expressions[FitState(result.identity, tuple(result.views[i] for i in solved)).most_frontal_index]
            expressions = [solved.get(i, replace(frontal, pupils_px=_NO_PUPILS)) for i in range(len(result.views))]
        views = []
        for view, expression in zip(result.views, expressions, strict=True):
            weights = expression.blendshapes
            coefficients = subject.compute_coefficients(weights)
            # The view's own expression has the more accurate depth if stereo refined it, and in a smile, which the
            # prior learned from real photos.
            fraction = 1.0 if len(result.views) > 1 else np.interp(weights[_SMILES].min(), _SMILE_WEIGHTS, (0, 1))
            if fraction:
                coefficients += fraction * (self.solver.add_blinks(neutral, view.expression, weights) - coefficients)
            views.append(replace(view, expression=coefficients))
        return views, expressions

    def compute_scale(
        self,
        capture: Capture,
        views: Sequence[ViewParameters],
        expressions: Sequence[Expression | None],
        neutral: Floats,
        ipd_mm: float | None,
    ) -> tuple[float, float]:
        """Return the factor that gives the (V, 3) face `neutral` the pupil distance `ipd_mm`, and its relative error.

        `views` and `expressions` are the results of `solve_capture`. Without `ipd_mm`, the factor is 1.
        """
        if not ipd_mm:
            return 1.0, PRIOR_SCALE_ERROR
        mesh_distance_mm = self.pack.template.measure_pupil_distance_mm(neutral)
        if not self.solver:
            return ipd_mm / mesh_distance_mm, MESH_PUPIL_SCALE_ERROR
        subject, measurements = self.solver.bind_subject(neutral), []
        for face, view, expression in zip(capture.observations, views, expressions, strict=True):
            if expression and np.isfinite(expression.pupils_px).all():
                pupils_px = pupil_distance.refine_irises(self.detector, face)
                measurements.append(pupil_distance.measure_pupil_distance(subject, pupils_px, expression.gaze, view))
        distance = pupil_distance.combine_pupil_distances(mesh_distance_mm, measurements)
        return ipd_mm / distance.value_mm, round(distance.std_mm / distance.value_mm, 3)


def find_hidden_regions(face: FaceObservation, quality: QualityReport) -> set[str]:
    """Return which of `eyes`, `nose` and `mouth` are occluded. A mouth is also hidden if it is outside the image."""
    issues = quality.select_issues(face.input_index)
    regions = {name for issue in issues if issue.code is IssueCode.OCCLUDED for name in issue.related_names}
    is_cropped = any(issue.code is IssueCode.CROPPED_FACE for issue in issues)
    if is_cropped and not face.image.contains_points(face.landmarks.points[_LIPS]).all():
        regions.add("mouth")
    return regions

"""Solves the expression of one image, given the subject's neutral shape and the pose."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from depth_service.detection.landmarks import Landmarks
from depth_service.fitting.expression.eyes import IS_EYE_SHAPE, solve_eyes, summarize_eyes
from depth_service.fitting.expression.weights import WeightSolver
from depth_service.fitting.view import ViewParameters
from depth_service.morphable_model.expression_model import ExpressionModel
from depth_service.morphable_model.eyelids import BLINK_INDICES
from depth_service.morphable_model.fitted_face import Expression
from depth_service.morphable_model.model import MorphableModel
from rilievo.arrays import Floats
from rilievo.schemas.blendshapes import BLENDSHAPE_NAMES

_IS_MOUTH_SHAPE = np.array([name.startswith(("jaw", "mouth", "nose")) for name in BLENDSHAPE_NAMES])


class ExpressionSolver:
    """The solver for one pack's template, which must have `eyelids`. It is thread-safe."""

    def __init__(self, template: MorphableModel, model: ExpressionModel) -> None:
        assert template.blendshapes is not None
        assert template.eyelids is not None
        self.template, self.model, self.eyelids = template, model, template.eyelids
        shapes = model.anchors.interpolate(template.blendshapes.transpose(1, 2, 0))
        self.eyeball_offset = np.array(model.eyeball_offset, float)
        self.weight_solver = WeightSolver(model, shapes, model.anchors.interpolate(template.normals))

    def bind_subject(self, neutral: Floats) -> "SubjectSolver":
        """Return the solver for the face with the (V, 3) `neutral` vertices in mm."""
        points = (self.model.anchors.interpolate(neutral) + self.model.offsets).astype(float)
        return SubjectSolver(self, points, self.eyelids.compute_corrective_matrix(neutral))

    def add_blinks(self, neutral: Floats, expression: Floats, weights: Floats) -> Floats:
        """Return the coefficients `expression` of the (V, 3) face `neutral`, extended by the blinks of (52,) `weights`.

        The blinks are adapted to the face with that expression, so they close whatever opening it leaves.
        """
        blinks, other_weights = np.zeros_like(weights), weights.copy()
        other_weights[BLINK_INDICES] = 0
        openings = (1 - self.eyelids.closures @ other_weights).clip(1e-3)
        blinks[BLINK_INDICES] = (weights[BLINK_INDICES] / openings).clip(0, 1)
        posed = neutral + self.template.compute_expression_offsets(expression)
        coefficients = self.bind_subject(posed).compute_coefficients(blinks)
        coefficients[: len(expression)] += expression
        return coefficients


@dataclass(frozen=True)
class SubjectSolver:
    """Solves the expressions of one subject. It keeps no state between images."""

    solver: ExpressionSolver
    points: Floats  # (N, 3) the model's landmarks on the neutral face, in mm
    corrective_matrix: Floats  # (52, C)

    def solve(self, landmarks: Landmarks, view: ViewParameters, hidden_regions: Collection[str] = ()) -> Expression:
        """Return the expression that the attention network's `landmarks` show. `view.expression` is unused.

        If `hidden_regions` has `eyes`, they are left open and look straight ahead. A hidden `mouth` is left at rest.
        """
        assert landmarks.irises is not None
        model, camera, pupils_px = self.solver.model, view.camera, landmarks.irises[::-1, 0, :2]
        rays = (landmarks.points[model.landmark_indices, :2] - camera.centre) / camera.focal_px
        iris_rays = np.ascontiguousarray((pupils_px - camera.centre) / camera.focal_px)
        pose = np.ascontiguousarray(view.rotation, float), view.pose.translation
        weights = self.solver.weight_solver.solve(self.points, rays, *pose)
        if "mouth" in hidden_regions:
            weights[_IS_MOUTH_SHAPE] = 0
        if "eyes" in hidden_regions:
            return Expression(weights * ~IS_EYE_SHAPE, np.zeros((2, 2)), np.full((2, 2), math.nan))
        summaries, closures = (summarize_eyes(self.points), summarize_eyes(rays)), self.solver.eyelids.closures
        eyeball_offset, pixel_mm = self.solver.eyeball_offset, 1 / float(view.scale)
        gaze, is_visible = solve_eyes(weights, *summaries, iris_rays, pose, eyeball_offset, closures, pixel_mm)
        return Expression(weights, gaze, pupils_px * [[1.0 if value else math.nan] for value in is_visible])

    def compute_coefficients(self, weights: Floats) -> Floats:
        """Convert (..., 52) blendshape weights to the template's expression coefficients for this subject."""
        return np.concatenate([weights @ self.solver.template.blendshape_matrix, weights @ self.corrective_matrix], -1)

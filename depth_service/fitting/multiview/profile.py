"""Fits the morphable model to the silhouette in a profile image."""

import itertools

import numpy as np
import scipy

from depth_service.detection.silhouette import ProfileSilhouette
from depth_service.fitting.equations import FitState, IdentityPrior, NormalEquations
from depth_service.fitting.view import ViewParameters
from depth_service.fitting.view_vectors import DEFAULT_INVERSE_DEPTH, ROTATION
from depth_service.geometry.cameras import FACING_CAMERA, build_head_rotation
from depth_service.morphable_model.model import MorphableModel, find_nearest_anchors
from rilievo.arrays import Array, Floats

# The tolerated distance of a detected keypoint from the fit, and the cost per unit of squared identity change.
_KEYPOINT_TOLERANCE_MM, _IDENTITY_PENALTY_MM = 12.0, 0.01
_SILHOUETTE_NOISE_MM, _ROTATION_STD_RADIANS = 0.45, 0.1


class ProfileModel:
    """Cross-sections of the morphable model along its midline, from the forehead to under the chin."""

    def __init__(self, template: MorphableModel) -> None:
        """Sample the cross-sections from the model's surface."""
        mean, regions = template.surface.mean, template.regions
        midline = np.flatnonzero(template.mirror_indices == np.arange(len(mean)))
        line = mean[midline[np.argsort(-template.uv[midline, 1])]]
        line = line[(line[:, 1] < regions.forehead_y_mm) & ((line[:, 1] > 0) | (line[:, 2] > regions.under_chin_z_mm))]
        targets = line[:, None] + np.outer(regions.profile_x_offsets_mm, (1, 0, 0))
        anchors = find_nearest_anchors(mean, template.triangles, targets.reshape(-1, 3))
        self.points, self.section_size = template.surface.sample_anchors(anchors), len(regions.profile_x_offsets_mm)
        mouth = line[np.abs(line[:, 1] - regions.mouth_y_mm).argmin()]
        # (3, 3) the eye, the nose tip and the mouth.
        self.keypoints = np.array([template.pupils.interpolate(mean).mean(axis=0), (0, 0, 0), mouth])

    def initialize_fit(
        self, silhouette: ProfileSilhouette, identity: Floats, size: tuple[int, int], focal_px: float | None
    ) -> tuple[FitState, float]:
        """Fit the profile image alone, starting from several scales and roll angles.

        Args:
            silhouette: The detected contour.
            identity: (K,) prior mean of the identity coefficients.
            size: Image width and height in pixels.
            focal_px: Focal length, if known.

        Returns:
            The best single-view fit, and its mean distance from the silhouette in mm.
        """

        def project_to_complex(points: Floats) -> Array:
            return silhouette.direction * points[:, 2] - 1j * points[:, 1]

        contour, detected = silhouette.points @ (1, 1j), silhouette.keypoints @ (1, 1j)
        similarity = np.polyfit(project_to_complex(self.keypoints), detected, 1)[0]
        near_nose = np.abs(contour - detected[1]) < 15 * abs(similarity) + np.abs(contour - detected[1]).min()
        tip = contour[near_nose][(silhouette.direction * contour[near_nose].real).argmax()]
        model_tip = self.points.evaluate(identity)[np.linalg.norm(self.points.mean, axis=1).argmin()]
        candidates, expression = [], np.zeros(self.points.expression_count)
        for scale_factor, roll in itertools.product((0.85, 1, 1.18), (-9, 9)):
            scale = scale_factor * abs(similarity)
            rotation = FACING_CAMERA @ build_head_rotation(90 * silhouette.direction, 0, roll)
            translation = (np.array([tip.real, tip.imag]) - (np.array(size) - 1) / 2) / scale
            translation -= (rotation @ model_tip)[:2]
            view = ViewParameters(rotation, translation, scale, DEFAULT_INVERSE_DEPTH, expression, size, focal_px)
            candidates.append(self._fit_silhouette(FitState(identity, (view.clamp(),)), silhouette))

        def compute_cost(candidate: tuple[FitState, float]) -> float:
            fit, error_mm = candidate
            offsets = fit.views[0].to_screen(self.keypoints)[:, :2] - silhouette.keypoints
            excess_mm = np.maximum(np.hypot(*offsets.T) / fit.views[0].scale - _KEYPOINT_TOLERANCE_MM, 0)
            identity_penalty_mm = _IDENTITY_PENALTY_MM * np.sum((fit.identity - identity) ** 2)
            return float(error_mm + identity_penalty_mm + 0.05 * excess_mm.sum())

        return min(candidates, key=compute_cost)

    def _fit_silhouette(self, initial: FitState, silhouette: ProfileSilhouette) -> tuple[FitState, float]:
        """Anneal the identity prior and the outlier threshold, so that the pose converges before the shape."""
        fit = initial
        for outlier_mm, stiffness in zip(np.geomspace(12, 2, 8), np.geomspace(300, 2, 8), strict=True):
            equations = NormalEquations(fit, IdentityPrior(initial.identity, stiffness * np.eye(len(fit.identity))))
            equations.add_expression_prior(0, 0.01)
            equations.add_inverse_depth_prior(0, fit.views[0].default_inverse_depth, 0.01)
            distances_mm = self.add_residuals(equations, 0, silhouette, outlier_mm)
            fit = equations.solve()
        return fit, float(np.minimum(distances_mm, 5).mean())

    def add_residuals(
        self, equations: NormalEquations, index: int, silhouette: ProfileSilhouette, outlier_mm: float
    ) -> Floats:
        """Add the silhouette residuals of view `index`, and return each section's distance from the contour in mm."""
        fit, view = equations.fit, equations.fit.views[index]
        screen = view.to_screen(self.points.evaluate(fit.identity, view.expression))
        sections = screen[:, :2].reshape(-1, self.section_size, 2)
        outward = np.gradient(sections[:, 0], axis=0)[:, ::-1] * (silhouette.direction, -silhouette.direction)
        outward /= np.linalg.norm(outward, axis=1, keepdims=True)
        outermost = np.einsum("sac,sc->sa", sections, outward).argmax(axis=1)
        indices = np.arange(len(sections)) * self.section_size + outermost
        pixels, jacobian = view.linearize(self.points[indices], fit.identity)
        # Match by both position and normal, so that the upper and lower lips are not swapped.
        normal_weight = 2 * outlier_mm * view.scale
        tree = scipy.spatial.KDTree(np.c_[silhouette.points, normal_weight * silhouette.normals])
        _, nearest = tree.query(np.c_[pixels, normal_weight * outward])
        normals, offsets = silhouette.normals[nearest], (pixels - silhouette.points[nearest]) / view.scale
        weights = silhouette.is_skin[nearest] / (1 + (offsets**2).sum(axis=1) / outlier_mm**2) / _SILHOUETTE_NOISE_MM
        rows = np.einsum("sc,scp->sp", (normals * (weights / view.scale)[:, None]).astype(np.float32), jacobian)
        equations.add_residuals([index], rows, (offsets * normals).sum(axis=1) * weights)

        # A silhouette barely constrains small rotations, so a prior aligns the head's x axis with the line of sight.
        line_of_sight = view.pose.translation / np.linalg.norm(view.pose.translation)
        x_axis = view.rotation[:, 0]
        rows = np.zeros((3, rows.shape[1]), np.float32)
        rows[:, ROTATION] = np.cross(np.cross(np.eye(3), x_axis), line_of_sight).T / _ROTATION_STD_RADIANS
        equations.add_residuals([index], rows, np.cross(x_axis, line_of_sight) / _ROTATION_STD_RADIANS)
        return np.where(silhouette.is_skin[nearest], np.hypot(*offsets.T), _SILHOUETTE_NOISE_MM)

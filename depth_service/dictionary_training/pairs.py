"""Builds training pairs: a face's intensity and depth, both warped to the frontal view."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from depth_service.detection.detector import FaceDetector
from depth_service.fitting.landmark_fit import LandmarkObservation, compute_reprojection_error_mm, fit_landmarks
from depth_service.geometry.cameras import FACING_CAMERA, estimate_similarity
from depth_service.inference.sessions import MediaPipeSessions
from depth_service.io.pyramid import ImagePyramid
from depth_service.morphable_model.face_pack import FacePack
from depth_service.quality.photos import require_valid_fit
from depth_service.sparse_coding.frontal import GRID, FrontalWarper
from depth_service.sparse_coding.regions import compute_grid_coordinates
from rilievo.arrays import Floats, Pixels
from rilievo.errors import InvalidRequestError, NoFaceError

# A focal length at which the projection is effectively orthographic.
ORTHOGRAPHIC_FOCAL_PX = 1e6
# A point farther than this from the mean face is hair, neck or a scanner artefact.
_OUTLIER_MM = 15.0
_MIN_COVERAGE = 0.7


@dataclass(frozen=True)
class TrainingPair:
    """Aligned frontal intensity and depth of one face."""

    name: str
    intensity: Floats  # (H, W) float32
    depth_mm: Floats  # (H, W) float32 head-frame z at the mean face's size; NaN where unknown or off the face


@dataclass(frozen=True)
class Warp:
    """The mapping from each pixel of the frontal view to a source image."""

    intensity: Floats  # (H, W)
    source_coordinates: Floats  # (H, W, 2) float32 column and row
    px_per_mm: float
    to_head: Floats  # (3, 3) rotation from the image frame (right, up, toward the viewer) to the head frame

    def sample(self, image: Floats) -> Floats:
        """Resample a float32 `image` of the source's size to (H, W, ...). NaN propagates through interpolation."""
        return np.asarray(cv2.remap(image, self.source_coordinates, None, cv2.INTER_LINEAR, borderValue=(np.nan,) * 4))


@dataclass(frozen=True)
class PairBuilder:
    """Warps by landmarks, not by the ground truth, so that training has the same misalignment as inference."""

    sessions: MediaPipeSessions
    pack: FacePack

    @cached_property
    def frontal(self) -> FrontalWarper:
        """The frontal view of the pack's template."""
        return FrontalWarper(self.pack.template)

    def warp(self, label: str, photo: ImagePyramid | Pixels, focal_px: float | None = ORTHOGRAPHIC_FOCAL_PX) -> Warp:
        """Fit the first face in `photo` and warp it to the frontal view.

        Args:
            label: Name of the input in error messages.
            photo: Image pyramid, or (H, W, 3) sRGB pixels.
            focal_px: Focal length in pixels, or None to estimate it.

        Raises:
            NoFaceError: No face is detected.
            BadFitError: No face shape fits the landmarks.
        """
        photo = photo if isinstance(photo, ImagePyramid) else ImagePyramid.from_pixels(photo)
        faces = FaceDetector(self.sessions, self.pack.landmarks).detect(photo)
        if not faces:
            raise NoFaceError(f"{label} shows no face from the front.")
        model, points = self.pack.landmark_model, faces[0].points
        fit = fit_landmarks(model, [LandmarkObservation(points, (photo.width, photo.height), focal_px)])
        view = fit.views[0]
        require_valid_fit(label, compute_reprojection_error_mm(model, fit.identity, view, points))
        vertices = self.pack.template.compute_vertices(fit.identity, view.expression)
        coordinates = self.frontal.chart.interpolate(view.to_screen(vertices)[:, :2])
        intensity = self.frontal.compute_intensity([(photo, view, vertices)])
        return Warp(intensity, coordinates, view.scale, view.rotation.T @ FACING_CAMERA)

    def build_pair(self, label: str, warp: Warp, points: Floats) -> TrainingPair:
        """Align the (H, W, 3) ground-truth `points` to the mean face, iteratively rejecting outliers.

        `points` has one right-handed point per pixel of `warp`, in any pose and unit, or NaN.
        """
        mean_mm = self.frontal.mean_depth_mm
        mean = np.dstack([*compute_grid_coordinates(GRID), mean_mm])
        inliers = valid = self.frontal.face_mask & np.isfinite(points).all(axis=2)
        depth_mm, min_count = mean_mm, _MIN_COVERAGE * self.frontal.face_mask.sum()
        for max_mm in (4 * _OUTLIER_MM, 2 * _OUTLIER_MM, _OUTLIER_MM, _OUTLIER_MM):
            if inliers.sum() < min_count or not np.ptp(points[inliers], axis=0).all():
                raise InvalidRequestError(f"{label}: depth is flat, or valid on under {_MIN_COVERAGE:.0%} of the face.")
            scale, rotation, translation = estimate_similarity(points[inliers].astype(np.float64), mean[inliers])
            depth_mm = scale * np.where(valid[..., None], points, 0) @ rotation[2] + translation[2]
            inliers = valid & (np.abs(depth_mm - mean_mm) < max_mm)
        return TrainingPair(label, warp.intensity, np.where(inliers, depth_mm, np.nan).astype(np.float32))

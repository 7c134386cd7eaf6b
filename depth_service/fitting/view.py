"""Per-image fit parameters: pose, focal length and expression."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from depth_service.fitting import view_vectors
from depth_service.fitting.view_vectors import EXPRESSION, SCALE, X_MM
from depth_service.geometry.cameras import Camera, Pose
from depth_service.morphable_model.model import LinearShapeModel
from rilievo.arrays import Floats


@dataclass(frozen=True)
class ViewParameters:
    """The pose, camera and expression of one image.

    Scale and inverse depth replace focal length and distance, which a single image separates only weakly.
    """

    rotation: Floats  # (3, 3) head to camera
    translation_xy_mm: Floats  # (2,) camera-frame x and y of the head frame's origin
    scale: float  # pixels per mm at the origin's depth
    inverse_depth: float  # 1 / the origin's depth in metres
    expression: Floats
    size: tuple[int, int]  # image width and height in pixels
    known_focal_px: float | None = None

    @classmethod
    def from_vector(cls, vector: Floats) -> "ViewParameters":
        """Return the view whose `vector` is the given array, which must not change afterwards."""
        scale, inverse_depth, width, height, focal_px = vector[SCALE:EXPRESSION].tolist()
        pose = vector[:X_MM].reshape(3, 3), vector[X_MM:SCALE], scale, inverse_depth
        view = cls(*pose, vector[EXPRESSION:], (int(width), int(height)), focal_px or None)
        vars(view)["vector"] = vector  # the value of the cached property
        return view

    @cached_property
    def vector(self) -> Floats:
        """The float64 array in the layout of `view_vectors`. Copy it before changing it."""
        vector = np.empty(EXPRESSION + len(self.expression))  # unlike `np.concatenate`, this keeps the GIL
        vector[:X_MM], vector[X_MM:SCALE] = self.rotation.flat, self.translation_xy_mm
        vector[SCALE:EXPRESSION] = self.scale, self.inverse_depth, *self.size, self.known_focal_px or 0
        vector[EXPRESSION:] = self.expression
        return vector

    @cached_property
    def camera(self) -> Camera:
        """The pinhole camera, with the known focal length or else the estimated one."""
        return Camera(self.known_focal_px or 1000 * self.scale / self.inverse_depth, *self.size)

    @cached_property
    def pose(self) -> Pose:
        """The head-to-camera transform."""
        return Pose(self.rotation, np.array([*self.translation_xy_mm, 1000 / self.inverse_depth]))

    def to_screen(self, points: Floats) -> Floats:
        """Project (N, 3) head-frame points in mm to (N, 3) column, row and inverse depth (1 / z)."""
        return self.camera.to_screen(points, self.pose)

    def compute_view_cosines(self, points: Floats, normals: Floats) -> Floats:
        """Return the (N,) cosines between the normals and the directions from the points to the camera.

        `points` (in mm) and `normals` are (N, 3), in the head frame.
        """
        points, normals = np.array(points, float, order="C"), np.array(normals, float, order="C")
        return view_vectors.compute_view_cosines(self.vector, points, normals)

    def linearize(self, points: LinearShapeModel, identity: Floats) -> tuple[Floats, Floats]:
        """Return the (N, 2) pixel coordinates of `points` and their (N, 2, 7 + K) float32 Jacobian.

        The columns are the 7 pose parameters, then the K identity and expression coefficients.
        """
        view, (mean, basis) = self.vector, points.arrays
        positions = view_vectors.evaluate_points(view, mean, basis, np.array(identity, float))
        jacobian = view_vectors.compute_jacobian(view, positions, basis, np.ones(len(mean)))
        return view_vectors.project_points(view, positions)[:, :2], jacobian[..., :-1]

    def clamp(self) -> "ViewParameters":
        """Return the view with an inverse depth that matches the known focal length, or else is within bounds."""
        return replace(self, inverse_depth=view_vectors.clamp_inverse_depth(self.vector, float(self.inverse_depth)))

    @property
    def default_inverse_depth(self) -> float:
        """The prior mean of the inverse depth, in 1/m."""
        return view_vectors.compute_default_inverse_depth(self.vector)

    def with_inverse_depth(self, inverse_depth: float) -> "ViewParameters":
        """Return the view at `inverse_depth` (1/m), preserving the face's image position and apparent orientation."""
        view_vectors.set_inverse_depth(vector := self.vector.copy(), float(inverse_depth))
        return ViewParameters.from_vector(vector)

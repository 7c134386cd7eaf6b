"""The Lie Bodies decomposition of a triangle's deformation (Freifeld and Black), which defines the S3DS indicator."""

from dataclasses import dataclass

import numpy as np

from rilievo.arrays import Floats
from rilievo.errors import InvalidMeshError
from signature_service.s3ds import COLLAPSED_RATIO

# The paper's reference triangle, as an edge matrix: its corners are (0, 0, 0), (1, 0, 0) and (1, 1, 0).
REFERENCE_EDGES = np.array([[1.0, 1.0], [0.0, 1.0], [0.0, 0.0]])


@dataclass(frozen=True)
class Deformation:
    """The unique map from the reference triangle: a scaling, then an in-plane deformation, then a rotation."""

    rotation: Floats  # (..., 3, 3) R, in SO(3)
    in_plane: Floats  # (..., 2, 2) A = [[1, U], [0, L]], with L > 0
    scale: Floats  # (...) S > 0

    def compute_edges(self) -> Floats:
        """Return the deformed triangle's edge matrix [v1 - v0, v2 - v0], (..., 3, 2)."""
        planar_edges = self.in_plane @ REFERENCE_EDGES[:2] * self.scale[..., None, None]
        edges: Floats = self.rotation[..., :2] @ planar_edges
        return edges

    def indicator(self) -> Floats:
        """Return the S3DS indicator (...): the first edge's length, S, divided by the third vertex's height, S L."""
        return 1 / self.in_plane[..., 1, 1]


def decompose(corners: Floats) -> Deformation:
    """Return the deformation of each triangle in `corners` (..., 3 vertices, 3), in any unit.

    Raises:
        InvalidMeshError: A triangle is collapsed to a line or a point.
    """
    edge_1, edge_2 = (np.subtract(corners[..., i, :], corners[..., 0, :], dtype=np.float64) for i in (1, 2))
    normal = np.cross(edge_1, edge_2)
    scale, area = np.linalg.norm(edge_1, axis=-1), np.linalg.norm(normal, axis=-1)
    if not ((area * COLLAPSED_RATIO > scale**2) & (area < scale**2 * COLLAPSED_RATIO)).all():
        raise InvalidMeshError("A triangle in `corners` is collapsed to a line or a point, so it has no decomposition.")
    x_axis, z_axis = edge_1 / scale[..., None], normal / area[..., None]
    height = area / scale**2
    in_plane = np.zeros((*height.shape, 2, 2))
    in_plane[..., 0, 0], in_plane[..., 1, 1] = 1, height
    in_plane[..., 0, 1] = (edge_2 * x_axis).sum(axis=-1) / scale - 1
    return Deformation(np.stack([x_axis, np.cross(z_axis, x_axis), z_axis], axis=-1), in_plane, np.asarray(scale))

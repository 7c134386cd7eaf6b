"""The morphable face model: one surface with linear identity and expression bases, in head-frame mm."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy
from numba import njit

from depth_service.morphable_model.eyelids import EyelidModel
from depth_service.morphable_model.regions import FaceRegions
from rilievo.arrays import Floats, Ints
from rilievo.io.meshes.mesh import compute_vertex_normals

_NEGLIGIBLE_WEIGHT = 1e-11  # in mm per int16 step


@dataclass(frozen=True)
class Anchors:
    """Points in barycentric coordinates, which stay on the surface as it deforms."""

    vertices: Ints  # (N, 3) vertex indices of the triangle that contains each point
    weights: Floats  # (N, 3) barycentric

    def interpolate(self, values: Floats) -> Floats:
        """Interpolate (V, ...) per-vertex values to (N, ...) values at the anchors."""
        return np.asarray(np.einsum("nc,nc...->n...", self.weights, values[self.vertices]))

    def __getitem__(self, indices: Ints) -> "Anchors":
        return Anchors(self.vertices[indices], self.weights[indices])


def find_nearest_anchors(vertices: Floats, triangles: Ints, points: Floats) -> Anchors:
    """Return the nearest surface point to each of the (N, 3) `points`, on the mesh with (V, 3) `vertices`."""
    corners = vertices[triangles].astype(np.float64)
    candidates = scipy.spatial.KDTree(corners.mean(axis=1)).query(points, 12)[1]
    offsets = corners[candidates] - points[:, None, None]
    # The nearest point of a triangle is the projection onto its plane if that is inside, or else on an edge.
    next_corners, previous_corners = np.roll(offsets, -1, axis=2), np.roll(offsets, -2, axis=2)
    areas = np.cross(next_corners, previous_corners)
    plane_weights = (areas * areas.sum(axis=2, keepdims=True)).sum(axis=3).clip(1e-12)
    edges = offsets - next_corners
    fractions = ((offsets * edges).sum(axis=3) / (edges**2).sum(axis=3)).clip(0, 1)[..., None]
    edge_weights = (1 - fractions) * np.eye(3) + fractions * np.roll(np.eye(3), 1, axis=1)
    plane_weights = plane_weights / plane_weights.sum(axis=2, keepdims=True)
    weights = np.concatenate([plane_weights[:, :, None], edge_weights], axis=2)
    triangle, feature = np.divmod(((weights @ offsets) ** 2).sum(axis=3).reshape(len(points), -1).argmin(axis=1), 4)
    rows = np.arange(len(points))
    return Anchors(triangles[candidates[rows, triangle]], weights[rows, triangle, feature].astype(np.float32))


@dataclass(frozen=True)
class LinearShapeModel:
    """Points that are linear in K coefficients: first those of identity, then those of expression."""

    mean: Floats  # (N, 3) float32
    basis: Floats  # (N, 3, K) float32, for standard normal coefficients
    identity_count: int

    @property
    def expression_count(self) -> int:
        """The number of expression components."""
        return int(self.basis.shape[2] - self.identity_count)

    @cached_property
    def arrays(self) -> tuple[Floats, Floats]:
        """`mean` and `basis` with one dtype and layout, so that numba compiles a kernel only once."""
        return np.require(self.mean, np.float32, ["C", "W"]), np.require(self.basis, np.float32, ["C", "W"])

    def evaluate(self, identity: Floats, expression: Floats | None = None) -> Floats:
        """Return the (N, 3) points in mm. Omitted trailing coefficients are 0, and surplus ones are ignored."""
        coefficients = np.zeros(self.basis.shape[2], np.float32)
        coefficients[: len(identity)] = identity
        if expression is not None:
            coefficients[self.identity_count :][: len(expression)] = expression[: self.expression_count]
        return self.mean + (self.basis.reshape(-1, len(coefficients)) @ coefficients).reshape(-1, 3)

    def __getitem__(self, indices: Ints) -> "LinearShapeModel":
        return LinearShapeModel(self.mean[indices], self.basis[indices], self.identity_count)

    def sample_anchors(self, anchors: Anchors) -> "LinearShapeModel":
        """Return the model of the points at `anchors`."""
        mean, basis = (np.ascontiguousarray(anchors.interpolate(data), np.float32) for data in (self.mean, self.basis))
        return LinearShapeModel(mean, basis, self.identity_count)

    def truncate(self, identity_count: int, expression_count: int) -> "LinearShapeModel":
        """Return the model with only the leading components of each basis."""
        indices = np.r_[:identity_count, self.identity_count : self.identity_count + expression_count]
        return LinearShapeModel(self.mean, np.ascontiguousarray(self.basis[..., indices]), identity_count)


@dataclass(frozen=True)
class MorphableModel:
    """The mean, bases, topology, UV layout and named regions of the face template.

    An expression has the coefficients of `surface`, which the landmark fits and the prior use. With `blendshapes`, it
    may continue with one coefficient for each of them, whose component is the part of that blendshape outside the span
    of `surface`. So the leading coefficients alone are the least-squares approximation of the whole expression.
    The coefficients of the correctives of `eyelids` may follow.
    """

    surface: LinearShapeModel
    triangles: Ints  # (F, 3)
    uv: Floats  # (V, 2), symmetric about u = 0.5, with v up
    mirror_indices: Ints  # (V,) the index of each vertex's mirror image
    pupils: Anchors
    regions: FaceRegions = field(default_factory=FaceRegions)
    blendshapes: Floats | None = None  # (52, V, 3) float32 offsets in mm, in the order of `BLENDSHAPE_NAMES`
    left_eye_opening: Ints | None = None  # the vertices between the eyelids; requires `blendshapes`

    @cached_property
    def normals(self) -> Floats:
        """The (V, 3) unit normals of the mean face."""
        return compute_vertex_normals(self.surface.mean, self.triangles)

    @cached_property
    def blendshape_matrix(self) -> Floats:
        """The (52, E) expression coefficients of each blendshape, so that `weights @ matrix` is an expression."""
        if self.blendshapes is None:
            return np.zeros((0, self.surface.expression_count))
        basis = self.surface.basis[..., self.surface.identity_count :].reshape(self.surface.mean.size, -1).astype(float)
        products = basis.T @ self.blendshapes.reshape(len(self.blendshapes), -1).T
        return np.hstack([np.linalg.lstsq(basis.T @ basis, products)[0].T, np.eye(len(self.blendshapes))])

    @cached_property
    def eyelids(self) -> EyelidModel | None:
        """The model that adapts the blendshapes to a subject's eye openings, if the template has those."""
        if self.blendshapes is None or self.left_eye_opening is None:
            return None
        openings = np.array([self.left_eye_opening, self.mirror_indices[self.left_eye_opening]])
        return EyelidModel.from_template(self.surface.mean, self.blendshapes, openings)

    def compute_blendshape_targets(self, neutral: Floats) -> Floats:
        """Return the (52, V, 3) float32 blendshapes in mm of the (V, 3) face `neutral`, whose eyelids close exactly."""
        assert self.blendshapes is not None
        if not (eyelids := self.eyelids):
            return self.blendshapes
        targets, coefficients = self.blendshapes.copy(), eyelids.compute_corrective_matrix(neutral)
        rows = np.flatnonzero(coefficients.any(axis=1))
        targets[rows] += np.tensordot(coefficients[rows].astype(np.float32), eyelids.correctives, 1)
        return targets

    def compute_neutral(self, identity: Floats) -> Floats:
        """Return (V, 3) float32 vertices in mm. Omitted trailing coefficients are 0, and cost no time."""
        return self._add_components(self.surface.arrays[0], identity, 0)

    def compute_expression_offsets(self, expression: Floats) -> Floats:
        """Return the (V, 3) float32 offsets in mm that `expression` adds to a neutral face."""
        return self.add_expression(np.zeros(self.surface.mean.shape, np.float32), expression)

    def add_expression(self, neutral: Floats, expression: Floats) -> Floats:
        """Return the (V, 3) float32 vertices in mm of the face `neutral` with `expression`."""
        if len(expression) > (count := self.surface.expression_count):
            weights, expression = expression[count : count + len(self.blendshape_matrix)], expression.astype(float)
            expression[:count] -= weights @ self.blendshape_matrix[: len(weights), :count]
        return self._add_components(neutral, expression, self.surface.identity_count)

    def compute_vertices(self, identity: Floats, expression: Floats) -> Floats:
        """Return the (V, 3) float32 vertices in mm of the face `identity` with `expression`."""
        return self.add_expression(self.compute_neutral(identity), expression)

    def _add_components(self, vertices: Floats, coefficients: Floats, start_index: int) -> Floats:
        arrays = np.ascontiguousarray(vertices, np.float32), np.ascontiguousarray(coefficients, float)
        return _add_weighted_rows(*arrays, *self._quantized_basis, start_index)

    @cached_property
    def _quantized_basis(self) -> tuple[Ints, Floats]:
        """The (K, 3 V) components as int16, and their (K,) steps in mm. Memory reads dominate the cost of a mesh."""
        correctives = self.eyelids.correctives if self.eyelids else None
        parts = [self.surface.basis.transpose(2, 0, 1), self.blendshapes, correctives]
        components = [shape for shapes in parts if shapes is not None for shape in shapes]
        quantized, steps_mm = np.empty((len(components), self.surface.mean.size), np.int16), []
        for row, component in zip(quantized, map(np.ravel, components), strict=True):  # a row fits in the cache
            steps_mm.append(np.abs(component).max().clip(1e-9) / 32767)
            row[:] = np.rint(component / steps_mm[-1])
        return quantized, np.array(steps_mm)

    def measure_pupil_distance_mm(self, vertices: Floats) -> float:
        """Return the interpupillary distance of the (V, 3) `vertices`."""
        left, right = self.pupils.interpolate(vertices)
        return float(np.linalg.norm(left - right))


@njit(cache=True, nogil=True, fastmath=True)
def _add_weighted_rows(vertices: Floats, coefficients: Floats, rows: Ints, steps_mm: Floats, start: int) -> Floats:
    """Return the (V, 3) `vertices` plus the components of `_quantized_basis` from `start` on, times `coefficients`."""
    if start + len(coefficients) > len(rows):
        raise ValueError("There are more coefficients than components.")
    # Reading four rows at once overlaps their memory latency. The padding repeats the first row with zero weight.
    indices, weights = np.zeros(len(coefficients) + 3, np.int64), np.zeros(len(coefficients) + 3, np.float32)
    total, count = np.zeros(rows.shape[1], np.float32), 0
    for index in range(start, start + len(coefficients)):
        weight = coefficients[index - start] * steps_mm[index]
        if abs(weight) > _NEGLIGIBLE_WEIGHT:  # most blendshape weights are 0, or a rounding error
            indices[count], weights[count], count = index, weight, count + 1
    for row in range(0, count, 4):
        a, b = rows[indices[row]], rows[indices[row + 1]]
        c, d = rows[indices[row + 2]], rows[indices[row + 3]]
        weight_a, weight_b, weight_c, weight_d = weights[row], weights[row + 1], weights[row + 2], weights[row + 3]
        for column in range(len(total)):
            partial_sum = weight_a * np.float32(a[column]) + weight_b * np.float32(b[column])
            total[column] += partial_sum + weight_c * np.float32(c[column]) + weight_d * np.float32(d[column])
    flat_vertices = vertices.reshape(-1)
    for column in range(len(total)):
        total[column] += flat_vertices[column]
    return total.reshape(-1, 3)

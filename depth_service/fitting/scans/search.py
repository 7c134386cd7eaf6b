"""Finds coarse face pose hypotheses in a point cloud, at one scale.

Every protrusion is a nose tip candidate. The mean face is initialised on each at every roll angle, and aligned by a few
iterations of ICP (iterative closest point) with a nearest-vertex lookup grid, which takes microseconds per pose.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import scipy
from numba import njit

from depth_service.geometry.cameras import rotation_vector_to_matrix
from depth_service.geometry.neighbourhoods import compute_protrusions, find_inliers, select_within
from depth_service.geometry.points import compute_triangle_areas, downsample_voxels, sample_surface
from depth_service.geometry.transforms import SimilarityTransform
from depth_service.morphable_model.model import MorphableModel
from rilievo.arrays import Floats, Ints
from rilievo.io.meshes.mesh import Mesh, compute_vertex_normals

_COARSE_VOXEL_MM = 10.0
_FINE_VOXEL_MM, _CELL_MM, _MARGIN_MM = 6.0, 2.5, 25.0
_OUTLIER_RADIUS_MM, _MIN_NEIGHBOURS = 10.0, 4
_MIN_VOXELS, _MAX_VOXELS = 72, 300_000
_TIP_RADIUS_MM, _MIN_TIP_HEIGHT_MM, _MIN_TIP_DISTANCE_MM, _MAX_TIPS = 34.0, 3.5, 14.0, 32
_FACE_RADIUS_MM, _VIEW_CELL_MM = 72.0, 7.0
_ROLL_ROTATIONS = np.array([rotation_vector_to_matrix(np.array([0, 0, angle])) for angle in np.arange(12) * np.pi / 6])
# The outlier threshold of each ICP iteration.
_COARSE_TOLERANCES_MM, _FINE_TOLERANCES_MM = np.array([14.0, 10, 7, 5]), np.array([8.0, 6, 5, 4, 3, 3, 2, 2, 1.5])
_COMPONENT_COUNTS, _SCALE_STD = (14, 4), 0.06  # identity and expression counts; fine iterations only
_COARSE_POINT_COUNT, _ROLLS_PER_TIP, _REFINED_POSE_COUNT = 110, 2, 14


@dataclass(frozen=True)
class PoseHypothesis:
    """A candidate pose of the face in a scan."""

    transform: SimilarityTransform
    score: float  # the fraction of the points around the nose that lie on the mean face
    # `score` plus its margin over a smooth surface's score. Faces reach 0.7 to 1.5, and other shapes stay below 0.65.
    confidence: float


class FaceSearch:
    """Precomputed lookup tables of the mean face for the coarse pose search."""

    def __init__(self, template: MorphableModel) -> None:
        """Build the tables from the model's mean face and leading components."""
        face = Mesh(template.surface.mean, template.triangles)
        vertices, normals = face.vertices.astype(np.float64), compute_vertex_normals(face.vertices, face.triangles)
        self.grid_origin = vertices.min(axis=0) - _MARGIN_MM  # (3,) minimum corner of the lookup grid
        cells = ((vertices - self.grid_origin) / _CELL_MM).astype(int)
        vertex_grid = np.full(cells.max(axis=0) + int(_MARGIN_MM / _CELL_MM), -1, np.int32)
        vertex_grid[*cells.T] = np.arange(len(cells))
        is_empty = vertex_grid < 0
        nearest_cells = scipy.ndimage.distance_transform_edt(is_empty, return_distances=False, return_indices=True)
        self.nearest = vertex_grid[*nearest_cells]  # (X, Y, Z) the vertex nearest to each cell
        points = sample_surface(face, compute_triangle_areas(face), 20_000)
        visible = _select_visible_points(points[np.linalg.norm(points, axis=1) < _FACE_RADIUS_MM], np.eye(4)[:3])
        self.face_point_count = len(visible)  # around the nose of a complete face
        counts = np.minimum(_COMPONENT_COUNTS, (template.surface.identity_count, template.surface.expression_count))
        basis = np.dstack([vertices, _SCALE_STD * vertices, template.surface.truncate(*counts).basis])
        # (V, 4 + K) per vertex: the normal, the tangent plane's offset, and its derivative for each component.
        self.planes = np.ascontiguousarray(np.c_[normals, np.einsum("vc,vck->vk", normals, basis)])

    def find_hypotheses(self, points_mm: Floats) -> list[PoseHypothesis]:
        """Return the best pose for the (N, 3) points, and the best distinct alternative if there is one.

        The list is empty if the number of occupied coarse voxels is outside [`_MIN_VOXELS`, `_MAX_VOXELS`].
        """
        fine = downsample_voxels(points_mm, _FINE_VOXEL_MM)
        fine = fine[find_inliers(fine, _OUTLIER_RADIUS_MM, _MIN_NEIGHBOURS)]
        coarse = downsample_voxels(fine, _COARSE_VOXEL_MM)
        if not _MIN_VOXELS <= len(coarse) <= _MAX_VOXELS:
            return []
        candidates, (tips, directions) = [], _find_tip_candidates(coarse)
        for tip, frame in zip(tips, _build_frames(directions), strict=True):
            rotations = _ROLL_ROTATIONS @ frame.T
            poses = np.concatenate([rotations, -(rotations @ tip)[..., None]], axis=2)
            nearby = select_within(fine, tip, _FACE_RADIUS_MM)
            visible = _select_visible_points(nearby, poses[0])
            scores = self._align_poses(visible[:_COARSE_POINT_COUNT], poses, _COARSE_TOLERANCES_MM, 0)
            scores *= self._compute_size_penalty(visible)
            candidates += [(scores[roll], poses[roll], nearby) for roll in np.argsort(-scores)[:_ROLLS_PER_TIP]]
        candidates.sort(key=lambda candidate: -candidate[0])
        hypotheses = [self._refine_pose(pose, nearby) for _, pose, nearby in candidates[:_REFINED_POSE_COUNT]]
        hypotheses.sort(key=lambda hypothesis: -hypothesis.confidence)
        alternatives = (other for other in hypotheses if not _is_similar_pose(other.transform, hypotheses[0].transform))
        return [*hypotheses[:1], *itertools.islice(alternatives, 1)]

    def _refine_pose(self, pose: Floats, points: Floats) -> PoseHypothesis:
        visible = _select_visible_points(points, pose)
        score = self._align_poses(visible, pose[None], _FINE_TOLERANCES_MM, self.planes.shape[1] - 4)[0]
        margin = score - _score_smooth_surface(visible @ pose[:, :3].T + pose[:, 3])
        size_penalty = self._compute_size_penalty(visible)
        transform = SimilarityTransform(1.0, pose[:, :3].T, -pose[:, 3] @ pose[:, :3])
        return PoseHypothesis(transform, float(score * size_penalty), float((score + margin) * size_penalty))

    def _compute_size_penalty(self, visible: Floats) -> float:
        """Return a factor from 0 to 1 that penalises small surfaces, which fit any pose."""
        return min(1, len(visible) / (0.7 * self.face_point_count))

    def _align_poses(self, points: Floats, poses: Floats, tolerances_mm: Floats, component_count: int) -> Floats:
        """Refine the (P, 3, 4) scan-to-head `poses` in place, and return the (P,) inlier fractions of `points`."""
        return _run_icp(points, poses, tolerances_mm, component_count, self.planes, self.nearest, self.grid_origin)


@njit(cache=True, nogil=True, fastmath=True)
def _score_smooth_surface(points: Floats) -> float:
    """Score the null hypothesis, a robustly fitted cubic height field, on (N, 3) points in the head frame."""
    terms, heights = np.empty((10, len(points))), points[:, 2].copy()
    for index in range(len(points)):
        x, y = points[index, 0] / _FACE_RADIUS_MM, points[index, 1] / _FACE_RADIUS_MM
        for row, term in enumerate((1.0, x, y, x * x, x * y, y * y, x * x * x, x * x * y, x * y * y, y * y * y)):
            terms[row, index] = term
    weights = np.ones(len(points))
    for tolerance_mm in (8.0, 4.0, _FINE_TOLERANCES_MM[-1]):
        weighted = terms * weights
        residuals = heights - np.linalg.solve(weighted @ terms.T + 1e-6 * np.eye(10), weighted @ heights) @ terms
        weights = 1 / (1 + (residuals / tolerance_mm) ** 2) ** 2
    return float(weights.mean())


def _select_visible_points(points: Floats, pose: Floats) -> Floats:
    """Return the nearest point in each cell of a frontal view, which excludes the teeth and eyeballs of CG heads.

    The result is in pseudo-random order, so any prefix of it covers the whole view.
    """
    rotated = points @ pose[:, :3].T
    column, row = (rotated[:, :2] // _VIEW_CELL_MM).astype(np.int64).T
    nearest_first = np.argsort(-rotated[:, 2])
    cell_hashes = (column * 1021 + row)[nearest_first] * 40503 % 65537
    return np.asarray(points[nearest_first[np.unique(cell_hashes, return_index=True)[1]]])


def _is_similar_pose(first: SimilarityTransform, second: SimilarityTransform) -> bool:
    distance_mm = np.linalg.norm(first.translation - second.translation)
    return bool(distance_mm < 10 and np.trace(first.rotation @ second.rotation.T) > 2.85)


def _build_frames(directions: Floats) -> Floats:
    """Return (N, 3, 3) rotations that map +z to each of the (N, 3) unit vectors."""
    x_axes = np.eye(3)[np.abs(directions).argmin(axis=1)]
    x_axes = x_axes - directions * (x_axes * directions).sum(axis=1, keepdims=True)
    x_axes /= np.linalg.norm(x_axes, axis=1, keepdims=True)
    return np.stack([x_axes, np.cross(directions, x_axes), directions], axis=2)


def _find_tip_candidates(points: Floats) -> tuple[Floats, Floats]:
    """Return the (M, 3) points that protrude most from their neighbourhoods, and their (M, 3) unit directions."""
    offsets = compute_protrusions(points, _TIP_RADIUS_MM, _MIN_TIP_HEIGHT_MM)
    heights = np.linalg.norm(offsets, axis=1)
    remaining = np.flatnonzero(heights > _MIN_TIP_HEIGHT_MM)
    remaining, selected = remaining[np.argsort(-heights[remaining])][: 50 * _MAX_TIPS], list[int]()
    while len(remaining) and len(selected) < _MAX_TIPS:
        selected.append(remaining[0])
        remaining = remaining[np.linalg.norm(points[remaining] - points[remaining[0]], axis=1) > _MIN_TIP_DISTANCE_MM]
    return points[selected], offsets[selected] / heights[selected, None]


@njit(cache=True, nogil=True, fastmath=True)
def _run_icp(
    points: Floats, poses: Floats, tolerances_mm: Floats, shape_size: int, planes: Floats, nearest: Ints, origin: Floats
) -> Floats:
    size = 6 + shape_size
    scores, system, rows = np.zeros(len(poses)), np.empty((size + 1, size + 1)), np.empty((len(points), size + 1))
    for index in range(len(poses)):
        pose, coefficients = poses[index], np.zeros(shape_size)
        for step in range(len(tolerances_mm) + 1):
            tolerance_mm, row_count, inlier_sum = tolerances_mm[min(step, len(tolerances_mm) - 1)], 0, 0.0
            for point in range(len(points)):
                u, v, w = points[point, 0], points[point, 1], points[point, 2]
                x = pose[0, 0] * u + pose[0, 1] * v + pose[0, 2] * w + pose[0, 3]
                y = pose[1, 0] * u + pose[1, 1] * v + pose[1, 2] * w + pose[1, 3]
                z = pose[2, 0] * u + pose[2, 1] * v + pose[2, 2] * w + pose[2, 3]
                i, j, k = (x - origin[0]) / _CELL_MM, (y - origin[1]) / _CELL_MM, (z - origin[2]) / _CELL_MM
                if not (0 <= i < nearest.shape[0] and 0 <= j < nearest.shape[1] and 0 <= k < nearest.shape[2]):
                    continue
                vertex = nearest[int(i), int(j), int(k)]
                nx, ny, nz = planes[vertex, 0], planes[vertex, 1], planes[vertex, 2]
                residual = planes[vertex, 3] - nx * x - ny * y - nz * z
                for component in range(shape_size):
                    residual += planes[vertex, 4 + component] * coefficients[component]
                weight = 1 / (1 + (residual / tolerance_mm) ** 2)  # squared in the normal equations
                inlier_sum += weight**2
                nx, ny, nz = weight * nx, weight * ny, weight * nz
                for column, value in enumerate((y * nz - z * ny, z * nx - x * nz, x * ny - y * nx, nx, ny, nz)):
                    rows[row_count, column] = value
                for component in range(shape_size):
                    rows[row_count, 6 + component] = -weight * planes[vertex, 4 + component]
                rows[row_count, size] = weight * residual
                row_count += 1
            scores[index] = inlier_sum / len(points)
            if step < len(tolerances_mm) and row_count:
                np.dot(rows[:row_count].T, rows[:row_count], system)
                _apply_icp_step(pose, coefficients, system[:size], tolerance_mm**2)
    return scores


@njit(cache=True, nogil=True, fastmath=True)
def _apply_icp_step(pose: Floats, coefficients: Floats, system: Floats, stiffness: float) -> None:
    """Solve the (N, N + 1) augmented normal equations by elimination; update `pose` and `coefficients` in place."""
    size = len(system)
    for a in range(size):
        system[a, a] += 100.0 if a < 3 else 0.1 if a < 6 else stiffness
    for component in range(len(coefficients)):
        system[6 + component, size] -= stiffness * coefficients[component]
    for a in range(size):
        for b in range(a + 1, size):
            factor = system[a, b] / system[a, a]  # the matrix is symmetric, so only its upper triangle is updated
            for c in range(b, size + 1):
                system[b, c] -= factor * system[a, c]
    step = system[:, size]
    for a in range(size - 1, -1, -1):
        for b in range(a + 1, size):
            step[a] -= system[a, b] * step[b]
        step[a] /= system[a, a]
    for component in range(len(coefficients)):
        coefficients[component] += step[6 + component]
    # The Cayley transform converts the small rotation vector to an exactly orthogonal rotation.
    x, y, z = step[0] / 2, step[1] / 2, step[2] / 2
    gain = 2 / (1 + x * x + y * y + z * z)
    for column in range(4):
        u, v, w = pose[0, column], pose[1, column], pose[2, column]
        cu, cv, cw = y * w - z * v, z * u - x * w, x * v - y * u
        pose[0, column] += gain * (cu + y * cw - z * cv)
        pose[1, column] += gain * (cv + z * cu - x * cw)
        pose[2, column] += gain * (cw + x * cv - y * cu)
    for axis in range(3):
        pose[axis, 3] += step[3 + axis]

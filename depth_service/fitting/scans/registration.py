"""Non-rigid registration to a scan: first with the model's components, then by displacement along the normals."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy

from depth_service.fitting.scans.patch import ScanPatch
from depth_service.geometry.cameras import rotation_vector_to_matrix
from depth_service.geometry.transforms import SimilarityTransform
from depth_service.morphable_model.model import MorphableModel
from rilievo.arrays import Floats
from rilievo.io.meshes.mesh import compute_vertex_normals
from rilievo.server.scheduler import run_checkpoint

_POSE_PARAMETER_COUNT = 7
_POSE_DAMPING = np.array([100, 100, 100, 0.01, 0.01, 0.01, 100])
# Neighbouring vertices have correlated residuals, so together they count as this many independent measurements.
_EFFECTIVE_SAMPLE_SIZE = 900
_DISPLACEMENT_SCHEDULE = ((6.0, 2.0), (1.0, 1.2), (0.3, 0.8))  # stiffness, and outlier threshold in mm
_DISPLACEMENT_TOLERANCE = 1e-4  # of the relative residual; it leaves errors of under 0.01 mm on real scans


@dataclass(frozen=True)
class RegistrationState:
    """The current estimate of the transform and the shape coefficients."""

    transform: SimilarityTransform  # head frame to the patch's frame
    identity: Floats
    expression: Floats
    cost: float = np.inf  # before the last step; lower is more probable


class ResolutionLevel:
    """A subset of the model's vertices and identity components, for coarse-to-fine registration."""

    def __init__(self, template: MorphableModel, vertex_count: int, max_components: int) -> None:
        """Select `vertex_count` vertices with a fixed seed, and at most `max_components` identity components."""
        self._template, surface = template, template.surface
        self.vertex_indices = np.sort(np.random.default_rng(0).permutation(len(surface.mean))[:vertex_count])
        identity_count = min(max_components, surface.identity_count)
        self._points = surface[self.vertex_indices].truncate(identity_count, surface.expression_count)

    def register(self, patch: ScanPatch, state: RegistrationState, tolerances_mm: Iterable[float]) -> RegistrationState:
        """Run one Gauss-Newton step on the point-to-plane distances to the scan for each of `tolerances_mm`.

        Distances well above a step's tolerance are down-weighted as outliers, such as hair.
        """
        for tolerance_mm in tolerances_mm:
            run_checkpoint()
            state = self._run_step(patch, state, tolerance_mm)
        return state

    def _run_step(self, patch: ScanPatch, state: RegistrationState, tolerance_mm: float) -> RegistrationState:
        identity_count, expression = self._points.identity_count, state.expression
        identity = np.r_[state.identity, np.zeros(identity_count)][:identity_count]
        vertices = self._template.compute_vertices(identity, expression)
        points = vertices[self.vertex_indices]
        normals = compute_vertex_normals(vertices, self._template.triangles)[self.vertex_indices]
        distances = patch.measure_distances(state.transform, points, normals, 3 + 4 * tolerance_mm)
        robust_weights = distances.is_valid / (1 + (distances.along_normal_mm / tolerance_mm) ** 2)
        sample_weight = _EFFECTIVE_SAMPLE_SIZE / len(points)

        weights = robust_weights * (2 * np.sqrt(sample_weight) / tolerance_mm)
        jacobian = _build_jacobian(points, normals * weights[:, None], self._points.basis)
        # The prior is narrow, as most scans are neutral, and widens with the expression.
        expression_std = float(np.sqrt(np.minimum(0.05 + 0.12 * expression @ expression, 2)))
        precision = np.r_[_POSE_DAMPING, np.ones(identity_count), np.full(len(expression), expression_std**-2)]
        parameters = np.r_[np.zeros(_POSE_PARAMETER_COUNT), identity, expression]
        hessian = jacobian.T @ jacobian + np.diag(precision)
        gradient = precision * parameters - (weights * distances.along_normal_mm).astype(np.float32) @ jacobian
        step = scipy.linalg.cho_solve(scipy.linalg.cho_factor(hessian), -gradient)

        scale = float(np.exp(step[6].clip(-0.2, 0.2)))
        transform = state.transform.compose(SimilarityTransform(scale, rotation_vector_to_matrix(step[:3]), step[3:6]))
        coefficients = (parameters + step)[_POSE_PARAMETER_COUNT:]
        cost = 4 * sample_weight * (1 - robust_weights).sum() + identity @ identity + expression @ expression
        return RegistrationState(transform, coefficients[:identity_count], coefficients[identity_count:], float(cost))


def _build_jacobian(points: Floats, directions: Floats, basis: Floats) -> Floats:
    """Return the (N, 7 + K) float32 derivatives of (N, 3) `points` along `directions`, for the (N, 3, K) `basis`."""
    jacobian = np.empty((len(points), _POSE_PARAMETER_COUNT + basis.shape[2]), np.float32)
    (x, y, z), (u, v, w) = points.T, directions.T
    pose_columns = y * w - z * v, z * u - x * w, x * v - y * u, u, v, w, x * u + y * v + z * w
    jacobian[:, :_POSE_PARAMETER_COUNT] = np.array(pose_columns).T
    np.matmul(directions[:, None].astype(np.float32), basis, out=jacobian[:, None, _POSE_PARAMETER_COUNT:])
    return jacobian


def build_neighbour_mean_matrix(template: MorphableModel) -> "scipy.sparse.csr_array":
    """Return the (V, V) matrix that maps vertex values to the mean over each vertex's neighbours."""
    count, edges = len(template.surface.mean), template.triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    adjacency = scipy.sparse.csr_array((np.ones(len(edges)), edges.T), shape=(count, count))
    adjacency = (adjacency + adjacency.T).sign()
    return scipy.sparse.csr_array(scipy.sparse.diags_array(1 / adjacency.sum(axis=1).clip(1)) @ adjacency)


class DisplacementSolver:
    """Solves for a smooth displacement along the normals: the detail that the model's components cannot represent.

    Across holes in the scan, the displacement is interpolated and decays to zero.
    """

    def __init__(self, template: MorphableModel) -> None:
        """Precompute the bending matrix (the squared Laplacian) of the model's mesh."""
        laplacian = scipy.sparse.eye_array(len(template.surface.mean)) - build_neighbour_mean_matrix(template)
        self._triangles, self._bending = template.triangles, scipy.sparse.csr_array(laplacian.T @ laplacian)

    def displace_vertices(
        self, patch: ScanPatch, transform: SimilarityTransform, vertices: Floats, noise_mm: float
    ) -> Floats:
        """Return the (V, 3) head-frame `vertices`, in mm, displaced onto the scan.

        `transform` maps them to the patch's frame. The scan's `noise_mm` increases the stiffness and the outlier
        threshold.
        """
        normals, heights = compute_vertex_normals(vertices, self._triangles), np.zeros(len(vertices))
        for stiffness, tolerance_mm in _DISPLACEMENT_SCHEDULE:
            tolerance_mm += 2 * noise_mm
            points = vertices + heights[:, None] * normals
            distances = patch.measure_distances(transform, points, normals, 3 * tolerance_mm)
            weights = distances.is_valid / (1 + (distances.along_normal_mm / tolerance_mm) ** 2) ** 2
            system = self._bending * (stiffness + 100 * noise_mm**2) + scipy.sparse.diags_array(weights + 0.01)
            targets = weights * (heights + distances.along_normal_mm)
            heights, _ = scipy.sparse.linalg.cg(system, targets, heights, rtol=_DISPLACEMENT_TOLERANCE)
        return np.asarray(vertices + heights[:, None] * normals)

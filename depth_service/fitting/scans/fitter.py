"""Fits the morphable model to the face in a raw scan of unknown units and orientation."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
import scipy

from depth_service.fitting.scans.metrics import ScanFitGrade, ScanFitMetrics, ScanFitScorer
from depth_service.fitting.scans.patch import ScanPatch
from depth_service.fitting.scans.registration import DisplacementSolver, RegistrationState, ResolutionLevel
from depth_service.fitting.scans.search import FaceSearch, PoseHypothesis
from depth_service.geometry.points import compute_triangle_areas, sample_surface
from depth_service.geometry.transforms import SimilarityTransform
from depth_service.morphable_model.model import MorphableModel
from rilievo.arrays import Floats
from rilievo.io.meshes.mesh import Mesh
from rilievo.server.scheduler import run_checkpoint

_COMMON_MM_PER_UNIT = (1.0, 1000.0)
# Candidate values of a scan's median distance from its centre: 45 mm for a cropped face, 100 for a head, 600 for a
# body, and up to 3500 for a room.
_RADII_MM = sorted(42 * (1150 / 42) ** (np.arange(21) / 15), key=lambda radius: abs(math.log(radius / 120)))
_MIN_RADIUS_MM, _MAX_RADIUS_MM = 30, 5000
_MAX_SEARCH_POINTS, _SURFACE_SAMPLE_COUNT = 500_000, 40_000
_MAX_FALLBACK_POINTS = 120_000  # for the scales that are searched after the likely ones
_SAME_FACE_MM = 30
_EARLY_FIT_SCORE, _MAX_DEFERRED_FITS = 0.53, 4
# A fit costs as much as searching ten scales, so only the best hypothesis may be below `_LIKELY_CONFIDENCE`.
_MIN_CONFIDENCE, _LIKELY_CONFIDENCE = 0.55, 0.66
_MIN_EXPRESSION_DISTANCE, _MAX_COMPETING_HYPOTHESES = 0.5, 3
_COARSE_TOLERANCES_MM, _MEDIUM_TOLERANCES_MM = (8, 6, 5, 4, 3, 3), (3, 2.5, 2, 2, 1.5, 1.5)
_FINE_TOLERANCES_MM = (1.5, 1.2, 1, 1, 1, 1)
_NO_TRANSFORM = SimilarityTransform(1.0, np.eye(3), np.zeros(3))


@dataclass(frozen=True)
class ScanFit:
    """The morphable model registered to one scan."""

    transform: SimilarityTransform  # head frame to the scan's frame and units
    identity: Floats
    expression: Floats
    vertices: Floats  # (V, 3) head-frame mm, at the model's expected size for this shape
    metrics: ScanFitMetrics
    grade: ScanFitGrade

    @property
    def rank(self) -> tuple[bool, float]:
        """A sort key that is larger for a better fit."""
        return self.grade.is_acceptable, self.metrics.resemblance


class ScanFitter:
    """A thread-safe scan fitter. It ignores the scan's absolute size, so the fit does not depend on its units.

    `grade_fit` decides from a fit's metrics whether the search over pose hypotheses can stop.
    """

    def __init__(self, template: MorphableModel, grade_fit: Callable[[ScanFitMetrics], ScanFitGrade]) -> None:
        self.template, self._grade_fit = template, grade_fit
        self._search = FaceSearch(template)
        self._coarse = ResolutionLevel(template, 500, 20)
        self._medium = ResolutionLevel(template, 1200, 60)
        self._fine = ResolutionLevel(template, 3000, template.surface.identity_count)
        self._displacement, self._scorer = DisplacementSolver(template), ScanFitScorer(template)
        # An open jaw is outside a closed jaw's basin of convergence, so the two largest expression components are also
        # initialised with both signs.
        largest = 2.0 * np.eye(template.surface.expression_count)[:2]
        expressions = (0 * largest[0], *largest, *-largest)
        self._initial_states = [RegistrationState(_NO_TRANSFORM, np.zeros(0), expression) for expression in expressions]

    def fit(self, scan: Mesh, previous: ScanFit | None = None, *, single_scale: bool = False) -> ScanFit | None:
        """Return the best fit, which may be unacceptable, or None if nothing in `scan` is shaped like a face.

        Args:
            scan: A mesh or point cloud with finite vertices, in any units.
            previous: The fit of the previous scan in a sequence, used as the first initialisation.
            single_scale: Search only at the scale of `previous`, or else at the most probable scale, and fit only
                likely hypotheses. This rejects a scan without a face in a fraction of the time of a fit.
        """
        hypotheses = self._iter_hypotheses(scan, previous, single_scale)
        if single_scale:
            hypotheses = list(hypotheses)
            if not hypotheses:
                return None
        if previous:
            initial = RegistrationState(_NO_TRANSFORM, previous.identity, previous.expression)
            fit = self._fit_from_pose(scan, previous.transform, initial)
            if fit and fit.grade.is_confident and fit.metrics.inlier_fraction > previous.metrics.inlier_fraction - 0.03:
                return fit
        best = None
        for hypothesis in hypotheses:
            if best and best.grade.has_face_shape and _is_same_face(best.transform, hypothesis.transform):
                continue  # another initialisation would find the same defect
            fit = self._fit_from_pose(scan, hypothesis.transform)
            if fit and fit.grade.is_confident:
                return fit
            if fit and hypothesis.confidence < _LIKELY_CONFIDENCE and not fit.grade.has_face_shape:
                continue  # the corners of a room can be marginal in both confidence and shape
            if fit and (best is None or fit.rank > best.rank):
                best = fit
        return best

    def _iter_hypotheses(self, scan: Mesh, previous: ScanFit | None, single_scale: bool) -> Iterable[PoseHypothesis]:
        """Yield strong hypotheses immediately, so that most scans need one scale, and then the best deferred ones."""
        if not len(scan.vertices):
            return
        samples = sample_surface(scan, compute_triangle_areas(scan), _SURFACE_SAMPLE_COUNT)
        points = np.concatenate([scan.vertices[:: 1 + len(scan.vertices) // _MAX_SEARCH_POINTS], samples])
        subset = scan.vertices[:: 1 + len(scan.vertices) // 5000]
        subset = subset if len(subset) > 500 or not len(samples) else samples[::8]
        centre = np.median(subset, axis=0)
        radius = float(np.median(np.linalg.norm(subset - centre, axis=1)))
        if not 0 < radius < math.inf:
            return
        points = points[np.abs(points - centre).max(axis=1) < 1000 * radius] - centre
        scales = [mm for mm in _COMMON_MM_PER_UNIT if _MIN_RADIUS_MM < mm * radius < _MAX_RADIUS_MM]
        likely_count = max(len(scales), 1)
        scales += [radius_mm / radius for radius_mm in _RADII_MM]
        if single_scale:
            scales = [min(1 / previous.transform.scale, _MAX_RADIUS_MM / radius)] if previous else scales[:1]
        deferred = []
        for index, mm_per_unit in enumerate(scales):
            run_checkpoint()
            if index == likely_count and len(points) > _MAX_FALLBACK_POINTS:
                points = points[np.random.default_rng(0).random(len(points)) < _MAX_FALLBACK_POINTS / len(points)]
            into_scan = SimilarityTransform(1 / mm_per_unit, np.eye(3), centre)
            for rank, hypothesis in enumerate(self._search.find_hypotheses(points * mm_per_unit)):
                hypothesis = replace(hypothesis, transform=into_scan.compose(hypothesis.transform))
                if rank == 0 and hypothesis.score > _EARLY_FIT_SCORE and hypothesis.confidence > _LIKELY_CONFIDENCE:
                    yield hypothesis
                else:
                    deferred.append(hypothesis)
        deferred.sort(key=lambda hypothesis: -hypothesis.confidence)
        for rank, hypothesis in enumerate(deferred[:_MAX_DEFERRED_FITS]):
            if hypothesis.confidence > (_LIKELY_CONFIDENCE if rank or single_scale else _MIN_CONFIDENCE):
                yield hypothesis

    def _fit_from_pose(
        self, scan: Mesh, frame: SimilarityTransform, initial: RegistrationState | None = None
    ) -> ScanFit | None:
        patch = ScanPatch.from_scan(scan, frame)
        if patch is None:
            return None
        state = self._coarse.register(patch, initial or self._initial_states[0], _COARSE_TOLERANCES_MM)
        if abs(math.log(state.transform.scale)) > 0.12:  # the patch was cropped for a face of another size
            patch = ScanPatch.from_scan(scan, patch.frame.compose(state.transform))
            if patch is None:
                return None
            state = replace(state, transform=_NO_TRANSFORM)
        competing = [state] if initial else self._find_competing_hypotheses(patch, state.transform)
        refined = (self._medium.register(patch, other, _MEDIUM_TOLERANCES_MM) for other in competing)
        state = self._fine.register(patch, min(refined, key=attrgetter("cost")), _FINE_TOLERANCES_MM)
        modelled = self.template.compute_vertices(state.identity, state.expression)
        noise_mm = _estimate_noise_mm(patch.tree, state.transform.to_scan(modelled[self._coarse.vertex_indices]))
        vertices = self._displacement.displace_vertices(patch, state.transform, modelled, noise_mm)
        metrics = self._scorer(patch, state, modelled, vertices, noise_mm)
        transform = patch.frame.compose(state.transform)
        return ScanFit(transform, state.identity, state.expression, vertices, metrics, self._grade_fit(metrics))

    def _find_competing_hypotheses(self, patch: ScanPatch, transform: SimilarityTransform) -> list[RegistrationState]:
        """Return coarse fits with distinct expressions. Lips and eyelids have local minima that a finer level ranks."""
        initial_states = (replace(state, transform=transform) for state in self._initial_states)
        states = [self._coarse.register(patch, state, _COARSE_TOLERANCES_MM[1:]) for state in initial_states]
        competing = states[:1]
        for state in sorted(states[1:], key=attrgetter("cost")):
            distances = (np.linalg.norm(state.expression - other.expression) for other in competing)
            if all(distance > _MIN_EXPRESSION_DISTANCE for distance in distances):
                competing.append(state)
        return competing[:_MAX_COMPETING_HYPOTHESES]


def _is_same_face(fitted: SimilarityTransform, hypothesised: SimilarityTransform) -> bool:
    return bool(np.linalg.norm(fitted.to_head(hypothesised.translation)) < _SAME_FACE_MM)


def _estimate_noise_mm(tree: "scipy.spatial.KDTree", points: Floats) -> float:
    """Return the median RMS distance of the scan's points from local planes near the (N, 3) `points`."""
    neighbours = tree.data[tree.query(points, 12)[1]]
    neighbours = neighbours - neighbours.mean(axis=1, keepdims=True)
    return float(np.sqrt(max(np.median(np.linalg.eigvalsh(neighbours.swapaxes(1, 2) @ neighbours)[:, 0]), 0) / 9))

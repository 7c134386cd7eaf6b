"""Measures how well a fit matches a scan. The thresholds on these metrics are in `quality.scans`."""

from dataclasses import dataclass

import numpy as np

from depth_service.fitting.scans.patch import ScanPatch
from depth_service.fitting.scans.registration import RegistrationState, build_neighbour_mean_matrix
from depth_service.morphable_model.model import MorphableModel
from rilievo.arrays import Floats, Mask
from rilievo.io.meshes.mesh import compute_vertex_normals

_SMOOTHING_ITERATIONS = 14
_CLUTTER_OFFSET_MM = 7.0
# Above this noise, the tail of the noise itself reaches `_CLUTTER_OFFSET_MM`, so clutter is measured further out.
_HIGH_NOISE_MM, _NOISY_CLUTTER_OFFSET_MM = 0.6, 12.0


@dataclass(frozen=True)
class ScanFitMetrics:
    """The metrics of one fit. The core is the region of `FaceRegions` that has the eyes, nose, cheeks and mouth."""

    residual_mm: float  # the median distance to the scan, of the vertices that have a correspondence
    coverage: float  # the fraction of the core that lies on the scan
    nose_coverage: float  # the same for the nose
    inlier_fraction: float  # the fraction of the scanned core that the linear model matches without displacement
    feature_correlation: float  # between the band-pass normals of the fit and those of the mean face
    identity_rms: float  # of the identity coefficients; its expected value is 1
    clutter: float  # the fraction of the core that has scan points just in front of it
    near_clutter: float  # the same without the allowance for noise
    point_count: int  # the number of scan points that correspond to the core
    noise_mm: float
    is_on_scan: Mask  # (V,) whether each vertex lies on the scan; the model extrapolates the others

    @property
    def resemblance(self) -> float:
        """A score of at most 1 for how much the scanned surface resembles a face."""
        return self.inlier_fraction * self.feature_correlation


@dataclass(frozen=True)
class ScanFitGrade:
    """What the search over pose hypotheses needs to know about the quality of a fit."""

    is_acceptable: bool
    has_face_shape: bool  # the fit is clearly on a face, which may still be too incomplete to accept

    @property
    def is_confident(self) -> bool:
        """Whether the search can stop at this fit."""
        return self.is_acceptable and self.has_face_shape


class ScanFitScorer:
    """Computes the `ScanFitMetrics` of fits of one template."""

    def __init__(self, template: MorphableModel) -> None:
        mean, regions = template.surface.mean, template.regions
        self._triangles, self._smoothing_matrix = template.triangles, build_neighbour_mean_matrix(template)
        self._core = np.linalg.norm(mean - np.array(regions.core_centre_mm), axis=1) < regions.core_radius_mm
        self._nose = np.linalg.norm(mean, axis=1) < regions.nose_radius_mm
        self._mean_features = self._filter_band_pass(template.normals)

    def __call__(
        self, patch: ScanPatch, state: RegistrationState, modelled: Floats, displaced: Floats, noise_mm: float
    ) -> ScanFitMetrics:
        """Score the (V, 3) head-frame vertices in mm, `modelled` without displacement and `displaced` with it."""
        core, normals = self._core, compute_vertex_normals(displaced, self._triangles)
        modelled_normals = compute_vertex_normals(modelled, self._triangles)
        before = patch.measure_distances(state.transform, modelled[core], modelled_normals[core], 10)
        after = patch.measure_distances(state.transform, displaced, normals, 10)
        distances_mm = np.abs(after.along_normal_mm)
        on_scan = after.is_valid & (distances_mm < 1 + 2 * noise_mm)
        near_clutter, far_clutter = (
            _measure_clutter(patch, state.transform.to_scan(displaced[core] + offset_mm * normals[core]))
            for offset_mm in (_CLUTTER_OFFSET_MM, _NOISY_CLUTTER_OFFSET_MM)
        )
        features, expected = self._filter_band_pass(normals)[core & on_scan], self._mean_features[core & on_scan]
        correlation = (features * expected).sum() / (np.linalg.norm(features) * np.linalg.norm(expected) + 1e-9)
        return ScanFitMetrics(
            residual_mm=float(np.median(distances_mm[after.is_valid])) if after.is_valid.any() else np.inf,
            coverage=_compute_fraction(on_scan[core]),
            nose_coverage=_compute_fraction(on_scan[self._nose]),
            inlier_fraction=_compute_fraction(np.abs(before.along_normal_mm[before.is_valid]) < 0.7 + noise_mm),
            feature_correlation=float(correlation),
            identity_rms=float(np.sqrt(np.mean(state.identity**2))),
            clutter=min(near_clutter, far_clutter) if noise_mm > _HIGH_NOISE_MM else near_clutter,
            near_clutter=near_clutter,
            point_count=len(np.unique(after.nearest[core & on_scan])),
            noise_mm=noise_mm,
            is_on_scan=on_scan,
        )

    def _filter_band_pass(self, normals: Floats) -> Floats:
        """Return the (V, 3) variation of the normals at a scale of about 1 cm: eyelids, lips and nostrils."""
        smoothed = [normals]
        for _ in range(_SMOOTHING_ITERATIONS):
            smoothed.append(self._smoothing_matrix @ smoothed[-1])
        return smoothed[2] - smoothed[-1]


def _measure_clutter(patch: ScanPatch, probes: Floats) -> float:
    """Return the fraction of the (N, 3) probe points that have a point of the patch nearby."""
    return _compute_fraction(np.isfinite(patch.tree.query(probes, distance_upper_bound=_CLUTTER_OFFSET_MM / 2)[0]))


def _compute_fraction(mask: Mask) -> float:
    return float(mask.sum() / max(len(mask), 1))

"""Fits the coefficients of a `Calibration` to samples."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from depth_service.measurement.calibration import Calibration
from depth_service.measurement.evidence import DETECTED_PAIRS
from depth_service.measurement.landmarks import compute_distances_mm
from rilievo.arrays import Floats
from rilievo.schemas.measurements import MEASUREMENT_LANDMARKS
from training.measurements.references import NAMES
from training.measurements.samples import Sample

_DIGITS, _ITERATION_COUNT, _MIN_VARIANCE = 4, 20, 0.05
# The errors of other people are larger than those to which the weights were fitted.
_VARIANCE_MARGIN = 1.15


def fit_calibration(photos: Sequence[Sample], scans: Sequence[Sample]) -> Calibration:
    """Fit the corrections by least squares, and then the variances of the remaining errors by maximum likelihood."""
    shift_weights = {name: _fit_shift(photos, name) for name in DETECTED_PAIRS}
    corrections = Calibration(shift_weights=shift_weights, variance_weights={})
    # The terms that scans share with photos keep the photos' weights, because simulated heads lack real anatomy.
    scan_weights, photo_weights = _fit_variances(scans, corrections), _fit_variances(photos, corrections)
    weights = {name: scan_weights[name] | photo_weights[name] for name in NAMES}
    return Calibration(shift_weights=shift_weights, variance_weights=weights)


def _fit_shift(samples: Sequence[Sample], pair: str) -> list[float]:
    index = list(MEASUREMENT_LANDMARKS.values()).index((f"{pair}_left", f"{pair}_right"))
    samples = [sample for sample in samples if sample.evidence.shift_features]
    features = np.array([sample.evidence.shift_features[pair] for sample in samples])
    errors_mm = [sample.reference_mm - compute_distances_mm(sample.evidence.positions) for sample in samples]
    weights: list[float] = np.linalg.lstsq(features, np.array(errors_mm)[:, index] / 2)[0].round(_DIGITS).tolist()
    return weights


def _fit_variances(samples: Sequence[Sample], corrections: Calibration) -> dict[str, dict[str, float]]:
    evidence, terms = [sample.evidence for sample in samples], list(samples[0].evidence.variance_terms)
    values_mm = np.array([compute_distances_mm(corrections.correct_landmarks(item)) for item in evidence])
    squared_errors = (values_mm - [sample.reference_mm for sample in samples]) ** 2
    scale_variances = (values_mm * [[item.relative_scale_error] for item in evidence]) ** 2
    features = np.array([[np.broadcast_to(item.variance_terms[t], len(NAMES)) for t in terms] for item in evidence])
    weights = {}
    for index, name in enumerate(NAMES):
        solution = _maximize_likelihood(features[..., index], scale_variances[:, index], squared_errors[:, index])
        weights[name] = dict(zip(terms, (_VARIANCE_MARGIN * solution).round(_DIGITS).tolist(), strict=True))
    return weights


def _maximize_likelihood(features: Floats, known_variances: Floats, squared_errors: Floats) -> Floats:
    """Return (T,) non-negative weights of the (N, T) `features`, for normal errors, by reweighted least squares."""
    weights = np.ones(features.shape[1])
    for _ in range(_ITERATION_COUNT):
        variances = (features @ weights + known_variances).clip(_MIN_VARIANCE)
        weights = (weights + nnls(features / variances[:, None], (squared_errors - known_variances) / variances)[0]) / 2
    return weights

"""Assesses fits to scans, and decides which of them a gallery accepts."""

from collections.abc import Sequence
from operator import ge, gt, le, lt
from statistics import median_low

import numpy as np

from depth_service.fitting.scans.fitter import ScanFit
from depth_service.fitting.scans.metrics import ScanFitGrade, ScanFitMetrics
from depth_service.quality.issues import Check, IssueCode, QualityIssue, run_checks

DEFAULT_SCAN_LABEL = "The scan"
_MIN_COVERAGE, _GOOD_COVERAGE, _MIN_NOSE_COVERAGE = 0.45, 0.7, 0.35
# Resemblance thresholds at the two ends of the noise range. Without noise, faces score 0.65 to 0.95, and blobs, boxes
# and backs of heads 0.1 to 0.3. A fit to a noisy scan retains the template's features: faces score over 0.8, and blobs
# up to 0.6.
_NOISE_RANGE_MM, _MIN_RESEMBLANCE, _GOOD_RESEMBLANCE = (0.4, 0.8), (0.48, 0.66), (0.6, 0.7)
_MAX_IDENTITY_RMS, _GOOD_IDENTITY_RMS = 2.2, 1.7
_MAX_SIZE_RATIO = 1.5  # between faces in one unit; an adult's is 1.35 times as large as a small child's
_MAX_CLUTTER, _GOOD_CLUTTER = 0.3, 0.1
_MIN_POINT_COUNT, _MIN_GALLERY_POINT_COUNT, _MAX_GALLERY_NOISE_MM = 350, 700, 0.8


def find_scan_defect(metrics: ScanFitMetrics, index: int = 0, label: str = DEFAULT_SCAN_LABEL) -> QualityIssue | None:
    """Return the first reason to discard the fit of the scan at `index`, or None."""
    checks: list[Check] = [
        (IssueCode.NOT_A_SURFACE, metrics.clutter, gt, _MAX_CLUTTER),
        (IssueCode.NOT_A_FACE, metrics.resemblance, le, _interpolate_threshold(metrics, _MIN_RESEMBLANCE)),
        (IssueCode.IMPLAUSIBLE_SHAPE, metrics.identity_rms, gt, _MAX_IDENTITY_RMS),
        (IssueCode.INSUFFICIENT_COVERAGE, metrics.coverage, lt, _MIN_COVERAGE),
        (IssueCode.TOO_FEW_POINTS, metrics.point_count, lt, _MIN_POINT_COUNT),
        (IssueCode.MISSING_NOSE, metrics.nose_coverage, lt, _MIN_NOSE_COVERAGE),
    ]
    return next(iter(run_checks(checks, index, label)), None)


def assess_scan_quality(metrics: ScanFitMetrics, index: int = 0, label: str = DEFAULT_SCAN_LABEL) -> list[QualityIssue]:
    """Return the warnings about a fit that has no defect. At most one of them concerns the shape."""
    return [
        *run_checks([(IssueCode.LOW_COVERAGE, metrics.coverage, lt, _GOOD_COVERAGE)], index, label),
        *_find_shape_issues(metrics, index, label)[:1],
        *run_checks([(IssueCode.CLUTTERED_SCAN, metrics.clutter, gt, _GOOD_CLUTTER)], index, label),
    ]


def compute_unit_factors(fits: Sequence[ScanFit]) -> list[float]:
    """Return each face's size relative to the median face if that implies another unit, and otherwise 1.

    One export may hold the same scan as an OBJ file in millimetres and as a GLB file in metres.
    """
    median_scale = median_low(fit.transform.scale for fit in fits)
    ratios = (fit.transform.scale / median_scale for fit in fits)
    return [ratio if max(ratio, 1 / ratio) > _MAX_SIZE_RATIO else 1.0 for ratio in ratios]


def find_scan_gallery_issue(metrics: ScanFitMetrics) -> QualityIssue | None:
    """Return the first reason for a gallery to reject a fit: its estimated parts are the same for all subjects."""
    # Clutter that remains after the allowance for noise is reported as `CLUTTERED_SCAN`.
    stray_fraction = metrics.near_clutter if metrics.clutter <= _GOOD_CLUTTER else 0
    checks: list[Check] = [
        (IssueCode.NOISY_SCAN, metrics.noise_mm, gt, _MAX_GALLERY_NOISE_MM),
        (IssueCode.SCATTERED_POINTS, stray_fraction, gt, _GOOD_CLUTTER),
        (IssueCode.SPARSE_SCAN, metrics.point_count, lt, _MIN_GALLERY_POINT_COUNT),
    ]
    return next(iter(run_checks(checks, 0, DEFAULT_SCAN_LABEL) + assess_scan_quality(metrics)), None)


def grade_scan_fit(metrics: ScanFitMetrics) -> ScanFitGrade:
    """Summarise the issues of a fit for `ScanFitter`, which ranks its pose hypotheses and stops by them."""
    return ScanFitGrade(not find_scan_defect(metrics), not _find_shape_issues(metrics, 0, DEFAULT_SCAN_LABEL))


def _find_shape_issues(metrics: ScanFitMetrics, index: int, label: str) -> list[QualityIssue]:
    checks: list[Check] = [
        (IssueCode.LOW_RESEMBLANCE, metrics.resemblance, le, _interpolate_threshold(metrics, _GOOD_RESEMBLANCE)),
        (IssueCode.ATYPICAL_SHAPE, metrics.identity_rms, ge, _GOOD_IDENTITY_RMS),
    ]
    return run_checks(checks, index, label)


def _interpolate_threshold(metrics: ScanFitMetrics, thresholds: tuple[float, float]) -> float:
    return float(np.interp(metrics.noise_mm, _NOISE_RANGE_MM, thresholds))

"""Assesses fits to photos, and decides which of them a gallery accepts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import gt, lt

import numpy as np

from depth_service.detection.detector import CONFIDENT_LOGIT
from depth_service.detection.landmarks import Landmarks
from depth_service.detection.observations import Capture, FaceObservation
from depth_service.fitting.guided import FitResult, SingleViewFit
from depth_service.fitting.prior.content import FaceContent
from depth_service.inference.sessions import LandmarkNetwork
from depth_service.quality.child import compute_child_score
from depth_service.quality.issues import Check, IssueCode, QualityIssue, QualityReport, run_checks
from depth_service.quality.messages import format_issue
from depth_service.quality.sharpness import measure_sharpness
from rilievo.arrays import Floats
from rilievo.errors import BadFitError, IdentityMismatchError

# Real frontal faces have a reprojection error below 1.4 mm and an identity norm below 3.7.
_HIGH_REPROJECTION_ERROR_MM, _MAX_REPROJECTION_ERROR_MM, _MAX_IDENTITY_NORM = 1.7, 3.0, 4.5
# The fractions by which those limits grow, up to this rotation, and by which occlusion raises the maximum error.
_TURNED_TOLERANCE, _TURNED_DEGREES, _OCCLUDED_TOLERANCE = 0.4, 45, 1.0
_ATTENTION_NORM_GAIN = 1.15  # a photo's identity norm is at least this much larger with the attention network
_MAX_ROTATION_DEGREES, _MIN_FACE_PX = 55, 64
_MAX_OCCLUDED_FRACTION, _MAX_CROPPED_FRACTION = 0.7, 0.04
_MIN_SHARPNESS = 1.42  # a Gaussian blur of about 2.5 mm on the face
_MAX_NON_HUMAN_SCORE, _MAX_CHILD_SCORE, _MIN_CHILD_SHARPNESS = 0.8, 3.5, 1.55
# Most clear human faces are above this logit, and most drawings below. Apes are above it too, so a high one is no
# evidence. This weight gives no false alarm on degraded London photos that the network has not seen.
_NEUTRAL_LOGIT, _LOGIT_WEIGHT = 20.0, 0.4
_MISFIT_LOG_ODDS = math.log(10)
# No gallery rejects a photo for these. A false alarm would recur in every photo of that person, and lock them out.
_ADVISORY_CODES = IssueCode.NOT_HUMAN, IssueCode.CHILD, IssueCode.MULTIPLE_FACES
# Fewer than 1% of mated pairs exceed this distance. It grows with the number of photos, as each is another trial.
_MAX_MATED_DISTANCE, _DISTANCE_PER_DOUBLING = 5.5, 0.35


def assess_quality(
    capture: Capture, result: FitResult, network: LandmarkNetwork, face_index: int | None
) -> QualityReport:
    """Return the issues of each observation that has landmarks, or raise as `require_valid_fit` does.

    `network` is the pack's landmark network. `face_index` is the caller's choice of face; without one, a photo of
    several faces has an issue.
    """
    pairs = zip(capture.landmark_observations, result.single_view_fits, strict=True)
    issues = [issue for observation, fit in pairs for issue in _assess_view(observation, fit, network)]
    for face in capture.observations if face_index is None else ():
        issues += run_checks([(IssueCode.MULTIPLE_FACES, face.face_count, gt, 1)], face.input_index, face.label)
    return QualityReport(issues, max(face.face_count for face in capture.observations))


def require_valid_fit(label: str, reprojection_error_mm: float, tolerance: float = 1.0) -> None:
    """Raise `BadFitError` if the error is NaN, or exceeds `tolerance` times the maximum for a face's landmarks."""
    if not reprojection_error_mm < (threshold := round(tolerance * _MAX_REPROJECTION_ERROR_MM, 1)):
        issue = QualityIssue(IssueCode.LANDMARK_MISMATCH, reprojection_error_mm, threshold, label=label)
        raise BadFitError(format_issue(issue))


def require_one_person(capture: Capture, fits: Sequence[SingleViewFit], precision: Floats) -> None:
    """Reject a capture in which an identity is too far from the medoid of all identities.

    Args:
        capture: The observations.
        fits: The fit of each observation that has landmarks.
        precision: The (K, K) precision of the prior's identity, which defines the Mahalanobis distance.

    Raises:
        IdentityMismatchError: If the photos appear to show different people.
    """
    identities = np.array([fit.identity for fit in fits])
    differences = identities[:, None] - identities
    distances = np.sqrt((differences @ precision * differences).sum(axis=2))
    medoid, faces = distances.sum(axis=1).argmin(), capture.landmark_observations
    distance, outlier = float(distances[medoid].max()), faces[distances[medoid].argmax()]
    threshold = _MAX_MATED_DISTANCE + _DISTANCE_PER_DOUBLING * math.log2(max(len(fits) - 1, 1))
    if distance > threshold:
        location = outlier.input_index, outlier.label, [faces[medoid].label]
        cause = format_issue(QualityIssue(IssueCode.DIFFERENT_SUBJECTS, distance, threshold, *location))
        raise IdentityMismatchError(f"{cause} Send photos of one person; if these are, pass check_person=false.")


def find_gallery_issue(observation: FaceObservation, report: QualityReport) -> QualityIssue | None:
    """Return the first reason for a `shape` gallery to reject `observation`, whose fit has the issues in `report`.

    Poor photos bias a fit toward one common face, which makes impostors similar.
    """
    index, label = observation.input_index, observation.label
    if not isinstance(observation.features, Landmarks):
        return QualityIssue(IssueCode.PROFILE_VIEW, input_index=index, label=label)
    if issues := [issue for issue in report.select_issues(index) if issue.code not in _ADVISORY_CODES]:
        return issues[0]
    sharpness = measure_sharpness(observation.image, observation.features)
    return next(iter(run_checks([(IssueCode.BLURRED, sharpness, lt, _MIN_SHARPNESS)], index, label)), None)


def find_appearance_issue(observation: FaceObservation, report: QualityReport) -> QualityIssue | None:
    """Return the first reason for an `appearance` gallery to reject `observation`, whose fit has `report`.

    An embedding tolerates a small, blurred, cropped or turned face, so most warnings are not a reason.
    """
    index, label = observation.input_index, observation.label
    if not isinstance(observation.features, Landmarks):
        return QualityIssue(IssueCode.PROFILE_VIEW, input_index=index, label=label)
    return next((issue for issue in report.select_issues(index) if issue.code is IssueCode.OCCLUDED), None)


def assess_occlusion(observation: FaceObservation, content: FaceContent) -> QualityReport:
    """Return only the issue `occluded`, which needs no fit."""
    regions = [name for name, fraction in content.occlusion.items() if fraction > _MAX_OCCLUDED_FRACTION]
    check = IssueCode.OCCLUDED, max(content.occlusion.values(), default=0), gt, _MAX_OCCLUDED_FRACTION
    issues = run_checks([check], observation.input_index, observation.label)
    return QualityReport([replace(issue, related_names=regions) for issue in issues])


def _assess_view(observation: FaceObservation, fit: SingleViewFit, network: LandmarkNetwork) -> list[QualityIssue]:
    landmarks, index, label = observation.landmarks, observation.input_index, observation.label
    issues = list(assess_occlusion(observation, fit.content).issues)
    x, y, z = fit.view.pose.camera_in_head.tolist()
    rotation_degrees, tolerance, occlusion_tolerance = math.degrees(math.atan2(math.hypot(x, y), z)), 1.0, 1.0
    max_identity_norm = _MAX_IDENTITY_NORM
    # The landmarks on a face's far side or under an occluder are estimates. Face Mesh's packs keep their released rule.
    if network is LandmarkNetwork.ATTENTION:
        tolerance += _TURNED_TOLERANCE * min(rotation_degrees / _TURNED_DEGREES, 1)
        occlusion_tolerance += _OCCLUDED_TOLERANCE * len(issues)
        max_identity_norm *= _ATTENTION_NORM_GAIN
    require_valid_fit(label, fit.reprojection_error_mm, tolerance * occlusion_tolerance)
    columns, rows = observation.to_photo_points(landmarks.points).T[:2]
    is_outside = (
        (np.minimum(columns, rows) < 0) | (columns > observation.photo.width) | (rows > observation.photo.height)
    )
    checks: list[Check] = [
        (
            IssueCode.HIGH_REPROJECTION_ERROR,
            fit.reprojection_error_mm,
            gt,
            round(tolerance * _HIGH_REPROJECTION_ERROR_MM, 1),
        ),
        (IssueCode.ATYPICAL_PROPORTIONS, fit.identity_norm, gt, round(tolerance * max_identity_norm, 1)),
        (IssueCode.LOW_CONFIDENCE, landmarks.logit, lt, 0.75 * CONFIDENT_LOGIT),
        (IssueCode.EXTREME_POSE, rotation_degrees, gt, _MAX_ROTATION_DEGREES),
        (IssueCode.SMALL_FACE, landmarks.size_px, lt, _MIN_FACE_PX),
        (IssueCode.CROPPED_FACE, int(np.count_nonzero(is_outside)) / len(rows), gt, _MAX_CROPPED_FRACTION),
    ]
    issues += run_checks(checks, index, label)
    score = _compute_non_human_score(fit.content, landmarks, [issue.code for issue in issues])
    issues += run_checks([(IssueCode.NOT_HUMAN, score, gt, _MAX_NON_HUMAN_SCORE)], index, label)
    if any(issue.code in (IssueCode.OCCLUDED, IssueCode.NOT_HUMAN) for issue in issues):
        return issues  # the proportions of such a face say nothing about its age
    child_issues = run_checks([(IssueCode.CHILD, compute_child_score(landmarks), gt, _MAX_CHILD_SCORE)], index, label)
    # Blur enlarges the detected irises. Sharpness is slow to measure, so it is checked last.
    is_child = child_issues and measure_sharpness(observation.image, landmarks) >= _MIN_CHILD_SHARPNESS
    return issues + child_issues if is_child else issues


def _compute_non_human_score(content: FaceContent, landmarks: Landmarks, codes: Sequence[IssueCode]) -> float:
    """Multiply the content network's odds by the evidence of the landmark logit and of the fit's issue `codes`."""
    score = content.non_human_score or 0.0
    if not score or IssueCode.OCCLUDED in codes:
        return score  # an occluder explains a low logit and a poor fit
    misfit_count = sum(code in (IssueCode.HIGH_REPROJECTION_ERROR, IssueCode.ATYPICAL_PROPORTIONS) for code in codes)
    odds = score * math.exp(_LOGIT_WEIGHT * max(_NEUTRAL_LOGIT - landmarks.logit, 0) + _MISFIT_LOG_ODDS * misfit_count)
    return odds / (odds + 1 - score)

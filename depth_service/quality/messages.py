"""Formats quality issues as English text, for warnings, errors and the stored `unfit` note."""

from depth_service.quality.issues import IssueCode as Code
from depth_service.quality.issues import QualityIssue, QualityReport

_NO_FIT = "{label} has no face that can be fitted: %s. Scan the eyes, nose and mouth from the front, unoccluded."
_TEMPLATES = {
    Code.HIGH_REPROJECTION_ERROR: "{label}: the reprojection error is {value:.2f} mm, above {threshold:g} mm.",
    Code.ATYPICAL_PROPORTIONS: "{label}: the proportions are atypical of an adult (identity norm {value:.2f}, above "
    "{threshold:g}); the image may be stretched.",
    Code.LOW_CONFIDENCE: "{label}: the landmark logit is {value:.1f}, below {threshold:g}; the face may be unclear, "
    "occluded or in profile.",
    Code.OCCLUDED: "{label}: the {names} cannot be seen ({value:.0%} occluded, above {threshold:.0%}), so the shape "
    "there is estimated.",
    Code.EXTREME_POSE: "{label}: the head is rotated {value:.0f} degrees from the camera, above {threshold:g}, so its "
    "far side is estimated.",
    Code.SMALL_FACE: "{label}: the face is {value:.0f} pixels across, below {threshold:g}.",
    Code.CROPPED_FACE: "{label}: {value:.0%} of the landmarks are outside the photo, above {threshold:.0%}, so that "
    "part is estimated.",
    Code.NOT_HUMAN: "{label}: it may not be a photo of a real person (score {value:.2f}, above {threshold:g}).",
    Code.CHILD: "{label}: the proportions are those of a small child (score {value:.1f}, above {threshold:g}), but the "
    "mesh has an adult's shape, and an adult's size unless ipd_mm is set.",
    Code.MULTIPLE_FACES: "{label} shows {value:.0f} faces, and the largest was fitted. Select one with `face`.",
    Code.REJECTED_FACE: "{label}: no face shape fits its landmarks, so it is omitted.",
    Code.TRUNCATED_VIDEO: "The video file is truncated, and only its start was read. Send the complete file.",
    Code.CORRUPT_VIDEO: "The video is corrupt or truncated, and only its start was read.",
    Code.CORRUPT_FRAMES: "{value:.0f} frame(s) are corrupt, and were skipped or only partly decoded.",
    Code.FRAMES_WITHOUT_FACE: "{value:.0f} of {total} frames do not show the face.",
    Code.SMALL_HEAD_TURN: "The key frames span {value:.0f} degrees, below {threshold:g}, so they hardly show the "
    "depth of the face. Turn the head slowly to both sides.",
    Code.LOW_COVERAGE: "{label}: it covers {value:.0%} of the face, below {threshold:.0%}; the rest is estimated.",
    Code.LOW_RESEMBLANCE: "{label}: it is rough or atypical (resemblance {value:.2f}, not above {threshold:.2f}).",
    Code.ATYPICAL_SHAPE: "{label}: the shape is atypical (identity RMS {value:.2f}, not below {threshold:g}).",
    Code.CLUTTERED_SCAN: "{label}: {value:.0%} of the face has points in front of the fit, above {threshold:.0%}; the "
    "fit may lie behind the surface.",
    Code.INCONSISTENT_UNIT: "{label}: its face is {value:.3g} times the median size of the scans, so it is taken to "
    "have another unit, and is given that size. Send it in a separate request.",
    Code.MORE_WARNINGS: "There are {value:.0f} warnings; only the first {threshold:g} are listed.",
    Code.NO_FACE: "{label} has nothing that is shaped like a face. It must show the nose and eyes.",
    Code.NO_FACE_AT_SCALE: "{label} has no face at the expected scale. Other scales were not searched, because too "
    "many scans in this request have no face. Send it in a separate request.",
    Code.NOT_A_SURFACE: _NO_FIT % "the best candidate is not a surface (clutter {value:.0%}, above {threshold:.0%})",
    Code.NOT_A_FACE: _NO_FIT % "the best candidate's resemblance is {value:.2f}, not above {threshold:.2f}",
    Code.IMPLAUSIBLE_SHAPE: _NO_FIT % "the best candidate's identity RMS is {value:.2f}, above {threshold:g}",
    Code.INSUFFICIENT_COVERAGE: _NO_FIT % "it covers {value:.0%} of the face, below {threshold:.0%}",
    Code.TOO_FEW_POINTS: _NO_FIT % "the best candidate has {value:.0f} points, below {threshold:g}",
    Code.MISSING_NOSE: _NO_FIT % "it covers {value:.0%} of the nose, below {threshold:.0%}",
    Code.LANDMARK_MISMATCH: "{label}: no face shape fits its landmarks (reprojection error {value:.1f} mm, not below "
    "{threshold:g} mm). Use a clear, unstretched frontal photo, and check focal_px if you set it.",
    Code.DIFFERENT_SUBJECTS: "{label} appears to show a different person from {names} (Mahalanobis distance "
    "{value:.1f}, above {threshold:.1f}).",
    Code.PROFILE_VIEW: "{label}: the face is shown from the side.",
    Code.BLURRED: "{label}: the face is blurred (sharpness {value:.2f}, below {threshold:g}).",
    Code.MULTI_VIEW_MESH: "The mesh was fitted to several photos ({value:.0f}); a gallery needs each as an `image`.",
    Code.DETAIL_DISABLED: "The mesh was fitted with detail=false.",
    Code.NO_USABLE_PHOTO: "None of the photos is large, sharp and frontal enough.",
    Code.NOISY_SCAN: "{label} is noisy (noise {value:.2f} mm, above {threshold:g} mm).",
    Code.SCATTERED_POINTS: "{label} is noisy ({value:.0%} of the face has stray points, above {threshold:.0%}).",
    Code.SPARSE_SCAN: "{label} is too coarse ({value:.0f} points on the face, below {threshold:g}).",
}


def format_issue(issue: QualityIssue) -> str:
    """Return whole sentences that name the input, the value and the threshold of `issue`."""
    names = " and ".join(issue.related_names).lower()
    return _TEMPLATES[issue.code].format(**vars(issue), names=names, total=issue.total_count)


def format_warnings(report: QualityReport) -> list[str]:
    """Return the text of each issue, in the order of `report.codes`."""
    return [format_issue(issue) for issue in report.issues]

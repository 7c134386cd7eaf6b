"""Quality issues as data. Code branches on `IssueCode`; only `messages` converts an issue to text."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto


class IssueCode(StrEnum):
    """The kind of a quality issue. The values of warnings are public, as `warning_codes`."""

    # Warnings about a photo or a video's key frame.
    HIGH_REPROJECTION_ERROR = auto()
    ATYPICAL_PROPORTIONS = auto()
    LOW_CONFIDENCE = auto()
    OCCLUDED = auto()
    EXTREME_POSE = auto()
    SMALL_FACE = auto()
    CROPPED_FACE = auto()
    NOT_HUMAN = auto()
    CHILD = auto()
    MULTIPLE_FACES = auto()
    REJECTED_FACE = auto()  # with face=all
    # Warnings about a video.
    TRUNCATED_VIDEO = auto()
    CORRUPT_VIDEO = auto()
    CORRUPT_FRAMES = auto()
    FRAMES_WITHOUT_FACE = auto()
    SMALL_HEAD_TURN = auto()
    # Warnings about a scan.
    LOW_COVERAGE = auto()
    LOW_RESEMBLANCE = auto()
    ATYPICAL_SHAPE = auto()
    CLUTTERED_SCAN = auto()
    INCONSISTENT_UNIT = auto()
    MORE_WARNINGS = auto()
    # Reasons why a scan has no fit. They are warnings if another scan of the request has one.
    NO_FACE = auto()
    NO_FACE_AT_SCALE = auto()
    NOT_A_SURFACE = auto()
    NOT_A_FACE = auto()
    IMPLAUSIBLE_SHAPE = auto()
    INSUFFICIENT_COVERAGE = auto()
    TOO_FEW_POINTS = auto()
    MISSING_NOSE = auto()
    # Reasons why photos have no fit. They are always errors.
    LANDMARK_MISMATCH = auto()
    DIFFERENT_SUBJECTS = auto()
    # Reasons, in addition to any warning about the fit, why a gallery rejects it.
    PROFILE_VIEW = auto()
    BLURRED = auto()
    MULTI_VIEW_MESH = auto()
    DETAIL_DISABLED = auto()
    NO_USABLE_PHOTO = auto()
    NOISY_SCAN = auto()
    SCATTERED_POINTS = auto()
    SPARSE_SCAN = auto()


@dataclass(frozen=True)
class QualityIssue:
    """A metric that is past its threshold. Both are None for a condition that is not measured."""

    code: IssueCode
    value: float | None = None
    threshold: float | None = None
    input_index: int | None = None  # of the photo, frame or scan; None for the whole request
    label: str = ""  # names that input in messages
    related_names: Sequence[str] = ()  # the occluded regions, or the label of the input that it was compared with
    total_count: int = 0  # if `value` counts frames, the number of all frames


@dataclass(frozen=True)
class QualityReport:
    """The issues of one fit, in the order in which they are reported as warnings."""

    issues: Sequence[QualityIssue] = ()
    face_count: int = 0  # the most faces detected in any one photo; 0 if the input is not photos

    @property
    def codes(self) -> list[str]:
        """The public code of each issue."""
        return [issue.code.value for issue in self.issues]

    def select_issues(self, input_index: int) -> list[QualityIssue]:
        """Return the issues of one input."""
        return [issue for issue in self.issues if issue.input_index == input_index]


# A code, a value, a comparison and a threshold. The issue applies if the comparison of value and threshold is true.
Check = tuple[IssueCode, float, Callable[[float, float], bool], float]


def run_checks(checks: Iterable[Check], input_index: int | None, label: str) -> list[QualityIssue]:
    """Return an issue for each of `checks` that applies, in order."""
    failed = ((code, value, threshold) for code, value, compare, threshold in checks if compare(value, threshold))
    return [QualityIssue(code, float(value), float(threshold), input_index, label) for code, value, threshold in failed]

"""Reports the decoding and tracking issues of a video."""

import math
from collections.abc import Sequence
from operator import gt, lt

from depth_service.geometry.cameras import Pose
from depth_service.io.video import StreamDamage
from depth_service.quality.issues import Check, IssueCode, QualityIssue, run_checks

_MIN_TURN_DEGREES = 20


def assess_stream(damage: StreamDamage) -> list[QualityIssue]:
    """Return an issue for each kind of damage that the decoder recorded."""
    checks: list[Check] = [
        (IssueCode.TRUNCATED_VIDEO, damage.is_truncated, gt, 0),
        (IssueCode.CORRUPT_VIDEO, damage.has_demux_error, gt, 0),
        (IssueCode.CORRUPT_FRAMES, damage.corrupt_frame_count, gt, 0),
    ]
    return run_checks(checks, None, "")


def assess_tracking(fitted_count: int, frame_count: int) -> list[QualityIssue]:
    """Return an issue if fewer than `frame_count` frames were fitted."""
    issue = QualityIssue(IssueCode.FRAMES_WITHOUT_FACE, frame_count - fitted_count, 0, total_count=frame_count)
    return [issue] if issue.value else []


def assess_face_count(face_count: int) -> list[QualityIssue]:
    """Return an issue if the tracker had to choose among `face_count` faces."""
    return run_checks([(IssueCode.MULTIPLE_FACES, face_count, gt, 1)], None, "The video")


def assess_head_turn(poses: Sequence[Pose]) -> list[QualityIssue]:
    """Return an issue if the key frames' `poses` are too similar to show the depth of the face."""
    azimuths = [math.degrees(math.atan2(x, z)) for x, _, z in (pose.camera_in_head for pose in poses)]
    return run_checks([(IssueCode.SMALL_HEAD_TURN, max(azimuths) - min(azimuths), lt, _MIN_TURN_DEGREES)], None, "")

"""Converts the timestamps of a video to increasing times. Imports PyAV, which is slow to load."""

from collections.abc import Sequence
from itertools import pairwise

import av
from av.video.frame import PictureType

_DEFAULT_FPS = 30
_MIN_INTERVAL_S = 1e-6
# Concatenated MPEG streams each have their own clock. FFmpeg takes a longer gap in them for such a discontinuity.
_MAX_MPEG_GAP_S = 10


class FrameClock:
    """Gives each decoded frame of `stream` its time. `packet_timestamps` are those of its packets, in file order."""

    def __init__(self, format_name: str, stream: av.VideoStream, packet_timestamps: Sequence[int | None]) -> None:
        self._time_base, self._interval_s = stream.time_base or 0, 1 / float(stream.guessed_rate or _DEFAULT_FPS)
        self._max_gap_s = _MAX_MPEG_GAP_S if format_name.startswith("mpeg") else float("inf")
        is_ascending = all(a is not None and b is not None and a < b for a, b in pairwise(packet_timestamps))
        self._ascending_timestamps = iter(packet_timestamps) if is_ascending else None
        self._has_b_frames, self._origin_s = False, 0.0
        self._time_s: float | None = None

    def compute_time_s(self, frame: av.VideoFrame) -> float:
        """Return the time of the next frame, in seconds from the first."""
        timestamp, previous_s = self._select_timestamp(frame), self._time_s
        time_s = 0.0 if previous_s is None else previous_s + self._interval_s
        if timestamp is not None:
            stream_time_s = float(timestamp * self._time_base)
            # A repeated timestamp is not a discontinuity: moving the origin for it would delay all later frames.
            gap_s = stream_time_s - self._origin_s - (previous_s or 0)
            if previous_s is None or not -self._interval_s / 2 < gap_s < self._max_gap_s:
                self._origin_s = stream_time_s - time_s
            else:
                time_s = previous_s + max(gap_s, _MIN_INTERVAL_S)
        self._time_s = time_s
        return time_s

    def _select_timestamp(self, frame: av.VideoFrame) -> int | None:
        """AVI, and any file that was remuxed from it, stores decoding times, which B-frames leave out of order."""
        if self._ascending_timestamps is None:
            return frame.pts
        self._has_b_frames |= frame.pict_type == PictureType.B
        next_timestamp = next(self._ascending_timestamps, None)
        return next_timestamp if self._has_b_frames else frame.pts

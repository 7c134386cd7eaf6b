"""The video pipeline: decodes a video or its frames, and feeds them to the sequence fitter."""

import time
from collections.abc import Iterator, Sequence

from depth_service.detection.detector import BACKGROUND_FACE_FRACTION
from depth_service.detection.tracking import FaceTracker
from depth_service.io.pyramid import LARGE_FRAME_PIXELS
from depth_service.io.video import Frame, open_image_sequence, open_video
from depth_service.pipelines.engine import Engine
from depth_service.pipelines.sequence_fitter import SequenceFitter
from depth_service.quality.issues import QualityIssue, QualityReport
from depth_service.quality.video import assess_face_count, assess_stream
from rilievo.errors import InvalidRequestError, TooLargeError
from rilievo.io.bundles import NamedFile
from rilievo.io.meshes.animation import Animation
from rilievo.schemas.sequences import MAX_FRAMES_PER_JOB, SequenceOptions
from rilievo.server.scheduler import run_checkpoint
from rilievo.server.timing import time_stage


class VideoPipeline:
    """The fit of one video. It can run in steps, so that the caller can report progress.

    Args:
        engine: The registry of pipelines.
        files: One video, or if `is_video` is false, its frames as images.
        options: The options of the fit.
        sha256: The hash of the pack, or None for the default.
        max_frames: The frame count above which `TooLargeError` is raised.
        for_shape: Whether only the key frames are needed, from a wider turn of the head. Then do not call `finish`.
    """

    def __init__(
        self,
        engine: Engine,
        files: Sequence[NamedFile],
        options: SequenceOptions,
        sha256: str | None = None,
        *,
        is_video: bool = True,
        max_frames: int = MAX_FRAMES_PER_JOB,
        for_shape: bool = False,
    ) -> None:
        if is_video and len(files) > 1:
            raise InvalidRequestError(
                f"Field 'video' has {len(files)} files. Send one at a time, or frames as `image`."
            )
        self.fitter = SequenceFitter(engine.get_pipeline(sha256), options, for_shape=for_shape)
        self._face_index = options.face
        self._max_frames, self._is_job_possible = max_frames, max_frames < MAX_FRAMES_PER_JOB and not for_shape
        self._stream = open_video(files[0][1], max_frames) if is_video else open_image_sequence(files, options.fps)
        self._frames = _read_ahead(self._stream.frames, self.fitter.tracker)
        self._check_length()

    @property
    def total_frames(self) -> int:
        """The container's frame count, or the number of decoded frames if that is larger."""
        return max(self._stream.frame_count, self.fitter.frame_count)

    @property
    def foreground_face_count(self) -> int:
        """The number of faces, other than those in the background, in the frame in which the track started."""
        sizes_px = [face.size_px for face in self.fitter.tracker.first_faces]
        return sum(size_px > BACKGROUND_FACE_FRACTION * sizes_px[0] for size_px in sizes_px)

    @property
    def stream_issues(self) -> list[QualityIssue]:
        """The damage that the decoder has found so far."""
        return assess_stream(self._stream.damage)

    def advance(self, duration_s: float = float("inf")) -> bool:
        """Track frames for about `duration_s` seconds, and return whether any may remain."""
        deadline = time.monotonic() + duration_s
        with time_stage("track"):
            for frame in self._frames:
                self.fitter.add_frame(frame)
                del frame  # frees its pixels before the next frame is decoded
                self._check_length()
                run_checkpoint()
                if time.monotonic() > deadline:
                    return True
        return False

    def finish(self) -> tuple[Animation, QualityReport]:
        """Track the remaining frames, and return the animation and its issues."""
        self.advance()
        with time_stage("fit"):
            animation, quality = self.fitter.finish()
        face_issues = assess_face_count(self.foreground_face_count) if self._face_index is None else []
        return animation, QualityReport([*self.stream_issues, *quality.issues, *face_issues])

    def _check_length(self) -> None:
        if self.total_frames > self._max_frames:
            job_remedy = "Cut it, or fit it with POST /v1/jobs?kind=sequence."
            remedy = job_remedy if self._is_job_possible else "Cut it into parts."
            raise TooLargeError(f"The video has more than {self._max_frames:,} frames. {remedy}")


def _read_ahead(frames: Iterator[Frame], tracker: FaceTracker) -> Iterator[Frame]:
    """Yield `frames`, each after `tracker` has started on its successor. Large frames are held one at a time."""
    pending: list[Frame] = []
    for frame in frames:
        is_large = frame.image.width * frame.image.height > LARGE_FRAME_PIXELS
        if pending and not is_large:
            tracker.prefetch_landmarks(frame.image)
        pending.append(frame)
        del frame
        while len(pending) > (0 if is_large else 1):
            yield pending.pop(0)
    yield from pending

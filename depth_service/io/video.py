"""Decodes videos into timestamped, upright frames.

The format is detected from the contents, and the decoder cannot open any other file or URL.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from depth_service.io.images import decode_image
from depth_service.io.named_files import select_members
from depth_service.io.pyramid import ImagePyramid
from depth_service.io.reference_frames import read_reference_count
from depth_service.io.video_truncation import is_truncated
from rilievo.errors import InvalidRequestError, TooLargeError, UnsupportedMediaError
from rilievo.io.bundles import NamedFile, format_file_label, list_entries, read_entry
from rilievo.io.directories import PHOTO_SUFFIXES
from rilievo.server.scheduler import run_checkpoint

if TYPE_CHECKING:
    import av

MAX_PIXELS = 8192 * 4320
# The decoder stores reference frames at full size. This is the largest buffer of any H.264 or HEVC level up to 6.2.
_MAX_REFERENCE_PIXELS = 6 * 8192 * 4352
# Playlist formats (HLS, DASH, concat) reference other files and URLs, so only these demuxers are allowed.
_DEMUXERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,gif"
_CODECS = (
    "h264,hevc,vp8,vp9,libdav1d,mpeg1video,mpeg2video,mpeg4,msmpeg4,msmpeg4v2,h263,mjpeg,gif,png,prores,dnxhd,dvvideo,"
    "ffv1,huffyuv,utvideo,qtrle,rawvideo"
)
_DECODER_OPTIONS = {"codec_whitelist": _CODECS, "max_pixels": str(MAX_PIXELS)}
# The signs of a display matrix's a, b, c and d -> the equivalent EXIF orientation.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5, (0, 1, -1, 0): 6, (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}  # fmt: skip


@dataclass(frozen=True)
class Frame:
    """A video frame, and its time in seconds from the first frame."""

    time_s: float
    image: ImagePyramid


@dataclass
class StreamDamage:
    """The parts of a video file that could not be decoded."""

    is_truncated: bool = False  # the file is shorter than its container declares
    corrupt_frame_count: int = 0  # frames that the decoder skipped, or whose errors it concealed
    has_demux_error: bool = False  # demuxing stopped before the end of the file


@dataclass(frozen=True)
class VideoStream:
    """The lazily decoded frames of a video or an image sequence."""

    frames: Iterator[Frame]  # single use
    frame_count: int  # according to the container; the decoder may yield slightly fewer
    damage: StreamDamage = field(default_factory=StreamDamage)  # updated while `frames` is consumed


def open_image_sequence(files: Sequence[NamedFile], fps: float) -> VideoStream:
    """Open images, individual or zipped, as the frames of a video at `fps` frames per second."""
    images = list_entries(files, partial(select_members, suffixes=PHOTO_SUFFIXES))
    if not images:
        raise InvalidRequestError("The upload contains no image. Send the frames as JPEG or PNG files.")
    frames = (
        Frame(index / fps, decode_image(data, format_file_label(name, f"Image {index + 1} of {len(images)}")))
        for index, (name, data) in enumerate(map(read_entry, images))
    )
    return VideoStream(frames, len(images))


def open_video(data: bytes, max_frames: int) -> VideoStream:
    """Open a video and count its packets, since browser recordings declare no length.

    Counting stops at `max_frames` + 1.

    Raises:
        UnsupportedMediaError: The container or the codec is not supported.
        TooLargeError: The frames exceed `MAX_PIXELS`, or the reference frames `_MAX_REFERENCE_PIXELS`.
    """
    import av

    timestamps: list[int | None] = []
    with _open_stream(data) as (container, stream):
        with suppress(av.FFmpegError):  # decoding reaches the same corrupt data, and reports it
            for packet in container.demux(stream):
                run_checkpoint()
                if packet.size and not packet.is_discard:
                    timestamps.append(packet.pts)
                if len(timestamps) > max_frames:
                    break
        damage = StreamDamage(is_truncated(data, container.format.name, stream))
    return VideoStream(_decode_frames(data, timestamps, damage), len(timestamps), damage)


@contextmanager
def _open_stream(data: bytes) -> Iterator[tuple["av.container.InputContainer", "av.VideoStream"]]:
    import av
    from av.stream import Disposition

    try:
        container = _open_container(data)
    except (av.FFmpegError, OSError, ValueError) as error:
        raise UnsupportedMediaError(
            "The video is not a complete MP4, MOV, WebM, MKV, AVI, MPEG or GIF file. Send single frames as `image`."
        ) from error
    with container:
        streams = (stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic)
        stream = min(streams, key=lambda stream: stream.frames == 1, default=None)  # a poster frame may come first
        if stream is None:
            raise UnsupportedMediaError("The file has audio or other data, but no video stream. Send a video file.")
        if stream.disposition & Disposition.dependent:  # one tile of an image
            raise UnsupportedMediaError("The file is a HEIC or AVIF photo, not a video. Send it as `image`.")
        if not stream.codec_context or stream.codec_context.name not in _CODECS.split(","):
            raise UnsupportedMediaError("The video has an unsupported codec. Convert it to H.264, HEVC, VP9 or AV1.")
        if stream.width * stream.height > MAX_PIXELS:
            raise TooLargeError(f"The video is {stream.width} x {stream.height}; the maximum is 8K (8192 x 4320).")
        reference_count = read_reference_count(stream.codec_context.name, stream.codec_context.extradata or b"")
        if reference_count * stream.width * stream.height > _MAX_REFERENCE_PIXELS:
            raise TooLargeError(
                f"The video declares {reference_count} reference frames; the maximum at its resolution is "
                f"{_MAX_REFERENCE_PIXELS // (stream.width * stream.height)}. Encode it with fewer."
            )
        stream.codec_context.options, stream.codec_context.thread_count = dict(_DECODER_OPTIONS), 1
        yield container, stream


def _open_container(data: bytes) -> "av.container.InputContainer":
    import av

    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none", **_DECODER_OPTIONS}
    open_input = partial(av.open, mode="r", options=options, io_open=_reject_open)
    try:
        return open_input(io.BytesIO(data))
    except UnicodeDecodeError:  # PyAV 19 accepts non-UTF-8 metadata and has no `metadata_errors`; PyAV 18 needs it
        lenient_decoding: dict[str, Any] = {"metadata_errors": "ignore"}
        return open_input(io.BytesIO(data), **lenient_decoding)


def _reject_open(*_: Any) -> NoReturn:
    raise PermissionError


def _decode_frames(data: bytes, packet_timestamps: Sequence[int | None], damage: StreamDamage) -> Iterator[Frame]:
    from depth_service.io.video_frames import FrameConverter
    from depth_service.io.video_timing import FrameClock

    with _open_stream(data) as (container, stream):
        converter, clock = FrameConverter(), FrameClock(container.format.name, stream, packet_timestamps)
        aspect_ratio, time_s = float(stream.sample_aspect_ratio or 1), None
        for frame in _iter_valid_frames(container, stream, damage):
            time_s = clock.compute_time_s(frame)
            width = round(frame.width * aspect_ratio) if 0.3 < aspect_ratio < 3 else frame.width
            width = min(max(width, 1), MAX_PIXELS // frame.height)
            yield Frame(time_s, converter.create_image(frame, width, _get_orientation(frame)))
        if time_s is None:
            raise UnsupportedMediaError("No frame of the video can be decoded. It is corrupt, or larger than 8K.")


def _iter_valid_frames(
    container: "av.container.InputContainer", stream: "av.VideoStream", damage: StreamDamage
) -> Iterator["av.VideoFrame"]:
    import av

    try:
        for packet in container.demux(stream):
            try:
                for frame in packet.decode():
                    damage.corrupt_frame_count += frame.is_corrupt
                    yield frame
            except av.FFmpegError:
                damage.corrupt_frame_count += 1
    except av.FFmpegError:
        damage.has_demux_error = True


def _get_orientation(frame: "av.VideoFrame") -> int:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    linear_part = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    a, b, c, d = np.rint(linear_part / max(np.abs(linear_part).max(), 1)).astype(int).tolist()
    return _ORIENTATIONS.get((a, b, c, d), 1)

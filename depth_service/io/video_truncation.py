"""Detects a video file that ends early. FFmpeg's demuxers take that for a normal end of the stream."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import av

_MATROSKA_SEGMENT = re.compile(rb"\x18\x53\x80\x67([^\0].{7})", re.DOTALL)
_MAX_EBML_HEADER_BYTES = 256


def is_truncated(data: bytes, format_name: str, stream: "av.VideoStream") -> bool:
    """Return whether `data` is shorter than its container declares. MPEG streams and live recordings declare no size.

    `format_name` is that of FFmpeg's demuxer, which has read the packets of `stream`.
    """
    match format_name.split(",")[0]:
        case "mov":
            return any(entry.pos + entry.size > len(data) for entry in stream.index_entries[-1:])
        case "avi":
            riff_size = int.from_bytes(data[4:8], "little")
            return len(data) - 8 < riff_size < 0xFFFFFFFF
        case "matroska":
            return len(data) < _read_segment_end(data)
        case "gif":
            return b"\0;" not in data[-16:]  # the terminator of the last block, and the trailer
        case _:
            return False


def _read_segment_end(data: bytes) -> int:
    """Return the byte offset at which the Matroska segment ends, or 0 if its size is unknown (RFC 8794, 4 and 6.2)."""
    if not (segment := _MATROSKA_SEGMENT.search(data, 0, _MAX_EBML_HEADER_BYTES)):
        return 0
    byte_count = 9 - segment[1][0].bit_length()
    unknown_size = (1 << 7 * byte_count) - 1
    size = int.from_bytes(segment[1][:byte_count]) & unknown_size
    return 0 if size == unknown_size else segment.start(1) + byte_count + size

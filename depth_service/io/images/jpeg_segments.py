"""Reads the header of a baseline JPEG, and splits the file at a restart marker (ITU-T T.81, annex B)."""

import math
import re
import struct
from collections.abc import Iterator
from itertools import islice

_BASELINE_FRAME, _HUFFMAN_TABLES, _SCAN, _RESTART_INTERVAL = 0xFFC0, 0xFFC4, 0xFFDA, 0xFFDD
_JFIF, _COMMENT, _QUANTIZATION_TABLES = 0xFFE0, 0xFFFE, 0xFFDB
_PLAIN_MARKERS = _JFIF, _COMMENT, _QUANTIZATION_TABLES, _HUFFMAN_TABLES, _RESTART_INTERVAL
_MAX_SEGMENTS, _COLOR_FRAME_BYTES, _COLOR_SCAN_BYTES = 64, 15, 10
_SIMPLE_SAMPLINGS = b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11"  # 4:4:4, 4:2:2 and 4:2:0
_RESTART_CYCLE = 8  # the markers are numbered modulo this, and a file must start with number 0
_LAST_RESTART_MARKER, _END_MARKER = re.compile(rb"\xff\xd7"), b"\xff\xd9"


def _iter_segments(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the marker, offset and content of each segment up to the first scan. Stop early at anything unexpected."""
    offset = 2
    for _ in range(_MAX_SEGMENTS if data.startswith(b"\xff\xd8") else 0):
        marker, length = divmod(int.from_bytes(data[offset : offset + 4]), 1 << 16)
        if not _BASELINE_FRAME <= marker <= _COMMENT or offset + 2 + length > len(data):
            return
        yield marker, offset, data[offset + 4 : offset + 2 + length]
        if marker == _SCAN:
            return
        offset += 2 + length


def read_plain_jpeg_size(data: bytes) -> tuple[int, int] | None:
    """Return the width and height of a baseline colour JPEG without metadata, or None for any other file.

    Most web images and camera frames are such files, and Pillow takes a fifth of their decoding time to open one.
    """
    size = None
    for marker, _, content in _iter_segments(data):
        if marker == _SCAN:
            return size
        if marker == _BASELINE_FRAME and len(content) == _COLOR_FRAME_BYTES and not size:
            bit_count, height, width, channel_count = struct.unpack_from(">BHHB", content)
            if (bit_count, channel_count) != (8, 3) or not width * height:
                break
            size = width, height
        elif marker not in _PLAIN_MARKERS:
            break
    return None


def split_at_restart_marker(data: bytes) -> tuple[int, bytes, bytes] | None:
    """Return a row near the middle, and the JPEG files of the rows above it and from it on.

    Reduced by 2 or more, they decode to the pixels of `data`. The result is None unless `data` is a baseline colour
    JPEG with one scan and restart markers, as most phones write it.
    """
    segments = {marker: (offset, content) for marker, offset, content in _iter_segments(data)}
    (frame_offset, frame), (scan_offset, scan), (_, interval) = (
        segments.get(marker, (0, b"")) for marker in (_BASELINE_FRAME, _SCAN, _RESTART_INTERVAL)
    )
    cycle_units = _RESTART_CYCLE * int.from_bytes(interval[:2])  # a unit codes 8 or 16 pixels square
    if not (cycle_units and len(scan) == _COLOR_SCAN_BYTES and frame[7::3] in _SIMPLE_SAMPLINGS):
        return None
    (height, width), (columns, rows) = struct.unpack_from(">HH", frame, 1), divmod(frame[7], 16)
    row_units = math.ceil(width / (8 * columns))
    step_rows = cycle_units // math.gcd(cycle_units, row_units)
    upper_rows = step_rows * round(height / (16 * rows * step_rows))
    upper_height, stream_offset = 8 * rows * upper_rows, scan_offset + 4 + len(scan)
    if not (row_units and 0 < upper_height < height):
        return None
    markers = _LAST_RESTART_MARKER.finditer(data, stream_offset)
    if not (marker := next(islice(markers, upper_rows * row_units // cycle_units - 1, None), None)):
        return None

    def build_file(part_height: int, *stream: bytes | memoryview) -> bytes:
        header = data[: frame_offset + 5], part_height.to_bytes(2), data[frame_offset + 7 : stream_offset]
        return b"".join([*header, *stream])

    view = memoryview(data)
    upper = build_file(upper_height, view[stream_offset : marker.start()], _END_MARKER)
    return upper_height, upper, build_file(height - upper_height, view[marker.end() :])

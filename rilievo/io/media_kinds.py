"""Tells photos from videos by their contents."""

import re
from typing import Literal

# MP4 and HEIC use the same container, and differ in its brand.
_IMAGE_MAGIC = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|.{4}ftyp(hei|hev|avi[fs]|m[is]f1)"
    rb"|P[2356]\s+(#|\d+\s)",
    re.S,
)
# A transport stream starts with a table's packet, which has a four-byte prefix in a camcorder's MTS file.
_VIDEO_MAGIC = re.compile(
    rb".{4}(ftyp|moov|mdat|wide|free)|\x1a\x45\xdf\xa3|RIFF.{4}AVI |\0\0\x01[\xb3\xba]|(.{4})?\x47[\x40\x60][\0\x11]",
    re.S,
)


def detect_source(file: bytes) -> Literal["image", "video"] | None:
    """Classify a file by its first bytes.

    A raw scan cannot be distinguished from a fitted mesh, so the client must declare it.
    """
    return "image" if _IMAGE_MAGIC.match(file) else "video" if _VIDEO_MAGIC.match(file) else None

"""Decodes a JPEG at 1/2, 1/4 or 1/8 scale, which is faster than a full decode."""

import io
import math
import re
from itertools import islice

import numpy as np
from PIL import Image
from simplejpeg import decode_jpeg

from depth_service.io.images.full_resolution import decode_full_image
from depth_service.io.images.jpeg_segments import split_at_restart_marker
from rilievo.arrays import Pixels
from rilievo.errors import TooLargeError
from rilievo.server.cores import has_spare_core, run_in_background

MAX_REDUCTION = 8
MAX_JPEG_SCANS = 100  # encoders write about ten
_JPEG_SCAN = re.compile(rb"\xff\xda\0(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_MIN_SPLIT_BYTES = 200_000
# After these warnings of libjpeg, Pillow would silently return shifted or grey blocks.
_DATA_LOSS_WARNING = re.compile("premature end of data segment|bad Huffman code|instead of RST")


def decode_reduced_jpeg(data: bytes, size: tuple[int, int], is_rgb: bool, reduction: int) -> Pixels:
    """Return the RGB pixels of a JPEG whose (width, height) is `size`, reduced by the factor `reduction`."""
    # simplejpeg is 10% faster than Pillow, but rejects the harmless defects in some cameras' files.
    if is_rgb:
        pixels = np.empty((math.ceil(size[1] / reduction), math.ceil(size[0] / reduction), 3), np.uint8)
        try:
            if not _decode_on_two_cores(pixels, data, reduction):
                _decode_into(pixels, data)
        except ValueError as error:
            if _DATA_LOSS_WARNING.search(str(error)):
                raise
        else:
            return pixels
    check_scan_count(data)
    jpeg = Image.open(io.BytesIO(data), formats=("JPEG",))
    jpeg.draft("RGB", (size[0] // reduction, size[1] // reduction))
    return decode_full_image(data, jpeg, 1)


def _decode_on_two_cores(pixels: Pixels, data: bytes, reduction: int) -> bool:
    """Fill `pixels` and return True, unless a split is impossible or gains nothing."""
    may_split = reduction > 1 and len(data) > _MIN_SPLIT_BYTES and has_spare_core.get()
    if not (may_split and (split := split_at_restart_marker(data))):
        return False
    row, upper_file, lower_file = split
    wait_for_lower_part = run_in_background(lambda: _decode_into(pixels[row // reduction :], lower_file))
    _decode_into(pixels[: row // reduction], upper_file)
    wait_for_lower_part()
    return True


def _decode_into(pixels: Pixels, data: bytes) -> None:
    """Fill the contiguous `pixels`. Raise `ValueError` if `data` has a defect, or if no scale gives their shape."""
    height, width, _ = pixels.shape
    if decode_jpeg(data, min_height=height, min_width=width, buffer=pixels).shape != pixels.shape:
        raise ValueError(f"The JPEG has no scale that gives {width} x {height} pixels.")


def check_scan_count(jpeg: bytes) -> None:
    """Raise `TooLargeError` above `MAX_JPEG_SCANS`. A scan of a few bytes costs a pass over the whole image."""
    if next(islice(_JPEG_SCAN.finditer(jpeg), MAX_JPEG_SCANS, None), None):
        raise TooLargeError(f"The JPEG exceeds the maximum of {MAX_JPEG_SCANS} scans. Encode it again.")

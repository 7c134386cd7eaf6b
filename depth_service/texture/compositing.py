"""Sums full-resolution images with low-resolution gains, and encodes the sum as a JPEG."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from simplejpeg import encode_jpeg_yuv_planes

from depth_service.texture.maps import LEVEL_OFFSET, MAP_SIZE_PX, mirror_map, to_levels
from depth_service.texture.planes import Planes, sum_planes
from rilievo.arrays import Floats
from rilievo.server.cores import map_with_spare_core

_JPEG_QUALITY = 92
_BAND_HEIGHT_PX, _MCU_PX = 128, 16  # the latter is the side of a minimum coded unit, with 4:2:0 subsampling
_FRAME_MARKER, _SCAN_MARKER, _END_MARKER = b"\xff\xc0", b"\xff\xda", b"\xff\xd9"
_TO_YCBCR = np.array([(0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312)], np.float32)
_ZERO_LEVELS = np.array((-LEVEL_OFFSET, 128, 128), np.float32)[:, None, None]  # in each plane, of a sum of 0


class Term(NamedTuple):
    """One summand of a texture."""

    planes: Planes
    colours: Floats  # (3, N, N) the log colours of `planes`
    gain: Floats  # (3, N, N) for red, green and blue; it applies to levels that include `LEVEL_OFFSET`
    is_mirrored: bool = False  # whether to swap the left and right of `planes` and `colours`


def composite_jpeg(terms: Sequence[Term], background: Floats) -> bytes:
    """Return the JPEG of the sum of `terms` and the (3, N, N) `background`.

    A gain's luma scales the planes. Its colour cast, which is small, applies at the resolution of the maps.
    The sum is computed and encoded in bands of rows, which stay in the processor's cache and which two cores can share.
    """
    size, is_mirrored = len(terms[0].planes.luma), np.array([term.is_mirrored for term in terms])
    maps, offsets = np.empty((3, 1 + len(terms), MAP_SIZE_PX, MAP_SIZE_PX), np.float32), background.copy()
    for index, term in enumerate(terms, 1):
        maps[:, index] = gain = np.tensordot(_TO_YCBCR[0], term.gain, 1)
        levels = to_levels(term.colours)
        offsets += (term.gain - gain) * (mirror_map(levels) if term.is_mirrored else levels)
    maps[:, 0] = np.tensordot(_TO_YCBCR, offsets, 1) + _ZERO_LEVELS * (1 - maps[0, 1:].sum(axis=0))

    def encode_band(top: int, bottom: int) -> bytes:
        planes = []
        for index, step in enumerate((1, 2, 2)):
            rows = slice(top // step, bottom // step)
            bands = np.array([term.planes[index][rows] for term in terms])
            planes.append(sum_planes(bands, is_mirrored, maps[index], rows.start))
        return bytes(encode_jpeg_yuv_planes(*planes, _JPEG_QUALITY))

    return encode_in_bands(encode_band, size)


def encode_in_bands(encode_band: Callable[[int, int], bytes], size: int) -> bytes:
    """Return the JPEG of a square of `size` pixels, from the 4:2:0 JPEGs of its rows from `top` to before `bottom`.

    The bands have the same tables, and are joined as restart intervals (ITU-T T.81).
    """
    tops = range(0, size, _BAND_HEIGHT_PX)
    bands = map_with_spare_core(lambda top: encode_band(top, top + _BAND_HEIGHT_PX), tops)
    scan_start = bands[0].index(_SCAN_MARKER)
    header = bytearray(bands[0][:scan_start])
    height_offset = header.index(_FRAME_MARKER) + 5
    header[height_offset : height_offset + 2] = size.to_bytes(2)
    restart_interval = b"\xff\xdd\x00\x04" + (math.ceil(size / _MCU_PX) * _BAND_HEIGHT_PX // _MCU_PX).to_bytes(2)
    data_start = scan_start + 2 + int.from_bytes(bands[0][scan_start + 2 : scan_start + 4])
    intervals = (bytes((0xFF, 0xD0 + index % 8)) + band[data_start:-2] for index, band in enumerate(bands[1:]))
    return b"".join([header, restart_interval, bands[0][scan_start:-2], *intervals, _END_MARKER])

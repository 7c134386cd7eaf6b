"""Writes PNG files of a small region on a large, empty canvas.

A face covers a small fraction of a photo. Image libraries filter and compress every empty row, which takes most of
their time; this writer emits precompressed blocks for those rows.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from isal import isal_zlib as zlib  # several times as fast as the standard library

from rilievo.arrays import Array
from rilievo.server.cores import map_with_spare_core

_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_UP_FILTER = 2


@dataclass(frozen=True)
class CanvasRegion:
    """(h, w) or (h, w, C) pixels whose top left corner is at `left`, `top` on a canvas of `width` by `height`."""

    pixels: Array
    left: int
    top: int
    width: int
    height: int

    def to_canvas(self, fill_value: float) -> Array:
        """Return the whole canvas, with `fill_value` outside the region."""
        if self.pixels.shape[:2] == (self.height, self.width):
            return self.pixels
        canvas = np.full((self.height, self.width, *self.pixels.shape[2:]), fill_value, self.pixels.dtype)
        canvas[self.top :, self.left :][: len(self.pixels), : self.pixels.shape[1]] = self.pixels
        return canvas


def write_png(region: CanvasRegion, text: Mapping[str, str] | None = None) -> bytes:
    """Encode 8-bit or 16-bit grey, RGB or RGBA pixels on a canvas of zeros, with a tEXt chunk for each of `text`."""
    pixels = np.atleast_3d(region.pixels)
    row_count, _, channel_count = pixels.shape
    pixel_bytes = channel_count * pixels.itemsize
    row_bytes = 1 + region.width * pixel_bytes
    raw = pixels.astype(pixels.dtype.newbyteorder(">"), order="C", copy=False).reshape(row_count, -1).view(np.uint8)
    band = np.zeros((row_count, row_bytes), np.uint8)
    band[:, 0] = _UP_FILTER
    filtered = band[:, 1 + region.left * pixel_bytes :][:, : raw.shape[1]]
    filtered[0] = raw[0]
    np.subtract(raw[1:], raw[:-1], out=filtered[1:])

    top_bytes, bottom_bytes = region.top * row_bytes, (region.height - region.top - row_count) * row_bytes
    checksum = zlib.adler32(band.data, _update_adler32_with_zeros(1, top_bytes))
    trailer = b"\x03\x00" + _update_adler32_with_zeros(checksum, bottom_bytes).to_bytes(4, "big")
    blocks = map_with_spare_core(_deflate_block, (half.reshape(-1).data for half in np.array_split(band, 2)))
    stream = [b"\x78\x01", _deflate_zeros(top_bytes), *blocks, _deflate_zeros(bottom_bytes), trailer]
    header = struct.pack(">IIBB3x", region.width, region.height, 8 * pixels.itemsize, _COLOUR_TYPES[channel_count])
    text_chunks = [_encode_chunk(b"tEXt", f"{key}\0{value}".encode("latin-1")) for key, value in (text or {}).items()]
    chunks = [_encode_chunk(b"IHDR", header), *text_chunks, _encode_chunk(b"IDAT", b"".join(stream))]
    return b"".join([b"\x89PNG\r\n\x1a\n", *chunks, _encode_chunk(b"IEND", b"")])


def _deflate_block(data: bytes | memoryview) -> bytes:
    """Return byte-aligned deflate blocks without back-references to earlier ones, which can be concatenated."""
    compressor = zlib.compressobj(1, wbits=-15)
    return compressor.compress(data) + compressor.flush(zlib.Z_FULL_FLUSH)


_ZERO_RUN_BYTES = 1 << 16
_DEFLATED_ZERO_RUN = _deflate_block(bytes(_ZERO_RUN_BYTES))


def _deflate_zeros(count: int) -> bytes:
    return _DEFLATED_ZERO_RUN * (count // _ZERO_RUN_BYTES) + _deflate_block(bytes(count % _ZERO_RUN_BYTES))


def _update_adler32_with_zeros(adler32: int, count: int) -> int:
    """Append `count` zero bytes: each leaves Adler-32's low sum unchanged, and adds it to the high sum (RFC 1950)."""
    high_sum, low_sum = divmod(adler32, 1 << 16)
    return (high_sum + count * low_sum) % 65521 << 16 | low_sum


def _encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    checksum = zlib.crc32(data, zlib.crc32(chunk_type))
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)

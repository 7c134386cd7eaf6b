"""Decodes depth and normal maps. They are transferred with `trim=true`, and their margins are restored here."""

import io
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from isal import isal_zlib
from PIL import Image

from rilievo.arrays import Floats, Pixels
from rilievo.io.archives import read_npy
from rilievo.io.files import TRIM_HEADER

_BAND_HEIGHT = 32  # keeps the intermediate arrays in the processor's cache
_NAN_VECTOR = np.full(3, np.nan, np.float32).view("V12")  # as one element, which a mask selects faster than three
_UP_FILTER = 2


def decode_depth(npy: bytes, headers: Mapping[str, str]) -> Floats:
    """Decode a depth map into (height, width) float32 values, with NaN in any margins that `headers` give."""
    trimmed = read_npy(npy, "The response")
    return _assemble_map(trimmed.shape, headers, lambda interior: np.copyto(interior, trimmed))


def decode_normals(png: bytes, headers: Mapping[str, str]) -> Floats:
    """Decode a normal map into (height, width, 3) float32 vectors, with NaN for black pixels and in any margins."""
    image = Image.open(io.BytesIO(png))

    def write_interior(interior: Floats) -> None:
        colours = _decode_rgb_pixels(png, image)
        for top in range(0, len(colours), _BAND_HEIGHT):
            band, normals = colours[top : top + _BAND_HEIGHT], interior[top : top + _BAND_HEIGHT]
            np.subtract(band / np.float32(127.5), 1, out=normals)
            is_black = band[..., 0] | band[..., 2] == 0  # no unit vector has both x and z near -1
            np.copyto(normals.view(_NAN_VECTOR.dtype)[..., 0], _NAN_VECTOR, where=is_black)

    return _assemble_map((image.height, image.width, 3), headers, write_interior)


def _decode_rgb_pixels(png: bytes, image: Image.Image) -> Pixels:
    """Return the (height, width, 3) pixels of `image`, which was opened from `png`.

    The server writes one IDAT chunk with the filter Up, which this decodes in half of Pillow's time.
    """
    start = png.index(b"IDAT") + 4
    end = start + int.from_bytes(png[start - 8 : start - 4])
    if image.mode == "RGB" and not image.info.get("interlace") and png[end + 8 : end + 12] == b"IEND":
        data = isal_zlib.decompress(png[start:end], bufsize=image.height * (1 + 3 * image.width))
        rows = np.frombuffer(data, np.uint8).reshape(image.height, -1)
        if (rows[:, 0] == _UP_FILTER).all():
            pixels, previous = np.empty((image.height, 3 * image.width), np.uint8), np.uint8(0)
            for differences, row in zip(rows[:, 1:], pixels, strict=True):
                previous = np.add(previous, differences, out=row)
            return pixels.reshape(image.height, image.width, 3)
    return np.asarray(image)


def _assemble_map(
    shape: tuple[int, ...], headers: Mapping[str, str], write_interior: Callable[[Floats], None]
) -> Floats:
    """Return a float32 map with margins of NaN, around an interior of `shape`."""
    left, top, right, bottom = map(int, headers.get(TRIM_HEADER, "0,0,0,0").split(","))
    height, width, *channels = shape
    values = np.empty((top + height + bottom, left + width + right, *channels), np.float32)
    rows = values[top : top + height]
    # The first write to a large array mostly waits for page faults, so a second thread takes the margins.
    with ThreadPoolExecutor(1) as executor:
        for margin in (rows[:, :left], rows[:, left + width :], values[:top], values[top + height :]):
            executor.submit(np.copyto, margin, np.float32(np.nan))
        write_interior(rows[:, left : left + width])
    return values

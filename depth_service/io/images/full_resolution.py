"""Decodes the formats that have no reduced-size decoding, to 8-bit RGB on a white background."""

from collections.abc import Iterator

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image

from depth_service.io.images.netpbm import decode_netpbm
from rilievo.arrays import Floats, Pixels
from rilievo.errors import UnsupportedMediaError

_BAND_PIXELS = 1 << 20
_MAX_THUMBNAIL_SIDE_PX = 640
_BACKGROUND_RGBA = (255, 255, 255, 255)


def decode_full_image(data: bytes, image: Image.Image, reduction: int) -> Pixels:
    """Return (H / reduction, W / reduction, 3) RGB. Converting band by band avoids a second full-size copy."""
    _reject_raw_thumbnail(image)
    tiling = image.info.get("tiling", {})
    bands: Iterator[Pixels]
    if image.format == "PPM":
        bands = iter([decode_netpbm(data, image.size)])
    elif (image.format, image.mode) != ("HEIF", "RGB"):
        image.load()
        bands = _iter_rgb_bands(image)
    elif reduction > 1 and (tiling.get("image_width"), tiling.get("image_height")) == image.size:
        from depth_service.io.images.heif import iter_heif_bands

        bands = iter_heif_bands(data)
    else:
        bands = iter([np.asarray(pillow_heif.open_heif(data))])  # Pillow would copy it twice more
    width, row = image.width // reduction, 0
    result, pending = np.zeros((image.height // reduction, width, 3), np.uint8), np.empty((0, image.width, 3), np.uint8)
    for band in bands:
        pending = np.concatenate([pending, band]) if len(pending) else band
        if rows := len(pending) // reduction:
            ready, pending = pending[: rows * reduction, : width * reduction], pending[rows * reduction :]
            result[row : row + rows] = cv2.resize(ready, (width, rows), interpolation=cv2.INTER_AREA)
            row += rows
    return result


def _reject_raw_thumbnail(image: Image.Image) -> None:
    """DNG and NEF files are TIFF files whose first image is flagged as a reduced copy. Pillow reads only that one."""
    is_reduced = image.format == "TIFF" and image.getexif().get(ExifTags.Base.NewSubfileType) == 1
    if is_reduced and max(image.size) <= _MAX_THUMBNAIL_SIDE_PX:
        raise UnsupportedMediaError(
            f"Only a thumbnail of {image.width} x {image.height} pixels can be read from this camera raw file. "
            "Export it as JPEG."
        )


def _iter_rgb_bands(image: Image.Image) -> Iterator[Pixels]:
    def iter_bands() -> Iterator[Image.Image]:
        (width, height), rows = image.size, _BAND_PIXELS // image.width
        return (image.crop((0, top, width, min(top + rows, height))) for top in range(0, height, rows))

    def to_intensities(band: Image.Image) -> Floats:
        return np.asarray(np.nan_to_num(np.asarray(band, np.float32)).clip(0))

    needs_scaling = image.mode.startswith(("I", "F"))  # `convert` would clip high-bit-depth grey to white
    max_value = max(float(to_intensities(band).max()) for band in iter_bands()) if needs_scaling else 255
    scale = 255 / (65535 if image.mode.startswith("I;16") and max_value > 16383 else max(max_value, 1e-6))
    for band in iter_bands():
        converted = Image.fromarray(np.rint(to_intensities(band) * scale).astype(np.uint8)) if needs_scaling else band
        if converted.has_transparency_data:
            converted = Image.alpha_composite(Image.new("RGBA", band.size, _BACKGROUND_RGBA), converted.convert("RGBA"))
        yield np.asarray(converted if converted.mode == "RGB" else converted.convert("RGB"))

"""Opens an image file within the size limits. The format is detected from the contents, never from the name or type."""

import io
import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import NamedTuple

import pillow_heif
from PIL import Image, UnidentifiedImageError

from depth_service.io.images.color import TRANSFER_SRGB, convert_to_sdr
from depth_service.io.images.color_tags import read_color_encoding
from depth_service.io.images.exif import read_exif
from depth_service.io.images.full_resolution import decode_full_image
from depth_service.io.images.jpeg import MAX_REDUCTION, check_scan_count, decode_reduced_jpeg
from depth_service.io.images.jpeg_segments import read_plain_jpeg_size
from depth_service.io.pyramid import ImagePyramid, round_down_to_power_of_two
from rilievo.arrays import Pixels
from rilievo.errors import RilievoError, TooLargeError, UnsupportedMediaError

MAX_PIXELS = 256_000_000
MAX_SIDE = 65_535
MAX_RETAINED_PIXELS = 55_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
# Most decoders need several bytes per pixel of the full image, however few are retained and however small the file.
_LARGE_DECODE_LOCK = threading.Lock()

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow's default limit is below the resolution of phone cameras. Its warnings about corrupt EXIF only clutter logs.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
warnings.filterwarnings("ignore", module=r"PIL\.")


class _ImageFile(NamedTuple):
    """An opened file. The defaults are those of a colour JPEG without metadata."""

    size: tuple[int, int]  # the stored width and height
    is_rgb: bool = True
    orientation: int = 1
    focal_px: float | None = None
    icc_profile: bytes | None = None
    pixels: Pixels | None = None  # None for a JPEG, which is decoded later


def decode_image(
    data: bytes, label: str = "The image", *, short_side_px: int = 360, max_retained_pixels: int = MAX_RETAINED_PIXELS
) -> ImagePyramid:
    """Open an image. A JPEG is decoded lazily, and only at the resolutions that are sampled.

    Args:
        data: The contents of the file.
        label: Names the file in errors.
        short_side_px: The minimum short side of a JPEG's first decode. It should resolve the face in a typical
            portrait.
        max_retained_pixels: The image is halved until it has at most this many pixels.

    Raises:
        TooLargeError: The image exceeds `MAX_PIXELS` or `MAX_SIDE`.
        UnsupportedMediaError: The file is corrupt, or its format is not supported.
    """
    with _translate_errors(label):
        size = read_plain_jpeg_size(data)
        file = _ImageFile(size) if size else _open_with_pillow(data, max_retained_pixels)
        min_reduction = _choose_min_reduction(file.size, max_retained_pixels)

    def decode_level(reduction: int) -> Pixels:
        if file.pixels is not None:
            return file.pixels
        with _translate_errors(label), _get_decode_lock(file.size):
            return decode_reduced_jpeg(data, file.size, file.is_rgb, reduction)

    first_reduction = min_reduction
    if file.pixels is None:
        reduction = min(MAX_REDUCTION, round_down_to_power_of_two(min(file.size) / short_side_px))
        first_reduction = max(reduction, min_reduction)
    metadata = file.orientation, file.focal_px, file.icc_profile
    return ImagePyramid(decode_level, file.size, *metadata, min_reduction, first_reduction)


def _open_with_pillow(data: bytes, max_retained_pixels: int) -> _ImageFile:
    with closing(Image.open(io.BytesIO(data), formats=_FORMATS)) as image:
        min_reduction, pixels = _choose_min_reduction(image.size, max_retained_pixels), None
        is_rgb = image.mode in ("RGB", "L")  # libjpeg decodes grey as RGB
        if image.format not in ("JPEG", "MPO"):
            with _get_decode_lock(image.size):
                pixels = decode_full_image(data, image, min_reduction)
        elif image.info.get("progressive"):
            check_scan_count(data)
        # Read these after decoding: the TIFF decoder rotates the pixels upright and then removes the orientation.
        size, (orientation, focal_px) = image.size, read_exif(image)
        profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
        encoding = read_color_encoding(data, image.format)
        # An ICC profile describes a wide gamut, but not HDR.
        if pixels is not None and encoding and not encoding.is_displayable and (encoding.is_hdr or not profile):
            convert_to_sdr(pixels.transpose(2, 0, 1), encoding, TRANSFER_SRGB, pixels)
            profile = None
        return _ImageFile(size, is_rgb, orientation, focal_px, profile, pixels)


def _choose_min_reduction(size: tuple[int, int], max_retained_pixels: int) -> int:
    """Return the power of two that reduces `size` to `max_retained_pixels`. Raise if `size` exceeds a limit."""
    if math.prod(size) > MAX_PIXELS or max(size) > MAX_SIDE:
        raise Image.DecompressionBombError
    return 1 << max(0, math.ceil(math.log(math.prod(size) / max_retained_pixels, 4)))


def _get_decode_lock(size: tuple[int, int]) -> AbstractContextManager[object]:
    return _LARGE_DECODE_LOCK if math.prod(size) > MAX_RETAINED_PIXELS else nullcontext()


@contextmanager
def _translate_errors(label: str) -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise TooLargeError(
            f"{label} exceeds the maximum of {MAX_PIXELS // 10**6} megapixels or {MAX_SIDE} pixels per side. Resize it."
        ) from error
    except UnidentifiedImageError as error:
        raise UnsupportedMediaError(
            f"{label} is not a JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP, GIF, PGM or PPM file."
        ) from error
    except (RilievoError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many exception types
        raise UnsupportedMediaError(f"{label} is corrupt or truncated ({error}). Send the complete file.") from error

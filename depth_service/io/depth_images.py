"""Unprojects a depth image to points in the camera frame."""

import io
import math
import re

import numpy as np
from PIL import Image

from depth_service.io.stored_values import read_stored_values
from rilievo.arrays import Array, Floats
from rilievo.errors import InvalidMeshError, TooLargeError, UnsupportedMediaError
from rilievo.io.archives import read_npy, read_npy_header
from rilievo.io.meshes.readers.formats import detect_format
from rilievo.schemas.scans import DepthCamera

_MAX_PIXELS, _MAX_SAMPLED_PIXELS = 70_000_000, 2_000_000
_FORMATS = ("PNG", "TIFF", "PPM")
_INTRINSICS = re.compile(r"[\d.]+,[\d.]+,(-?[\d.]+),(-?[\d.]+)")  # fx, fy, cx and cy
IMAGE_SIGNATURES = (b"\x89PNG", b"II*\0", b"MM\0*", b"P2", b"P5", b"Pf")


def unproject_depth_image(data: bytes, label: str, camera: DepthCamera) -> Floats:
    """Return points (N, 3) in the units of the image's values. 0, NaN and 65535 mark unmeasured pixels.

    An image of more than `_MAX_SAMPLED_PIXELS` is subsampled. `label` names the file in errors.
    """
    assert camera.fx
    check_depth_image_size(data, label)
    is_npy = detect_format(data) == "npy"
    values, offset, step, centre = (read_npy(data, label), 0.0, 1.0, ()) if is_npy else _decode_depth_image(data, label)
    values = values[..., 0] if values.ndim == 3 and values.shape[2] == 1 else values
    if values.ndim != 2 or values.dtype.kind not in "iuf" or values.dtype.itemsize < 2:
        raise InvalidMeshError(
            f"Cannot read {label} as a depth image: it is {values.dtype.name} {values.shape}; expected one channel of "
            "16-bit integers or floats. Save the camera's raw depth, not a visualization."
        )
    (height, width), stride = values.shape, math.ceil(math.sqrt(values.size / _MAX_SAMPLED_PIXELS)) or 1
    values = values[::stride, ::stride]
    rows, columns = np.nonzero(np.isfinite(values) & (values > 0) & (values.astype(np.float32) != 0xFFFF))
    z = offset + step * values[rows, columns].astype(np.float64)
    default_cx, default_cy = centre or ((width - 1) / 2, (height - 1) / 2)
    x = (stride * columns - (default_cx if camera.cx is None else camera.cx)) / camera.fx
    y = (stride * rows - (default_cy if camera.cy is None else camera.cy)) / (camera.fy or camera.fx)
    return np.stack([x * z, y * z, z], axis=1)


def check_depth_image_size(head: bytes, label: str) -> None:
    """Raise `TooLargeError` if `head`, the first bytes of a depth image, declares more than `_MAX_PIXELS`."""
    try:
        is_npy = head.startswith(np.lib.format.MAGIC_PREFIX)
        shape = read_npy_header(head, label).shape if is_npy else Image.open(io.BytesIO(head), formats=_FORMATS).size
        is_oversized = math.prod(shape[:2]) > _MAX_PIXELS
    except Exception as error:  # decoding reports an invalid header
        is_oversized = isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning)
    if is_oversized:
        raise TooLargeError(f"{label} exceeds the maximum of {_MAX_PIXELS // 10**6} megapixels. Resize it.")


def _decode_depth_image(data: bytes, label: str) -> tuple[Array, float, float, tuple[float, ...]]:
    """Return the stored values, and what Rilievo's PNG files declare: offset and step in mm, and principal point."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        values, text = read_stored_values(image), image.info
        intrinsics = _INTRINSICS.fullmatch(text.get("intrinsics", ""))
        centre = tuple(map(float, intrinsics.groups())) if intrinsics else ()
        return values, float(text.get("depth_offset_mm", 0)), float(text.get("depth_step_mm", 1)), centre
    except Exception as error:  # Pillow's decoders raise many exception types
        raise UnsupportedMediaError(
            f"With `fx`, {label} must be a depth image, but it is not a complete PNG, TIFF, PGM or npy file."
        ) from error

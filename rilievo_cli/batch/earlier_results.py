"""Recognises the results of earlier runs, so that a directory search does not take them for inputs.

It checks contents, because ada.png beside ada.jpg may be a second photo, which `--overwrite` must not replace.
"""

import os
from pathlib import Path

_WINDOW_BYTE_COUNT = 1 << 14
_TIFF_MARKER = b"Rilievo depth map in mm"
_MAP_MARKERS = {".png": b"tEXtdepth_", ".tif": _TIFF_MARKER, ".tiff": _TIFF_MARKER}
_FIT_MARKERS = {".npz": b"mm_per_unit.npy", ".ply": b"1.0\ncomment millimetres\nelement vertex"}


def is_map_or_texture(path: Path) -> bool:
    """Return whether `path` is an image from `rilievo depth`, or the texture of an OBJ file from `rilievo mesh`."""
    if path.name.endswith("_texture.jpg"):
        material_path = path.with_name(path.name.removesuffix("_texture.jpg") + ".mtl")
        return read_bytes_at(material_path, _WINDOW_BYTE_COUNT).startswith(b"newmtl skin\n")
    return _has_marker(path, _MAP_MARKERS.get(path.suffix))


def is_scan_fit(path: Path) -> bool:
    """Return whether `path` is a file from `rilievo fit`."""
    return _has_marker(path, _FIT_MARKERS.get(path.suffix))


def read_bytes_at(path: Path, byte_count: int, *, at_end: bool = False) -> bytes:
    """Return the first or last `byte_count` bytes of `path`, or none if it is unreadable: its own task reports that."""
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - byte_count, 0) if at_end else 0)
            return file.read(byte_count)
    except OSError:
        return b""


def _has_marker(path: Path, marker: bytes | None) -> bool:
    windows = (read_bytes_at(path, _WINDOW_BYTE_COUNT, at_end=at_end) for at_end in (False, True))
    return marker is not None and any(marker in window for window in windows)

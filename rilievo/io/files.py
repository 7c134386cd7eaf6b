"""An encoded result with its HTTP response headers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from rilievo.io.directories import write_atomically

WARNING_HEADER, WARNING_CODES_HEADER = "X-Fit-Warning", "X-Fit-Warning-Codes"
FACE_COUNT_HEADER = "X-Face-Count"
TRIM_HEADER = "X-Map-Trim"  # the pixels that were removed from a map: left, top, right and bottom
MEDIA_TYPES = {
    "glb": "model/gltf-binary",
    "obj": "model/obj",
    "stl": "model/stl",
    "zip": "application/zip",
    "csv": "text/csv",
    "json": "application/json",
    "jpg": "image/jpeg",
    "png": "image/png",
    "tiff": "image/tiff",
}


@dataclass(frozen=True)
class File:
    """The contents of a result file, its `extension` without the dot, and its response `headers`."""

    data: bytes = field(repr=False)
    extension: str
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def media_type(self) -> str:
        return MEDIA_TYPES.get(self.extension, "application/octet-stream")

    def save(self, path: str | PathLike[str]) -> None:
        """Write the file to `path` atomically, creating its parent directories."""
        with write_atomically(Path(path)) as file:
            file.write(self.data)

    def with_warnings(self, warnings: Sequence[str], codes: Sequence[str]) -> "File":
        """Return the file with headers for `warnings` and their `codes`, or unchanged if there are none."""
        return replace(self, headers={**self.headers, **build_warning_headers(warnings, codes)})


def build_warning_headers(warnings: Sequence[str], codes: Sequence[str]) -> dict[str, str]:
    """Return the headers for `warnings` and their `codes`, or no headers if there are no warnings."""
    return {WARNING_HEADER: " ".join(warnings), WARNING_CODES_HEADER: ",".join(codes)} if warnings else {}


def parse_map_headers(headers: Mapping[str, str]) -> dict[str, Any]:
    """Return a depth map's `intrinsics` (fx, fy, cx, cy) in pixels, and any `trim_px`, `offset_mm` and `step_mm`."""
    metadata: dict[str, Any] = {"intrinsics": tuple(map(float, headers["X-Map-Intrinsics"].split(",")))}
    if TRIM_HEADER in headers:
        metadata["trim_px"] = tuple(map(int, headers[TRIM_HEADER].split(",")))
    names = {"offset_mm": "X-Depth-Offset-Mm", "step_mm": "X-Depth-Step-Mm"}
    return metadata | {key: float(headers[name]) for key, name in names.items() if name in headers}

"""Reads scan files as meshes or point clouds. The format is detected from the contents, never from the name."""

from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import PurePosixPath

import numpy as np

from depth_service.io.depth_images import IMAGE_SIGNATURES, check_depth_image_size, unproject_depth_image
from depth_service.io.named_files import select_members
from rilievo.arrays import Floats, Ints
from rilievo.errors import InvalidMeshError, InvalidRequestError, TooLargeError
from rilievo.io.bundles import NamedFile, ZipMember, format_file_label, list_entries, read_entry
from rilievo.io.directories import DEPTH_IMAGE_SUFFIXES, PHOTO_SUFFIXES, SCAN_SUFFIXES
from rilievo.io.meshes.mesh import Mesh
from rilievo.io.meshes.readers.formats import check_zip_member, detect_format, read_frames
from rilievo.io.meshes.readers.frames import SCAN_LIMITS, make_empty_triangles
from rilievo.io.meshes.readers.unsupported import reject_unsupported_zip
from rilievo.schemas.scans import MAX_SCANS, DepthCamera

_SIDECAR_SUFFIXES = (*PHOTO_SUFFIXES, ".mtl", ".bnd", ".pse")
_MAX_COORDINATE, _MIN_SENTINEL_COUNT = 1e15, 10


def list_scan_files(files: Sequence[NamedFile], camera: DepthCamera) -> Iterator[NamedFile]:
    """Yield the scans of an upload in order, without sidecar files. Zip members are decompressed one at a time."""
    if not camera.fx and (camera.fy, camera.cx, camera.cy) != (None, None, None):
        raise InvalidRequestError("`fy`, `cx` and `cy` describe a depth image, which requires `fx` too.")

    suffixes = DEPTH_IMAGE_SUFFIXES if camera.fx else SCAN_SUFFIXES

    def select_scans(members: list[str]) -> list[str] | None:
        if (selected := select_members(members, suffixes)) == []:
            reject_unsupported_zip(members)
        return selected

    def check_member(member: ZipMember) -> None:
        if camera.fx:
            check_depth_image_size(member.archive.read_head(member.name), format_file_label(member.name, ""))
        else:
            check_zip_member(member, SCAN_LIMITS)

    entries = list_entries(files, select_scans, check_member)
    if not camera.fx:
        entries = [entry for entry in entries if _get_suffix(entry) not in _SIDECAR_SUFFIXES] or entries
    if not entries:
        raise InvalidMeshError(f"The upload has no scan: no {', '.join(suffixes)} file. Depth images require `fx`.")
    if len(entries) > MAX_SCANS:
        raise TooLargeError(f"The upload has {len(entries)} scans; the maximum is {MAX_SCANS}.")
    return map(read_entry, entries)


def _get_suffix(entry: NamedFile | ZipMember) -> str:
    return PurePosixPath(entry.name if isinstance(entry, ZipMember) else entry[0]).suffix.lower()


def read_scan(data: bytes, label: str, camera: DepthCamera) -> Mesh:
    """Read a scan in the file's units, without unmeasured points. With `camera.fx`, `data` is a depth image."""
    if camera.fx:
        return _remove_invalid_points(unproject_depth_image(data, label, camera), make_empty_triangles())
    if data.startswith(IMAGE_SIGNATURES) and detect_format(data) is None:
        raise InvalidRequestError(f"{label} is an image. For a depth image, pass the camera's focal length as `fx`.")
    frames = read_frames(data, label, SCAN_LIMITS)
    if len(frames.vertices) > 1 and len(frames.triangles):
        raise InvalidMeshError(f"There are {len(frames.vertices)} frames in {label}. Send each scan as a file.")
    # An organised point cloud has the shape (rows, columns, 3).
    return _remove_invalid_points(frames.vertices.reshape(-1, 3), frames.triangles)


def _remove_invalid_points(vertices: Floats, triangles: Ints) -> Mesh:
    """Scanners mark an unmeasured point with NaN, a huge coordinate, or one sentinel on all axes, as 0 or -9999."""
    x, y, z = vertices.T
    is_valid = reduce(np.maximum, map(np.abs, (x, y, z))) < _MAX_COORDINATE
    candidates = np.flatnonzero((x == y) & (y == z))
    values, counts = np.unique(x[candidates], return_counts=True)
    is_valid[candidates[np.isin(x[candidates], values[counts >= _MIN_SENTINEL_COUNT])]] = False
    if not is_valid.all():
        vertices, triangles = vertices[is_valid], (np.cumsum(is_valid) - 1)[triangles[is_valid[triangles].all(axis=1)]]
    return Mesh(np.require(vertices, np.float64, ["C", "A", "W"]), triangles)

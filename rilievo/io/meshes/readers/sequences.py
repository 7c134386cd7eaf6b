"""Combines one or more files, individual or zipped, into one sequence of frames that share their triangles."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

import numpy as np

from rilievo.arrays import Floats, Ints
from rilievo.errors import InvalidMeshError, SourceMismatchError, UnsupportedMediaError
from rilievo.io.bundles import NamedFile, ZipMember, list_entries, read_entry, sanitize_member_path
from rilievo.io.directories import MESH_SUFFIXES
from rilievo.io.meshes.readers.formats import check_zip_member, detect_format, read_frames
from rilievo.io.meshes.readers.frames import SEQUENCE_LIMITS, Frames, check_size
from rilievo.io.meshes.readers.unsupported import reject_unsupported_zip
from rilievo.io.meshes.welding import weld_vertices

_SIDECAR_SUFFIXES = (".mtl", ".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".txt", ".md", ".pdf", ".db", ".ini", "")


def read_sequence(
    files: Sequence[NamedFile], topology: NamedFile | None = None, on_file: Callable[[], None] = lambda: None
) -> Frames:
    """Return finite vertices (frames, V, 3) and their triangles (F, 3).

    Args:
        files: The names and contents of the uploaded files.
        topology: A mesh file that supplies the triangles for files that have only vertices.
        on_file: Called before each file is checked or read, so that a server can pause or cancel the reading.
    """

    def check_member(member: ZipMember) -> None:
        on_file()
        check_zip_member(member, SEQUENCE_LIMITS)

    template = _read_topology(topology) if topology else None
    parts: list[tuple[str, Frames]] = []
    frame_count = max_vertex_count = 0
    entries = list_entries(files, _select_frame_members, check_member)
    for index, entry in enumerate(entries):
        on_file()
        # Each unread file has at least one frame, so most long sequences are rejected after their first file.
        check_size(SEQUENCE_LIMITS, frame_count + len(entries) - index, max_vertex_count)
        name, data = read_entry(entry)
        label = _format_label(name)
        part = read_frames(data, label, SEQUENCE_LIMITS)
        if len(part.triangles) == 0:
            part = _apply_topology(part, label, template, can_split=detect_format(data) == "csv")
        _check_finite(part.vertices, label, frame_count)
        frame_count += len(part.vertices)
        max_vertex_count = max(max_vertex_count, part.vertices.shape[1])
        check_size(SEQUENCE_LIMITS, frame_count, max_vertex_count)
        # Equal triangle arrays are stored once, not once per frame.
        is_shared = parts and np.array_equal(part.triangles, parts[0][1].triangles)
        parts.append((label, replace(part, triangles=parts[0][1].triangles) if is_shared else part))
    if not parts:
        raise InvalidMeshError(f"The upload contains no mesh. The supported suffixes are: {', '.join(MESH_SUFFIXES)}.")
    return parts[0][1] if len(parts) == 1 else _concatenate_parts(parts)


def _format_label(name: str) -> str:
    return f"'{name[-120:]}'" if name else "the upload"


def _select_frame_members(members: list[str]) -> list[str] | None:
    """Return the mesh files of a zip, or None for an npz file: a zip of arrays whose names have no frame number."""
    if "vertices.npy" in members or all(re.fullmatch(r"(\D*|arr_\d+)\.npy", member) for member in members):
        return None
    reject_unsupported_zip(members)
    stems: dict[PurePosixPath, str] = {}
    for member in members:
        if (path := sanitize_member_path(member)).suffix.lower() in _SIDECAR_SUFFIXES:
            continue
        if path.suffix.lower() not in MESH_SUFFIXES:
            raise UnsupportedMediaError(f"The zip member {_format_label(member)} is not a mesh file. Remove it.")
        if (duplicate := stems.setdefault(path.with_suffix(""), member)) != member:
            labels = f"{_format_label(duplicate)} and {_format_label(member)}"
            raise InvalidMeshError(f"The zip has both {labels}. Keep one format.")
    check_size(SEQUENCE_LIMITS, len(stems), 0)
    return list(stems.values())


def _read_topology(topology: NamedFile) -> Frames:
    name, data = topology
    if detect_format(data) == "stl":
        raise InvalidMeshError("An STL file has no vertex indices, so it cannot be the `topology`. Use OBJ or PLY.")
    mesh = read_frames(data, _format_label(name), SEQUENCE_LIMITS)
    if len(mesh.triangles) == 0:
        raise InvalidMeshError(f"The `topology`, {_format_label(name)}, has no faces. Send a mesh with faces.")
    return mesh


def _apply_topology(part: Frames, label: str, mesh: Frames | None, *, can_split: bool) -> Frames:
    if mesh is None:
        raise InvalidMeshError(
            f"There are vertices but no `triangles` in {label}. Add them, or add a mesh with the same vertices, in the "
            "same order, as the field `topology`."
        )
    frame_count, vertex_count = part.vertices.shape[:2]
    expected_count = mesh.vertices.shape[1]
    if vertex_count != expected_count and not (can_split and frame_count == 1 and vertex_count % expected_count == 0):
        raise InvalidMeshError(
            f"A frame of {label} has {vertex_count} vertices, but the `topology` mesh has {expected_count}. Send the "
            "mesh that the frames were made from, exported without splitting or merging vertices."
        )
    return replace(part, vertices=part.vertices.reshape(-1, expected_count, 3), triangles=mesh.triangles)


def _check_finite(vertices: Floats, label: str, first_frame: int) -> None:
    if not np.isfinite(vertices).all():
        frame, vertex, _ = np.unravel_index(np.isfinite(vertices).argmin(), vertices.shape)
        raise InvalidMeshError(
            f"In frame {first_frame + frame} ({label}), vertex {vertex} is NaN or infinite (indices start at 0). "
            "Fit that frame again, or omit it."
        )


def _concatenate_parts(parts: list[tuple[str, Frames]]) -> Frames:
    first_label, first = parts[0]
    for label, part in parts:
        if part.provenance != first.provenance:
            raise SourceMismatchError(f"Different fitters made {first_label} and {label}. Send one capture at a time.")
        first = replace(first, provenance=part.provenance) if part.provenance.unfit else first
    if all(p.vertices.shape[1] == first.vertices.shape[1] and p.triangles is first.triangles for _, p in parts):
        return replace(first, vertices=np.concatenate([part.vertices for _, part in parts]))

    # Files may index or duplicate the vertices of one surface differently. Use the welded topology that has the most
    # vertices and is consistent with the first file; every file must be consistent with it.
    comparable = [part for _, part in parts if len(part.triangles) == len(first.triangles)]
    welded = [weld_vertices(part.vertices, part.triangles) for part in comparable]
    triangles, vertex_count = welded[0][0], len(welded[0][1])
    for candidate, sources in welded[1:]:
        if len(sources) > vertex_count and _reindex_vertices(first, candidate, len(sources)) is not None:
            triangles, vertex_count = candidate, len(sources)
    frames: list[Floats] = []
    for label, part in parts:
        if (vertices := _reindex_vertices(part, triangles, vertex_count)) is None:
            counts = f"{len(part.triangles)} triangles instead of {len(triangles)}"
            cause = counts if len(part.triangles) != len(triangles) else "its triangles connect other vertices"
            raise InvalidMeshError(
                f"The topology of frame {len(frames)} ({label}) differs from that of frame 0 ({first_label}): {cause}. "
                "Fit one template to all the frames, and export them with the same settings."
            )
        frames.extend(vertices)
    return replace(first, vertices=np.stack(frames), triangles=triangles)


def _reindex_vertices(part: Frames, triangles: Ints, vertex_count: int) -> Floats | None:
    """Return the part's vertices in the indexing of `triangles`, or None if corners with one index do not coincide."""
    if len(part.triangles) != len(triangles):
        return None
    indices = np.empty(vertex_count, np.int64)
    indices[triangles] = part.triangles
    if all(np.array_equal(frame[indices[triangles]], frame[part.triangles]) for frame in part.vertices):
        return part.vertices[:, indices]
    return None

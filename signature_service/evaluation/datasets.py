"""Reads labelled captures: a directory for each person, with a file or a directory of frames for each capture."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rilievo.arrays import Floats, Ints
from rilievo.errors import InvalidMeshError, InvalidRequestError, RilievoError
from rilievo.io.directories import MESH_SUFFIXES, iter_files
from rilievo.io.meshes.readers import Frames, read_sequence
from signature_service.captures import Capture
from signature_service.configuration import Pin
from signature_service.evaluation.regions import Region
from signature_service.s3ds import compute_unchecked_signatures, find_collapsed

_MAX_COLLAPSED_FRACTION = 0.1  # of a frame's triangles; more indicates a failed fit, not a defect of the template


@dataclass(frozen=True)
class CaptureFiles:
    """The files of one capture, and the name of its person."""

    person: str | None  # None for a file outside every person's directory
    path: Path
    files: Sequence[Path]


def find_captures(directory: Path, exclude: Path | None = None) -> list[CaptureFiles]:
    """Group the mesh files under `directory`, but not under `exclude`, into captures. This covers COMA's layout."""
    captures: dict[Path, list[Path]] = {}
    for file in iter_files(directory, (*MESH_SUFFIXES, ".zip"), exclude):
        captures.setdefault(file.parent if directory not in file.parents[:2] else file, []).append(file)
    return [
        CaptureFiles(None if path.parent == directory else path.relative_to(directory).parts[0], path, files)
        for path, files in captures.items()
    ]


class CaptureReader:
    """Reads captures as indicators. As in a gallery, the first capture pins the topology and the source.

    Args:
        max_frames: Longer captures are subsampled evenly to this many frames.
        region: The triangles to measure; None for all.
        topology: A mesh file that supplies the triangles, for captures that have only vertices.
    """

    pin: Pin
    triangles: Ints  # (N,) the region's triangles, which are the columns of the result of `read`

    def __init__(self, max_frames: int, region: Region | None, topology: Path | None) -> None:
        self._max_frames, self._region = max_frames, region
        self._topology = (topology.name, topology.read_bytes()) if topology else None
        self._is_collapsed = np.zeros(0, bool)

    @property
    def valid_columns(self) -> Ints:
        """The columns whose triangle is not collapsed in any frame read so far."""
        return np.flatnonzero(~self._is_collapsed)

    def read(self, capture: CaptureFiles) -> Floats:
        """Return the capture's indicators (frames, N). Errors name its path."""
        try:
            files = [capture.files[index] for index in self._subsample_indices(len(capture.files))]
            frames = read_sequence([(file.name, file.read_bytes()) for file in files], self._topology)
            return self._compute_indicators(frames)
        except RilievoError as error:
            raise type(error)(f"{capture.path}: {error.detail}") from error
        except OSError as error:
            raise InvalidRequestError(f"Cannot read {error.filename}: {error.strerror}.") from error

    def _compute_indicators(self, frames: Frames) -> Floats:
        capture = Capture.from_frames(frames)
        if not len(self._is_collapsed):
            self.triangles = self._region.select_triangles(frames) if self._region else np.arange(len(frames.triangles))
            self.pin = Pin.from_capture(capture, self.triangles[:1])
            self._is_collapsed = np.zeros(len(self.triangles), bool)
        self.pin.check_capture(capture)
        vertices = frames.vertices[self._subsample_indices(len(frames.vertices))]
        ratios = compute_unchecked_signatures(vertices, frames.triangles, self.triangles)
        is_collapsed = find_collapsed(ratios)
        if (fraction := is_collapsed.mean(axis=1).max()) > _MAX_COLLAPSED_FRACTION:
            detail = f"A frame has {fraction:.0%} collapsed triangles; the maximum is {_MAX_COLLAPSED_FRACTION:.0%}."
            raise InvalidMeshError(f"{detail} Fit the frame again.")
        self._is_collapsed |= is_collapsed.any(axis=0)
        return ratios

    def _subsample_indices(self, count: int) -> Ints:
        return np.linspace(0, count - 1, min(count, self._max_frames)).round().astype(int)

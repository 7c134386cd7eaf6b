"""Groups the files given to a gallery command into captures, and determines each capture's kind."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import click

from rilievo.errors import InvalidRequestError
from rilievo.io import directories

Kind = Literal["sequence", "image", "video", "scan"]

_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "sequence": (*directories.MESH_SUFFIXES, ".zip"),
    "image": directories.PHOTO_SUFFIXES,
    "video": directories.VIDEO_SUFFIXES,
    "scan": directories.SCAN_SUFFIXES,
}

_FRAME_SUFFIXES = (".obj", ".ply", ".stl", ".off", ".wrl")  # Formats that hold one mesh per file.


@dataclass(frozen=True)
class Capture:
    """The files of one capture. `kind` is the client keyword under which they are uploaded."""

    kind: Kind
    files: tuple[Path, ...]

    def compute_digest(self, *context: object) -> str:
        """Returns a SHA-256 hex digest of `context`, the kind and the files' contents."""
        hashes = [hashlib.sha256(file.read_bytes()).hexdigest() for file in self.files]
        return hashlib.sha256(ascii((context, self.kind, hashes)).encode()).hexdigest()


@dataclass(frozen=True)
class CaptureReadOptions:
    """The command-line options that control how files are grouped into captures and read."""

    kind: Kind | None
    together: bool
    options: dict[str, Any]  # Client keyword arguments sent with every capture.

    def build_keywords(self, capture: Capture) -> dict[str, Any]:
        """Returns the keyword arguments that upload `capture` through the client."""
        return {capture.kind: list(capture.files), **self.options}

    def find_captures(self, paths: Sequence[Path]) -> list[Capture]:
        """Returns the captures in `paths` (files or directories), merged into one if `together` is set."""
        captures = [capture for path in dict.fromkeys(paths) for capture in self._iter_captures(path)]
        if not captures:
            raise InvalidRequestError(f"There is no mesh, photo, video or scan in {', '.join(map(str, paths))}.")
        if not self.together:
            return captures
        if len({capture.kind for capture in captures}) > 1:
            raise InvalidRequestError("--together requires files of one kind. Select the kind with --as.")
        return [Capture(captures[0].kind, tuple(file for capture in captures for file in capture.files))]

    def find_people(self, directory: Path, *, by_file_name: bool) -> list[tuple[str, Path]]:
        """Returns each person's name, with the directory or file that contains their captures."""
        entries = [entry for entry in directories.list_entries(directory) if entry.is_dir() or self._detect_kind(entry)]
        top_level_files = [entry for entry in entries if not entry.is_dir()]
        if top_level_files and not by_file_name:
            raise click.UsageError(
                f"{top_level_files[0]} is outside any person's directory. "
                f"If {directory} is one person's, put their name before it. "
                "If the files are named after people, pass --by-file-name. "
                "If it is not a capture, select the kind of the captures with --as."
            )
        if not entries:
            raise click.UsageError(f"{directory} is empty; expected one directory per person.")
        return [(entry.name if entry.is_dir() else entry.stem, entry) for entry in entries]

    def _iter_captures(self, path: Path) -> Iterator[Capture]:
        if not path.is_dir():
            yield Capture(self.kind or self._detect_kind(path) or "sequence", (path,))
            return
        by_directory: dict[Path, list[Capture]] = defaultdict(list)
        for file in directories.iter_files(path):
            if kind := self._detect_kind(file):
                by_directory[file.parent].append(Capture(kind, (file,)))
        for siblings in by_directory.values():
            meshes = [capture for capture in siblings if capture.files[0].suffix.lower() in _FRAME_SUFFIXES]
            frames = tuple(capture.files[0] for capture in meshes if capture.kind == "sequence")
            yield from [Capture("sequence", frames)] if frames else []
            # Images in a directory with meshes are their textures.
            others = (capture for capture in siblings if capture.files[0] not in frames)
            yield from (capture for capture in others if not (meshes and capture.kind == "image"))

    def _detect_kind(self, file: Path) -> Kind | None:
        suffix = file.suffix.lower()
        if self.options.get("topology") and file.resolve() == self.options["topology"].resolve():
            return None
        if self.options.get("fx"):
            return "scan" if suffix in directories.DEPTH_IMAGE_SUFFIXES else None
        return next((kind for kind in _SUFFIXES if suffix in _SUFFIXES[kind] and self.kind in (None, kind)), None)

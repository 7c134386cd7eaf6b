"""Lists directories and writes files atomically. The CLI imports this at start-up, so it avoids slow imports."""

import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import BinaryIO

from rilievo.errors import ConflictError, InvalidRequestError

PHOTO_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif", ".hif", ".tif", ".tiff",
    ".bmp", ".gif", ".pgm", ".ppm", ".pnm",
)  # fmt: skip
VIDEO_SUFFIXES = (
    ".mp4", ".m4v", ".mov", ".3gp", ".webm", ".mkv", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts", ".gif",
)  # fmt: skip
MESH_SUFFIXES = (".npz", ".json", ".obj", ".ply", ".stl", ".off", ".glb", ".npy", ".pc2", ".csv", ".tsv", ".vtk")
SCAN_SUFFIXES = (
    ".ply", ".obj", ".stl", ".off", ".glb", ".wrl", ".vrml", ".npz", ".npy", ".xyz", ".pts", ".asc", ".pcd", ".vtk",
    ".vtp", ".gz", ".wrz",
)  # fmt: skip
DEPTH_IMAGE_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".npy")
_UNIX_TIME = re.compile(r"(?<!\d)1\d{9}\.\d{1,9}(?!\d)")
# Those of a drive or a NAS contain thumbnails and deleted photos, or cannot be read.
_METADATA_NAMES = (
    "__macosx", "thumbs.db", "desktop.ini", "@eadir", "#recycle", "$recycle.bin", "system volume information",
    "lost+found",
)  # fmt: skip


def make_natural_sort_key(name: str) -> list[tuple[str, int]]:
    """Return a key that sorts frame2 before frame10, and ignores case and the suffix."""
    stem = re.sub(r"\.[a-z][a-z0-9]*$", "", name.casefold())
    stem = _UNIX_TIME.sub(lambda time: time[0].ljust(20, "0"), stem)  # so that .25 seconds sort before .5
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,30})", stem)]


def is_hidden_or_metadata(path: PurePath) -> bool:
    """Return whether any component of `path` is hidden, or is the metadata of a file manager or a drive."""
    return any(part.startswith(".") or part.lower() in _METADATA_NAMES for part in path.parts)


def list_entries(directory: Path) -> list[Path]:
    """List the files and subdirectories of `directory` in natural order, without hidden and metadata entries."""
    try:
        entries = [entry for entry in directory.iterdir() if not is_hidden_or_metadata(PurePath(entry.name))]
    except OSError as error:
        raise InvalidRequestError(f"The directory {directory} cannot be read: {error.strerror}.") from error
    return sorted(entries, key=lambda entry: (make_natural_sort_key(entry.name), entry.name))


def iter_files(
    directory: Path, suffixes: Collection[str] | None = None, exclude: Path | None = None, *, is_batch: bool = False
) -> Iterator[Path]:
    """Recursively yield the files that have one of `suffixes` (all if None), skipping the subdirectory `exclude`.

    An unreadable subdirectory is an error. If `is_batch`, it is yielded instead, so that only its own task fails.
    """

    def walk_directory(parent: Path, skipped_directories: set[Path]) -> Iterator[Path]:
        for entry in list_entries(parent):
            if not entry.is_dir():
                yield from [entry] if suffixes is None or entry.suffix.lower() in suffixes else []
            elif is_batch and not os.access(entry, os.R_OK | os.X_OK):
                yield entry
            elif entry.resolve() not in skipped_directories:  # symbolic links can form a cycle
                yield from walk_directory(entry, skipped_directories | {entry.resolve()})

    return walk_directory(directory, {directory.resolve(), (exclude or directory).resolve()})


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block succeeds, so that readers never see a partial file."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and not path.is_file():
        raise ConflictError(f"{path} is a directory or a device, not a file. Choose another path.")
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with temporary_path.open("wb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)  # a private file stays private
            yield file
        temporary_path.replace(path)
    except OSError as error:
        if error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)

"""Finds a batch's input files and assigns output paths that collide neither with each other nor with an input."""

import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import click

from rilievo.io.directories import iter_files
from rilievo.schemas.names import fold_case
from rilievo_cli.batch.earlier_results import is_map_or_texture, is_scan_fit

Grouping = Literal["file", "directory", "all"]


@dataclass(frozen=True)
class Source:
    """The input files of one result."""

    files: tuple[Path, ...]
    path: Path  # The file, or the files' directory.
    name: Path  # The corresponding path relative to the output directory.

    @property
    def stem(self) -> Path:
        return self.name.with_suffix("") if self.files == (self.path,) else self.name


@dataclass(frozen=True)
class Task:
    """The input files and the output path of one result."""

    inputs: tuple[Path, ...]
    output: Path

    def read_files(self) -> list[tuple[str, bytes]]:
        """Returns the inputs by path. They are sorted by it, and bare names would interleave two directories."""
        return [(path.as_posix(), path.read_bytes()) for path in self.inputs]


def find_sources(paths: Sequence[Path], suffixes: Collection[str], grouping: Grouping, output: Path) -> list[Source]:
    """Finds the input files and groups them into one `Source` per result.

    Args:
        paths: Files, which are used whatever their suffix, and directories, which are searched. The output mirrors a
            single directory's tree; with several paths it also includes each directory's name.
        suffixes: The suffixes to search directories for.
        grouping: Whether each file, each directory or all files form one source.
        output: The output path, which is excluded from the search, as are the results of earlier runs.
    """
    names: dict[Path, tuple[Path, Path]] = {}  # Keyed by absolute path, to drop duplicates.
    for path in paths:
        root = path if len(paths) == 1 and path.is_dir() else None
        for file in iter_files(path, suffixes, exclude=output, is_batch=True) if path.is_dir() else [path]:
            name = file.relative_to(root) if root else _make_absolute(file).relative_to(_make_absolute(path).parent)
            if file == path or not _is_earlier_result(file, suffixes, output / name):
                names.setdefault(_make_absolute(file), (file, name))
    if not names:
        raise click.UsageError(f"Found no file that ends in {', '.join(suffixes)} in {', '.join(map(str, paths))}.")
    if grouping == "file":
        return [Source((file,), file, name) for file, name in names.values()]
    if grouping == "all":
        first = paths[0]
        name = Path(_make_absolute(first).name if first.is_dir() else first.stem)
        return [Source(tuple(file for file, _ in names.values()), first.parent, name)]
    by_directory: dict[Path, list[tuple[Path, Path]]] = defaultdict(list)
    for absolute, entry in names.items():
        by_directory[absolute.parent].append(entry)
    return [
        Source(tuple(file for file, _ in members), directory, parent if parent.name else Path(directory.name))
        for directory, members in by_directory.items()
        for parent in [members[0][1].parent]
    ]


def _is_earlier_result(file: Path, suffixes: Collection[str], destination: Path) -> bool:
    """A map or a texture is never a photo. A fit can be fitted again, unless results are written beside the inputs."""
    if ".jpg" in suffixes and is_map_or_texture(file):
        return True
    return destination.parent.resolve() == file.parent.resolve() and is_scan_fit(file)


def plan_tasks(directory: Path, sources: Sequence[Source], extension: str) -> list[Task]:
    """Assigns each source a unique path in `directory`: ada.jpg becomes ada.glb if `extension` is "glb".

    Colliding names are disambiguated by their parent directories, then by their suffixes, then by a number.
    """
    stems = [source.stem for source in sources]
    for collision in _find_collisions(stems):
        paths = [_make_absolute(sources[index].path) for index in collision]
        if len(parents := {path.parent for path in paths}) > 1:
            root = os.path.commonpath(list(parents))
            for index, path in zip(collision, paths, strict=True):
                stems[index] = path.parent.relative_to(root) / stems[index].name
    for index in itertools.chain.from_iterable(_find_collisions(stems)):
        stems[index] = stems[index].with_name(sources[index].name.name)

    used_keys = {_normalize_path(file.resolve()) for source in sources for file in source.files}
    tasks, resolved = [], directory.resolve()
    for source, stem in zip(sources, stems, strict=True):
        numbered = (f"{stem}-{number}" for number in itertools.count(2))
        for candidate in itertools.chain([stem, stem.with_name(source.name.name)], numbered):
            if (key := _normalize_path(resolved / f"{candidate}.{extension}")) not in used_keys:
                break
        used_keys.add(key)
        tasks.append(Task(source.files, directory / f"{candidate}.{extension}"))
    return tasks


def _find_collisions(paths: Sequence[Path]) -> list[list[int]]:
    indices_by_key = defaultdict(list)
    for index, path in enumerate(paths):
        indices_by_key[_normalize_path(path)].append(index)
    return [indices for indices in indices_by_key.values() if len(indices) > 1]


def _normalize_path(path: Path) -> str:
    """Returns a key that is equal for paths that collide on some file system, or whose OBJ sidecar names would."""
    return "_".join(fold_case(str(path)).split())


def _make_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  # `resolve` would follow symbolic links.

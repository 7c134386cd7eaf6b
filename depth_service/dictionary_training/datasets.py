"""Lists a dataset directory of textured scans and of images with range images."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from depth_service.dictionary_training import range_images, scan_files, scans
from depth_service.dictionary_training.pairs import PairBuilder, TrainingPair
from rilievo.errors import RilievoError
from rilievo.io.directories import DEPTH_IMAGE_SUFFIXES, PHOTO_SUFFIXES, iter_files

_RANGE_STEM = re.compile(r"(.+)[._ -](?:range|depth)", re.IGNORECASE)
# Suffixes of auxiliary files, which are ignored without a message.
_AUXILIARY_SUFFIXES = (".mtl", ".bin", ".txt", ".md", ".csv", ".json", ".db", ".ini", "")


@dataclass(frozen=True)
class DatasetEntry:
    """A lazily loaded face, or an unusable file."""

    path: Path
    source: Callable[[], TrainingPair] | str  # the loader, or the reason why the file is unusable

    def read(self) -> TrainingPair | str:
        """Return the training pair, or the error message if it cannot be loaded."""
        try:
            return self.source if isinstance(self.source, str) else self.source()
        except RilievoError as error:
            return error.detail
        except OSError as error:
            return f"{self.path.name} cannot be read ({error.strerror})."


def list_faces(
    directory: Path, builder: PairBuilder, *, range_unit_mm: float | None, relight: bool, exclude: Path | None = None
) -> list[DatasetEntry]:
    """List the entries under `directory` recursively, sorted by path. Hidden files are skipped.

    Args:
        directory: Dataset root.
        builder: Warps each face to the frontal view.
        range_unit_mm: Millimetres per unit of a range image; None selects a default by dtype.
        relight: Add shading to scans whose textures have none.
        exclude: A subdirectory to skip.
    """
    paths = list(iter_files(directory, exclude=exclude))
    scan_directories = {path.parent for path in paths if path.suffix.lower() in scan_files.SUFFIXES}
    image_paths: dict[Path, list[Path]] = defaultdict(list)
    range_paths: dict[Path, list[Path]] = defaultdict(list)
    entries = []
    for path in paths:
        suffix, range_match = path.suffix.lower(), _RANGE_STEM.fullmatch(path.stem)
        if suffix in scan_files.SUFFIXES:
            entries.append(DatasetEntry(path, partial(scans.load_scan_pair, builder, path, relight=relight)))
        elif suffix == ".npy" or (range_match and suffix in DEPTH_IMAGE_SUFFIXES):
            range_paths[path.parent / (range_match[1] if range_match else path.stem)].append(path)
        elif suffix in PHOTO_SUFFIXES:
            image_paths[path.parent / path.stem].append(path)
        elif suffix not in _AUXILIARY_SUFFIXES:
            entries.append(_reject_file(path, "is not a scan (OBJ, PLY, GLB, glTF), an image or a range image"))
    for stem in image_paths.keys() | range_paths.keys():
        images, depths = image_paths[stem], range_paths[stem]
        if len(images) == len(depths) == 1:
            load_pair = partial(range_images.load_range_pair, builder, images[0], depths[0], range_unit_mm)
            entries.append(DatasetEntry(images[0], load_pair))
        elif not images:
            entries += [_reject_file(path, f"has no image, such as {stem.name}.png") for path in depths]
        elif depths:
            entries += [_reject_file(path, "shares its name with another image or range") for path in images + depths]
        elif scan_directories.isdisjoint(stem.parents):  # otherwise the images are textures
            entries += [_reject_file(path, f"has no range image, such as {stem.name}.range.npy") for path in images]
    return sorted(entries, key=lambda entry: entry.path)


def _reject_file(path: Path, reason: str) -> DatasetEntry:
    return DatasetEntry(path, f"{path.name} {reason}.")

"""Options and a reader for commands that take a dataset of faces with ground-truth depth."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rilievo.errors import InvalidRequestError
from rilievo_cli.batch.running import print_status
from rilievo_cli.engine import open_engine
from rilievo_cli.options import DIRECTORY, combine_options, json_option, threads_option

if TYPE_CHECKING:
    from depth_service.dictionary_training.pairs import PairBuilder, TrainingPair

add_dataset_options = combine_options(
    click.argument("directory", metavar="DIRECTORY", type=DIRECTORY),
    click.option(
        "--range-unit-mm",
        type=click.FloatRange(1e-9, 1e6),
        help="Millimetres per unit of the range images. Default: 1 for floats, 0.1 for integers.",
    ),
    click.option("--relight", is_flag=True, help="Add synthetic lighting, for scans whose textures have no shading."),
    click.option("--solver", type=click.Choice(["compiled", "spams"]), default="compiled", show_default=True),
    threads_option,
    json_option,
)


def create_pair_builder() -> "PairBuilder":
    """Creates the builder of training pairs, which loads the networks and the dictionaries' face pack."""
    from depth_service.dictionary_training.pairs import PairBuilder

    base = open_engine(None)[0].get_dictionary_base()
    return PairBuilder(base.sessions, base.pack)


@dataclass
class FaceReader:
    """Reads directories of faces as training pairs. The fields are the values of --range-unit-mm and --relight."""

    range_unit_mm: float | None
    relight: bool
    skipped: dict[str, str] = field(default_factory=dict)  # The reason for each skipped file, by path.

    @cached_property
    def builder(self) -> "PairBuilder":
        return create_pair_builder()

    def read(self, directory: Path, exclude: Path | None, min_count: int = 1) -> list["TrainingPair"]:
        """Returns the usable faces, each named by its path, and reports every skipped file on standard error.

        `exclude` is the command's other dataset, which may be a subdirectory of `directory`.
        """
        from tqdm import tqdm

        from depth_service.dictionary_training.datasets import list_faces

        pairs = []
        entries = list_faces(
            directory, self.builder, range_unit_mm=self.range_unit_mm, relight=self.relight, exclude=exclude
        )
        for entry in tqdm(entries, "Reading", unit="face", disable=None):
            if isinstance(result := entry.read(), str):
                self.skipped[str(entry.path)] = result
                print_status(f"Skipped {entry.path}: {result}")
            else:
                pairs.append(replace(result, name=str(entry.path)))
        if len(pairs) < min_count:
            raise InvalidRequestError(
                f"{directory} has {len(pairs)} usable face(s); the minimum is {min_count}. Add textured scans, or "
                "pairs such as ada.png and ada.range.npy."
            )
        return pairs

"""Options and readers for commands that take a dataset of captures, with one directory per person."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rilievo_cli.options import DIRECTORY, INPUT_FILE, combine_options

if TYPE_CHECKING:
    from rilievo.arrays import Floats
    from signature_service.evaluation.datasets import CaptureFiles, CaptureReader

# Adds `directory` and the parameters of `create_capture_reader`.
add_dataset_options = combine_options(
    click.argument("directory", metavar="DIRECTORY", type=DIRECTORY),
    click.option("--region", type=INPUT_FILE, help="Use only these triangles: 0-based indices, as text, JSON or npy."),
    click.option("--region-vertices", is_flag=True, help="The --region file contains vertex indices."),
    click.option("--topology", type=INPUT_FILE, help="A mesh that defines the triangles of npy, PC2 or CSV captures."),
    click.option("--frames", type=click.IntRange(1), default=32, show_default=True, help="Maximum frames per capture."),
)


def create_capture_reader(
    frames: int, topology: Path | None, region: Path | None, region_vertices: bool
) -> "CaptureReader":
    """Creates a reader from the values of --frames, --topology, --region and --region-vertices."""
    from signature_service.evaluation.datasets import CaptureReader
    from signature_service.evaluation.regions import Region

    return CaptureReader(frames, Region.read(region, is_vertex_list=region_vertices) if region else None, topology)


def _read_captures(reader: "CaptureReader", captures: "Sequence[CaptureFiles]") -> "list[Floats]":
    from tqdm import tqdm

    return [reader.read(capture) for capture in tqdm(captures, "Reading", unit="capture", disable=None)]


def read_people(reader: "CaptureReader", directory: Path, exclude: Path | None = None) -> "dict[str, list[Floats]]":
    """Returns the captures by name, as signature arrays with one row per frame. Requires at least two people."""
    from signature_service.evaluation.datasets import find_captures

    captures = find_captures(directory, exclude)
    labelled = [capture for capture in captures if capture.person]
    people: dict[str, list[Floats]] = {str(capture.person): [] for capture in labelled}
    if len(people) < 2:
        raise click.UsageError(
            f"{directory} has captures of {len(people)} people; the minimum is 2. Use one directory per person, with "
            "one file or frame directory per capture: ada/monday.npz or ada/smile/frame1.ply."
        )
    if unlabelled_names := [capture.path.name for capture in captures if not capture.person]:
        count, example = len(unlabelled_names), unlabelled_names[0]
        click.echo(f"Left out {count} file(s) outside any person's directory, such as {example}.", err=True)
    for capture, ratios in zip(labelled, _read_captures(reader, labelled), strict=True):
        people[str(capture.person)].append(ratios)
    return people


def read_distractors(reader: "CaptureReader", directory: Path, exclude: Path) -> "list[Floats]":
    """Returns the signature array of every capture under `directory` and outside `exclude`, with one row per frame."""
    from signature_service.evaluation.datasets import find_captures

    if not (captures := find_captures(directory, exclude)):
        raise click.UsageError(f"There are no captures in {directory}.")
    return _read_captures(reader, captures)


def report_collapsed(reader: "CaptureReader") -> None:
    """Prints the number of degenerate triangles that `reader` has excluded, if any."""
    if count := len(reader.triangles) - len(reader.valid_columns):
        click.echo(f"Left out {count} triangle(s) that are degenerate in at least one frame.", err=True)

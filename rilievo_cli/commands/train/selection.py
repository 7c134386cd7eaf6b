"""`rilievo train selection`: selects the most discriminative triangles for a gallery."""

import json
from pathlib import Path
from typing import Any

import click

from rilievo.io.files import File
from rilievo.schemas.galleries import DEFAULT_TRIANGLES
from rilievo_cli.capture_datasets import add_dataset_options, create_capture_reader, read_people, report_collapsed
from rilievo_cli.options import OUTPUT_FILE, check_writable, json_option, print_json

_MAX_TRIANGLES = 2000


@click.command()
@add_dataset_options
@click.option("-n", "--triangles", type=click.IntRange(1, _MAX_TRIANGLES), default=DEFAULT_TRIANGLES, show_default=True)
@click.option("-o", "--output", type=OUTPUT_FILE, help="Default: standard output.")
@json_option
def command(directory: Path, triangles: int, output: Path | None, as_json: bool, **reader_options: Any) -> None:
    """Select the triangles that best discriminate between people.

    DIRECTORY has one directory per person, with one file or frame directory per capture. A reliable selection needs at
    least 50 people with at least two captures each. The result is a request body for PUT /v1/galleries/NAME. The
    triangles are ranked best first, so any prefix of the list is also a valid selection.

    \b
    Examples:
      rilievo train selection people -n 47 -o selection.json
    """
    from signature_service.matching.frames import select_frames
    from signature_service.matching.selection import select_best_triangles

    output = None if output == Path("-") else output
    if output:
        check_writable(output.resolve().parent)
    reader = create_capture_reader(**reader_options)
    people, columns = list(read_people(reader, directory).values()), reader.valid_columns
    report_collapsed(reader)
    signatures = [[select_frames(capture[:, columns]) for capture in person] for person in people]
    selected = select_best_triangles(signatures, triangles)
    settings = {"selection": reader.triangles[columns[selected]].tolist()}
    if output:
        File(f"{json.dumps(settings)}\n".encode(), "json").save(output)
    if as_json or not output:
        print_json(settings)

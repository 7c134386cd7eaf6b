"""`rilievo measure`: measures the faces in photos, videos and scans, and writes one table."""

import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from rilievo.errors import InvalidRequestError, RilievoError
from rilievo.io.csv_tables import normalize_text, read_table
from rilievo.io.directories import DEPTH_IMAGE_SUFFIXES, PHOTO_SUFFIXES, SCAN_SUFFIXES, VIDEO_SUFFIXES
from rilievo.io.files import File
from rilievo.io.measurement_tables import encode_measurement_table
from rilievo.io.textures import find_textures
from rilievo.schemas.measurements import CaptureMeasurementOptions, Measurements, MeasurementSource, NamedMeasurements
from rilievo_cli import options
from rilievo_cli.batch.earlier_results import read_bytes_at
from rilievo_cli.batch.planning import Grouping, find_sources
from rilievo_cli.batch.running import build_error_entry, format_inputs, map_parallel, print_status
from rilievo_cli.engine import open_engine

_SUFFIXES = tuple(dict.fromkeys((*PHOTO_SUFFIXES, *VIDEO_SUFFIXES, *SCAN_SUFFIXES)))
_IPD_TABLE_HELP = "A CSV file with the columns name and ipd_mm: the known pupil distance of each row."


@click.command()
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...", type=click.Path(readable=False, path_type=Path))
@click.option("-o", "--output", metavar="OUT.csv", type=options.OUTPUT_FILE, help="Default: standard output.")
@click.option("--together", is_flag=True, help="Treat all inputs as one person.")
@click.option("--by-folder", is_flag=True, help="Treat each directory's inputs as one person.")
@click.option("--ipd-table", type=options.INPUT_FILE, help=_IPD_TABLE_HELP)
@options.optional_threads_option
@options.json_option
@options.add_route_options(CaptureMeasurementOptions, exclude=("format", "model"))
@options.model_option
def command(
    inputs: tuple[Path, ...],
    output: Path | None,
    together: bool,
    by_folder: bool,
    ipd_table: Path | None,
    threads: int | None,
    as_json: bool,
    model: str | None,
    **values: Any,
) -> None:
    """Measure each face, and write one CSV row for each input.

    INPUT is a photo, a video of a turning head, a scan, or a directory of them. No server is needed. An input that
    fails gets a row with its error code, and the exit status is then 1. --json also has the landmarks.

    \b
    Examples:
      rilievo measure ada.jpg --ipd-mm 62.5
      rilievo measure photos/ -o measurements.csv
      rilievo measure people/ --by-folder --ipd-table pupils.csv -o measurements.csv
      rilievo measure head.ply --units mm --json
    """
    if together and by_folder:
        raise click.UsageError("Pass only one of --together and --by-folder.")
    if output and output.suffix.lower() != ".csv":
        raise click.UsageError(f"-o {output} must end in .csv. For JSON, pass --json and redirect the output.")
    if output and ipd_table and output.resolve() == ipd_table.resolve():
        raise click.UsageError(f"-o {output} is also the --ipd-table. Use a different -o.")
    options.limit_library_threads()
    shared_options = options.validate_options(CaptureMeasurementOptions, **values)
    grouping: Grouping = "all" if together else "directory" if by_folder else "file"
    sources = _find_inputs(inputs, grouping, is_depth_image=bool(shared_options.fx))
    ipds_mm = _read_ipd_table(ipd_table, sources) if ipd_table else {}
    if output:
        options.check_writable(output.parent)
    engine, pack_sha256 = open_engine(model)

    from depth_service.api.measurements import measure_capture

    def measure_source(name: str) -> Measurements:
        paths = sources[name]
        fields = {_get_field(path, is_depth_image=bool(shared_options.fx)) for path in paths}
        if len(fields) > 1:
            raise InvalidRequestError(f"The inputs mix the kinds {', '.join(sorted(fields))}; a row takes one kind.")
        (field,), files = fields, [(path.name, path.read_bytes()) for path in paths]
        row_options = shared_options.model_copy(update={"ipd_mm": ipds_mm.get(name, shared_options.ipd_mm)})
        return measure_capture(engine, field, files, row_options.select_for(field), pack_sha256)

    outcomes, results, errors = [], [], []
    for name, outcome in map_parallel(list(sources), measure_source, threads=threads, unit="input"):
        outcomes.append((name, outcome))
        if isinstance(outcome, RilievoError):
            errors.append(build_error_entry(sources[name], outcome))
            print_status(f"Failed: {format_inputs(sources[name])}: {outcome.detail}")
            continue
        results.append(NamedMeasurements(name=name, **dict(outcome)))
        for warning in outcome.warnings:
            print_status(f"Warning: {format_inputs(sources[name])}: {warning}")
    if output:
        File(encode_measurement_table(outcomes), "csv").save(output)
        print_status(f"Wrote {output}: {len(results)} measured, {len(errors)} failed.")
    if as_json:
        options.print_json({"results": results, "errors": errors})
    elif not output:
        sys.stdout.buffer.write(encode_measurement_table(outcomes))
    if errors:
        raise SystemExit(1)


def _find_inputs(paths: tuple[Path, ...], grouping: Grouping, *, is_depth_image: bool) -> dict[str, tuple[Path, ...]]:
    """Return the files of each row by its name, which is its path. A directory's name ends in a slash."""
    sources = find_sources(paths, DEPTH_IMAGE_SUFFIXES if is_depth_image else _SUFFIXES, grouping, Path(os.devnull))
    # A name is relative to the directory that was searched, unless two names would then be equal.
    has_unique_names = len({source.name for source in sources}) == len(sources)
    found = [file for source in sources for file in source.files]
    obj_directories = {file.parent for file in found if file.suffix.lower() == ".obj"}
    materials = [file for directory in obj_directories for file in directory.glob("*.[mM][tT][lL]")]
    textures = find_textures([*found, *materials], read_bytes_at) - set(paths)
    rows = {}
    for source in sources:
        name = (source.name if has_unique_names else source.path).as_posix() + ("" if grouping == "file" else "/")
        if files := tuple(file for file in source.files if file not in textures):
            rows[name] = files
    return rows


def _get_field(path: Path, *, is_depth_image: bool) -> MeasurementSource:
    suffix = path.suffix.lower()
    if is_depth_image or suffix in (*SCAN_SUFFIXES, ".zip"):
        return "scan"
    return "video" if suffix in VIDEO_SUFFIXES and suffix not in PHOTO_SUFFIXES else "image"


def _read_ipd_table(path: Path, names: Collection[str]) -> dict[str, float | None]:
    """Return the pupil distance for each of `names` that the table lists. A directory needs no trailing slash."""
    header, rows = read_table(path)
    titles = [title.lower() for title in header]
    if not {"name", "ipd_mm"} <= set(titles):
        raise click.UsageError(f"--ipd-table {path} must have a header with the columns name and ipd_mm.")
    names_by_cell = {normalize_text(name).removesuffix("/"): name for name in names}
    distances_mm: dict[str, float | None] = {}
    for line, cells in rows:
        cell, value = cells[titles.index("name")], cells[titles.index("ipd_mm")]
        if not value:
            continue
        if (name := names_by_cell.get(cell.removesuffix("/"))) is None:
            print_status(f"Warning: --ipd-table lists {cell}, which is not the name of any row.")
            continue
        try:  # a distance has two digits, so a comma cannot be a thousands separator
            distance_mm = options.validate_options(CaptureMeasurementOptions, ipd_mm=value.replace(",", ".")).ipd_mm
        except click.UsageError as error:
            raise click.UsageError(f"--ipd-table, row {cell}: {error.message}") from error
        if distances_mm.setdefault(name, distance_mm) != distance_mm:
            raise click.UsageError(f"--ipd-table, line {line}: {cell} has another ipd_mm in an earlier row.")
    return distances_mm

"""`rilievo gallery enrol` and `erase`: add and remove people and samples."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rilievo.errors import ConflictError, NotFoundError, RilievoError
from rilievo.schemas.galleries import Enrolment, Role
from rilievo_cli.batch import running
from rilievo_cli.captures import Capture, CaptureReadOptions
from rilievo_cli.commands.gallery.options import add_capture_options, add_client_options
from rilievo_cli.commands.gallery.output import format_summary, print_results

if TYPE_CHECKING:
    from rilievo import Client


@click.command()
@click.argument("gallery")
@click.argument("subject", metavar="(NAME CAPTURE... | DIRECTORY)")
@click.argument("paths", nargs=-1, metavar="", type=Path)
@click.option("--background", is_flag=True, help="Enrol for calibration only; these people are never a match.")
@click.option("--by-file-name", is_flag=True, help="Use the name of each file directly in DIRECTORY as the person's.")
@add_client_options
@add_capture_options
def enrol(
    client: "Client",
    gallery: str,
    subject: str,
    paths: Sequence[Path],
    background: bool,
    by_file_name: bool,
    read_options: CaptureReadOptions,
    threads: int,
    as_json: bool,
) -> None:
    """Enrol one person's captures, or many people's.

    DIRECTORY contains one directory per person. A repeated run adds only new captures.

    \b
    Examples:
      rilievo gallery enrol staff ada monday.npz tuesday.npz
      rilievo gallery enrol staff people/
    """
    if not paths and not Path(subject).is_dir():
        raise click.UsageError(f"{subject} is not a directory. Pass a NAME and its captures, or a directory of people.")
    if paths and Path(subject).is_file():
        raise click.UsageError(f"{subject} is a file. Put the person's name before the captures.")
    if len(paths) > 1 and Path(subject) not in paths and _are_sibling_directories([Path(subject), *paths]):
        raise click.UsageError(
            f"{subject} is a directory beside the others, as from a wildcard. Pass their parent to enrol each as a "
            f"person, or pass files if they all show {subject}."
        )
    features = client.gallery(gallery).features
    role: Role = "background" if background else "identities"
    items = [(subject, capture) for capture in read_options.find_captures(paths)] if paths else []
    results, errors = [], []
    for name, path in [] if paths else read_options.find_people(Path(subject), by_file_name=by_file_name):
        try:
            items += [(name, capture) for capture in read_options.find_captures([path])]
        except RilievoError as error:
            errors.append(running.build_error_entry([path], error))

    kinds = sorted({capture.kind for _, capture in items})
    if len(kinds) > 1 and (features == "shape" or kinds != ["image", "video"]):
        raise click.UsageError(f"The gallery cannot mix these captures. Choose among {', '.join(kinds)} with --as.")

    def enrol_item(item: tuple[str, Capture]) -> Enrolment:
        """Enrols with an idempotency key derived from the capture's content, so that a repeated run adds no duplicate.

        Erasing a sample invalidates its key, so the key has a counter that is incremented until the server accepts it.
        """
        name, capture = item
        digest, erasure_count = capture.compute_digest(gallery, role, name, read_options.options), 0
        keywords = read_options.build_keywords(capture)
        while True:
            try:
                return client.enrol(gallery, name, role=role, idempotency_key=f"{digest}-{erasure_count}", **keywords)
            except ConflictError as error:
                if error.retry_after_s is None:  # only the conflict for a spent Idempotency-Key has `Retry-After`
                    raise
                erasure_count += 1

    for (name, capture), outcome in running.map_parallel(items, enrol_item, threads=threads, unit="capture"):
        if isinstance(outcome, RilievoError):
            errors.append(running.build_error_entry(capture.files, outcome))
            continue
        results.append({"inputs": list(map(str, capture.files)), "name": name, **outcome.model_dump()})
        for match in outcome.matches:
            inputs = running.format_inputs(capture.files)
            running.print_status(f"Warning: {inputs}: {name} also matches {match.identity}.")
    person_count = len({result["name"] for result in results})
    summary = f"{len(results)} capture(s) of {person_count} person(s) enrolled, {len(errors)} failed."
    print_results(results, errors, as_json, summary)


def _are_sibling_directories(paths: Sequence[Path]) -> bool:
    return all(path.is_dir() and path.parent == paths[0].parent for path in paths)


@click.command()
@click.argument("gallery")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--sample", "samples", metavar="ID", multiple=True, help="Erase this sample. Repeatable.")
@click.option("--all", "erase_all", is_flag=True, help="Erase the gallery itself, and everyone in it.")
@click.option("--yes", is_flag=True, help="Skip the confirmation of --all.")
@add_client_options
def erase(
    client: "Client", gallery: str, names: list[str], samples: list[str], erase_all: bool, yes: bool, as_json: bool
) -> None:
    """Permanently erase people, samples or a whole gallery.

    \b
    Examples:
      rilievo gallery erase staff ada
      rilievo gallery erase staff --all
    """
    if erase_all == bool(names or samples):
        raise click.UsageError("Name the people or samples to erase, or pass --all alone.")
    if erase_all and not yes:
        prompt = running.escape_control_characters(f"Erase {format_summary(client.gallery(gallery))}?")
        click.confirm(prompt, abort=True, err=True)

    def erase_item(item: tuple[str, str]) -> None:
        kind, name = item
        if kind != "name":
            return client.erase_sample(gallery, name) if kind == "sample" else client.delete_gallery(gallery)
        try:
            return client.erase(gallery, name)
        except NotFoundError:
            with suppress(NotFoundError):  # the first error is reported
                return client.erase(gallery, name, role="background")
            raise

    items = [*(("name", name) for name in names), *(("sample", sample) for sample in samples)] or [("gallery", gallery)]
    outcomes = list(running.map_parallel(items, erase_item, threads=1, unit="erasure"))
    results = [{kind: name} for (kind, name), error in outcomes if not error]
    errors = [running.build_error_entry([name], error) for (_, name), error in outcomes if error]
    print_results(results, errors, as_json, *(f"Erased {name}." for (_, name), error in outcomes if not error))

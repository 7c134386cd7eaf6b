"""Evaluates identification from a directory of photos and videos."""

from pathlib import Path

import click

from rilievo.io import directories
from rilievo.schemas.galleries import Features
from rilievo_cli.batch.earlier_results import is_map_or_texture
from rilievo_cli.batch.running import print_status
from rilievo_cli.captures import Capture, CaptureReadOptions
from rilievo_cli.identity_evaluation.evaluation import Evaluation
from rilievo_cli.identity_evaluation.open_set import OpenSetEvaluation
from signature_service.evaluation import report
from signature_service.evaluation.groups import list_rate_rows, split_outcomes


def is_pixel_dataset(directory: Path, *, has_topology: bool) -> bool:
    """Return whether `directory` has photos or videos, and not the meshes of two people.

    Images beside meshes are their textures. Text files beside photos are annotations, unless --topology is set.
    """
    suffixes = {*directories.MESH_SUFFIXES} - (set() if has_topology else {".json", ".csv", ".tsv"})
    mesh_paths = [file.relative_to(directory) for file in directories.iter_files(directory, suffixes)]
    mesh_people = {path.parts[0] for path in mesh_paths if path.parent.name}
    return len(mesh_people) < 2 and bool(_find_pixel_captures(directory))


def _find_pixel_captures(directory: Path, exclude: Path | None = None) -> list[Capture]:
    files = directories.iter_files(directory, (*directories.PHOTO_SUFFIXES, *directories.VIDEO_SUFFIXES), exclude)
    paths = [file for file in files if not is_map_or_texture(file)]
    return CaptureReadOptions(None, False, {}).find_captures(paths) if paths else []


def evaluate_pixels(
    evaluation: Evaluation, thread_count: int, features: Features | None, model: Path | None, sample_count: int
) -> None:
    """Print the report and write the plot. Each person's first `sample_count` captures are enrolled."""
    from rilievo_cli.local import Local  # slow to import, and a dataset of meshes does not need it

    people: dict[str, list[Capture]] = {}
    for capture in _find_pixel_captures(evaluation.directory, exclude=evaluation.distractors):
        if (path := capture.files[0].relative_to(evaluation.directory)).parent.name:
            people.setdefault(path.parts[0], []).append(capture)
    if len(people) < 2 or max(map(len, people.values())) <= sample_count:
        raise click.UsageError(
            f"{evaluation.directory} has captures of {len(people)} people; the minimum is 2, and one of them needs "
            f"more than {sample_count} (--samples). Use one directory per person: ada/monday.jpg."
        )
    distractors = _find_pixel_captures(evaluation.distractors, evaluation.directory) if evaluation.distractors else []
    if evaluation.distractors and not distractors:
        raise click.UsageError(f"There are no photos or videos in {evaluation.distractors}.")
    groups = evaluation.read_groups(list(people))
    settings = {"features": features, "false_accept_rate": evaluation.rate}
    with Local(run_jobs=False) as client:
        model_name = client.upload_model("evaluated", model).name if model else None
        runner = OpenSetEvaluation(client, settings, model_name, sample_count, thread_count)
        outcomes = runner.run(list(people.values()), distractors)
    for path, rejection in runner.rejections.items():
        print_status(f"Rejected: {path}: {rejection['detail']}")

    counts = {"people": len(people), "captures": sum(map(len, people.values())), "distractors": len(distractors)}
    row = {"protocol": "open-set", "features": runner.features} | report.build_result_record(outcomes, groups)
    curves = {"all": outcomes} | split_outcomes(outcomes, groups)
    table = f"features={runner.features}\n\n{report.format_markdown_table(list_rate_rows(curves))}"
    record = {"results": [row], "errors": list(runner.rejections.values())}
    evaluation.print_report(counts | {"rejected": len(runner.rejections)}, record, table)
    report.plot_group_det(curves, f"features={runner.features}", evaluation.plot)

"""`rilievo evaluate identity`: measures identification accuracy on a dataset of captures."""

from collections.abc import Sequence
from typing import Any, get_args

import click
from click.core import ParameterSource

from rilievo.schemas.galleries import Features, Matcher
from rilievo_cli import capture_datasets
from rilievo_cli.options import (
    DIRECTORY,
    INPUT_FILE,
    OUTPUT_FILE,
    PLOT_SUFFIXES,
    json_option,
    threads_option,
)
from signature_service.evaluation import Protocol

_MESH_OPTIONS = ("region", "region_vertices", "topology", "frames", "srrs", "matchers", "protocols")
_PIXEL_OPTIONS = ("features", "model", "sample_count")


@click.command()
@capture_datasets.add_dataset_options
@click.option("--distractors", type=DIRECTORY, help="Captures of other people, who are never enrolled.")
@click.option("--labels", type=INPUT_FILE, help="A CSV file with a header: the person's name, then their groups.")
@click.option("--srr", "srrs", type=click.IntRange(1), multiple=True, help="Repeatable. Default: the paper's.")
@click.option("--matcher", "matchers", type=click.Choice(get_args(Matcher)), multiple=True, help="Default: both.")
@click.option("--protocol", "protocols", type=click.Choice(get_args(Protocol)), multiple=True, help="Default: both.")
@click.option("--features", type=click.Choice(get_args(Features)), help="For photos and videos. Default: a gallery's.")
@click.option("--model", type=INPUT_FILE, help="For photos and videos: an embedding pack or a face pack.")
@click.option("--samples", "sample_count", type=click.IntRange(1), default=1, help="Photos or videos to enrol each.")
@click.option("--rate", type=click.FloatRange(1e-6, 0.5), default=0.01, show_default=True, help="False accept rate.")
@click.option("--plot", type=OUTPUT_FILE, default="det.png", show_default=True, help="DET plot file: PNG, SVG or PDF.")
@threads_option
@json_option
def command(threads: int, **options: Any) -> None:
    """Measure identification on your own captures.

    Prints the true positive against the false positive identification rate (TPIR, FPIR), also for each group in
    --labels, and writes a DET plot. DIRECTORY has one directory per person.

    Each photo or video is one capture. A person's first --samples are enrolled and the others are searched for, in
    three galleries that each leave out a third of the people.

    Meshes have one file or frame directory per capture, as in COMA, and are measured at each SRR. `10-fold` is the S3DS
    paper's protocol, which splits single frames into folds. `cross-session` holds out whole captures, and so predicts a
    gallery's accuracy. `found` is the TPIR, and DDA is 1 - FPIR.

    \b
    Examples:
      rilievo evaluate identity photos --labels people.csv
      rilievo evaluate identity people --distractors others
      rilievo evaluate identity COMA --region face.txt --srr 50 --srr 200 --plot coma.svg
    """
    from rilievo_cli.identity_evaluation.evaluation import Evaluation
    from rilievo_cli.identity_evaluation.meshes import evaluate_meshes
    from rilievo_cli.identity_evaluation.pixels import evaluate_pixels, is_pixel_dataset

    evaluation = Evaluation(**{name: options.pop(name) for name in Evaluation.__annotations__})
    directory, plot = evaluation.directory, evaluation.plot
    if plot.suffix.lower() not in PLOT_SUFFIXES or not plot.parent.is_dir():
        raise click.UsageError(f"--plot {plot} must be in an existing directory and end in {', '.join(PLOT_SUFFIXES)}.")
    if is_pixel_dataset(directory, has_topology=options["topology"] is not None):
        _reject_options(_MESH_OPTIONS, "photos and videos")
        evaluate_pixels(evaluation, threads, *(options[name] for name in _PIXEL_OPTIONS))
    else:
        _reject_options(_PIXEL_OPTIONS, "meshes")
        evaluate_meshes(evaluation, **{name: options[name] for name in _MESH_OPTIONS})
    click.echo(f"The DET plot is in {plot}.", err=True)


def _reject_options(names: Sequence[str], kind: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} does not apply to a directory of {kind}.")

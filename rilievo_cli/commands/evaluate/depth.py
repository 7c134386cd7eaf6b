"""`rilievo evaluate depth`: measures the depth errors of dictionary packs."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from depth_service.sparse_coding.settings import BUILTIN_PACKS, Pooling, SolverName
from rilievo_cli.face_datasets import FaceReader, add_dataset_options
from rilievo_cli.options import DIRECTORY, OUTPUT_FILE, PLOT_SUFFIXES, check_writable, load_pack, print_json


@click.command()
@add_dataset_options
@click.option("--model", "names", metavar="PACK", multiple=True, help="A pack file or name. Default: jdl-1, cdl-1.")
@click.option("--examples", type=DIRECTORY, help="The training faces, for the depth-transfer baseline.")
@click.option("--pooling", type=click.Choice(["centre", "average", "max"]), help="Default: the pack's.")
@click.option("--plot", type=OUTPUT_FILE, help="Output file for the convergence plot: PNG, SVG or PDF.")
def command(
    directory: Path,
    range_unit_mm: float | None,
    relight: bool,
    solver: SolverName,
    threads: int,
    as_json: bool,
    names: tuple[str, ...],
    examples: Path | None,
    pooling: Pooling | None,
    plot: Path | None,
) -> None:
    """Evaluate dictionary packs on faces of known depth.

    Prints the paper's log10, RMSE, MNE-V and MNE-F errors. DIRECTORY has the same layout as for `rilievo train
    dictionaries`. The baseline, `reference`, is the first pack's prior.

    \b
    Examples:
      rilievo evaluate depth scans --plot convergence.png
      rilievo evaluate depth test --model jdl.pack --model cdl.pack --examples train
    """
    from threadpoolctl import threadpool_limits
    from tqdm import tqdm

    from depth_service.dictionary_training import evaluation
    from depth_service.sparse_coding.estimator import DepthEstimator
    from depth_service.sparse_coding.model import Dictionaries
    from depth_service.sparse_coding.solvers import SOLVERS

    if plot:
        check_writable(plot.resolve().parent)
        if plot.suffix.lower() not in PLOT_SUFFIXES:
            raise click.UsageError(f"--plot {plot} must end in one of {', '.join(PLOT_SUFFIXES)}.")
    models = {name: Dictionaries.from_pack(load_pack(name)) for name in names or dict.fromkeys(BUILTIN_PACKS.values())}
    reader = FaceReader(range_unit_mm, relight)
    pairs = reader.read(directory, exclude=examples)
    reference_mm = next(iter(models.values())).reference_mm
    rows = {"reference": evaluation.compute_mean_errors([reference_mm] * len(pairs), pairs)}
    if examples:
        example_pairs, frontal = reader.read(examples, exclude=directory), reader.builder.frontal
        transferred_mm = (evaluation.transfer_depth_mm(frontal, example_pairs, pair.intensity) for pair in pairs)
        rows["depth transfer"] = evaluation.compute_mean_errors(transferred_mm, pairs)
    changes_mm = {}
    with threadpool_limits(1), ThreadPoolExecutor(threads) as executor:
        for name, model in models.items():
            estimator = DepthEstimator(model.with_coding(pooling=pooling) if pooling else model, SOLVERS[solver])
            pending = executor.map(estimator.estimate, [pair.intensity for pair in pairs])
            estimates = list(tqdm(pending, name, len(pairs), unit="face", disable=None))
            rows[name] = evaluation.compute_mean_errors([estimate.depth_mm for estimate in estimates], pairs)
            changes_mm[name] = [estimate.changes_mm for estimate in estimates]
    if as_json:
        errors = {name: row._asdict() for name, row in rows.items()}
        print_json({"faces": len(pairs), "errors": errors, "changes_mm": changes_mm, "skipped": reader.skipped})
    else:
        click.echo(f"{len(pairs)} face(s)\n\n{evaluation.format_error_table(rows)}")
    if plot:
        evaluation.plot_convergence(changes_mm, plot)

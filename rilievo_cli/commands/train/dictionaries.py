"""`rilievo train dictionaries`: trains a pack of JDL or CDL dictionaries."""

import random
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click
from pydantic import TypeAdapter, ValidationError

from depth_service.sparse_coding import settings
from depth_service.sparse_coding.settings import MAX_ATOMS, TrainingSchedule
from rilievo.io.directories import write_atomically
from rilievo.schemas.names import Name
from rilievo_cli.face_datasets import FaceReader, add_dataset_options
from rilievo_cli.options import DIRECTORY, OUTPUT_FILE, check_writable, print_result

if TYPE_CHECKING:
    from depth_service.dictionary_training.pairs import TrainingPair

# The paper validates on a third of its non-test faces. More than ten validation faces give no improvement.
_VALIDATION_DIVISOR, _MAX_VALIDATION_FACES = 3, 10


@click.command()
@add_dataset_options
@click.option("-o", "--output", type=OUTPUT_FILE, required=True, help="The pack to write.")
@click.option("--method", type=click.Choice(["jdl", "cdl"]), default="jdl", show_default=True)
@click.option("--validation", type=DIRECTORY, help="For early stopping of CDL. Default: 1/3 of DIRECTORY, at most 10.")
@click.option("--reference", metavar="FILE", help="The face in DIRECTORY to use as the prior. Default: the mean face.")
@click.option("--atoms", type=click.IntRange(2, MAX_ATOMS), default=TrainingSchedule().atoms, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True)
def command(
    directory: Path,
    range_unit_mm: float | None,
    relight: bool,
    solver: settings.SolverName,
    threads: int,
    as_json: bool,
    output: Path,
    method: settings.LearningMethod,
    validation: Path | None,
    reference: str | None,
    atoms: int,
    seed: int,
) -> None:
    """Learn coupled dictionaries from faces of known depth.

    DIRECTORY contains textured scans (OBJ, PLY, GLB, glTF), or frontal images that each have a range image, such as
    ada.png with ada.range.npy. Pass the pack to --model, or upload it with PUT /v1/models/NAME.

    \b
    Examples:
      rilievo train dictionaries scans -o mine.pack
      rilievo train dictionaries train -o usf.pack --method cdl --validation validation --reference 001.png
    """
    from tqdm import tqdm

    from depth_service.dictionary_training.learning import fill_depth_mm, train_dictionaries
    from depth_service.sparse_coding.regions import REGIONS
    from depth_service.sparse_coding.solvers import SOLVERS

    check_writable(output.resolve().parent)
    try:
        name = TypeAdapter(Name).validate_python(output.stem)
    except ValidationError as error:
        raise click.UsageError(f"-o {output} is not a valid pack name: {error.errors()[0]['msg']}.") from error
    reader = FaceReader(range_unit_mm, relight)
    pairs = reader.read(directory, exclude=validation, min_count=3)
    prior = _find_pair(reference, directory, pairs) if reference else None
    if method == "jdl":
        held_out = []
    elif validation:
        held_out = reader.read(validation, exclude=directory)
    else:
        random.Random(seed).shuffle(pairs)
        count = min(len(pairs) // _VALIDATION_DIVISOR, _MAX_VALIDATION_FACES)
        held_out, pairs = pairs[:count], pairs[count:]
    frontal, coding = reader.builder.frontal, settings.get_default_coding(method)
    inputs = frontal, pairs, held_out, coding, TrainingSchedule(atoms=atoms)
    with tqdm(desc="Learning", total=len(REGIONS), unit="region", disable=None) as bar:
        model = train_dictionaries(*inputs, seed=seed, solver=SOLVERS[solver], threads=threads, on_region=bar.update)
    if prior:
        model = replace(model, reference_mm=fill_depth_mm(frontal, prior))
    description = f"{method.upper()} dictionaries from {len(pairs)} faces, validated on {len(held_out)}, seed {seed}."
    with write_atomically(output) as file:
        file.write(model.to_pack(name, description))
    faces = {"training": [pair.name for pair in pairs], "validation": [pair.name for pair in held_out]}
    record = {"output": str(output), "method": method, **faces, "skipped": reader.skipped}
    print_result(as_json, record, f"{output}: {description}")


def _find_pair(file_name: str, directory: Path, pairs: list["TrainingPair"]) -> "TrainingPair":
    """Returns the pair whose file is `file_name`, relative to `directory` or to the working directory."""
    for pair in pairs:
        if Path(pair.name).resolve() in (Path(file_name).resolve(), (directory / file_name).resolve()):
            return pair
    raise click.UsageError(f"--reference {file_name} is no usable face in {directory}. Try {pairs[0].name}.")

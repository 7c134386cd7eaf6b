"""Trains and assembles face packs: the released pack, and one without each London fold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from depth_service.morphable_model.face_pack import PriorWeights
from rilievo.io.packs import DEFAULT_FACE_PACK, write_pack
from rilievo.schemas.models import Manifest
from training.bootstrap_pack import build_bootstrap_pack
from training.content.clip_art import load_clip_art_faces
from training.content.network import train_content_network
from training.context import TrainingContext
from training.contour_noise import build_contour_arrays
from training.expression_model import learn_expression_model
from training.prior.examples import ExampleGenerator, Examples
from training.prior.recipe import EXAMPLE_COUNTS, STEP_PREFIX
from training.prior.stages import PACK_FOLDS, Folds, StageRunner
from training.texture_prior import learn_texture_prior

_DESCRIPTION = "The face template with its blendshapes and landmarks, the shape and texture priors, and their networks."
# The content network does not affect the shape, so all packs share one. Its errors are measured on the test fold.
_CONTENT_TEST_FOLD, _CONTENT_REPEATS = 4, (1, 1, 5, 3)


def train_packs(context: TrainingContext) -> bytes:
    """Write each fold's pack to the work directory, and return the file of the pack trained on all folds."""
    generator = ExampleGenerator(context)
    datasets = generator.generate_datasets(*EXAMPLE_COUNTS)
    all_weights = list(map(StageRunner(generator, datasets).train_weights, PACK_FOLDS))
    content = context.run_step(f"{STEP_PREFIX}/content", lambda rng: _train_content(generator, datasets, rng))
    released, *fold_packs = (
        assemble_pack(context, replace(weights, networks={**weights.networks, "content": content}), folds)
        for folds, weights in zip(PACK_FOLDS, all_weights, strict=True)
    )
    for fold, data in enumerate(fold_packs):
        context.get_fold_pack_path(fold).write_bytes(data)
    return released


def assemble_pack(context: TrainingContext, weights: PriorWeights, excluded_folds: Folds) -> bytes:
    """Return the file of the pack with `weights`, and with all other parts learned outside `excluded_folds`."""
    arrays = replace(build_bootstrap_pack(context), prior_weights=weights).to_arrays() | build_contour_arrays(context)
    arrays |= learn_expression_model(context, excluded_folds) | learn_texture_prior(context, excluded_folds)
    return write_pack(Manifest(name=DEFAULT_FACE_PACK, kind="face", description=_DESCRIPTION), arrays, weights.networks)


def _train_content(generator: ExampleGenerator, datasets: Sequence[Examples], rng: np.random.Generator) -> bytes:
    images = [examples.images[examples.folds != _CONTENT_TEST_FOLD] for examples in datasets]
    faces = np.concatenate([part for part, count in zip(images, _CONTENT_REPEATS, strict=True) for _ in range(count)])
    clip_art, covered = load_clip_art_faces(generator.context), generator.preprocessor.chart.covered
    return train_content_network(faces, clip_art, covered, rng)

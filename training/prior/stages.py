"""Trains the shape prior and the dictionary stage of a pack, one cached stage after another."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from depth_service.fitting.prior.preprocessing import CAMERA_FEATURE_COUNT
from depth_service.morphable_model.face_pack import PriorWeights
from rilievo.arrays import Floats
from training.london import FOLD_COUNT
from training.prior import recipe
from training.prior.batches import TensorExamples
from training.prior.displacement import DisplacementTrainer
from training.prior.examples import NO_FOLD, ExampleGenerator, Examples
from training.prior.export import export_onnx
from training.prior.network import Ensemble
from training.prior.trainer import Trainer, predict_coefficients

Folds = tuple[int, ...]  # the London folds that a pack or a network is trained without
Network = TypeVar("Network", bound=torch.nn.Module)
PACK_FOLDS: list[Folds] = [(), *((fold,) for fold in range(FOLD_COUNT))]
_SHRINKAGE = 0.1  # of the prior's error covariance toward the population's
_RIDGE, _REGRESSION_WEIGHTS = 0.02, (0.15, 0.35, 0.3, 0.2)


class StageRunner:
    """Trains the `PriorWeights` of packs."""

    def __init__(self, generator: ExampleGenerator, datasets: Sequence[Examples]) -> None:
        """`datasets` correspond to `recipe.EXAMPLE_COUNTS`."""
        self._generator, self._datasets, self._data = generator, datasets, TensorExamples(generator, datasets)
        self._trainer = Trainer(generator, self._data)

    def train_prior(self, excluded_folds: Folds) -> Ensemble:
        """Pretrain one network, and train each of `recipe.MEMBERS` further from it."""
        train = self._trainer.train_network
        initial = self._run_stage("pretraining", tuple(range(FOLD_COUNT)), partial(train, recipe.PRETRAINING))
        members = [
            self._run_stage(name, excluded_folds, partial(train, config, initial=initial))
            for name, config in recipe.MEMBERS.items()
        ]
        return Ensemble(members)

    def train_weights(self, excluded_folds: Folds) -> PriorWeights:
        """Return the weights of the pack without `excluded_folds`, with the graphs `prior` and `relief`."""
        prior, columns = self.train_prior(excluded_folds), self._data.columns
        fitted = predict_coefficients(prior, columns["images"], columns["features"])
        trainer = DisplacementTrainer(self._generator.pack.template, self._generator.preprocessor, self._data)
        train_coder = partial(trainer.train_coder, recipe.DISPLACEMENT, fitted=fitted)
        coder = self._run_stage("relief", excluded_folds, train_coder)
        inputs = {"picture": columns["images"][:1], "facts": columns["features"][:1]}
        return PriorWeights(
            {"prior": export_onnx(prior, inputs), "relief": export_onnx(coder, inputs)},
            self._estimate_precision(excluded_folds, fitted),
            self._fit_regression(excluded_folds),
        )

    def _run_stage(self, stage: str, excluded_folds: Folds, train: Callable[[Folds], Network]) -> Network:
        """Return `train(excluded_folds)`, as a cached step that seeds torch."""

        def train_seeded(rng: np.random.Generator) -> list[Network]:
            torch.manual_seed(int(rng.integers(2**31)))
            return [train(excluded_folds)]

        name = f"{recipe.STEP_PREFIX}/{stage}/without-{''.join(map(str, excluded_folds)) or 'none'}"
        return self._generator.context.run_step(name, train_seeded)[0]

    def _estimate_precision(self, excluded_folds: Folds, fitted: Tensor) -> Floats:
        """Return the inverse covariance of the identity errors of `fitted`, on the examples of London subjects."""
        size, is_used = self._generator.pack.template.surface.identity_count, self._data.folds != NO_FOLD
        is_used &= ~np.isin(self._data.folds, excluded_folds)
        errors = (fitted - self._data.columns["coefficients"]).numpy()[is_used, :size]
        errors = np.concatenate([errors, errors @ self._generator.subjects.mirror_matrix[:size, :size]])
        return np.linalg.inv((1 - _SHRINKAGE) * np.cov(errors.T) + _SHRINKAGE * np.eye(size))

    def _fit_regression(self, excluded_folds: Folds) -> Floats:
        """Fit a ridge regression from landmark-fit to true coefficients, on each face and its mirror image."""
        fitted, mirroring = self._generator.fitted_components, self._generator.subjects.mirror_matrix
        normal, moment = np.diag(np.r_[0, np.full(len(fitted), _RIDGE)]), np.zeros((1 + len(fitted), len(mirroring)))
        for examples, weight in zip(self._datasets, _REGRESSION_WEIGHTS, strict=True):
            rows = np.flatnonzero(~np.isin(examples.folds, excluded_folds))[:20_000]
            estimates = np.zeros((len(rows), len(mirroring)))
            estimates[:, fitted] = examples.features[rows, CAMERA_FEATURE_COUNT : CAMERA_FEATURE_COUNT + len(fitted)]
            for flip in (np.eye(len(mirroring)), mirroring):
                inputs = np.c_[np.ones(len(rows)), (estimates @ flip)[:, fitted]]
                normal += weight / (2 * len(rows)) * inputs.T @ inputs
                moment += weight / (2 * len(rows)) * inputs.T @ ((examples.coefficients[rows] - estimates) @ flip)
        # The ridge shrinks the correction, not the result, so that an atypical face keeps its fitted coefficients.
        weights = np.linalg.solve(normal, moment)
        weights[1:, fitted] += np.eye(len(fitted))
        return weights

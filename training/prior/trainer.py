"""Trains a network of the shape prior."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from training.prior.batches import Augmentation, Batch, BatchSampler, TensorExamples
from training.prior.examples import ExampleGenerator
from training.prior.metric import build_profile_metric, build_surface_metric, compute_slope_basis
from training.prior.network import CELL, Architecture, PriorNetwork, to_tensor
from training.prior.optimization import Schedule, optimize_network

_INVERSE_DEPTH_WEIGHT, _PROFILE_WEIGHT = 0.5, 1.2
_FEATURE_NOISE = 0.15  # in standard deviations of the features
# The first components also have a loss in standard deviations, since low-variance ones discriminate identity.
_IDENTITY_LOSS_COUNT = 80
_ADAMW_LAYERS = ("position", "output", "slopes")


@dataclass(frozen=True)
class TrainingConfig:
    """Hyperparameters of one network."""

    architecture: Architecture
    augmentation: Augmentation
    schedule: Schedule
    batch_size: int
    mixture_weights: tuple[float, ...]  # of synthetic renders, London blends, photos and reshaped photos


class Trainer:
    """Holds the loss metrics, and trains each network."""

    def __init__(self, generator: ExampleGenerator, data: TensorExamples) -> None:
        self._generator, self._data, template = generator, data, generator.pack.template
        self._surface = to_tensor(build_surface_metric(template))
        self._profile = to_tensor(build_profile_metric(template))
        self._is_identity = to_tensor(np.arange(len(self._surface)) < template.surface.identity_count)
        slopes, interior = compute_slope_basis(template, generator.preprocessor.chart, CELL)
        self._slopes, self._inner_cells = to_tensor(slopes), to_tensor(interior)

    def train_network(
        self, config: TrainingConfig, excluded_folds: Sequence[int], initial: PriorNetwork | None = None
    ) -> PriorNetwork:
        """Train a new network, or a copy of `initial`, on the data outside `excluded_folds`."""
        sampler = BatchSampler(self._data, config.mixture_weights, excluded_folds, config.augmentation)
        network = deepcopy(initial) if initial else self._create_network(config.architecture, sampler)

        def compute_loss() -> Tensor:
            batch = sampler.sample(config.batch_size)
            outputs, slopes = network.predict(batch.contrast, batch.tone, batch.features, _FEATURE_NOISE)
            slope_errors = (slopes - torch.tensordot(batch.coefficients, self._slopes, 1)).abs() * self._inner_cells
            return self._compute_loss(outputs, batch) + slope_errors.mean()

        parameters = network.named_parameters()
        matrices = [value for name, value in parameters if value.ndim == 2 and not name.startswith(_ADAMW_LAYERS)]
        optimize_network(network, compute_loss, config.schedule, matrices)
        return network

    def _create_network(self, architecture: Architecture, sampler: BatchSampler) -> PriorNetwork:
        features = self._data.columns["features"][sampler.sample_rows(2500)]
        features = torch.cat([features, features @ self._data.feature_mirror]).numpy()
        covered, fitted_count = self._generator.preprocessor.chart.covered, len(self._generator.fitted_components)
        return PriorNetwork(architecture, covered, features, fitted_count, len(self._surface) + 1)

    def _compute_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        def compute_distance(errors: Tensor) -> Tensor:
            terms = (self._surface, 1), (self._profile, _PROFILE_WEIGHT)
            return sum(weight * ((errors @ form * errors).sum(dim=1) + 0.01).sqrt().mean() for form, weight in terms)

        errors, depths = outputs[:, :-1] - batch.coefficients, batch.log_inverse_depth
        depth_errors = torch.where(depths.isnan(), 0, outputs[:, -1:] - depths.nan_to_num())
        loss = (compute_distance(errors) + compute_distance(errors * self._is_identity)) / 2
        loss = loss + errors[:, :_IDENTITY_LOSS_COUNT].square().mean()
        return loss + _INVERSE_DEPTH_WEIGHT * depth_errors.square().mean()


def predict_coefficients(network: torch.nn.Module, images: Tensor, features: Tensor) -> Tensor:
    """Return the (N, K) coefficients for (N, H, W, 3) uint8 `images` and (N, F) `features`."""
    with torch.no_grad():
        batches = zip(images.split(64), features.split(64), strict=True)
        return torch.cat([network(part.float(), part_features)[:, :-1] for part, part_features in batches])

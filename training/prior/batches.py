"""Samples and augments training batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor
from torch.nn import functional

from depth_service.fitting.prior.preprocessing import CAMERA_FEATURE_COUNT
from depth_service.morphable_model.regions import PRIOR_GRID
from rilievo.arrays import Floats
from training.prior.examples import ExampleGenerator, Examples
from training.prior.metric import compute_edge_basis
from training.prior.network import compute_contrast, to_tensor

_KNOT_ROWS, _KNOT_COLUMNS = 7, 3  # of a weight field over half of the face
_BLEND_RIDGE = 1e-3
_MAX_BLOTCH_STD = 0.05


@dataclass(frozen=True)
class Batch:
    """Inputs and labels as float32 tensors. A linear combination of aligned examples is a plausible example."""

    contrast: Tensor  # (N, H, W, 3), from `compute_contrast`
    tone: Tensor  # (N, 3)
    features: Tensor  # (N, F)
    coefficients: Tensor  # (N, K) the true ones, or their residual after a fit
    log_inverse_depth: Tensor  # (N, 1); NaN if unknown
    displacement_mm: Tensor  # (N, V)

    @staticmethod
    def combine(function: Callable[..., Tensor], *batches: "Batch") -> "Batch":
        """Apply `function` to each field of `batches`."""
        return Batch(*map(function, *(vars(batch).values() for batch in batches)))


@dataclass(frozen=True)
class Augmentation:
    """The strengths of a batch's augmentations."""

    mixup_fraction: float  # of the pairs, blended with another pair
    regional_fraction: float = 0.0  # of those blends, with a weight that varies across the face


class TensorExamples:
    """All datasets as tensors, with the linear maps that mirror and blend their examples."""

    def __init__(self, generator: ExampleGenerator, datasets: Sequence[Examples]) -> None:
        template = generator.pack.template
        self.columns = {
            name: torch.cat([torch.from_numpy(getattr(part, name)) for part in datasets])
            for name in ("images", "features", "coefficients", "inverse_depth", "displacement_mm")
        }
        self.folds = np.concatenate([part.folds for part in datasets])
        self.sources = np.concatenate([np.full(len(part), index) for index, part in enumerate(datasets)])
        self.covered = to_tensor(generator.preprocessor.chart.covered[..., None].repeat(3, axis=2))
        self.feature_mirror = to_tensor(_build_feature_mirror(generator))
        self._coefficient_mirror = to_tensor(generator.subjects.mirror_matrix)
        self._vertex_mirror = torch.tensor(template.mirror_indices.astype(np.int64))
        self._fitted_components = torch.tensor(generator.fitted_components)

        def compute_weights(points: Floats) -> Tensor:
            return to_tensor(_compute_knot_weights(*PRIOR_GRID.to_screen(points)[:, :2].T))

        rows, columns = np.indices((PRIOR_GRID.height, PRIOR_GRID.width), float).reshape(2, -1)
        self._at_pixels = to_tensor(_compute_knot_weights(columns, rows))
        self._at_vertices = compute_weights(template.surface.mean)
        self._at_landmarks = compute_weights(generator.pack.landmark_model.points.mean.repeat(3, axis=0))
        # An image shows slopes rather than depths, so a regional blend is the shape that best matches blended edges.
        edges, basis = compute_edge_basis(template)
        weights = compute_weights(template.surface.mean[edges].mean(axis=1).repeat(3, axis=0))
        blocks = []
        for part in np.split(basis.reshape(-1, basis.shape[2]), [template.surface.identity_count], axis=1):
            matrix = to_tensor(part)
            grams = torch.stack([matrix.T @ (row[:, None] * matrix) for row in weights]).numpy()
            total = grams.sum(axis=0)
            blocks.append(
                grams @ np.linalg.inv(total + _BLEND_RIDGE * np.trace(total) / len(total) * np.eye(len(total)))
            )
        self._projections = to_tensor(np.hstack([block_diag(*pair) for pair in zip(*blocks, strict=True)]))

    def load(self, rows: Tensor, fitted: Tensor | None = None) -> Batch:
        """Return the examples at `rows`. `fitted`, a prediction for every example, is subtracted from the labels."""
        images, features, coefficients, inverse_depth, displacement_mm = (part[rows] for part in self.columns.values())
        return Batch(
            *compute_contrast(images.float(), self.covered),
            features,
            coefficients if fitted is None else coefficients - fitted[rows],
            inverse_depth.log()[:, None],
            displacement_mm.float(),
        )

    def mirror(self, batch: Batch) -> Batch:
        """Return the mirror images of `batch`."""
        return replace(
            batch,
            contrast=batch.contrast.flip(2),
            features=batch.features @ self.feature_mirror,
            coefficients=batch.coefficients @ self._coefficient_mirror,
            displacement_mm=batch.displacement_mm[:, self._vertex_mirror],
        )

    def add_regionally(self, batch: Batch, change: Batch, knots: Tensor) -> Batch:
        """Return `batch` plus `change`, weighted by the symmetric field with (N, knots) values."""
        mean, count = knots.mean(dim=1, keepdim=True), len(knots)

        def weight_coefficients(values: Tensor) -> Tensor:
            by_knot = (values @ self._projections).view(count, knots.shape[1], -1)
            return mean * values + (by_knot * (knots - mean)[..., None]).sum(dim=1)

        sizes = CAMERA_FEATURE_COUNT, len(self._fitted_components), self._at_landmarks.shape[1]
        camera, estimates, residuals = change.features.split(sizes, dim=1)
        padded = torch.zeros_like(batch.coefficients).index_copy_(1, self._fitted_components, estimates)
        estimates = weight_coefficients(padded)[:, self._fitted_components]
        return Batch(
            batch.contrast.addcmul(change.contrast, (knots @ self._at_pixels).view(*batch.contrast.shape[:3], 1)),
            batch.tone + mean * change.tone,
            batch.features + torch.cat([mean * camera, estimates, residuals * (knots @ self._at_landmarks)], dim=1),
            batch.coefficients + weight_coefficients(change.coefficients),
            batch.log_inverse_depth + torch.where(mean == 0, 0, mean * change.log_inverse_depth),
            batch.displacement_mm + change.displacement_mm * (knots @ self._at_vertices),
        )


class BatchSampler:
    """Samples augmented pairs of examples from outside some folds. Rows 2 n and 2 n + 1 have the same identity."""

    def __init__(
        self,
        data: TensorExamples,
        weights: Sequence[float],
        excluded_folds: Sequence[int],
        augmentation: Augmentation,
        fitted: Tensor | None = None,
    ) -> None:
        """`weights` has each dataset's fraction of a batch, and `fitted` is passed to `TensorExamples.load`."""
        self._data, self._augmentation, self._fitted = data, augmentation, fitted
        first_rows = np.flatnonzero(~np.isin(data.folds, excluded_folds))[::2]
        sources = data.sources[first_rows]
        cumulative = np.cumsum(np.array(weights)[sources] / np.bincount(sources)[sources])
        self._first_rows = torch.tensor(first_rows)
        self._cumulative = to_tensor(cumulative[:-1] / cumulative[-1])

    def sample_rows(self, pair_count: int) -> Tensor:
        """Return (2 `pair_count`,) indices of examples."""
        first = self._first_rows[torch.searchsorted(self._cumulative, torch.rand(pair_count))]
        return torch.stack([first, first + 1], dim=1).flatten()

    def sample(self, size: int) -> Batch:
        """Return `size` examples, a multiple of 4. Half of them are mirrored."""
        data, strengths = self._data, self._augmentation
        halves = [data.load(self.sample_rows(size // 4), self._fitted) for _ in range(2)]
        batch = Batch.combine(lambda *parts: torch.cat(parts), halves[0], data.mirror(halves[1]))
        if strengths.mixup_fraction:
            batch = self._apply_mixup(batch)
        contrast = batch.contrast + _sample_colour_noise(size)
        return replace(batch, contrast=contrast * data.covered, tone=batch.tone + 0.05 * torch.randn_like(batch.tone))

    def _apply_mixup(self, batch: Batch) -> Batch:
        """Blend each pair with the pair of the most similar yaw (mixup, Zhang et al. 2018)."""
        yaw_order = batch.features[1::2, 0].argsort()
        partners = torch.empty_like(yaw_order).scatter_(0, yaw_order, torch.cat([yaw_order[1:2], yaw_order[:-1]]))
        rows = torch.stack([2 * partners, 2 * partners + 1], dim=1).flatten()
        weight, mixup_draw, regional_draw = torch.rand(3, len(partners), 1)
        regional = torch.sigmoid(3 * torch.randn(len(partners), _KNOT_ROWS * _KNOT_COLUMNS))
        knots = torch.where(regional_draw < self._augmentation.regional_fraction, regional, 0.5 * weight)
        knots = knots * (mixup_draw < self._augmentation.mixup_fraction)
        change = Batch.combine(lambda part: part[rows] - part, batch)
        return self._data.add_regionally(batch, change, torch.stack([knots, knots], dim=1).flatten(0, 1))


def _sample_colour_noise(count: int) -> Tensor:
    """Return (count, H, W, 3) smooth noise for the log colour: a lighting gradient, and blotches."""

    def upsample_maps(maps: Tensor, size: Sequence[int]) -> Tensor:
        maps = maps.contiguous(memory_format=torch.channels_last)
        return functional.interpolate(maps, size, mode="bilinear", align_corners=True)

    grey, colour = (torch.randn(count, channels, 14, 12) for channels in (1, 3))
    blotches = _MAX_BLOTCH_STD * torch.rand(count, 1, 1, 1) * (0.7 * grey + 0.4 * colour)
    gradient = upsample_maps(0.05 * torch.randn(count, 1, 3, 3), (14, 12))
    gradient = gradient - gradient[..., 5:10, 3:9].mean(dim=(2, 3), keepdim=True)
    return upsample_maps(blotches + gradient, (PRIOR_GRID.height, PRIOR_GRID.width)).permute(0, 2, 3, 1)


def _compute_knot_weights(columns: Floats, rows: Floats) -> Floats:
    """Return the (knots, N) bilinear weights of N positions on `PRIOR_GRID`. Each position's sum is 1."""

    def compute_hats(fractions: Floats, count: int) -> Floats:
        return np.asarray((1 - np.abs(fractions.clip(0, 1) * (count - 1) - np.arange(count)[:, None])).clip(0))

    vertical = compute_hats(rows / (PRIOR_GRID.height - 1), _KNOT_ROWS)
    horizontal = compute_hats(np.abs(2 * columns / (PRIOR_GRID.width - 1) - 1), _KNOT_COLUMNS)
    return (vertical[:, None] * horizontal).reshape(-1, len(rows))


def _build_feature_mirror(generator: ExampleGenerator) -> Floats:
    """Return the (F, F) matrix that maps a row of features to those of the mirrored photo."""
    model, fitted = generator.pack.landmark_model, generator.fitted_components
    mirror = np.searchsorted(model.indices, generator.pack.landmarks.mirror_indices[model.indices])
    blocks = np.diag([-1] + [1] * (CAMERA_FEATURE_COUNT - 1)), generator.subjects.mirror_matrix[np.ix_(fitted, fitted)]
    return np.asarray(block_diag(*blocks, np.kron(np.eye(len(mirror))[mirror], np.diag([-1, 1, 1]))))

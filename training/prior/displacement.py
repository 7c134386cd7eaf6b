"""The dictionary stage: coupled shading and displacement atoms, encoded feed-forward on strided patches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from depth_service.fitting.prior.preprocessing import PriorPreprocessor
from depth_service.morphable_model.model import MorphableModel
from depth_service.morphable_model.regions import PRIOR_GRID
from rilievo.arrays import Mask
from training.prior.batches import Augmentation, Batch, BatchSampler, TensorExamples
from training.prior.metric import compute_similarity_motions, find_edges
from training.prior.network import compute_contrast, split_cells, to_tensor
from training.prior.optimization import Schedule, optimize_network

_PATCH, _STRIDE = 16, 8
_MARGIN = (_PATCH - _STRIDE) // 2
_HEIGHT_WEIGHT = 0.0005  # keeps the map near zero where no vertex constrains it


@dataclass(frozen=True)
class DisplacementConfig:
    """Hyperparameters of the dictionary stage."""

    schedule: Schedule
    batch_size: int
    atom_count: int = 64
    mixture_weights: tuple[float, ...] = (0.2, 0.3, 0.3, 0.2)  # as in `TrainingConfig`
    depth_weight: float = 0.02  # of the squared depth error in mm, relative to the squared slope error
    mark_weight: float = 0.02  # of the penalty on the response to painted marks


class DisplacementCoder(nn.Module):  # type: ignore[misc]
    """Predicts displacement from sparse codes, computed by unrolled iterative shrinkage (LISTA)."""

    def __init__(self, atom_count: int, covered: Mask) -> None:
        super().__init__()
        self.register_buffer("covered", to_tensor(covered[..., None].repeat(3, axis=2)))
        self.register_buffer("window", to_tensor(np.outer(*[np.hanning(_PATCH + 2)[1:-1]] * 2)))
        self.code_shape = atom_count, PRIOR_GRID.height // _STRIDE, PRIOR_GRID.width // _STRIDE
        rows, columns = np.mgrid[-1 : 1 : PRIOR_GRID.height * 1j, -1 : 1 : PRIOR_GRID.width * 1j] * covered
        ramps = np.stack([(ramp - ramp[covered].mean()) * covered / (ramp**2).sum() for ramp in (columns, rows)])
        self.register_buffer("ramps", to_tensor(ramps.repeat(3, axis=2).reshape(2, -1) / 3))
        # Brightness and one learned hue: lips, brows and make-up change the hue, but a slope does not.
        self.colours = nn.Parameter(torch.tensor([[0.4, 0.4, 0.2], [1, -1, 0]]))
        self.register_buffer("identity", torch.eye(_STRIDE))
        self.intensity_atoms = nn.Parameter(torch.randn(atom_count, _PATCH, _PATCH, 2) / _PATCH)
        self.depth_atoms = nn.Parameter(torch.zeros(atom_count, 1, _PATCH, _PATCH))
        # What all faces share and the bases lack, such as the folds of the eyelids.
        self.mean_mm = nn.Parameter(torch.zeros(PRIOR_GRID.height, PRIOR_GRID.width))
        self.inhibition = nn.Parameter(torch.zeros(atom_count, atom_count, 1, 1))
        self.bias = nn.Parameter(torch.zeros(self.code_shape))
        self.thresholds = nn.Parameter(torch.full(self.code_shape, 0.1))
        # A gain per atom and position, conditioned on the camera and light directions.
        self.gate = nn.Parameter(torch.zeros(4, int(np.prod(self.code_shape))))
        self.gain = nn.Parameter(torch.ones(self.code_shape))

    def forward(self, image: Tensor, features: Tensor) -> Tensor:
        """Map (N, H, W, 3) images in [0, 255] and (N, F) features of a `PriorInput` to (N, H, W) mm."""
        return self.predict(compute_contrast(image, self.covered)[0], features)

    def predict(self, contrast: Tensor, features: Tensor) -> Tensor:
        """Return the result of `forward` from the output of `compute_contrast`."""
        atoms = self.intensity_atoms - self.intensity_atoms.mean(dim=(1, 2), keepdim=True)
        # Convert many pixels per row of the product, because ONNX Runtime is slow on a matrix of three columns.
        mixing = (self.identity[:, None, :, None] * self.colours.T[:, None]).reshape(3 * _STRIDE, -1)
        channels = contrast.reshape(-1, PRIOR_GRID.height, PRIOR_GRID.width // _STRIDE, 3 * _STRIDE) @ mixing
        padded = functional.pad(channels.flatten(2), [2 * _MARGIN] * 2 + [_MARGIN] * 2)
        padded = padded.view(-1, PRIOR_GRID.height + _STRIDE, PRIOR_GRID.width + _STRIDE, 2)
        # A patch is 2x2 cells of one stride. Convolving cells as channels is ten times faster than as pixels.
        cells, kernels = (split_cells(part, _STRIDE).permute(0, 3, 1, 2) for part in (padded, atoms))
        activation = functional.conv2d(cells, kernels) - self.bias
        code = self._encode(activation - functional.conv2d(self._encode(activation), self.inhibition))
        directions = 3 * torch.cat([features[:, :2], functional.linear(contrast.flatten(1), self.ramps)], dim=1)
        code = code * (self.gain + (directions @ self.gate).view(-1, *self.code_shape))
        kernels = functional.pixel_unshuffle(0.1 * self.depth_atoms * self.window, _STRIDE)
        cells = functional.conv2d(code, kernels.transpose(0, 1).flip(2, 3), padding=1)
        return functional.pixel_shuffle(cells, _STRIDE)[:, 0, _MARGIN:-_MARGIN, _MARGIN:-_MARGIN] + self.mean_mm

    def _encode(self, values: Tensor) -> Tensor:
        """Shrink `values`. Codes saturate, because strong edges are usually hair, glasses or shadows, not steps."""
        return torch.tanh(functional.relu(values - self.thresholds) - functional.relu(-self.thresholds - values))


class DisplacementTrainer:
    """Trains the dictionary stage on what the prior's fit leaves unexplained: its slopes and its depths."""

    def __init__(self, template: MorphableModel, preprocessor: PriorPreprocessor, data: TensorExamples) -> None:
        self._data, self._covered = data, preprocessor.chart.covered
        mean, mask = template.surface.mean, np.linalg.norm(preprocessor.displacement_normals, axis=1)
        edges = find_edges(template)
        edges = edges[mask[edges].min(axis=1) > 0.3][::2]
        lengths_mm = np.linalg.norm(mean[edges[:, 0]] - mean[edges[:, 1]], axis=1).clip(1.5)
        basis = np.einsum("vck,vc->kv", template.surface.basis, template.normals)
        # Depths are compared after a similarity alignment, over the centre of the face.
        weights = mask * (np.linalg.norm(mean, axis=1) < 85)
        motions = weights[:, None] * np.einsum("vcm,vc->vm", compute_similarity_motions(mean), template.normals)
        grid = (preprocessor.vertex_coordinates + 0.5) * 2 / (PRIOR_GRID.width, PRIOR_GRID.height) - 1
        self._basis, self._mask, self._grid, self._lengths_mm, self._weights, self._motions = (
            to_tensor(values) for values in (basis, mask, grid, lengths_mm, weights, np.linalg.qr(motions)[0])
        )
        self._edges = torch.tensor(edges.T.astype(np.int64))

    def train_coder(
        self, config: DisplacementConfig, excluded_folds: Sequence[int], fitted: Tensor
    ) -> DisplacementCoder:
        """Train a new coder. `fitted` has the prior's (N, K) prediction for every example."""
        sampler = BatchSampler(self._data, config.mixture_weights, excluded_folds, Augmentation(0), fitted)
        coder = DisplacementCoder(config.atom_count, self._covered)

        def compute_loss() -> Tensor:
            batch = sampler.sample(config.batch_size)
            predicted_mm = coder.predict(batch.contrast, batch.features)
            slope_error, depth_error = self.compute_errors(predicted_mm, batch)
            loss = slope_error + config.depth_weight * depth_error + _HEIGHT_WEIGHT * predicted_mm.square().mean()
            marks = _sample_marks(count := config.batch_size // 4) * coder.covered
            marked_mm = coder.predict(batch.contrast[:count] + marks, batch.features[:count])
            return loss + config.mark_weight * (marked_mm - predicted_mm[:count]).square().mean()

        optimize_network(coder, compute_loss, config.schedule)
        return coder

    def sample_vertices(self, predicted_mm: Tensor) -> Tensor:
        """Return the (N, V) heights that the service takes from (N, H, W) `predicted_mm`."""
        return functional.grid_sample(predicted_mm[None], self._grid[None], align_corners=False)[0, :, 0] * self._mask

    def compute_errors(self, predicted_mm: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the mean squared errors of the slopes, and of the depths in mm, after (N, H, W) `predicted_mm`."""
        target_mm = batch.coefficients @ self._basis + batch.displacement_mm
        residuals = target_mm - self.sample_vertices(predicted_mm)
        by_vertex = residuals.T.contiguous()
        differences = by_vertex.index_select(0, self._edges[0]) - by_vertex.index_select(0, self._edges[1])
        depths = residuals * self._weights
        depths = depths - depths @ self._motions @ self._motions.T
        return (differences / self._lengths_mm[:, None]).square().mean(), depths.square().mean()


def _sample_marks(count: int) -> Tensor:
    """Return the (count, H, W, 3) log gain of sharp dark patches, lines and spots, like hair, glasses and shadows."""
    size = PRIOR_GRID.height, PRIOR_GRID.width
    field = functional.interpolate(torch.randn(count, 1, 5, 4), size, mode="bicubic")[:, 0]
    kind, threshold, strength = torch.rand(3, count, 1, 1)
    spots = (field > 0.5) & (torch.rand_like(field) < 0.1)
    mask = torch.where(kind < 0.5, field > 1.5 * threshold, torch.where(kind < 0.8, (field - 1).abs() < 0.06, spots))
    hue = 1 + 0.3 * torch.randn(count, 1, 1, 3)
    return -(mask * (0.3 + 1.3 * strength))[..., None] * hue

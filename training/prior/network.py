"""The shape prior's network: a small CNN on the frontal image, fused with features of the landmark fit."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from depth_service.fitting.prior.preprocessing import CAMERA_FEATURE_COUNT
from depth_service.morphable_model.regions import PRIOR_GRID
from rilievo.arrays import Array, Floats, Mask

CELL = 4
_ROWS, _COLUMNS = PRIOR_GRID.height // CELL, PRIOR_GRID.width // CELL
_RESIDUAL_COMPONENTS, _DROPOUT = 64, 0.1


def to_tensor(values: Array) -> Tensor:
    """Copy `values` to a float32 tensor."""
    return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32)


def compute_log_and_tone(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log of (N, H, W, 3) images, and its (N, 3) mean over the cheeks and nose."""
    log = torch.log(image + 8)
    return log, log[:, 40:84:4, 20:76:4].mean(dim=(1, 2))


def compute_contrast(image: Tensor, covered: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, H, W, 3) log contrast of `image` to its (N, 3) tone, times the mask `covered`, and that tone."""
    log, tone = compute_log_and_tone(image)
    # Broadcast whole rows: ONNX Runtime is ten times slower at broadcasting over three channels.
    contrast = (log.flatten(2) - torch.cat([tone] * PRIOR_GRID.width, dim=1)[:, None]) * covered.flatten(1)
    return contrast.view(-1, *covered.shape), tone


def split_cells(image: Tensor, side: int) -> Tensor:
    """Rearrange (N, H, W, C) pixels to (N, H / side, W / side, side * side * C) cells."""
    height, width, channels = map(int, image.shape[1:])
    cells = image.reshape(-1, height // side, side, width // side, side * channels).transpose(2, 3)
    return cells.reshape(-1, height // side, width // side, side * side * channels)


class Convolution(nn.Module):  # type: ignore[misc]
    """Convolution, batch norm and ReLU. The kernel is stored as a matrix, because Muon optimises matrices."""

    def __init__(self, inputs: int, outputs: int, side: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.side, self.stride = side, stride
        self.weight = nn.Parameter(torch.randn(outputs, side * side * inputs) / (side * inputs**0.5))
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, maps: Tensor, shortcut: Tensor | None = None) -> Tensor:
        """Map (N, inputs, H, W) to (N, outputs, H / stride, W / stride), adding `shortcut` before the ReLU."""
        kernel = self.weight.view(self.norm.num_features, self.side, self.side, -1).permute(0, 3, 1, 2)
        maps = self.norm(functional.conv2d(maps, kernel, None, self.stride, self.side // 2))
        return functional.relu(maps if shortcut is None else maps + shortcut, True)


class ResidualBlock(nn.Module):  # type: ignore[misc]
    """Two convolutions with a shortcut."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Convolution(width, width), Convolution(width, width)
        nn.init.constant_(self.second.norm.weight, 0.3)

    def forward(self, maps: Tensor) -> Tensor:
        """Map (N, width, H, W) to the same shape."""
        return self.second(self.first(maps), maps)


@dataclass(frozen=True)
class Architecture:
    """The size of a `PriorNetwork`, whose three stages work on cells of 4, 8 and 16 pixels."""

    widths: tuple[int, int, int]
    block_counts: tuple[int, int, int]
    hidden_size: int


class PriorNetwork(nn.Module):  # type: ignore[misc]
    """Maps a `PriorInput` to identity and expression coefficients, followed by the log inverse depth."""

    def __init__(self, size: Architecture, covered: Mask, features: Floats, fitted_count: int, outputs: int) -> None:
        """Create the layers.

        Args:
            size: The widths and depths.
            covered: (H, W) mask of the face.
            features: (N, F) sample, from which the whitening is estimated.
            fitted_count: Number of landmark-fit coefficients among the features.
            outputs: Length of the output.
        """
        super().__init__()
        self.register_buffer("covered", to_tensor(covered[..., None].repeat(3, axis=2)))
        self.register_buffer("feature_mean", to_tensor(features.mean(axis=0)))
        self.register_buffer("whitening", to_tensor(_fit_whitening(features, CAMERA_FEATURE_COUNT + fitted_count)))
        self.size, whitened_count, hidden_size = size, self.whitening.shape[1], size.hidden_size
        fine, middle, coarse = size.widths
        stages = zip(size.widths, size.block_counts, strict=True)
        blocks = [[ResidualBlock(width) for _ in range(count)] for width, count in stages]
        self.cells = nn.Linear(3 * CELL**2, fine, bias=False)
        # Position embedding, conditioned on the camera direction: both change the meaning of shading.
        self.position = nn.Linear(2, _ROWS * _COLUMNS * fine)
        nn.init.zeros_(self.position.weight)
        self.fine = nn.Sequential(nn.BatchNorm2d(fine), nn.ReLU(True), *blocks[0])
        self.middle = nn.Sequential(Convolution(fine, middle, stride=2), *blocks[1])
        self.coarse = nn.Sequential(Convolution(middle, coarse, stride=2), *blocks[2], Convolution(coarse, 32, 1))
        self.image_projection = nn.Linear(32 * _ROWS * _COLUMNS // 16, hidden_size, bias=False)
        self.feature_projection = nn.Linear(whitened_count + 3, hidden_size, bias=False)
        self.mlp = nn.Sequential(nn.SiLU(), nn.Linear(hidden_size, hidden_size), nn.SiLU())
        self.output = nn.Linear(2 * hidden_size + whitened_count, outputs)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)
        self.slopes = nn.Linear(middle, 2 * 2**2)

    def forward(self, image: Tensor, features: Tensor) -> Tensor:
        """Map (N, H, W, 3) float32 images in [0, 255] and (N, F) features to the (N, outputs) prediction."""
        return self.predict(*compute_contrast(image, self.covered), features)[0]

    def predict(self, contrast: Tensor, tone: Tensor, features: Tensor, noise: float = 0) -> tuple[Tensor, Tensor]:
        """Return the (N, outputs) prediction and (N, 2, rows, columns) slopes, for the output of `compute_contrast`.

        The slopes are an auxiliary training target, which makes the early layers use shading instead of memorising
        identity. `noise` is the standard deviation of the noise that is added to the whitened features.
        """
        whitened = (features - self.feature_mean) @ self.whitening
        if noise:
            whitened = whitened + noise * torch.randn_like(whitened)
        position = self.position(features[:, :2]).view(-1, _ROWS, _COLUMNS, self.size.widths[0])
        middle = self.middle(self.fine((4 * self.cells(split_cells(contrast, CELL)) + position).permute(0, 3, 1, 2)))
        slopes = functional.pixel_shuffle(self.slopes(middle.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), 2)
        embedding = self.coarse(middle).permute(0, 2, 3, 1).flatten(1)
        hidden = self.image_projection(functional.dropout(embedding, _DROPOUT, self.training))
        hidden = hidden + self.feature_projection(torch.cat([whitened, 2 * (tone - 4.9)], dim=1))
        return self.output(torch.cat([0.3 * hidden, self.mlp(hidden), 0.3 * whitened], dim=1)), slopes


class Ensemble(nn.Module):  # type: ignore[misc]
    """Averages the outputs of several networks."""

    def __init__(self, members: list[PriorNetwork]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.eval()

    def forward(self, image: Tensor, features: Tensor) -> Tensor:
        """Return the mean (N, outputs) prediction for the inputs of `PriorNetwork.forward`."""
        contrast, tone = compute_contrast(image, self.members[0].covered)
        first, *others = (member.predict(contrast, tone, features)[0] for member in self.members)
        return sum(others, first) / len(self.members)


def _fit_whitening(features: Floats, count: int) -> Floats:
    """Return an (F, K) matrix that standardises the first `count` features and PCA-whitens the landmark residuals."""
    variances, directions = np.linalg.eigh(np.cov(features[:, count:].T))
    result = np.zeros((features.shape[1], count + _RESIDUAL_COMPONENTS), np.float32)
    result[:count, :count] = np.diag(1 / features[:, :count].std(axis=0))
    result[count:, count:] = 0.7 * (directions / np.sqrt(variances.clip(1e-9)))[:, -_RESIDUAL_COMPONENTS:]
    return result

"""The content network and its training."""

import io
import math

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional

from depth_service.fitting.prior.content import OCCLUSION_REGIONS
from rilievo.arrays import Array, Mask
from training.content.animal_photos import load_half_faces
from training.content.batches import BatchSampler, iter_batches
from training.content.canvas import SHAPE

_LEARNING_RATE, _WIDTHS, _LAYER_COUNT, _STEP_COUNT = 0.005, (24, 32, 48, 64), 3000, 5000


def _build_block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True))


class ContentNetwork(nn.Module):  # type: ignore[misc]
    """Maps `PriorInput.image` to the occluded fraction of each of `OCCLUSION_REGIONS`, and the non-human score."""

    def __init__(self, covered: Mask) -> None:
        """Create the layers. Only the pixels in the (H, W) mask `covered` are used."""
        super().__init__()
        self.register_buffer("covered", torch.tensor(covered.repeat(3, axis=1), dtype=torch.float32))
        first, second, third, fourth = _WIDTHS
        # Rows of interleaved RGB are one channel, which saves ONNX Runtime a slow transposition.
        cells = nn.Conv2d(1, first, (4, 12), (4, 12), bias=False), nn.BatchNorm2d(first), nn.ReLU(True)
        self.fine = nn.Sequential(*cells, _build_block(first, second, 2), _build_block(second, second))
        coarse = _build_block(second, third, 2), _build_block(third, third), _build_block(third, fourth, 2)
        self.coarse = nn.Sequential(*coarse, nn.Flatten(), nn.Linear(12 * fourth, len(OCCLUSION_REGIONS) + 1))
        self.segmentation = nn.Conv2d(second, 1, 1)

    def compute_logits(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Map (N, H, W, 3) images in [0, 255] to (N, 4) logits, and to (N, 1, H / 8, W / 8) logits of occlusion."""
        rows = image.flatten(2)[:, None]
        # Normalising the contrast makes the faint features of an overexposed or dark face as clear as any others.
        samples = rows[:, :, 20:96:4, 54:234:5]
        mean = samples.mean(dim=(2, 3), keepdim=True)
        deviation = (samples - mean).abs().mean(dim=(2, 3), keepdim=True) + 3
        maps = self.fine((rows - mean) / deviation * self.covered)
        return self.coarse(maps), self.segmentation(maps)

    def forward(self, image: Tensor) -> Tensor:
        """Map (N, H, W, 3) images in [0, 255] to (N, 4) values in [0, 1]."""
        return torch.sigmoid(self.compute_logits(image)[0])


def train_content_network(faces: Array, clip_art: Array, covered: Mask, rng: Generator) -> bytes:
    """Train the network, and return it as an ONNX graph.

    Args:
        faces: (N, H, W, 3) uint8 unoccluded human faces, from `PriorInput.image`.
        clip_art: The result of `load_clip_art_faces`.
        covered: The (H, W) mask of the face on the grid.
        rng: The source of all randomness.
    """
    torch.manual_seed(int(rng.integers(2**31)))
    batches = iter_batches(BatchSampler(faces, clip_art, load_half_faces(), _LAYER_COUNT, rng), rng)
    network = ContentNetwork(covered).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, weight_decay=0.05, fused=True)
    for step in range(_STEP_COUNT):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(
            (step + 1) / 50, 0.5 + math.cos(math.pi * step / _STEP_COUNT) / 2
        )
        images, targets, occlusion = next(batches)
        logits, segmentation = network.compute_logits(images)
        loss = 4 * functional.binary_cross_entropy_with_logits(logits, targets)
        loss = loss + functional.binary_cross_entropy_with_logits(segmentation, functional.avg_pool2d(occlusion, 8))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    file, inputs = io.BytesIO(), (torch.zeros(1, *SHAPE, 3),)
    torch.onnx.export(network.eval(), inputs, file, input_names=["picture"], opset_version=17, dynamo=False)
    return file.getvalue()

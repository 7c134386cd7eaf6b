"""The content network's training batches. Layers are painted once, and composited anew for every batch."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional

from rilievo.arrays import Array
from training.content import canvas
from training.content.accessories import paint_accessory
from training.content.animal_photos import HalfFace
from training.content.canvas import COLOUR, EYE_X_MM, EYE_Y_MM, MOUTH_Y_MM, OCCLUSION, OPACITY, SHAPE, SKIN, draw_oval
from training.content.non_human import paint_non_human_face
from training.content.occluders import paint_occluder

_NON_HUMAN_FRACTION, _CLIP_ART_FRACTION, _OCCLUDED_FRACTION = 0.22, 0.3, 0.52
# Each applies to a sixteenth of a batch. The last two simulate motion blur.
_RESOLUTION_SCALES = 0.7, 0.55, 0.42, 0.3, 0.22, 0.16, (0.7, 0.17), (0.17, 0.7)
# The right eye, the left eye, the nose and the mouth.
_REGIONS = [draw_oval(x, EYE_Y_MM, 14, 6) for x in (-EYE_X_MM, EYE_X_MM)]
_REGIONS += [draw_oval(0, 0, 17, 13), draw_oval(0, MOUTH_Y_MM, 22, 7)]


class BatchSampler:
    """Composites faces and layers, and degrades the result as a camera would."""

    def __init__(
        self, faces: Array, clip_art: Array, animals: list[HalfFace], layer_count: int, rng: Generator
    ) -> None:
        """Paint `layer_count` images of each kind. `faces` and `clip_art` are (N, H, W, 3) uint8."""

        def to_tensor(values: Any) -> Tensor:
            return torch.from_numpy(np.asarray(values))

        painted = [paint_non_human_face(faces[rng.integers(len(faces))], animals, rng) for _ in range(layer_count)]
        self._faces, self._clip_art, self._painted = (
            to_tensor(x).permute(0, 3, 1, 2).contiguous() for x in (faces, clip_art, painted)
        )
        self._accessories = to_tensor([paint_accessory(rng).to_bytes() for _ in range(layer_count)])
        self._occluders = to_tensor([paint_occluder(rng).to_bytes() for _ in range(layer_count)])
        self._regions = to_tensor([region.ravel() / region.sum() for region in _REGIONS]).T
        self._layer_scale = to_tensor(canvas.LAYER_SCALE)[:, None, None]
        self._identity = torch.eye(2, 3)
        grid = functional.affine_grid(self._identity[None], [1, 1, *SHAPE], align_corners=False)
        self._coordinates = functional.pad(grid.view(-1, 2), (0, 1), value=1)

    def sample_batch(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return (N, H, W, 3) images, their (N, 4) targets, and (N, 1, H, W) occlusion masks."""
        non_human_count = round(_NON_HUMAN_FRACTION * count)
        clip_art_count, human_count = round(_CLIP_ART_FRACTION * non_human_count), count - non_human_count
        drawings = (
            self._choose(self._clip_art, clip_art_count),
            self._choose(self._painted, non_human_count - clip_art_count),
        )
        images = self._jitter_images(torch.cat([self._choose(self._faces, human_count), *drawings]), 0.02)
        skin = images[:, :, 52:68, 18:78].mean(dim=(2, 3), keepdim=True)
        occlusion = torch.zeros_like(images[:, :1])
        # Each bank of layers, and the fraction of the humans and of the others that get one.
        banks = [(self._accessories, 0.45, 0.1), (self._accessories, 0.3, 0), (self._occluders, _OCCLUDED_FRACTION, 0)]
        for bank, human_fraction, other_fraction in [*banks, (self._occluders, 0.04, 0)]:
            indices = torch.randperm(human_count)[: round(human_fraction * human_count)]
            others = torch.randperm(non_human_count)[: round(other_fraction * non_human_count)]
            indices = torch.cat([indices, human_count + others])
            layers = self._jitter_images(self._choose(bank, len(indices)), 0.025) / self._layer_scale
            colours = layers[:, COLOUR] * self._sample_uniform(len(indices), 0.7, 1.1) + layers[:, SKIN] * skin[indices]
            images[indices] = images[indices] * (1 - layers[:, OPACITY]) + colours
            occlusion[indices] = torch.maximum(occlusion[indices], layers[:, OCCLUSION])
        right, left, nose, mouth = (occlusion.flatten(1) @ self._regions).T
        is_non_human = (torch.arange(count) >= human_count).float()
        targets = torch.stack([torch.minimum(right, left), nose, mouth, is_non_human], dim=1).clamp(0, 1)
        return self._simulate_camera(images).permute(0, 2, 3, 1), targets, occlusion

    def _choose(self, bank: Tensor, count: int) -> Tensor:
        return bank[torch.randint(len(bank), (count,))].float()

    def _sample_uniform(self, count: int, low: float = 0, high: float = 1, channels: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, channels, 1, 1)

    def _jitter_images(self, images: Tensor, deviation: float) -> Tensor:
        """Apply a small random affine transform to each of the (N, C, H, W) `images`, and mirror half of them."""
        matrices = self._identity + deviation * torch.randn(len(images), 2, 3)
        matrices[::2, 0] *= -1
        grid = (self._coordinates @ matrices.mT).view(-1, *SHAPE, 2)
        return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def _simulate_camera(self, images: Tensor) -> Tensor:
        """Apply random saturation, colour cast, exposure with clipping, gamma, haze, resolution and noise."""
        count = len(images)

        def sample_parameter(
            low: float, high: float, probability: float, default: float = 1, channels: int = 1
        ) -> Tensor:
            return torch.where(
                self._sample_uniform(count) < probability, self._sample_uniform(count, low, high, channels), default
            )

        grey = images.mean(dim=1, keepdim=True)
        images = grey + (images - grey) * sample_parameter(0.3, 1.6, 0.5) * sample_parameter(0, 0, 0.15)
        # An overexposed face has its cheeks near or above white, whatever its skin tone.
        level = grey[:, :, 52:68, 18:78].mean(dim=(2, 3), keepdim=True).clamp(min=60)
        gain = torch.where(
            self._sample_uniform(count) < 0.25, sample_parameter(200, 290, 1) / level, sample_parameter(0.2, 1.2, 0.5)
        )
        gain = gain * sample_parameter(0.8, 1.2, 0.35, channels=3)
        images = ((images * (gain / 255)).clamp_(1e-4, 1).log_() * sample_parameter(-0.6, 0.6, 0.5, 0).exp()).exp_()
        contrast = 255 * sample_parameter(0.55, 1, 0.15)
        images = torch.addcmul(255 - contrast, images, contrast)
        order = torch.randperm(count)
        for indices, scale in zip(order.chunk(16), _RESOLUTION_SCALES, strict=False):
            small = functional.interpolate(images[indices], scale_factor=scale, mode="bilinear", antialias=True)
            small = small + self._sample_uniform(len(small), 0, 2) ** 2 * torch.randn_like(small[:, :1])
            images[indices] = functional.interpolate(small, SHAPE, mode="bilinear")
        sharp = order[-count // 8 :]
        images[sharp] = 1.7 * images[sharp] - 0.7 * functional.avg_pool2d(images[sharp], 3, 1, 1)
        return images.add_(sample_parameter(0, 6, 0.4, 0) * torch.randn_like(images[:, :1])).round_().clamp_(0, 255)


def iter_batches(sampler: BatchSampler, rng: Generator) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield batches forever. Compositing is slower than training, so recent batches are repeated mirrored."""
    recent = deque[tuple[Tensor, Tensor, Tensor]](maxlen=200)
    while True:
        images, targets, occlusion = sampler.sample_batch(64)
        recent.append((images.byte().contiguous(), targets, occlusion.half()))
        for index, is_mirrored in zip([-1, *rng.integers(len(recent), size=3)], (False, True) * 2, strict=True):
            images, targets, occlusion = recent[index]
            images, occlusion = (images.flip(2), occlusion.flip(3)) if is_mirrored else (images, occlusion)
            yield images.float(), targets, occlusion.float()

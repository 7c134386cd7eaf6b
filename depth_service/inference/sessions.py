"""The sessions of MediaPipe's networks."""

import json
from dataclasses import dataclass, fields
from enum import IntEnum
from pathlib import Path
from typing import Protocol

import numpy as np

from depth_service.inference import weights
from depth_service.inference.attention import LANDMARK_COUNT, refine_mesh
from depth_service.inference.convolution import Network
from depth_service.inference.litert import LiteRtSession
from rilievo.arrays import Floats, Pixels

_DETECTION_SIZE = 16  # a box and six keypoints


class LandmarkNetwork(IntEnum):
    """The landmark networks, by the value of a face pack's array `landmark_network`."""

    FACE_MESH = 0
    ATTENTION = 1  # refines the eyes and lips, and adds the irises


class ImageSession(Protocol):
    """A thread-safe network whose input is an image."""

    size: int

    def __call__(self, crop: Pixels) -> list[Floats]:
        """Run the network on a (size, size, 3) RGB crop, and return all of its outputs."""


class DetectorSession:
    """A face detector whose input has a side of `size` pixels."""

    def __init__(self, path: Path, size: int) -> None:
        self._network, self.size = Network.load(path), size

    def __call__(self, crop: Pixels) -> list[Floats]:
        """Return the (1, N, 16) boxes with keypoints, and the (N,) logits."""
        outputs = self._network.run(self._network.create_memory(crop, -1.0))
        count = len(outputs) // (_DETECTION_SIZE + 1)
        return [outputs[:-count].reshape(1, count, _DETECTION_SIZE), outputs[-count:]]


class FaceMeshSession:
    """The landmarker without attention."""

    def __init__(self, path: Path) -> None:
        self._network, self.size = Network.load(path), 192

    def __call__(self, crop: Pixels) -> list[Floats]:
        """Return the 468 x 3 coordinates of the landmarks in `crop`, and the face logit."""
        outputs = self._network.run(self._network.create_memory(crop, 0.0))
        return [outputs[:-1], outputs[-1:]]


class AttentionSession:
    """The attention landmarker, whose trunk and heads are separate networks in the weights `directory`."""

    def __init__(self, directory: Path) -> None:
        self._trunk, self.size = Network.load(directory / weights.ATTENTION_TRUNK), 192
        heads = Network.load(directory / weights.ATTENTION_HEADS)
        self._heads = tuple(getattr(heads, field.name) for field in fields(heads))
        regions = json.loads((directory / weights.ATTENTION_REGIONS).read_bytes())
        self._regions = tuple(np.array(region["corners"] + region["indices"]) for region in regions)

    def __call__(self, crop: Pixels) -> list[Floats]:
        """Return the (478, 3) landmarks and irises in `crop`, and the face logit."""
        memory, mesh_size = self._trunk.create_memory(crop, 0.0), 3 * LANDMARK_COUNT
        outputs = self._trunk.run(memory)
        points = refine_mesh(outputs, memory[self._trunk.tensor_offsets[1] :], self._regions, self._heads)
        return [points, outputs[mesh_size : mesh_size + 1]]


@dataclass(frozen=True)
class MediaPipeSessions:
    """The sessions that detection uses. They are created once at start-up, and shared by all pipelines."""

    short_range_detector: ImageSession
    full_range_detector: ImageSession
    landmarker: ImageSession
    attention_landmarker: ImageSession
    segmenter: ImageSession
    weights_directory: Path

    @classmethod
    def load(cls, directory: Path) -> "MediaPipeSessions":
        """Create the sessions from the weights in `directory`, downloading them first if any is missing."""
        weights.ensure_weights(directory)
        return cls(
            DetectorSession(directory / weights.SHORT_RANGE_DETECTOR, 128),
            DetectorSession(directory / weights.FULL_RANGE_DETECTOR, 192),
            FaceMeshSession(directory / weights.LANDMARKER),
            AttentionSession(directory),
            LiteRtSession(directory / weights.SEGMENTER, 256, 0),
            directory,
        )

    def get_landmarker(self, network: LandmarkNetwork) -> ImageSession:
        """Return the session of a landmark network."""
        return self.attention_landmarker if network is LandmarkNetwork.ATTENTION else self.landmarker

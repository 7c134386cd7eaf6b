"""Runs a BlazeFace detector on one region of an image and decodes its boxes."""

import math
from dataclasses import dataclass

import numpy as np
from numba import njit

from depth_service.inference.sessions import ImageSession
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from rilievo.arrays import Floats

# Ratio of crop size to face size that the landmark network expects.
MARGIN = 1.5
_MIN_LOGIT = -0.4


@dataclass(frozen=True)
class Detection:
    """A detected face's box, score and keypoints."""

    region: RegionOfInterest  # aligned with the eyes, and enlarged by MARGIN
    logit: float
    keypoints: Floats  # (6, 2) image pixels: the eyes, the nose tip, the mouth and the ears


def _build_anchors(size: int, *layers: tuple[int, int]) -> Floats:
    """Return the (N, 2) anchor centres in input pixels, for `layers` of (stride, anchors per cell)."""
    grids = [(np.mgrid[0:size:stride, 0:size:stride][::-1] + (stride - 1) / 2, count) for stride, count in layers]
    return np.ascontiguousarray(np.vstack([grid.reshape(2, -1).T.repeat(count, axis=0) for grid, count in grids]))


_ANCHORS = {128: _build_anchors(128, (8, 2), (16, 6)), 192: _build_anchors(192, (4, 1))}


def detect_boxes(detector: ImageSession, image: ImagePyramid, region: RegionOfInterest) -> list[Detection]:
    """Return the faces in `region` in descending order of logit. Overlapping boxes are averaged into one."""
    boxes, logits = detector(image.crop(region, detector.size))
    detections = []
    for logit, coordinates in _merge_overlapping_boxes(boxes[0], logits.ravel(), _ANCHORS[detector.size]):
        crop_to_image = region.to_image_matrix(detector.size)
        points = coordinates @ crop_to_image[:2, :2].T + crop_to_image[:2, 2]
        (x, y), _, (right_x, right_y), (left_x, left_y) = points[:4].tolist()
        side = MARGIN * max(*coordinates[1].tolist(), 1) * region.side / detector.size
        angle = math.atan2(left_y - right_y, left_x - right_x)
        detections.append(Detection(RegionOfInterest(x, y, side, angle), logit, points[2:]))
    return detections


@njit(cache=True)
def _merge_overlapping_boxes(boxes: Floats, logits: Floats, anchors: Floats) -> list[tuple[float, Floats]]:
    """Apply weighted non-maximum suppression, overwriting `logits`.

    Returns each face's logit and its (8, 2) centre, size and keypoints in input pixels.
    """
    faces: list[tuple[float, Floats]] = []
    candidates = np.arange(len(logits))[logits > _MIN_LOGIT]
    for best in candidates[np.argsort(-logits[candidates])]:
        if logits[best] == -np.inf:
            continue
        logit, coordinates, total_weight = float(logits[best]), np.zeros((8, 2)), 0.0
        x, y = anchors[best, 0] + boxes[best, 0], anchors[best, 1] + boxes[best, 1]
        for anchor in range(len(logits)):
            distance = max(
                abs(anchors[anchor, 0] + boxes[anchor, 0] - x), abs(anchors[anchor, 1] + boxes[anchor, 1] - y)
            )
            if anchor == best or (logits[anchor] > _MIN_LOGIT and distance <= 0.4 * abs(boxes[best, 2])):
                weight = 1 / (1 + math.exp(-logits[anchor]))
                for value in range(16):
                    pair, axis = divmod(value, 2)
                    coordinates[pair, axis] += weight * (boxes[anchor, value] + anchors[anchor, axis] * (pair != 1))
                total_weight, logits[anchor] = total_weight + weight, -np.inf
        faces.append((logit, coordinates / total_weight))
    return faces

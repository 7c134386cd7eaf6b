"""Measures a face's sharpness, independently of its size and contrast."""

from dataclasses import replace
from operator import truediv

import cv2
import numpy as np
from numba import njit

from depth_service.detection.landmarks import Landmarks
from depth_service.io.pyramid import ImagePyramid
from rilievo.arrays import Floats

_CROP_PX, _MARGIN_PX = 176, 40  # the face is then 117 pixels across, and the margin is discarded
_FINE_SIGMA_PX, _COARSE_SIGMA_PX = 0.7, 2.5


def measure_sharpness(image: ImagePyramid, face: Landmarks) -> float:
    """Return the ratio of the strongest gradients to those after blurring: 1 if blurred, and 2 to 3 if in focus."""
    centre = replace(face.region, side=face.region.side * (1 - 2 * _MARGIN_PX / _CROP_PX))
    grey = cv2.cvtColor(image.crop(centre, _CROP_PX - 2 * _MARGIN_PX, repeat_edge=True), cv2.COLOR_RGB2GRAY)
    levels = grey.astype(np.float32)
    fine, coarse = (cv2.GaussianBlur(levels, (0, 0), sigma_px) for sigma_px in (_FINE_SIGMA_PX, _COARSE_SIGMA_PX))
    # Motion blurs in one direction only, so each is measured.
    return float(min(map(truediv, _measure_gradients(np.asarray(fine)), _measure_gradients(np.asarray(coarse)))))


@njit(cache=True, nogil=True, fastmath=True)
def _measure_gradients(levels: Floats) -> tuple[float, float]:
    """Return the 4-norm means of Sobel's horizontal and vertical gradients of a square image with a mirrored border."""
    side, horizontal, vertical = len(levels), 0.0, 0.0
    for y in range(side):
        above, row, below = levels[abs(y - 1)], levels[y], levels[side - 1 - abs(side - 2 - y)]
        for x in range(side):
            left, right = abs(x - 1), side - 1 - abs(side - 2 - x)
            horizontal += (above[right] - above[left] + 2 * (row[right] - row[left]) + below[right] - below[left]) ** 4
            vertical += (below[left] - above[left] + 2 * (below[x] - above[x]) + below[right] - above[right]) ** 4
    return (horizontal / levels.size) ** 0.25 + 1e-3, (vertical / levels.size) ** 0.25 + 1e-3

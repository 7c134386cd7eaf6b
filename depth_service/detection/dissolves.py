"""Detects a dissolve, which turns one person into another without any abrupt change between two frames."""

import math
from collections import deque

import cv2
import numpy as np

from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from rilievo.arrays import Floats, Pixels

_THUMBNAIL_PX, _LAGS = 96, (4, 8, 16, 32)
_MAX_RESIDUAL, _MAX_LOSS_ERROR = 0.33, 0.35  # both are relative, and admit people who talk during the dissolve


class DissolveDetector:
    """Retains thumbnails of the latest frames."""

    def __init__(self) -> None:
        self._thumbnails: deque[Pixels] = deque(maxlen=max(_LAGS) + 2)

    def add_frame(self, image: ImagePyramid) -> None:
        """Record the next frame."""
        frame = RegionOfInterest((image.width - 1) / 2, (image.height - 1) / 2, max(image.width, image.height))
        self._thumbnails.append(np.asarray(cv2.cvtColor(image.crop(frame, _THUMBNAIL_PX), cv2.COLOR_RGB2GRAY)))

    def detect_dissolve(self) -> bool:
        """Return whether the frames blend linearly, up to each of the latest two. One alone may do so by chance."""
        return self._is_end_of_blend(0) and self._is_end_of_blend(1)

    def _is_end_of_blend(self, age: int) -> bool:
        lags = [lag for lag in _LAGS if age + lag < len(self._thumbnails)]
        return any(_is_blend(*(self._read_details(age + offset) for offset in (lag, lag // 2, 0))) for lag in lags)

    def _read_details(self, age: int) -> Floats:
        """Return a flat, high-pass filtered thumbnail. At low frequencies, motion also resembles a blend."""
        pixels = self._thumbnails[-1 - age].astype(np.float32)
        return np.asarray(pixels - cv2.blur(pixels, (5, 5))).ravel()


def _is_blend(first: Floats, middle: Floats, last: Floats) -> bool:
    change = last - first
    change_energy = float(change @ change) + 1e-9
    weight = min(max(float((middle - first) @ change) / change_energy, 0.3), 0.7)
    residual = float(np.linalg.norm(middle - first - weight * change)) / math.sqrt(change_energy)
    # A small motion is also nearly linear, but it keeps the contrast, of which a blend loses a known amount.
    lost_energy = float((1 - weight) * (first @ first) + weight * (last @ last) - middle @ middle)
    loss_ratio = lost_energy / (weight * (1 - weight) * change_energy)
    return residual < _MAX_RESIDUAL and abs(loss_ratio - 1) < _MAX_LOSS_ERROR

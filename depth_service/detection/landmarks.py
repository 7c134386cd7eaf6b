"""Locates MediaPipe's 468 landmarks on one face."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numba import njit

from depth_service.detection.blazeface import MARGIN
from depth_service.inference.attention import IRIS_POINT_COUNT, LANDMARK_COUNT
from depth_service.inference.sessions import ImageSession
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from rilievo.arrays import Floats, Ints

_OUTER_EYE_CORNERS = 33, 263
_MIRRORED_IRIS_ORDER = [0, 3, 2, 1, 4]


@dataclass(frozen=True)
class Landmarks:
    """The landmark network's output for one face."""

    points: Floats  # (468, 3) image pixels; z increases away from the camera, and is only fit for pose initialisation
    logit: float  # face presence score of the crop
    # Only the attention network has irises.
    # (2, 5, 3), like `points`: the subject's right eye, then the left. Each has the iris's centre, then the points of
    # its outline towards the subject's left, up, right and down.
    irises: Floats | None = None

    def map_points(self, transform: Callable[[Floats], Floats]) -> "Landmarks":
        """Return the landmarks in other image coordinates. `transform` maps (..., 3) points."""
        irises = None if self.irises is None else transform(self.irises)
        return replace(self, points=transform(self.points), irises=irises)

    def average_with(self, other: "Landmarks") -> "Landmarks":
        """Return the mean of two passes over one face, with the lower logit."""
        irises = None if self.irises is None or other.irises is None else (self.irises + other.irises) / 2
        return replace(self, points=(self.points + other.points) / 2, logit=min(self.logit, other.logit), irises=irises)

    @property
    def confidence(self) -> float:
        """The face presence probability, from 0 to 1."""
        return 1 / (1 + math.exp(-max(self.logit, -50)))

    @cached_property
    def region(self) -> RegionOfInterest:
        """The ideal crop for the network: aligned with the eyes, and enclosing all landmarks with `MARGIN`."""
        x, y, _ = self._interocular_vector
        angle = math.atan2(y, x)
        cos, sin = math.cos(angle), math.sin(angle)
        left, top, right, bottom = _compute_rotated_bounds(np.ascontiguousarray(self.points, float), cos, sin)
        x, y = (left + right) / 2, (top + bottom) / 2
        side = MARGIN * max(right - left, bottom - top, 1.0)
        return RegionOfInterest(cos * x - sin * y, sin * x + cos * y, side, angle)

    @property
    def _interocular_vector(self) -> list[float]:
        vector: list[float] = (self.points[_OUTER_EYE_CORNERS[1]] - self.points[_OUTER_EYE_CORNERS[0]]).tolist()
        return vector

    @property
    def is_turned(self) -> bool:
        """Whether the absolute yaw exceeds about 35 degrees."""
        x, y, z = self._interocular_vector
        return abs(z) > 0.7 * math.hypot(x, y)

    @property
    def size_px(self) -> float:
        """The longer side of the landmarks' eye-aligned bounding box."""
        return self.region.side / MARGIN


def locate_landmarks(
    session: ImageSession, image: ImagePyramid, region: RegionOfInterest, mirror_indices: Ints | None = None
) -> Landmarks:
    """Run the landmark network once on `region` of `image`.

    If `mirror_indices`, the (468,) index of each landmark's mirror counterpart, is passed, the network runs on a
    mirrored crop and its output is mapped back.
    """
    mirrored = mirror_indices is not None
    output, logit = session(image.crop(region, session.size, mirrored=mirrored, repeat_edge=True))
    (xx, xy, x), (yx, yy, y), _ = region.to_image_matrix(session.size, mirrored=mirrored).tolist()
    points = output.reshape(-1, 3) @ np.array([(xx, yx, 0), (xy, yy, 0), (0, 0, region.side / session.size)])
    points += (x - (xx + xy) / 2, y - (yx + yy) / 2, 0)  # the network's origin is the pixel's corner
    mesh = points[mirror_indices if mirrored else slice(LANDMARK_COUNT)]
    if len(points) == LANDMARK_COUNT:
        return Landmarks(mesh, float(logit.item()))
    irises = points[LANDMARK_COUNT:].reshape(2, IRIS_POINT_COUNT, 3)
    return Landmarks(mesh, float(logit.item()), irises[::-1, _MIRRORED_IRIS_ORDER] if mirrored else irises)


@njit(cache=True)
def _compute_rotated_bounds(points: Floats, cos: float, sin: float) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom of (N, 3) `points`, in axes whose x has the direction (`cos`, `sin`)."""
    left, top, right, bottom = math.inf, math.inf, -math.inf, -math.inf
    for index in range(len(points)):
        x, y = cos * points[index, 0] + sin * points[index, 1], cos * points[index, 1] - sin * points[index, 0]
        left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
    return left, top, right, bottom

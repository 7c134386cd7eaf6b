"""Locates anthropometric landmarks on a mesh with the template's topology. docs/measurements.md defines them."""

import math
from typing import TypeAlias

import numpy as np

from depth_service.morphable_model.model import Anchors, MorphableModel, find_nearest_anchors
from rilievo.arrays import Floats
from rilievo.schemas.measurements import MEASUREMENT_LANDMARKS

# A (3,) position in head-frame mm for each landmark name.
LandmarkPositions: TypeAlias = dict[str, Floats]

SIDES = ("left", "right")
_MIRROR = np.array([-1, 1, 1])
# Landmarks that the tissue defines have fixed barycentric coordinates. These are the left ones on the mean face, in mm.
_PAIRED_MM = {
    "endocanthion": (17.4, 30.8, -37.7),
    "exocanthion": (45.0, 32.6, -43.3),
    "zygion": (71.2, 18.0, -79.0),
    "alare": (18.7, -4.0, -23.0),
    "cheilion": (25.2, -36.9, -29.0),
}
# A midline landmark is the extreme of the profile in a (y, z) direction, within a range of y on the mean face.
_PROFILE_EXTREMES = {
    "sellion": ((0.0, -1.0), (32, 49)),
    "pronasale": ((0.0, 1.0), (-6, 6)),
    "subnasale": ((0.7, -0.7), (-18, -9)),
    "sublabiale": ((0.25, -0.97), (-60, -47)),
    "menton": ((-0.9, 0.44), (-84, -75)),
}
# The extreme is a mean, weighted by a softmax at this scale, so that noise cannot move it far along a flat profile.
_SOFTMAX_SCALE = 0.0095  # relative to the pupil distance
_BRIDGE_POINT_COUNT = 24


class LandmarkLocator:
    """Holds the surface points of the built-in template from which the landmarks are computed."""

    def __init__(self, template: MorphableModel) -> None:
        mean = template.surface.mean
        self.triangles, self.pairs = template.triangles, {"pupil": template.pupils[np.array([1, 0])]}
        for name, left in _PAIRED_MM.items():
            self.pairs[name] = find_nearest_anchors(mean, self.triangles, np.array([left, _MIRROR * left]))
        midline = np.flatnonzero(template.mirror_indices == np.arange(len(mean)))
        midline = midline[np.argsort(mean[midline, 1])]
        self._profile_segments = {
            name: midline[(mean[midline, 1] > low) & (mean[midline, 1] < high)]
            for name, (_, (low, high)) in _PROFILE_EXTREMES.items()
        }
        # The cross-sections of the nose from its ridge to each endocanthion.
        corner = np.array(_PAIRED_MM["endocanthion"])
        ridge = mean[midline[np.abs(mean[midline, 1] - corner[1]).argmin()]]
        chord = np.linspace(ridge, corner, _BRIDGE_POINT_COUNT)
        self._bridge_sections: list[Anchors] = [
            find_nearest_anchors(mean, self.triangles, points) for points in (chord, _MIRROR * chord)
        ]

    def locate(self, vertices: Floats) -> LandmarkPositions:
        """Return the landmarks of the (V, 3) `vertices`, in head-frame mm."""
        pairs = {name: anchors.interpolate(vertices).astype(float) for name, anchors in self.pairs.items()}
        softmax_scale_mm = _SOFTMAX_SCALE * math.dist(*pairs["pupil"])
        positions = {
            name: _find_extreme(vertices[self._profile_segments[name]].astype(float), direction, softmax_scale_mm)
            for name, (direction, _) in _PROFILE_EXTREMES.items()
        }
        sections = (anchors.interpolate(vertices).astype(float) for anchors in self._bridge_sections)
        pairs["maxillofrontale"] = np.array([_find_half_depth(section) for section in sections])
        for name, pair in pairs.items():
            positions |= {f"{name}_{side}": point for side, point in zip(SIDES, pair, strict=True)}
        return positions


def compute_distances_mm(positions: LandmarkPositions) -> Floats:
    """Return the (M,) values of the measurements, in the order of `MEASUREMENT_LANDMARKS`."""
    pupil_axis = positions["pupil_left"] - positions["pupil_right"]
    pupil_axis /= np.linalg.norm(pupil_axis)
    distances = []
    for name, (first, second) in MEASUREMENT_LANDMARKS.items():
        offset = positions[first] - positions[second]
        distances.append(abs(offset @ pupil_axis) if name.startswith("monocular_pd") else np.linalg.norm(offset))
    return np.array(distances)


def _find_extreme(polyline: Floats, direction: tuple[float, float], softmax_scale_mm: float) -> Floats:
    """Return the point of the (N, 3) `polyline` that is furthest in the (y, z) `direction`."""
    heights_mm = polyline[:, 1:] @ direction
    weights = np.exp((heights_mm - heights_mm.max()) / softmax_scale_mm)
    return _interpolate_point(polyline, np.average(np.arange(len(polyline)), weights=weights))


def _find_half_depth(section: Floats) -> Floats:
    """Return the point of the (N, 3) polyline `section` whose z is midway between those of its ends."""
    depths_mm = np.maximum.accumulate(section[0, 2] - section[:, 2])
    return _interpolate_point(section, np.interp(depths_mm[-1] / 2, depths_mm, np.arange(len(section))))


def _interpolate_point(polyline: Floats, index: float) -> Floats:
    return np.array([np.interp(index, np.arange(len(polyline)), coordinates) for coordinates in polyline.T])

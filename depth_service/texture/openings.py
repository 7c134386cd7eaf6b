"""The eyes and the mouth, whose texels show different things when they are open and closed."""

from collections.abc import Collection

import cv2
import numpy as np

from depth_service.fitting.charts import UvChart
from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.model import LinearShapeModel
from depth_service.texture.maps import compute_ramp
from rilievo.arrays import Floats, Mask

# The landmarks around the right eye, the left eye and the inside of the lips. Those at 0 and 4 are opposite each other.
_OUTLINES = np.array(
    [
        (159, 157, 133, 154, 145, 163, 33, 161),
        (386, 384, 362, 381, 374, 390, 263, 388),
        (13, 311, 308, 402, 14, 178, 78, 81),
    ]
)
_OUTER_LIPS = [0, 267, 270, 291, 321, 314, 17, 84, 91, 61, 40, 37]
# The ranges, in mm from its outline, over which a mask falls from 1 to 0. The eyes' include the lids and lashes.
_MARGINS_MM = (4.0, 8.0), (4.0, 8.0), (1.6, 3.4)
_MAX_CLOSED_EYE_FRACTION, _MIN_OPEN_MOUTH_MM = 0.45, 0.8
_MIN_VISIBLE_EYE_FRACTION = 0.75  # of the visible area of the other eye
# The inside of the mouth is where expressions stretch the surface by at least these fractions of the maximum.
_STRETCH_RANGE = 0.2, 0.5
_LIP_SHADOW = -0.4  # in log levels; the prior blurs the line between the lips by averaging over people
# The upper edge of what covers the mouth, as heights at these distances from the midline, all in mm from the nose tip.
# A mask over the nose reaches its bridge and the lower lids, and has straps on the temples.
_COVER_X_MM, _MOUTH_COVER_Y_MM, _NOSE_COVER_Y_MM = (8, 22, 44, 56), (-15, -8, 12, 12), (33, 21, 21, 38)
_COVER_RAMP_MM, _SUNGLASSES_Y_MM, _SUNGLASSES_HALF_HEIGHT_MM = 6.0, 32.0, 24.0
_PX_PER_MM, _CANVAS_PX = 4, 640


class FacialOpenings:
    """Locates the eyes and the mouth of one pack's template, as (N, N) masks from 0 to 1 on `chart`."""

    def __init__(self, pack: FacePack, chart: UvChart) -> None:
        surface, anchors = pack.template.surface, pack.landmarks.anchors
        landmarks = (anchors.interpolate(surface.mean) + pack.landmarks.offsets)[:, :2]
        texels = np.dstack(list(chart.interpolate(surface.mean.T[:2])))
        distances_mm = [_measure_distances_mm(texels, landmarks[outline]) for outline in _OUTLINES]
        masks = [1 - compute_ramp(values, *margin) for values, margin in zip(distances_mm, _MARGINS_MM, strict=True)]
        self._eyeballs = [compute_ramp(values, 3, 0) for values in distances_mm[:2]]
        self._lips = compute_ramp(_measure_distances_mm(texels, landmarks[_OUTER_LIPS]), 1, 0)
        stretch = masks[2] * _measure_stretch(surface, chart)
        self._mouth_interior = compute_ramp(stretch / (stretch.max() + 1e-9), *_STRETCH_RANGE)
        masks[2] = np.maximum(masks[2], cv2.blur(cv2.dilate(self._mouth_interior, np.ones((5, 3))), (3, 3)))
        self.masks: Floats = np.array(masks)  # (3, N, N) the right eye, the left eye and the mouth
        self._upper, self._lower = anchors[_OUTLINES[:, 0]], anchors[_OUTLINES[:, 4]]
        self._texels_mm = texels

    def compute_occluder_mask(self, regions: Collection[str]) -> Floats:
        """Return the (N, N) area that sunglasses may cover if `regions` has `eyes`, and a mask or a hand if `mouth`."""
        x_mm, y_mm = self._texels_mm.transpose(2, 0, 1)
        distances_mm = np.full_like(y_mm, _COVER_RAMP_MM)
        if "mouth" in regions:
            edge_y_mm = _NOSE_COVER_Y_MM if "nose" in regions else _MOUTH_COVER_Y_MM
            distances_mm = y_mm - np.interp(np.abs(x_mm), _COVER_X_MM, edge_y_mm)
        if "eyes" in regions:
            distances_mm = np.minimum(distances_mm, np.abs(y_mm - _SUNGLASSES_Y_MM) - _SUNGLASSES_HALF_HEIGHT_MM)
        return compute_ramp(distances_mm, _COVER_RAMP_MM, 0)

    def select_eyeballs(self, confidence: Floats, visibility: Floats) -> Floats:
        """Return the (N, N) `confidence` with each eyeball taken whole or not at all, by its (N, N) `visibility`.

        A blend of an eye with the mirror image of the other would show two irises.
        """
        visibility = np.minimum(3 * visibility, 1)
        fractions = [float(np.vdot(visibility, mask) / (mask.sum() + 1e-9)) for mask in self._eyeballs]
        for mask, fraction in zip(self._eyeballs, fractions, strict=True):
            is_visible = fraction >= _MIN_VISIBLE_EYE_FRACTION * max(fractions)
            confidence = confidence + mask * (is_visible * visibility - confidence)
        return confidence

    def estimate_closed_mouth(self, residuals: Floats, confidence: Floats) -> Floats:
        """Return what to add to the prior's (3, N, N) log colours, to replace an open mouth with closed lips.

        The lips get the mean of the `residuals` from the prior on the rest of them, which has a nonzero `confidence`.
        """
        weights = self._lips * confidence
        lip_colour = (residuals * weights).sum(axis=(1, 2), keepdims=True) / (weights.sum() + 1)
        return np.asarray(lip_colour * self._lips + _LIP_SHADOW * self._mouth_interior)

    def find_changed(self, vertices: Floats, expression_offsets: Floats) -> Mask:
        """Return the (3,) flags of closed eyes and an open mouth, for (V, 3) `vertices` that include the offsets."""
        gaps_mm, changes_mm = (
            (self._upper.interpolate(points) - self._lower.interpolate(points))[:, 1]
            for points in (vertices, expression_offsets)
        )
        is_closed = gaps_mm < _MAX_CLOSED_EYE_FRACTION * (gaps_mm - changes_mm)
        return np.array([*is_closed[:2], changes_mm[2] > _MIN_OPEN_MOUTH_MM])


def _measure_distances_mm(points: Floats, polygon: Floats) -> Floats:
    """Return the distances of (N, N, 2) `points` from the filled (M, 2) `polygon`, all in mm on the frontal view."""
    canvas = np.ones((_CANVAS_PX, _CANVAS_PX), np.uint8)
    cv2.fillPoly(canvas, [np.rint(polygon * _PX_PER_MM + _CANVAS_PX // 2).astype(np.int32)], 0)
    distances_mm = cv2.distanceTransform(canvas, cv2.DIST_L2, 5) / _PX_PER_MM
    coordinates = points * _PX_PER_MM + _CANVAS_PX // 2
    return np.asarray(cv2.remap(distances_mm, coordinates, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE), "f")


def _measure_stretch(surface: LinearShapeModel, chart: UvChart) -> Floats:
    """Return the (N, N) standard deviation of each texel's height over all expressions, in mm."""
    offsets_mm = chart.interpolate(surface.basis[:, 1, surface.identity_count :].T)
    return np.asarray(cv2.blur(np.linalg.norm(np.gradient(offsets_mm, axis=1), axis=0), (3, 1)), np.float32)

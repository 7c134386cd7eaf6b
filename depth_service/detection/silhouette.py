"""Extracts the silhouette of a face from a profile image, on which the landmark network fails."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np
import scipy

from depth_service.detection.blazeface import Detection, detect_boxes
from depth_service.inference.sessions import MediaPipeSessions
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from rilievo.arrays import Array, Floats, Mask

# Maximum ratio of the inter-eye distance to the ear-to-nose distance in a profile view.
_MAX_EYE_DISTANCE_RATIO = 0.21
_CROP_PX, _POINT_COUNT = 768, 500
# In pixels of the high-resolution crop, each about 1/3 mm.
_SEARCH_RADIUS_PX = 12


@dataclass(frozen=True)
class ProfileSilhouette:
    """The front contour of a face in a profile image."""

    points: Floats  # (N, 2) image pixels, ordered from the forehead down
    normals: Floats  # (N, 2) outward
    is_skin: Mask  # (N,) false where hair covers the forehead
    keypoints: Floats  # (3, 2) approximate image pixels of the eye, the nose tip and the mouth
    direction: int  # 1 if the nose points to the right of the image, else -1
    confidence: float

    @property
    def region(self) -> RegionOfInterest:
        """A square that is about as large as the head, around the eye."""
        x, y = self.keypoints[0].tolist()
        return RegionOfInterest(x, y, 1.5 * float(np.ptp(self.points, axis=0).max()))

    def map_points(self, transform: Callable[[Floats], Floats]) -> "ProfileSilhouette":
        """Return the silhouette in other image coordinates. `transform` maps (N, 2) points."""
        points = transform(self.points)
        tangents = transform(self.points + self.normals[:, ::-1] * (-1, 1)) - points
        normals = tangents[:, ::-1] * (1, -1) / np.linalg.norm(tangents, axis=1, keepdims=True).clip(1e-9)
        return replace(self, points=points, normals=normals, keypoints=transform(self.keypoints))


def detect_profile_silhouette(sessions: MediaPipeSessions, image: ImagePyramid) -> ProfileSilhouette | None:
    """Return the silhouette of the largest face, or None unless that face is upright and in profile."""
    full_frame = RegionOfInterest((image.width - 1) / 2, (image.height - 1) / 2, max(image.width, image.height))
    short_range, full_range = sessions.short_range_detector, sessions.full_range_detector
    detections = detect_boxes(short_range, image, full_frame) or detect_boxes(full_range, image, full_frame)
    if not detections:
        return None
    largest = max(detections, key=lambda detection: detection.region.side * (detection.logit > 0.5))
    zoomed_detections = detect_boxes(short_range, image, replace(largest.region, side=2 * largest.region.side, angle=0))
    face = max([largest, *zoomed_detections[:1]], key=lambda detection: detection.logit)
    if face.logit < 0.5 or not (direction := _get_profile_direction(face)):
        return None
    eyes, (nose, mouth) = face.keypoints[:2], face.keypoints[2:4]
    side = 1.3 * face.region.side
    region = RegionOfInterest(nose[0] - 0.25 * direction * side, nose[1] - 0.05 * side, side)
    mirrored = direction < 0
    (mask,) = sessions.segmenter(image.crop(region, sessions.segmenter.size, mirrored=mirrored, repeat_edge=True))
    coarse_contour = _extract_front_contour(cv2.resize(mask[0], (_CROP_PX, _CROP_PX), interpolation=cv2.INTER_CUBIC))
    if coarse_contour is None:
        return None
    pixels = image.crop(region, _CROP_PX, mirrored=mirrored, repeat_edge=True)
    points = _refine_contour(coarse_contour, pixels)
    crop_to_image = region.to_image_matrix(_CROP_PX, mirrored=mirrored)
    keypoints = np.array([eyes.mean(axis=0), nose, mouth])
    confidence = 1 / (1 + math.exp(-face.logit))
    normals = _compute_normals(points, 2) * (direction, 1)
    image_points = points @ crop_to_image[:2, :2].T + crop_to_image[:2, 2]
    is_skin = _compute_skin_mask(points, pixels, image_points[:, 1] < keypoints[0, 1])
    return ProfileSilhouette(image_points, normals, is_skin, keypoints, direction, confidence)


def _get_profile_direction(detection: Detection) -> int:
    """Return 1 or -1 for a profile whose nose points right or left, and 0 for any other pose."""
    right_eye, left_eye, nose, _, *ears = detection.keypoints
    ear_to_nose = max((nose - ear for ear in ears), key=np.linalg.norm)
    is_profile = np.linalg.norm(left_eye - right_eye) < _MAX_EYE_DISTANCE_RATIO * np.linalg.norm(ear_to_nose)
    return int(np.sign(ear_to_nose[0])) if is_profile and abs(ear_to_nose[0]) > abs(ear_to_nose[1]) else 0


def _extract_front_contour(mask: Array) -> Floats | None:
    """Return the (N, 2) right-hand contour of the person mask, from top to bottom, or None if it is too short."""
    contours, _ = cv2.findContours((mask > 0.5).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    if not contours:
        return None
    contour = max(contours, key=len).reshape(-1, 2)[::-1]
    in_central_band = np.abs(contour[:, 1] - 0.55 * _CROP_PX) < 0.1 * _CROP_PX
    contour = np.roll(contour, len(contour) // 2 - (contour[:, 0] * in_central_band).argmax(), axis=0)
    edge = contour[max(len(contour) // 2 - int(0.5 * _CROP_PX), 0) : len(contour) // 2 + int(0.55 * _CROP_PX)]
    if len(edge) <= _POINT_COUNT:
        return None
    return _resample_contour(_smooth_rows(edge.astype(float), 3, mode="nearest"))


def _refine_contour(points: Floats, pixels: Array) -> Floats:
    """Move each point along its normal to where the colour is midway between the background and the skin."""
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2Lab).astype(np.float32) * np.array((0.2, 1, 1), np.float32)
    for radius, sigma in ((_SEARCH_RADIUS_PX, 5), (_SEARCH_RADIUS_PX * 2 // 3, 3), (_SEARCH_RADIUS_PX // 2, 2)):
        normals, steps = _compute_normals(points, sigma), np.arange(-radius, radius + 1.0)
        xy = (points[:, None] + steps[:, None] * normals[:, None]).astype(np.float32)
        samples = cv2.remap(lab, xy[..., 0], xy[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        samples = _smooth_rows(samples, 1.0)
        background = _smooth_rows(samples[:, -3:].mean(axis=1), 3)
        contrast = np.linalg.norm(samples - background[:, None], axis=2)
        # Skin darkens toward the silhouette, so the contrast saturates once it is clearly not background.
        skin_contrast = np.clip(_smooth_rows(contrast[:, : radius // 2].mean(axis=1), 2), 1e-3, 22)[:, None]
        edge_offsets = np.clip((contrast / skin_contrast - 0.25) / 0.5, 0, 1).sum(axis=1) - radius - 0.5
        offsets = np.where(skin_contrast[:, 0] > 4, edge_offsets, 0)
        points = _resample_contour(_smooth_rows(points + offsets[:, None] * normals, 1.0, mode="nearest"))
    return points


def _compute_skin_mask(points: Floats, pixels: Array, above_eyes: Mask) -> Mask:
    """Return an (N,) mask that excludes hair: points above the eyes that are much darker than the nose."""
    skin_xy = np.clip(np.rint(points - 7 * _compute_normals(points, 3)), 0, _CROP_PX - 1).astype(int)
    brightness = cv2.blur(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (5, 5))[skin_xy[:, 1], skin_xy[:, 0]]
    nose_brightness = brightness[np.argsort(above_eyes, kind="stable")[: _POINT_COUNT // 6]]
    is_dark = above_eyes & (brightness < 0.5 * np.median(nose_brightness))
    is_hair: Mask = scipy.ndimage.binary_dilation(is_dark, iterations=3)
    return ~is_hair


def _compute_normals(points: Floats, sigma: float) -> Floats:
    tangents = _smooth_rows(points, sigma, order=1, mode="nearest")
    return np.asarray(tangents[:, ::-1] * (1, -1) / np.linalg.norm(tangents, axis=1, keepdims=True).clip(1e-9))


def _resample_contour(points: Floats) -> Floats:
    arc_lengths = np.r_[0, np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1))]
    positions = np.linspace(0, arc_lengths[-1], _POINT_COUNT)
    return np.column_stack([np.interp(positions, arc_lengths, axis) for axis in points.T])


def _smooth_rows(values: Array, sigma: float, *, order: int = 0, mode: str = "reflect") -> Floats:
    """Filter the first axis with a Gaussian, or with its derivative of `order`."""
    return np.asarray(scipy.ndimage.gaussian_filter1d(values, sigma, axis=0, order=order, mode=mode))

"""Crops the whole head from a photo, and separates it from the backdrop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np
import simplejpeg

from depth_service.detection.observations import FaceObservation
from depth_service.inference.sessions import ImageSession
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from depth_service.morphable_model.fitted_face import FaceView, FittedFace, HeadCrop
from rilievo.arrays import Floats, Pixels

_CROP_PX, _JPEG_QUALITY = 320, 88
_MIN_PERSON_PROBABILITY, _MARGIN_MM = 0.8, 2.5
# The crop's side and centre, in heights of the face.
_SIDE, _CENTRE = 2.2, np.array([0, 0.06, -0.58])


@dataclass(frozen=True)
class SegmentedView:
    """A view's crop, with the probability that each pixel shows the person."""

    view: FaceView
    pixels: Pixels  # (H, W, 3) sRGB
    person: Floats  # (H, W) float32
    is_in_photo: Pixels  # (H, W) 0 or 1
    from_photo: Floats  # (2, 3) from the photo's pixels to the crop's

    @classmethod
    def from_view(cls, view: FaceView, crop: HeadCrop, segmenter: ImageSession) -> "SegmentedView":
        """Decode and segment the `crop` of `view`."""
        pixels = decode_jpeg(crop.jpeg)
        (mask,) = segmenter(np.asarray(cv2.resize(pixels, (segmenter.size,) * 2, interpolation=cv2.INTER_AREA)))
        right, bottom = view.camera.width - 1, view.camera.height - 1
        corners = np.array([(0, 0, 1), (right, 0, 1), (right, bottom, 1), (0, bottom, 1)]) @ crop.from_photo.T
        is_in_photo = np.zeros(pixels.shape[:2], np.uint8)
        cv2.fillConvexPoly(is_in_photo, np.rint(corners).astype(np.int32), (1,))
        return cls(view, pixels, np.asarray(cv2.resize(mask[0], pixels.shape[1::-1])), is_in_photo, crop.from_photo)

    @property
    def px_per_mm(self) -> float:
        """The crop's resolution at the face."""
        return math.hypot(*self.from_photo[0, :2]) * self.view.camera.focal_px / float(self.view.pose.translation[2])

    @cached_property
    def interior(self) -> Floats:
        """The (H, W) float32 weights of the pixels that are surely the person's: 0 up to a margin, then rising to 1."""
        is_person = ((self.person > _MIN_PERSON_PROBABILITY) * self.is_in_photo).astype(np.uint8)
        distances_px = cv2.distanceTransform(is_person, cv2.DIST_L2, 3)
        return np.asarray((distances_px / np.float32(_MARGIN_MM * self.px_per_mm) - 1).clip(0, 1))

    def to_screen(self, points: Floats) -> Floats:
        """Project (N, 3) head-frame points in mm to the crop's (N, 3) column, row and inverse depth."""
        screen = self.view.camera.to_screen(points, self.view.pose)
        screen[:, :2] = screen[:, :2] @ self.from_photo[:, :2].T + self.from_photo[:, 2]
        return screen

    def compute_view_cosines(self, points: Floats, normals: Floats) -> Floats:
        """Return the (N,) cosines between the (N, 3) `normals` and the directions from `points` to the camera."""
        directions = self.view.pose.camera_in_head - points
        return np.asarray(
            np.einsum("nc,nc->n", directions, normals) / np.sqrt(np.einsum("nc,nc->n", directions, directions))
        )


def add_head_crops(face: FittedFace, observations: Sequence[FaceObservation]) -> FittedFace:
    """Return `face` with the crop of each view, whose photo is that of the same entry of `observations`."""
    pairs = zip(face.views, observations, strict=True)
    return replace(face, views=tuple(replace(view, crop=_crop_head(seen.photo, view)) for view, seen in pairs))


def _crop_head(photo: ImagePyramid, view: FaceView) -> HeadCrop:
    """Return a small upright square of `photo` that contains the head and neck of `view`."""
    height_mm = float(np.ptp(view.vertices[:, 1]))
    centre, above = view.camera.to_screen(height_mm * np.add(_CENTRE, [(0, 0, 0), (0, 0.1, 0)]), view.pose)
    depth_mm = max(1 / centre[2], height_mm)
    angle = math.atan2(above[0] - centre[0], centre[1] - above[1])
    region = RegionOfInterest(centre[0], centre[1], _SIDE * height_mm * view.camera.focal_px / depth_mm, angle)
    jpeg = encode_jpeg(photo.to_srgb(photo.crop(region, _CROP_PX, repeat_edge=True)), _JPEG_QUALITY)
    return HeadCrop(jpeg, np.linalg.inv(region.to_image_matrix(_CROP_PX))[:2])


def encode_jpeg(pixels: Pixels, quality: int) -> bytes:
    """Encode (H, W, 3) RGB `pixels`."""
    return bytes(simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="420"))


def decode_jpeg(jpeg: bytes) -> Pixels:
    """Return the (H, W, 3) RGB pixels of a file that this service encoded."""
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB), np.uint8)


def sample_pixels(pixels: Pixels | Floats, points: Floats) -> Floats:
    """Interpolate an (H, W) or (H, W, C) image at (N, M, 2 or more) `points`, which start with column and row."""
    coordinates = np.ascontiguousarray(points[..., :2], np.float32)
    return np.asarray(
        cv2.remap(pixels, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), np.float32
    )

"""Composes group photos from portraits, with the true position of every face."""

import io
import math
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from depth_service.detection.detector import FaceDetector
from depth_service.geometry.cameras import Camera
from depth_service.geometry.virtual_camera import VirtualCamera, apply_homography
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from testkit.engines import get_shared_engine
from testkit.photos import encode_image

_CUTOUT_RATIO = 1.9  # the side of a cutout, in face sizes
_MAX_ATTEMPTS = 1000


@dataclass(frozen=True)
class Cutout:
    """An upright RGBA square that is centred on a face, and fades out around the head."""

    pixels: np.ndarray

    @classmethod
    def from_photo(cls, photo, max_side_px=512, alter=lambda pixels, face: pixels):
        """`alter` changes the face, like the functions of `altered_faces`."""
        pipeline, image = get_shared_engine().default, np.asarray(Image.open(io.BytesIO(photo)).convert("RGB"))
        face = FaceDetector(pipeline.sessions, pipeline.pack.landmarks).detect(ImagePyramid.from_pixels(image))[0]
        pyramid = ImagePyramid.from_pixels(alter(image, face))
        region = RegionOfInterest(face.region.x, face.region.y, _CUTOUT_RATIO * face.size_px, face.region.angle)
        side = min(round(region.side), max_side_px)
        y, x = np.abs(np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j])
        alpha = np.clip(10 * (1 - ((x / 0.85) ** 3 + y**3) ** (1 / 3)), 0, 1)
        return cls(np.dstack([pyramid.crop(region, side, repeat_edge=True), 255 * alpha]).astype(np.uint8))


@dataclass(frozen=True)
class Placement:
    """The centre and size of a face in pixels, and its roll. With a wide lens, the size is that on the optical axis."""

    x: float
    y: float
    size_px: float
    roll_degrees: float = 0.0


def compose_group(background, cutouts, placements, focal_px=None):
    """Return a JPEG of the (H, W, 3) `background` with each cutout at its placement; larger faces are in front.

    With `focal_px`, each face is stretched as a pinhole camera of that focal length sees it. Otherwise it is pasted.
    """
    canvas, (height, width) = background.copy(), background.shape[:2]
    for cutout, at in sorted(zip(cutouts, placements, strict=True), key=lambda pair: pair[1].size_px):
        side = round(_CUTOUT_RATIO * at.size_px)
        pixels, centre = cv2.resize(cutout.pixels, (side, side), interpolation=cv2.INTER_AREA), (side - 1) / 2
        rotation = np.vstack([cv2.getRotationMatrix2D((centre, centre), at.roll_degrees, 1), (0, 0, 1)])
        to_photo = VirtualCamera.look_at(Camera(focal_px or 1e7, width, height), at.x, at.y, side).to_photo @ rotation
        corners = apply_homography(to_photo, side * np.array([(0.0, 0), (1, 0), (1, 1), (0, 1)]))
        (left, top), (right, bottom) = np.clip([corners.min(0), corners.max(0)], 0, (width, height)).astype(int)
        to_window = np.array([(1, 0, -left), (0, 1, -top), (0, 0, 1)]) @ to_photo
        warped = cv2.warpPerspective(pixels, to_window, (right - left, bottom - top), flags=cv2.INTER_CUBIC)
        alpha, window = warped[..., 3:] / 255, canvas[top:bottom, left:right]
        window[:] = alpha * warped[..., :3] + (1 - alpha) * window
    return encode_image(Image.fromarray(canvas))


def scatter_faces(rng, image_size, sizes_px, max_roll_degrees=25, spacing=1.15):
    """Return a random placement for each of `sizes_px`. Centres are at least `spacing` mean face sizes apart."""
    placements = []
    for size in sorted(sizes_px, reverse=True):
        for _ in range(_MAX_ATTEMPTS):
            x, y = rng.uniform(0.6 * size, np.subtract(image_size, 0.6 * size))
            # The second term keeps a small face out of the cutout of a much larger one.
            distances = (max(spacing * (size + at.size_px) / 2, at.size_px + 0.6 * size) for at in placements)
            if all(math.dist((x, y), (at.x, at.y)) > limit for at, limit in zip(placements, distances, strict=True)):
                break
        else:
            raise ValueError(f"Only {len(placements)} of {len(sizes_px)} faces fit in an image of {image_size} pixels.")
        placements.append(Placement(x, y, size, rng.uniform(-max_roll_degrees, max_roll_degrees)))
    return placements


def match_placements(boxes, placements):
    """Return the index of the placement at the centre of each (left, top, right, bottom) box, or None."""
    centres, sizes = np.array([(at.x, at.y) for at in placements]), np.array([at.size_px for at in placements])
    errors = [np.linalg.norm(centres - np.reshape(box, (2, 2)).mean(axis=0), axis=1) / sizes for box in boxes]
    return [int(error.argmin()) if error.min() < 0.3 else None for error in errors]

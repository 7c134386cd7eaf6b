"""Builds varied animal faces on `PRIOR_GRID` from the halves of four real ones.

The photos come from Debian's `plasma-workspace-data` (a cat by Skitterphoto and a dog by Snapwire, CC0),
`python3-skimage` (a cat by Stefan van der Walt, CC0) and `python3-scipy` (a raccoon, public domain).
"""

import bz2
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from depth_service.morphable_model.regions import PRIOR_GRID
from rilievo.arrays import Floats, Pixels
from training.content import canvas
from training.content.canvas import EYE_X_MM, EYE_Y_MM, X_MM, Y_MM, blur_field, draw_oval, mirror_mask, sample_noise

_AVATARS, _PACKAGES = "usr/share/plasma/avatars/photos", "usr/lib/python3/dist-packages"
# Model-labelled pixels: the nose, the midline between the eyes, and each clearly visible eye.
_KEYPOINTS = {
    f"{_AVATARS}/Cat.png": ((297, 280), (286, 318), (226, 302)),
    f"{_AVATARS}/Dog.png": ((424, 274), (353, 198), (282, 200)),
    f"{_PACKAGES}/skimage/data/chelsea.png": ((263, 240), (262, 128), (170, 116), (318, 136)),
    f"{_PACKAGES}/scipy/misc/face.dat": ((619, 450), (650, 317), (581, 304), (725, 331)),
}
_RACCOON_SHAPE = 768, 1024, 3


@dataclass(frozen=True)
class HalfFace:
    """One side of an animal's face, at about the resolution of the grid."""

    pixels: Floats  # (H, W, 3)
    keypoints: Floats  # (3, 2): the nose, the midline between the eyes, and the eye


def load_half_faces(root: Path = Path("/")) -> list[HalfFace]:
    """Read the photos of the Debian packages that are installed or extracted under `root`."""
    halves = []
    for name, (nose, midline, *eyes) in _KEYPOINTS.items():
        pixels = _read_photo(root / name)
        for eye in eyes:
            scale = EYE_X_MM / PRIOR_GRID.mm_per_px / float(np.linalg.norm(np.subtract(eye, midline)))
            resized = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            halves.append(HalfFace(resized.astype(np.float32), scale * np.array([nose, midline, eye])))
    return halves


def compose_animal_face(halves: list[HalfFace], rng: Generator) -> Floats:
    """Return an (H, W, 3) face with random proportions and coat, whose eyes may be those of another animal."""
    nose_y_mm, eye_scale, _ = proportions = rng.uniform((-18, 0.6, 1), (6, 1.3, 2.2))
    face, other = (_warp_half_face(halves[index], *proportions) for index in rng.integers(len(halves), size=2))
    eyes = blur_field(mirror_mask(draw_oval(EYE_X_MM, EYE_Y_MM, 12 * eye_scale, 10 * eye_scale)), 1)[..., None]
    nose = blur_field(draw_oval(0, nose_y_mm, 10, 8), 1.5)[..., None]
    fur = _recolour_fur(face, rng) if rng.random() < 0.8 else face
    fur = fur + rng.random() * nose * (face - fur)
    return np.asarray(fur + eyes * (rng.uniform(0.4, 1.4) * (other if rng.random() < 0.5 else face) - fur), np.float32)


def _read_photo(path: Path) -> Pixels:
    if not path.exists():
        raise FileNotFoundError("Training needs Debian's plasma-workspace-data, python3-scipy and python3-skimage.")
    if path.suffix == ".dat":
        return np.frombuffer(bz2.decompress(path.read_bytes()), np.uint8).reshape(_RACCOON_SHAPE)
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB"))


def _warp_half_face(half: HalfFace, nose_y_mm: float, eye_scale: float, muzzle_scale: float) -> Floats:
    """Return the (H, W, 3) symmetric face with its nose at `nose_y_mm`, and enlarged eyes and muzzle."""
    y_mm = np.maximum(Y_MM, nose_y_mm + (Y_MM - nose_y_mm) / muzzle_scale)
    offsets = np.stack([np.abs(X_MM) - EYE_X_MM, y_mm - EYE_Y_MM], axis=2)
    offsets *= eye_scale ** -np.exp(-(offsets**2).sum(axis=2, keepdims=True) / 22**2)
    nose, midline, eye = half.keypoints
    coordinates = eye + offsets @ np.array([(eye - midline) / EYE_X_MM, (midline - nose) / (EYE_Y_MM - nose_y_mm)])
    return np.asarray(
        cv2.remap(half.pixels, coordinates.astype(np.float32), None, cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
    )


def _recolour_fur(face: Floats, rng: Generator) -> Floats:
    """Keep a random share of the markings and of the strands of `face`, on a coat of one or two random colours."""
    log_grey = np.log(face.mean(axis=2) + 12)
    markings = blur_field(log_grey, 3)
    shading = rng.uniform(0.05, 1) * (markings - np.median(markings)) + rng.uniform(0.15, 1.1) * (log_grey - markings)
    patch, _, coat = sorted((canvas.sample_hair_colour(rng) for _ in range(3)), key=np.sum)
    patches = (3 * sample_noise(rng, 6) - rng.uniform(0, 6)).clip(0, 1)[..., None]
    return np.asarray((coat + patches * (patch - coat)) * np.exp(shading)[..., None])

"""Fits photos in the test process, and compares the resulting meshes."""

import io

import numpy as np
from PIL import Image, ImageDraw

from depth_service.geometry.cameras import estimate_similarity
from rilievo.schemas.faces import FitOptions
from testkit.engines import get_shared_engine
from testkit.photos import encode_image
from testkit.requirements import get_shared_path

# The landmark indices of each occluder's polygon, and its RGB colour.
OCCLUDERS = {
    "sunglasses": ((70, 9, 300, 345, 116), (15, 15, 20)),
    "a mask": ((234, 197, 454, 397, 152, 172), (160, 200, 230)),
    "a hand": ((205, 2, 425, 397, 152, 172), (190, 140, 115)),
}


def fit_photos(*photos, count_faces=False, **options):
    pipeline = get_shared_engine().default
    return pipeline.reconstruct(photos, FitOptions(**options), texture=False, count_faces=count_faces)


def fit_neutral_shape(*photos, **options):
    return fit_photos(*photos, **options).face.views[0].vertices


def add_occluder(photo, name):
    """Return `photo` as a JPEG with the polygon `OCCLUDERS[name]` painted on it."""
    (polygon, colour), image = OCCLUDERS[name], Image.open(io.BytesIO(photo))
    landmarks = fit_photos(photo).capture.observations[0].features.points
    ImageDraw.Draw(image).polygon([tuple(landmarks[index, :2]) for index in polygon], colour)
    return encode_image(image)


def compute_distance_mm(first, second):
    """Return the mean distance between corresponding vertices (..., V, 3)."""
    return np.linalg.norm(first - second, axis=-1).mean()


def compute_aligned_error_mm(first, second):
    """Return the mean distance between corresponding vertices (V, 3) after a similarity alignment."""
    scale, rotation, translation = estimate_similarity(first, second)
    return compute_distance_mm(scale * first @ rotation.T + translation, second)


def read_london_photos(person, *views, expression="neutral"):
    """Return the JPEG of each of `views`, for the London person with the index `person` (0 to 71)."""
    directory = sorted(path for path in get_shared_path("data/london").iterdir() if path.is_dir())[person]
    return [(directory / f"{expression}_{view}.jpg").read_bytes() for view in views]

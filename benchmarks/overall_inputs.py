"""Inputs for benchmarks/overall_speed.py, at the normal size (`scale` 1) or ten times that."""

import io
from functools import cached_property, partial
from itertools import cycle, islice, product

import numpy as np
import trimesh
from PIL import Image

from benchmarks.gateway_speed import make_photo
from testkit.captures import generate_mesh, generate_npz
from testkit.clips import add_noise, compose_frame, encode_video, make_portrait
from testkit.crowds import Cutout, compose_group, scatter_faces
from testkit.fits import read_london_photos
from testkit.photos import encode_image, load_sample_image
from testkit.scan_clips import render_turn

_LONDON_PERSON, _LONDON_VIEWS = 41, ("front", "left_3quarter", "right_3quarter")


class Inputs:
    """Input files under `directory`. Each property is a path, and writes its files unless they exist."""

    def __init__(self, directory, scale):
        self.directory, self.scale, self.gallery_size = directory / str(scale), scale, 100 * scale
        self._photo_size = [round(side * (scale / 10) ** 0.5) for side in (3024, 4032)]

    def _ensure_file(self, name, create_data):
        if not (path := self.directory / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(create_data())
        return path

    @cached_property
    def photo(self):
        """A rendered face of 1.2 megapixels, or 12."""
        return self._ensure_file("photo.jpg", partial(make_photo, *self._photo_size))

    @cached_property
    def photos(self):
        """6 photos of 640 px, or 60."""
        image = load_sample_image().resize((640, 640))
        for index, angle in enumerate(np.linspace(-15, 15, 6 * self.scale)):
            self._ensure_file(f"photos/{index}.jpg", partial(encode_image, image.rotate(angle)))
        return self.directory / "photos"

    @cached_property
    def views(self):
        """Three London photos of one person, of 1.8 megapixels, or enlarged to 18."""

        def enlarge_photo(data):
            image = Image.open(io.BytesIO(data))
            return data if self.scale == 1 else encode_image(image.resize([round(image.width * self.scale**0.5)] * 2))

        for view, data in zip(_LONDON_VIEWS, read_london_photos(_LONDON_PERSON, *_LONDON_VIEWS), strict=True):
            self._ensure_file(f"views/{view}.jpg", partial(enlarge_photo, data))
        return self.directory / "views"

    @cached_property
    def group(self):
        """4 London faces of 160 px on 1.2 megapixels, or 40 on 12."""

        def compose_photo():
            count, size = 4 * self.scale, self._photo_size[::-1]
            cutouts = [Cutout.from_photo(*read_london_photos(person, "front")) for person in range(count)]
            placements = scatter_faces(np.random.default_rng(0), size, [160] * count)
            return compose_group(np.full((*self._photo_size, 3), 150, np.uint8), cutouts, placements)

        return self._ensure_file("group.jpg", compose_photo)

    @cached_property
    def video(self):
        """30 frames of 720p, or 300."""

        def encode_clip():
            face, xs = make_portrait(height=700), 640 + 40 * np.sin(np.arange(30 * self.scale) / 15)
            frames = (compose_frame((face, x), size=(1280, 720)) for x in xs)
            return encode_video(add_noise(frames, sigma=2), crf="28")

        return self._ensure_file("video.mp4", encode_clip)

    @cached_property
    def selfie(self):
        """30 frames of a rendered scan that turns to both sides, at 480 by 640 px, or 300."""

        def encode_clip():
            frames = cycle(render_turn("james", 35 * np.sin(np.arange(30) * 2 * np.pi / 30)))
            return encode_video(islice(frames, 30 * self.scale), crf="22")

        return self._ensure_file("selfie.mp4", encode_clip)

    @cached_property
    def scan(self):
        """50,000 points, or 500,000."""

        def encode_points():
            points, _ = trimesh.sample.sample_surface(generate_mesh(0), 50_000 * self.scale, seed=0)
            return trimesh.PointCloud(points).export(file_type="ply")

        return self._ensure_file("scan.ply", encode_points)

    @cached_property
    def capture(self):
        """12 frames on the template, or 120."""
        return self._ensure_file("capture.npz", partial(generate_npz, 0, capture_index=9, frame_count=12 * self.scale))

    @cached_property
    def people(self):
        """20 people with two captures each, or 200."""
        for person, capture_index in product(range(20 * self.scale), range(2)):
            self._ensure_file(f"people/p{person}/{capture_index}.npz", partial(generate_npz, person, capture_index))
        return self.directory / "people"

"""Generates the labelled images that signature packs are trained on. They do not depend on a face pack."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import cv2
import numpy as np

from depth_service.embedding.crops import CaptureConditions
from depth_service.io.images import decode_image
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from rilievo.arrays import Floats, Pixels
from training.context import TrainingContext
from training.london import DIRECTIONS, Person, get_photo_path
from training.prior.examples import ExampleGenerator
from training.prior.subjects import Subject
from training.skins import extract_london_skins

Kind = Literal["plain", "augmented", "small", "blurred", "thumbnail", "severe", "rendered", "key_frames", "session"]

# Near the quality limits for enrolment in a gallery.
_SMALL_FACE_PX, _BLUR_MM = 68, 2.2
_FACE_MM, _WINDOW_MM, _PX_PER_MM = 160, 260, 1.5
_WINDOW_PX = round(_PX_PER_MM * _WINDOW_MM)
_FRONTAL_VARIANTS, _OBLIQUE_VARIANTS, _RENDERS_PER_EXPRESSION = 5, 2, 7
_SYNTHETIC_CHUNKS, _CHUNK_PEOPLE, _RENDERS_PER_PERSON = 4, 50, 5
_SKIN_PX, _SESSION_COUNT = 256, 6


@dataclass(frozen=True)
class Condition:
    """How a capture was made from a person's photos."""

    kind: Kind
    expression: str = "neutral"
    direction: str = "front"
    has_expression: bool = False  # whether the mesh keeps it, like the output of /v1/mesh
    session: int = 0  # the index of the simulated session, if `kind` is "session"


@dataclass(frozen=True)
class LabelledImage:
    """One image of a known person."""

    condition: Condition
    pixels: Pixels  # (H, W, 3) sRGB


@dataclass(frozen=True)
class LabelledCapture:
    """What a gallery receives for one image of a known person."""

    condition: Condition
    vectors: Floats  # (1, N) log indicators of all triangles, or an embedding
    measurements: CaptureConditions


class ImageGenerator:
    """Augments the London photos and renders people, in cached steps."""

    def __init__(self, context: TrainingContext) -> None:
        self._context = context

    def generate_london_images(self, person: Person) -> list[LabelledImage]:
        """Return the frontal and three-quarter photos of `person`, degraded variants, and renders in other poses."""
        return self._context.run_step(f"images/{person.name}", lambda rng: list(self._iter_london_images(person, rng)))

    def generate_session_images(self, person: Person) -> list[LabelledImage]:
        """Return photos of `person` in simulated sessions, each of which the people of one fold share.

        A session has one camera, light and backdrop, and may add the same glasses to everybody. That makes different
        people more similar than independent augmentations do. Every second session has small greyscale photos.
        """
        return self._context.run_step(f"images/{person.name}-sessions", lambda _: list(self._iter_sessions(person)))

    def generate_severe_images(self, person: Person, rng: np.random.Generator) -> Iterator[LabelledImage]:
        """Yield photos of `person` that are too small, blurred or dark for `shape`, but that `appearance` accepts."""
        for image in self.generate_london_images(person):
            if image.condition.kind == "plain":
                for _ in range(2):
                    yield LabelledImage(replace(image.condition, kind="severe"), _degrade_severely(image.pixels, rng))

    def generate_synthetic_images(self) -> Iterator[list[LabelledImage]]:
        """Yield the renders of each synthetic person, with more varied cameras and lighting than a studio's."""

        def render_people(rng: np.random.Generator) -> list[list[LabelledImage]]:
            subjects = [self._examples.subjects.sample_synthetic(rng) for _ in range(_CHUNK_PEOPLE)]
            return [[render_with_expression(subject, rng) for _ in range(_RENDERS_PER_PERSON)] for subject in subjects]

        def render_with_expression(subject: Subject, rng: np.random.Generator) -> LabelledImage:
            posed = replace(subject, expression=self._examples.subjects.sample_synthetic(rng).expression)
            return LabelledImage(Condition("rendered"), self._examples.render(posed, rng)[0])

        for chunk in range(_SYNTHETIC_CHUNKS):
            yield from self._context.run_step(f"images/synthetic-{chunk}", render_people)

    def _build_subject(self, identity: Floats, expression: Floats, skin: Pixels) -> Subject:
        resized = cv2.resize(skin, (_SKIN_PX, _SKIN_PX), interpolation=cv2.INTER_AREA)
        return Subject(identity, expression, np.zeros(len(self._examples.subjects.normals)), np.asarray(resized))

    def _iter_london_images(self, person: Person, rng: np.random.Generator) -> Iterator[LabelledImage]:
        for expression, fit in person.get_fits().items():
            skin = self._skins[expression][person.name]
            subject = self._build_subject(person.neutral.identity, fit.views[0].expression, skin)
            for _ in range(_RENDERS_PER_EXPRESSION):
                yield LabelledImage(Condition("rendered", expression), self._examples.render(subject, rng)[0])
            for direction, view in zip(DIRECTIONS[:3], fit.views, strict=False):
                label = partial(Condition, expression=expression, direction=direction)
                photo = self._load_photo(person, expression, direction)
                x, y, _ = view.to_screen(np.array([(0, 5, -45.0)]))[0]
                region = RegionOfInterest(x, y, _WINDOW_MM * view.scale)
                window = photo.crop(region, _WINDOW_PX, repeat_edge=True)
                yield LabelledImage(label("plain"), window)
                yield LabelledImage(label("small"), _resize_face(window, _SMALL_FACE_PX))
                blurred = cv2.GaussianBlur(window, (0, 0), _PX_PER_MM * _BLUR_MM)
                yield LabelledImage(label("blurred"), _resize_face(np.asarray(blurred), _FACE_MM))
                yield LabelledImage(label("thumbnail"), _make_thumbnail(window, rng))
                for _ in range(_FRONTAL_VARIANTS if direction == "front" else _OBLIQUE_VARIANTS):
                    truth = replace(subject, expression=view.expression)
                    image = self._examples.augment_studio_photo(photo, truth, view, rng)[0]
                    yield LabelledImage(label("augmented"), image)

    def _iter_sessions(self, person: Person) -> Iterator[LabelledImage]:
        """Yield two frontal and two three-quarter photos for each session."""
        for expression_index, (expression, fit) in enumerate(person.get_fits().items()):
            for direction_index, (direction, view) in enumerate(zip(DIRECTIONS[:3], fit.views, strict=False)):
                photo = self._load_photo(person, expression, direction)
                truth = self._build_subject(person.neutral.identity, view.expression, np.zeros((1, 1, 3), np.uint8))
                for session in range(_SESSION_COUNT):
                    if direction_index and (session // 2 + expression_index + direction_index) % 2:
                        continue
                    scene_rng, camera_rng = np.random.default_rng([self._context.seed, person.fold, session]).spawn(2)
                    image = self._examples.augment_studio_photo(photo, truth, view, scene_rng)[0]
                    if session % 2:
                        window = cv2.resize(image, (_WINDOW_PX, _WINDOW_PX), interpolation=cv2.INTER_CUBIC)
                        image = _make_thumbnail(np.asarray(window), camera_rng)
                    yield LabelledImage(Condition("session", expression, direction, session=session), image)

    def _load_photo(self, person: Person, expression: str, direction: str) -> ImagePyramid:
        path = get_photo_path(self._context, person.name, expression, direction)
        return decode_image(path.read_bytes(), short_side_px=640)

    @cached_property
    def _examples(self) -> ExampleGenerator:
        return ExampleGenerator(self._context)

    @cached_property
    def _skins(self) -> dict[str, dict[str, Pixels]]:
        return {expression: extract_london_skins(self._context, expression) for expression in ("neutral", "smiling")}


def _resize_face(window: Pixels, face_px: float) -> Pixels:
    scale = face_px / (_FACE_MM * _PX_PER_MM)
    return np.asarray(cv2.resize(window, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA), np.uint8)


def _degrade_severely(window: Pixels, rng: np.random.Generator) -> Pixels:
    """Return `window` with a tiny face, out of focus, with motion blur, or underexposed and noisy."""
    if (choice := rng.random()) < 0.3:
        return _resize_face(window, rng.uniform(18, 45))
    if choice < 0.55:
        return _resize_face(np.asarray(cv2.GaussianBlur(window, (0, 0), _PX_PER_MM * rng.uniform(3, 7))), _FACE_MM)
    if choice < 0.8:
        radius_px, angle = round(_PX_PER_MM * rng.uniform(4, 12)), rng.uniform(0, np.pi)
        offset = np.rint(radius_px * np.array([np.cos(angle), np.sin(angle)])).astype(int)
        kernel = np.zeros((2 * radius_px + 1,) * 2, np.float32)
        cv2.line(kernel, (radius_px - offset).tolist(), (radius_px + offset).tolist(), (1,))
        return _resize_face(np.asarray(cv2.filter2D(window, -1, kernel / kernel.sum())), _FACE_MM)
    small = _resize_face(window, rng.uniform(60, 120))
    return np.asarray(cv2.convertScaleAbs(small * rng.uniform(0.08, 0.25) + rng.normal(0, 3, small.shape)), np.uint8)


def _make_thumbnail(window: Pixels, rng: np.random.Generator) -> Pixels:
    """Return a small, tightly cropped greyscale copy of `window`, with a random gamma."""
    left, right, top, bottom = np.rint(rng.uniform((30, 30, 10, 25), (50, 50, 35, 40)) * _PX_PER_MM).astype(int)
    grey = cv2.cvtColor(_resize_face(window[top:-bottom, left:-right], rng.uniform(72, 110)), cv2.COLOR_RGB2GRAY)
    adjusted = 255 * (grey / 255) ** rng.lognormal(0, 0.25)
    return np.repeat(adjusted.astype(np.uint8)[..., None], 3, axis=2)

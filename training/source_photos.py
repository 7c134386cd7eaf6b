"""Fits the labelled images with a face pack, in the same way as gallery samples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from depth_service.detection.detector import FaceDetector
from depth_service.detection.landmarks import Landmarks
from depth_service.detection.observations import Capture, FaceObservation
from depth_service.embedding.crops import measure_conditions
from depth_service.io.pyramid import ImagePyramid
from depth_service.morphable_model.face_pack import FacePack
from depth_service.pipelines.photos import PhotoPipeline
from depth_service.pipelines.sequence_fitter import compute_neutral_mesh
from depth_service.quality.photos import find_gallery_issue
from rilievo.arrays import Floats, Ints
from rilievo.errors import BadFitError
from rilievo.io.packs import Pack
from rilievo.schemas.faces import FitOptions
from signature_service.matching.frames import select_frames
from signature_service.s3ds import signatures
from training.context import Result, TrainingContext
from training.london import Person
from training.source_images import ImageGenerator, LabelledCapture, LabelledImage

_OPTIONS = FitOptions(check_person=False)
# The kind and the expression of the photos that stand in for a video's key frames, and their number.
_KEY_FRAMES = (("plain", "neutral", 3), ("small", "smiling", 2))


@dataclass(frozen=True)
class _Face:
    image: LabelledImage
    landmarks: Landmarks


def compute_log_signatures(vertices: Floats, triangles: Ints) -> Floats:
    """Return the (frames, F) log signatures that a gallery stores, for (frames, V, 3) `vertices` and all triangles."""
    return select_frames(signatures(vertices, triangles, np.arange(len(triangles))))


class PhotoFitter:
    """Fits images with one face pack, in cached steps. A capture that a gallery would reject is omitted."""

    def __init__(self, context: TrainingContext, pack: Pack, images: ImageGenerator) -> None:
        self._context, self._pack, self._images = context, pack, images

    def fit_london_person(self, person: Person) -> list[LabelledCapture]:
        """Return the captures of all images of a London subject."""

        def fit_images() -> list[LabelledCapture]:
            sessions = self._detect_faces(f"{person.name}-sessions", self._images.generate_session_images(person))
            return self._fit_person(self._detect_london_faces(person)) + self._fit_person(sessions)

        return self._run_step(person.name, fit_images)

    def fit_synthetic_people(self) -> list[list[LabelledCapture]]:
        """Return the captures of each synthetic person who has more than one."""

        def fit_images() -> list[list[LabelledCapture]]:
            people = enumerate(self._images.generate_synthetic_images())
            return [self._fit_person(self._detect_faces(f"synthetic-{index}", images)) for index, images in people]

        return [captures for captures in self._run_step("synthetic", fit_images) if len(captures) > 1]

    def fit_key_frames(self, person: Person) -> list[LabelledCapture]:
        """Return joint fits of a London subject's frontal and three-quarter photos, as of a video of a turning head."""

        def iter_captures() -> Iterator[LabelledCapture]:
            faces = self._detect_london_faces(person)
            for kind, expression, count in _KEY_FRAMES:
                for capture in self._fit_faces(_select_faces(faces, kind, expression)[:count])[:1]:
                    yield replace(capture, condition=replace(capture.condition, kind="key_frames"))

        return self._run_step(f"{person.name}-key-frames", lambda: list(iter_captures()))

    def _detect_london_faces(self, person: Person) -> list[_Face]:
        return self._detect_faces(person.name, self._images.generate_london_images(person))

    def _detect_faces(self, name: str, images: Sequence[LabelledImage]) -> list[_Face]:
        """Return the `images` that show a face. Packs that have the same landmark network share the step `name`."""
        landmarks = self._pipeline.pack.landmarks

        def detect(_: np.random.Generator) -> list[list[Landmarks]]:
            detector = FaceDetector(self._context.sessions, landmarks)
            return [detector.detect(ImagePyramid.from_pixels(image.pixels)) for image in images]

        detections = self._context.run_step(f"landmarks/{landmarks.network.name.lower()}/{name}", detect)
        return [_Face(image, faces[0]) for image, faces in zip(images, detections, strict=True) if faces]

    def _fit_faces(self, faces: Sequence[_Face]) -> list[LabelledCapture]:
        """Fit `faces` jointly. Return the neutral mesh and the mesh with the first face's expression, or neither."""
        observations = [
            FaceObservation("The image", ImagePyramid.from_pixels(face.image.pixels), face.landmarks, index)
            for index, face in enumerate(faces)
        ]
        try:
            result, quality = self._pipeline.fit(Capture(observations), _OPTIONS)
        except BadFitError:
            return []
        if find_gallery_issue(observations[0], quality):
            return []
        template, condition = self._pipeline.pack.template, faces[0].image.condition
        measurements = measure_conditions(observations[0].image, observations[0].landmarks)
        neutral = compute_neutral_mesh(template, result)
        expressive = neutral + template.compute_expression_offsets(result.views[0].expression)
        return [
            LabelledCapture(label, compute_log_signatures(vertices[None], template.triangles), measurements)
            for label, vertices in ((condition, neutral), (replace(condition, has_expression=True), expressive))
        ]

    def _fit_person(self, faces: Sequence[_Face]) -> list[LabelledCapture]:
        """Fit each face. A gallery also accepts the output of /v1/mesh, so some captures keep their expression."""
        captures = []
        for index, face in enumerate(faces):
            condition = face.image.condition
            has_expressive_copy = index == 0 or (condition.kind, condition.direction) == ("plain", "front")
            captures += self._fit_faces([face])[: 1 + has_expressive_copy]
        return captures

    def _run_step(self, name: str, compute: Callable[[], Result]) -> Result:
        """Run a step with a separate cache for each pack."""
        return self._context.run_step(f"captures/{self._pack.sha256[:12]}/{name}", lambda _: compute())

    @cached_property
    def _pipeline(self) -> PhotoPipeline:
        return PhotoPipeline.from_pack(self._context.sessions, FacePack.from_pack(self._pack))


def _select_faces(faces: Sequence[_Face], kind: str, expression: str) -> list[_Face]:
    return [
        face for face in faces if (face.image.condition.kind, face.image.condition.expression) == (kind, expression)
    ]

"""Produces the embeddings that an `appearance` gallery uses, from photos, a cached face or a video."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from depth_service.detection.landmarks import Landmarks
from depth_service.detection.observations import Capture, FaceObservation
from depth_service.embedding.crops import FaceCrop, crop_face, stack_conditions
from depth_service.embedding.embedder import FaceEmbedder
from depth_service.embedding.person_check import require_same_person
from depth_service.morphable_model.fitted_face import FittedFace
from depth_service.pipelines.gallery_captures import VideoCapture, detect_subject, read_cached_crops, require_only_face
from depth_service.pipelines.photos import PhotoPipeline
from depth_service.quality.issues import QualityReport
from depth_service.quality.messages import format_issue
from depth_service.quality.photos import assess_occlusion, find_appearance_issue
from rilievo.arrays import Array, Floats
from rilievo.errors import BadFitError, SourceMismatchError
from rilievo.schemas.faces import FitOptions
from rilievo.server.cores import has_spare_core, run_in_background
from rilievo.server.timing import time_stage

# The members of the npz for the signature service.
AppearanceArrays = dict[str, Array | str]


@dataclass(frozen=True)
class AppearancePipeline:
    """Detects faces with `photos` and embeds them with `embedder`. It is thread-safe."""

    photos: PhotoPipeline
    embedder: FaceEmbedder
    is_probe: bool = False  # whether the capture is searched for, and not enrolled

    def embed_photos(self, files: Sequence[bytes], options: FitOptions) -> AppearanceArrays:
        """Embed each acceptable image file. `options.face` is required if an image shows several faces."""
        if len(files) > 1 or options.face is not None or not has_spare_core.get():
            return self.embed_capture(detect_subject(self.photos, files, options, multi_pass=False), options)
        # The checks take about as long as the embedding, and rarely fail, so they run beside it.
        capture = self.photos.detect(files, options, count_faces=False)
        (observation,) = capture.observations

        def check_photo() -> None:
            require_only_face(self.photos, observation)
            self._select_observations(capture)

        wait_for_checks = run_in_background(check_photo)
        crop = crop_face(observation.image, observation.landmarks, observation.label)
        arrays = self._embed_crops([crop], check_person=False)
        wait_for_checks()
        return arrays | {"face_count": np.array(1)}

    def embed_capture(self, capture: Capture, options: FitOptions) -> AppearanceArrays:
        """Embed each acceptable face that was detected in a photo."""
        arrays = self._embed_crops(self.select_crops(capture), check_person=options.check_person)
        return arrays | {"face_count": np.array(capture.face_count)}

    def embed_video(self, capture: VideoCapture) -> AppearanceArrays:
        """Embed the acceptable key frames of a video."""
        crops = self.select_crops(Capture(capture.finish_tracking()))
        with time_stage("embed"):
            embeddings = self.embedder.compute_embeddings(crops, is_probe=self.is_probe)
            capture.check_person(self.embedder, crops, embeddings)
        return self._build_arrays(crops, embeddings, "video")

    def embed_cached_face(self, face: FittedFace, *, check_person: bool) -> AppearanceArrays:
        """Embed the crops that `add_gallery_data` stored."""
        if "appearance_issue" in face.gallery_arrays:
            raise BadFitError.from_gallery_rejection(str(face.gallery_arrays["appearance_issue"]))
        if not (crops := read_cached_crops(face)):
            raise SourceMismatchError("That face was cached without its pixels. Send its photo in the field `image`.")
        return self._embed_crops(crops, check_person=check_person)

    def select_crops(self, capture: Capture) -> list[FaceCrop]:
        """Return the crops of the observations that a gallery accepts, or raise `BadFitError` if there is none."""
        return [crop_face(face.image, face.landmarks, face.label) for face in self._select_observations(capture)]

    def _select_observations(self, capture: Capture) -> list[FaceObservation]:
        accepted, issues = list[FaceObservation](), []
        with time_stage("fit"):
            for observation in capture.observations:
                if issue := find_appearance_issue(observation, self._assess_occlusion(observation)):
                    issues.append(issue)
                else:
                    accepted.append(observation)
        if not accepted:
            raise BadFitError.from_gallery_rejection(format_issue(issues[0]))
        return accepted

    def _assess_occlusion(self, observation: FaceObservation) -> QualityReport:
        if not isinstance(observation.features, Landmarks):
            return QualityReport()
        return assess_occlusion(observation, self.photos.fitter.predict_content(observation))

    def _embed_crops(self, crops: Sequence[FaceCrop], *, check_person: bool) -> AppearanceArrays:
        with time_stage("embed"):
            embeddings = self.embedder.compute_embeddings(crops, is_probe=self.is_probe and len(crops) == 1)
        if check_person:
            require_same_person(self.embedder, crops, embeddings)
        return self._build_arrays(crops, embeddings, "image")

    def _build_arrays(self, crops: Sequence[FaceCrop], embeddings: Floats, source: str) -> AppearanceArrays:
        labels = {"source": source, "model": self.embedder.name, "model_sha256": self.embedder.sha256}
        return {"embeddings": embeddings, **stack_conditions([crop.conditions for crop in crops]), **labels}

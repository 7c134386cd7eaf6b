"""Reads a gallery's captures, and produces the neutral meshes that a `shape` gallery uses.

The thresholds in the built-in signature packs were calibrated on meshes that were produced exactly this way.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from depth_service.detection.detector import FaceDetector
from depth_service.detection.landmarks import Landmarks
from depth_service.detection.observations import Capture, FaceObservation
from depth_service.embedding.crops import CaptureConditions, FaceCrop, crop_face, measure_conditions, stack_conditions
from depth_service.embedding.embedder import FaceEmbedder
from depth_service.embedding.person_check import FrameSampler, require_same_person
from depth_service.fitting.guided import SingleViewFit
from depth_service.morphable_model.fitted_face import FittedFace, NeutralMeshes
from depth_service.pipelines.engine import Engine
from depth_service.pipelines.photos import PhotoPipeline, Reconstruction
from depth_service.pipelines.scans import ScanPipeline
from depth_service.pipelines.video import VideoPipeline
from depth_service.quality.issues import IssueCode, QualityIssue, QualityReport
from depth_service.quality.messages import format_issue
from depth_service.quality.photos import find_appearance_issue, find_gallery_issue
from depth_service.quality.scans import find_scan_gallery_issue
from rilievo.arrays import Array, Floats
from rilievo.errors import BadFitError, MultipleFacesError
from rilievo.io.bundles import NamedFile
from rilievo.schemas.faces import FitOptions
from rilievo.schemas.scans import DepthCamera
from rilievo.schemas.sequences import MAX_FRAMES_PER_REQUEST, SequenceOptions

_MESH_PREFIX = "mesh_"  # of the conditions of a cached face's meshes; those of its crops have no prefix


class VideoCapture:
    """A video of one person."""

    def __init__(self, engine: Engine, files: Sequence[NamedFile], options: FitOptions, sha256: str | None) -> None:
        self.pipeline, self._options = engine.get_pipeline(sha256), options
        detector = FaceDetector(self.pipeline.sessions, self.pipeline.pack.landmarks)
        self._sampler = FrameSampler(detector if options.face is None else None)
        self.video = VideoPipeline(
            engine, files, SequenceOptions(face=options.face), sha256, max_frames=MAX_FRAMES_PER_REQUEST
        )
        if options.check_person:
            self.video.fitter.on_frame = self._sampler.add_frame

    def finish_tracking(self) -> list[FaceObservation]:
        """Return the key frames, most frontal first, if the video shows one face or `face` selects one."""
        self.video.advance()
        key_frames = self.video.fitter.detect_key_frames()
        _require_face_index("The video", self.video.foreground_face_count, self._options.face)
        return key_frames

    def check_person(self, embedder: FaceEmbedder, crops: Sequence[FaceCrop], embeddings: Floats | None = None) -> None:
        """Raise `IdentityMismatchError` if the video shows two people, unless `check_person` is false.

        `crops` are of key frames, and `embeddings` are their (N, D) embeddings, if the caller already has them.
        """
        if self._options.check_person:
            known = embedder.compute_embeddings(crops, is_probe=True) if embeddings is None else embeddings
            self._sampler.check_person(embedder, crops, known)


def detect_subject(
    pipeline: PhotoPipeline, files: Sequence[bytes], options: FitOptions, *, multi_pass: bool
) -> Capture:
    """Detect one face in each image file. `options.face` is required if an image shows several faces."""
    capture = pipeline.detect(files, options, count_faces=options.face is None, multi_pass=multi_pass)
    for observation in capture.observations:
        _require_face_index(observation.label, observation.face_count, options.face)
    return capture


def require_only_face(pipeline: PhotoPipeline, observation: FaceObservation) -> None:
    """Apply the check of `detect_subject` to the largest face of a photo, which was detected without counting."""
    detector = FaceDetector(pipeline.sessions, pipeline.pack.landmarks, single_pass=True)
    face = observation.landmarks.map_points(observation.to_photo_points)
    face_count = max(observation.face_count, detector.count_faces(observation.photo, face))
    _require_face_index(observation.label, face_count, None)


def fit_photo_capture(pipeline: PhotoPipeline, files: Sequence[bytes], options: FitOptions) -> NeutralMeshes:
    """Fit each acceptable image file independently."""
    return fit_neutral_meshes(pipeline, detect_subject(pipeline, files, options, multi_pass=True), options)


def fit_neutral_meshes(pipeline: PhotoPipeline, capture: Capture, options: FitOptions) -> NeutralMeshes:
    """Return a mesh for each observation that a gallery accepts, each fitted independently.

    Raises:
        BadFitError: If no observation is acceptable.
        IdentityMismatchError: If `options.check_person` is set and the observations appear to show different people.
    """
    issues, accepted, fits = [], [], list[SingleViewFit]()
    for observation in capture.observations:
        has_landmarks = isinstance(observation.features, Landmarks)
        result, quality = pipeline.fit(Capture([observation]), options) if has_landmarks else (None, QualityReport())
        if issue := find_gallery_issue(observation, quality):
            issues.append(issue)
        elif result:
            accepted.append(observation)
            fits += result.single_view_fits
    if not fits:
        raise BadFitError.from_gallery_rejection(format_issue(issues[0]))
    if options.check_person:
        pipeline.check_person(Capture(accepted), fits)
    template, labels = pipeline.pack.template, pipeline.pack.get_labels("image")
    vertices = np.stack([template.compute_neutral(fit.identity) + fit.get_displacement() for fit in fits])
    return NeutralMeshes(vertices, template.triangles, labels, _measure_observations(accepted), capture.face_count)


def add_gallery_data(pipeline: PhotoPipeline, result: Reconstruction, options: FitOptions) -> FittedFace:
    """Return the face with its crops and single-view meshes, so that any gallery can use it without the photos."""
    face, observations = result.face, result.capture.observations
    issues = [find_appearance_issue(observation, result.quality) for observation in observations]
    accepted = (observation for observation, issue in zip(observations, issues, strict=True) if not issue)
    arrays: dict[str, Array]
    if crops := [crop_face(observation.image, observation.landmarks, observation.label) for observation in accepted]:
        arrays = {"crops": np.stack([crop.pixels for crop in crops]), "labels": np.array([c.label for c in crops])}
        arrays |= stack_conditions([crop.conditions for crop in crops])
    else:
        arrays = {"appearance_issue": np.array(format_issue(next(filter(None, issues))))}
    conditions: dict[str, Array] = {name: arrays[name] for name in ("pose", "quality") if name in arrays}
    if len(observations) > 1 and not pipeline.dictionaries:
        try:
            options = options.model_copy(update={"detail": True, "check_person": False})
            meshes = fit_neutral_meshes(pipeline, result.capture, options)
            face, conditions = replace(face, single_view_meshes=meshes.vertices), dict(meshes.conditions)
        except BadFitError:
            face = replace(face, unfit=format_issue(QualityIssue(IssueCode.NO_USABLE_PHOTO)))
    return replace(face, gallery_arrays=arrays | {_MESH_PREFIX + name: rows for name, rows in conditions.items()})


def read_cached_crops(face: FittedFace) -> list[FaceCrop]:
    """Return the crops that `add_gallery_data` stored. A face that an earlier release cached has none."""
    columns = (face.gallery_arrays.get(name, ()) for name in ("labels", "crops", "pose", "quality"))
    return [
        FaceCrop(str(label), pixels, CaptureConditions(pose, *quality.tolist()))
        for label, pixels, pose, quality in zip(*columns, strict=True)
    ]


def get_cached_capture(pipeline: PhotoPipeline, face: FittedFace, *, check_person: bool) -> NeutralMeshes:
    """Return the meshes of a cached face, or raise `BadFitError` if a gallery must reject it."""
    if face.unfit and face.single_view_meshes is None:
        raise BadFitError.from_gallery_rejection(face.unfit)
    if check_person and len(crops := read_cached_crops(face)) > 1 and (embedder := pipeline.find_embedder()):
        require_same_person(embedder, crops)
    vertices = face.neutral[None] if face.single_view_meshes is None else face.single_view_meshes
    arrays = face.gallery_arrays.items()
    conditions = {name.removeprefix(_MESH_PREFIX): rows for name, rows in arrays if name.startswith(_MESH_PREFIX)}
    return NeutralMeshes(vertices, face.triangles, face.labels, conditions)


def fit_video_capture(capture: VideoCapture) -> NeutralMeshes:
    """Finish the video and return its one mesh, with the conditions of the most frontal key frame."""
    key_frames = capture.finish_tracking()
    if embedder := capture.pipeline.find_embedder():
        capture.check_person(embedder, [crop_face(key.image, key.landmarks, key.label) for key in key_frames])
    animation = capture.video.finish()[0]
    if "unfit" in animation.extras:
        raise BadFitError.from_gallery_rejection(str(animation.extras["unfit"]))
    labels = {name: str(animation.extras[name]) for name in ("source", "model", "model_sha256")}
    return NeutralMeshes(animation.neutral[None], animation.triangles, labels, _measure_observations(key_frames[:1]))


def fit_scan_capture(pipeline: ScanPipeline, files: Sequence[NamedFile], camera: DepthCamera) -> NeutralMeshes:
    """Return a mesh for each acceptable scan file, or raise `BadFitError` if there is none."""
    template, issues, meshes = pipeline.pack.template, [], []
    for fit in filter(None, pipeline.fit_scans(files, camera)[0]):
        if issue := find_scan_gallery_issue(fit.metrics):
            issues.append(issue)
        else:
            meshes.append(fit.vertices - template.compute_expression_offsets(fit.expression))
    if not meshes:
        raise BadFitError.from_gallery_rejection(format_issue(issues[0]))
    return NeutralMeshes(np.stack(meshes), template.triangles, pipeline.pack.get_labels("scan"))


def _measure_observations(observations: Sequence[FaceObservation]) -> dict[str, Floats]:
    return stack_conditions([measure_conditions(face.image, face.landmarks) for face in observations])


def _require_face_index(label: str, face_count: int, face_index: int | None) -> None:
    if face_count > 1 and face_index is None:
        raise MultipleFacesError(f"{label} shows {face_count} faces. Select one with `face`; 0 is the largest.")

"""The pipeline of `face=all`: every face of one photo, from one decode and one search, under one camera."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from depth_service.detection.detector import FaceDetector
from depth_service.detection.observations import Capture, FaceObservation, detect_all_faces
from depth_service.fitting.group_camera import estimate_group_focal_px
from depth_service.fitting.rectification import Intrinsics, Rectifier
from depth_service.geometry.cameras import Pose
from depth_service.io.images import decode_image
from depth_service.morphable_model.fitted_face import FaceView, FittedFace
from depth_service.pipelines.photos import PhotoPipeline
from depth_service.pipelines.selfie_video import FaceSource, reconstruct_source
from depth_service.pipelines.video import VideoPipeline
from depth_service.quality.issues import IssueCode, QualityIssue, QualityReport
from rilievo.errors import BadFitError
from rilievo.schemas.faces import MAX_FACES, FitOptions, FitQuery, reject_all_faces
from rilievo.schemas.groups import DetectedFace, GroupManifest, RejectedFace
from rilievo.server.cores import map_with_spare_core
from rilievo.server.scheduler import run_checkpoint
from rilievo.server.timing import time_stage

Result = TypeVar("Result")

_FIRST_LEVEL_PX = 320  # as for one face, so that both searches sample the same pixels
_FACES_PER_CHECKPOINT = 6
_MAX_LISTED_INDICES = 8  # in one warning, which must fit in an HTTP header


@dataclass(frozen=True)
class GroupResult(Generic[Result]):
    """The result of each accepted face by its index, largest first, and the list of all faces."""

    results: Mapping[int, Result]
    manifest: GroupManifest

    def require_any_face(self) -> "GroupResult[Result]":
        """Return this result, or raise `BadFitError` if every face was rejected."""
        if not self.results:
            raise BadFitError(self.manifest.rejected[0].detail)
        return self


@dataclass(frozen=True)
class Group:
    """The faces of one photo, largest first, in the photo's pixels."""

    observations: Sequence[FaceObservation]
    options: FitOptions  # `focal_px` is the estimate that the faces share, unless the photo or the request has one
    rectifier: Rectifier

    @classmethod
    def detect(
        cls,
        pipeline: PhotoPipeline,
        files: FaceSource,
        options: FitOptions,
        *,
        max_count: int = MAX_FACES,
        multi_pass: bool = False,
    ) -> "Group":
        """Decode the one image in `files` and detect all its faces. `multi_pass` is as in `PhotoPipeline.detect`.

        Raises:
            NoFaceError: If the image shows no face.
            TooLargeError: If it shows more than `max_count` faces.
        """
        assert not isinstance(files, VideoPipeline)  # `open_selfie_video` rejects face=all
        if len(files) != 1:
            reject_all_faces("all", f"{len(files)} photos")
        detector = FaceDetector(pipeline.sessions, pipeline.pack.landmarks, single_pass=not multi_pass)
        rectifier = Rectifier(detector, pipeline.pack.landmark_model)
        with time_stage("find"):
            photo = decode_image(files[0], short_side_px=_FIRST_LEVEL_PX)
            observations = detect_all_faces(detector, photo, max_count)
            if len(observations) > 1 and not (options.focal_px or photo.focal_px):
                faces = [observation.landmarks for observation in observations]
                principal_point = Intrinsics(None, options.cx, options.cy).get_principal_point(photo)
                focal_px = estimate_group_focal_px(rectifier.model, faces, (photo.width, photo.height), principal_point)
                options = options.model_copy(update={"focal_px": focal_px})
        return cls(observations, options, rectifier)

    def map_faces(self, process: Callable[[Capture, FitOptions], Result]) -> GroupResult[Result]:
        """Call `process` with each face and the options that select it. A `BadFitError` rejects only that face.

        `process` must be thread-safe, because two cores share the faces if one is spare.
        """
        intrinsics = Intrinsics(self.options.focal_px, self.options.cx, self.options.cy)

        def process_face(index: int) -> Result | BadFitError:
            try:
                with time_stage("find"):
                    capture = self.rectifier.rectify_capture(Capture([self.observations[index]]), intrinsics)
                return process(capture, self.options.model_copy(update={"face": index}))
            except BadFitError as error:
                return error

        results, manifest, indices = {}, GroupManifest(accepted=[], rejected=[]), range(len(self.observations))
        for start in indices[::_FACES_PER_CHECKPOINT]:
            run_checkpoint()
            outcomes = map_with_spare_core(process_face, indices[start : start + _FACES_PER_CHECKPOINT])
            for index, outcome in enumerate(outcomes, start):
                box = _compute_box(self.observations[index])
                if isinstance(outcome, BadFitError):
                    rejected = RejectedFace(face=index, box=box, code=outcome.code, detail=outcome.detail)
                    manifest.rejected.append(rejected)
                else:
                    results[index] = outcome
                    manifest.accepted.append(DetectedFace(face=index, box=box))
        return GroupResult(results, manifest)


def reconstruct_group(
    pipeline: PhotoPipeline, files: FaceSource, options: FitOptions, max_count: int = MAX_FACES, **flags: bool
) -> tuple[GroupResult[FittedFace], QualityReport]:
    """Run `pipeline.reconstruct` with `flags` on each face. Return the faces, and one issue for each code."""
    issues_by_code = defaultdict[IssueCode, dict[int, QualityIssue]](dict)

    def reconstruct_face(capture: Capture, face_options: FitOptions) -> tuple[FittedFace, QualityReport]:
        result = pipeline.reconstruct(capture, face_options, **flags)
        return result.face, result.quality  # without the capture, which retains resampled images

    group = Group.detect(pipeline, files, options, max_count=max_count)
    outcome = group.map_faces(reconstruct_face).require_any_face()
    for rejected in outcome.manifest.rejected:
        issue = QualityIssue(IssueCode.REJECTED_FACE, label=group.observations[rejected.face].label)
        issues_by_code[issue.code][rejected.face] = issue
    for index, (_, quality) in outcome.results.items():
        for issue in quality.issues:
            issues_by_code[issue.code][index] = issue
    report = QualityReport(list(map(_merge_issues, issues_by_code.values())), len(group.observations))
    return GroupResult({index: face for index, (face, _) in outcome.results.items()}, outcome.manifest), report


def reconstruct_surface(
    pipeline: PhotoPipeline, source: FaceSource, options: FitQuery
) -> tuple[FittedFace, QualityReport]:
    """Return what a depth or normal map shows: the selected face or, for face=all, every face as one surface."""
    if options.face == "all":
        group, quality = reconstruct_group(pipeline, source, options, texture=False)
        return merge_faces(group.results), quality
    result = reconstruct_source(pipeline, source, options, texture=False)
    return result.face, result.quality


def merge_faces(faces: Mapping[int, FittedFace]) -> FittedFace:
    """Concatenate the faces of one photo into one surface, whose head frame is their camera frame."""
    first, views = next(iter(faces.values())), [face.views[0] for face in faces.values()]
    vertices = np.concatenate([view.pose.to_camera(view.vertices) for view in views])
    triangles = np.concatenate([first.triangles + start for start in range(0, len(vertices), len(first.neutral))])
    view = FaceView(vertices, Pose(np.eye(3), np.zeros(3)), views[0].camera)
    return FittedFace(first.model, first.model_sha256, vertices, triangles, (view,), None)


def _merge_issues(issues: Mapping[int, QualityIssue]) -> QualityIssue:
    """Return the first of `issues`, which have one code, with a label that also lists the other faces' indices."""
    first, *others = issues
    listed = ", ".join(map(str, others[:_MAX_LISTED_INDICES]))
    if len(others) > _MAX_LISTED_INDICES:
        listed += f" and {len(others) - _MAX_LISTED_INDICES} more"
    return replace(issues[first], label=f"{issues[first].label} (also {listed})") if others else issues[first]


def _compute_box(observation: FaceObservation) -> tuple[int, int, int, int]:
    """Return the bounding box of the landmarks, in the convention of `FaceView.box`. It needs no fit."""
    points, size = observation.landmarks.points[:, :2], (observation.photo.width, observation.photo.height)
    corners = np.floor(points.min(axis=0)), np.ceil(points.max(axis=0)) + 1
    left, top, right, bottom = np.clip(corners, 0, size).astype(int).ravel().tolist()
    return left, top, right, bottom

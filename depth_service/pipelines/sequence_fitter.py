"""Fits one identity to a sequence of frames, and a pose and an expression to each frame."""

from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from depth_service.detection.detector import MIN_FACE_PX, FaceDetector
from depth_service.detection.landmarks import Landmarks
from depth_service.detection.observations import Capture, FaceObservation
from depth_service.fitting.expression.frames import FrameSolver
from depth_service.fitting.guided import FitResult
from depth_service.fitting.rectification import FrameRectifier, Intrinsics
from depth_service.fitting.smoothing import smooth_blendshapes, smooth_coefficients, smooth_poses
from depth_service.head.builder import HeadBuilder
from depth_service.head.crops import add_head_crops
from depth_service.head.mouth import add_mouth_interior
from depth_service.io.pyramid import ImagePyramid
from depth_service.io.video import Frame
from depth_service.morphable_model.fitted_face import FittedFace
from depth_service.morphable_model.model import MorphableModel
from depth_service.pipelines.expressions import find_hidden_regions
from depth_service.pipelines.photos import PhotoPipeline, build_face_views
from depth_service.pipelines.trackers import create_tracker
from depth_service.quality.issues import QualityReport
from depth_service.quality.key_frames import KeyFrameSelector
from depth_service.quality.messages import format_issue
from depth_service.quality.photos import find_gallery_issue
from depth_service.quality.video import assess_tracking
from rilievo.arrays import Floats, Mask
from rilievo.errors import BadFitError, InvalidRequestError, NoFaceError
from rilievo.io.meshes.animation import Animation, build_component_rig
from rilievo.io.meshes.mesh import Mesh
from rilievo.io.meshes.rig import Rig
from rilievo.schemas.blendshapes import BLENDSHAPE_NAMES
from rilievo.schemas.faces import FitOptions
from rilievo.schemas.sequences import SequenceOptions
from rilievo.server.scheduler import run_checkpoint

# Landmarks are buffered until the identity has been refined with their frames. Then only fitted parameters are stored.
_MAX_PENDING_FRAMES = 900
_KEY_FRAME_INTERVAL = 4  # adjacent frames are alike, and scoring one costs a third as much as tracking it


class SequenceFitter:
    """Accumulates the frames of one video. Call `add_frame` for each, and then `finish` once.

    With `for_shape`, it only selects the key frames, from a wider turn of the head, for `detect_key_frames`.
    """

    def __init__(self, pipeline: PhotoPipeline, options: SequenceOptions, *, for_shape: bool = False) -> None:
        self._pipeline, self._options, self._pack = pipeline, options, pipeline.pack
        if options.format == "csv" and not pipeline.expressions.solver:
            raise InvalidRequestError(f"format=csv needs blendshapes, and the pack '{self._pack.name}' has none.")
        self._detector = FaceDetector(pipeline.sessions, self._pack.landmarks)
        self.tracker, self._for_shape = create_tracker(pipeline, options.face or 0), for_shape
        # Galleries that pin an earlier pack depend on the key frames that it selected.
        self._key_frames = KeyFrameSelector(for_shape)
        if pipeline.expressions.solver:
            interval = 1 if for_shape else _KEY_FRAME_INTERVAL
            self._key_frames = KeyFrameSelector(for_shape, pipeline.fitter.predict_content, interval)
        intrinsics = Intrinsics(options.focal_px, options.cx, options.cy)
        self._rectifier = FrameRectifier(self._detector, self._pack.landmark_model, intrinsics)
        self._principal_point = 0.0, 0.0
        self.on_frame: Callable[[ImagePyramid, Landmarks | None], None] = lambda image, tracked_face: None
        self._size, self._focal_px = (0, 0), options.focal_px  # of the first frame
        self._pending: list[tuple[int, Landmarks, tuple[int, int]]] = []
        # Each fitted frame has 9 rotation, 3 translation and then the expression values in `_parameters`: 52
        # weights and 4 gaze angles, or the coefficients of a pack without blendshapes.
        self._times, self._fitted_indices, self._parameters = array("d"), array("q"), array("f")

    @property
    def frame_count(self) -> int:
        """The number of frames added so far."""
        return len(self._times)

    def add_frame(self, frame: Frame) -> None:
        """Track the face in the next frame."""
        image = frame.image
        if not self.frame_count:
            self._size, self._focal_px = (image.width, image.height), self._focal_px or image.focal_px
            self._principal_point = self._rectifier.get_intrinsics(image).get_principal_point(image)
        self.on_frame(image, face := self.tracker.track(image))
        if face:
            self._key_frames.add_candidate(self.frame_count, image, face)
        if face and not self._for_shape:
            face = self._rectifier.rectify_landmarks(image, face)
            self._pending.append((self.frame_count, face, (image.width, image.height)))
        self._times.append(frame.time_s)
        if len(self._pending) == _MAX_PENDING_FRAMES:
            self._fit_pending_frames(*self._fit_identity())

    def detect_key_frames(self) -> list[FaceObservation]:
        """Return the key frames, most frontal first, with landmarks that are refined as those of a photo are."""
        if not self._key_frames.selected:
            faces = f"{self._options.face + 1} faces" if self._options.face else "a face"
            raise NoFaceError(f"None of the {self.frame_count} frames shows {faces} of at least {MIN_FACE_PX} pixels.")
        refine = self._detector.refine_landmarks
        keys = [replace(key, features=refine(key.image, key.landmarks.region)) for key in self._key_frames.selected]
        return [self._rectifier.rectify_key_frame(key) for key in keys]

    def scale_focal_px(self, frame: ImagePyramid, focal_px: float | None) -> float | None:
        """Convert `focal_px` from the pixels of the first frame to those of `frame`."""
        return focal_px and focal_px * max(frame.width, frame.height) / max(self._size)

    def finish(self) -> tuple[Animation, QualityReport]:
        """Return the smoothed animation, and the issues of the tracking and of the most frontal key frame."""
        (capture, result, quality), template = self._fit_identity(), self._pack.template
        self._fit_pending_frames(capture, result, quality)
        if not self._fitted_indices:
            raise BadFitError("No face shape fits the frames. Send them unstretched, and check focal_px if you set it.")

        neutral, stage = compute_neutral_mesh(template, result), self._pipeline.expressions
        views, expressions = stage.solve_capture(capture, result, quality, template.compute_neutral(result.identity))
        scale, _ = stage.compute_scale(capture, views, expressions, neutral, self._options.ipd_mm)
        texture, expressive = None, [neutral + template.compute_expression_offsets(view.expression) for view in views]
        if self._options.format == "glb":
            fitted_images = list(zip(capture.images, views, expressive, strict=True))
            occlusions = [find_hidden_regions(face, quality) for face in capture.observations]
            texture = self._pipeline.texture_builder.build_texture(fitted_images, occlusions)
        frontal = capture.observations[0]
        camera = [self._estimate_relative_focal(capture, result) * max(self._size)] * 2 + [*self._principal_point]
        extras = {"camera": camera, "size": self._size, **self._pack.get_labels("video")}
        if issue := find_gallery_issue(frontal, quality):
            extras["unfit"] = format_issue(issue)
        animation = self._build_animation(Mesh(scale * neutral, template.triangles.astype(np.int32), texture), scale)
        animation = replace(animation, extras={key: np.array(value) for key, value in extras.items()})
        if self._options.region == "head":
            face_views = build_face_views(capture, views, expressive, expressions, scale)
            face = FittedFace("", "", animation.neutral, animation.triangles, face_views, texture, scale=scale)
            builder = HeadBuilder(add_head_crops(face, capture.observations), self._pipeline.sessions.segmenter)
            animation = builder.apply_to_animation(animation)
        else:
            animation = add_mouth_interior(animation, self._pack)
        issues = quality.select_issues(frontal.input_index)
        issues += assess_tracking(len(self._fitted_indices), self.frame_count)
        return animation, QualityReport(issues)

    def _build_animation(self, mesh: Mesh, scale: float) -> Animation:
        """Smooth the fitted frames. `mesh` is the neutral face, `scale` times as large as it was fitted."""
        template, all_times, indices = self._pack.template, np.array(self._times), np.array(self._fitted_indices)
        parameters = np.frombuffer(self._parameters, np.float32).reshape(len(indices), -1)
        times, count = all_times[indices], template.surface.expression_count
        rotations, translations = smooth_poses(times, parameters[:, :9], parameters[:, 9:12])
        if self._pipeline.expressions.solver:
            targets = template.compute_blendshape_targets(mesh.vertices / scale)
            rig = Rig(mesh, BLENDSHAPE_NAMES, scale * targets, np.zeros(len(targets)))
            weights, gaze = smooth_blendshapes(times, parameters[:, 12:-4], parameters[:, -4:], targets)
            expression_tracks = [weights @ template.blendshape_matrix[:, :count].astype(np.float32), weights, gaze]
        else:
            components = np.stack([template.compute_expression_offsets(vector) for vector in np.eye(count)])
            rig = build_component_rig(mesh, scale * components)
            expression_tracks = [smooth_coefficients(times, parameters[:, 12:], components)]
        has_fit = np.isin(np.arange(len(all_times)), indices)
        tracks = (_pad_with_nan(values, has_fit) for values in (rotations, scale * translations, *expression_tracks))
        return Animation(rig, {}, all_times, has_fit, *tracks)

    def _fit_identity(self) -> tuple[Capture, FitResult, QualityReport]:
        capture = Capture(self.detect_key_frames())
        focal_px = self.scale_focal_px(capture.observations[0].photo, self._focal_px)
        options = FitOptions(check_person=False).model_copy(update={"focal_px": focal_px})
        with suppress(BadFitError):  # a non-frontal frame may fail, and the most frontal one is sufficient
            return capture, *self._pipeline.fit(capture, options)
        capture = Capture(capture.observations[:1])
        return capture, *self._pipeline.fit(capture, options)

    def _estimate_relative_focal(self, capture: Capture, result: FitResult) -> float:
        """Return the focal length divided by the frame's long side, which is constant even if the resolution changes.

        All frames come from one camera, so the first estimate is final.
        """
        if self._focal_px is None:
            sides_px = [max(key.photo.width, key.photo.height) for key in capture.observations]
            relative_focal = np.median(np.divide([view.camera.focal_px for view in result.views], sides_px))
            self._focal_px = float(relative_focal) * max(self._size)
        return self._focal_px / max(self._size)

    def _fit_pending_frames(self, capture: Capture, result: FitResult, quality: QualityReport) -> None:
        # Key frames avoid occluders, so one that they all show is permanent, like a mask or sunglasses.
        hidden_regions = set.intersection(*(find_hidden_regions(face, quality) for face in capture.observations))
        solver = FrameSolver(self._pack, self._pipeline.expressions.solver, result.identity, hidden_regions)
        relative_focal = self._estimate_relative_focal(capture, result)
        fit = None
        for index, landmarks, size in self._pending:
            run_checkpoint()
            if fit := solver.solve_frame(landmarks, size, relative_focal * max(size), fit):
                view, expression = fit.view, fit.expression
                values = (expression.blendshapes, expression.gaze) if expression else (view.expression,)
                row = np.concatenate([view.rotation, view.pose.translation, *values], axis=None, dtype=np.float32)
                self._fitted_indices.append(index)
                self._parameters.frombytes(row.tobytes())
        self._pending = []


def compute_neutral_mesh(template: MorphableModel, result: FitResult) -> Floats:
    """Return the (V, 3) vertices in mm of the key frames' joint identity, with the mean of their displacements."""
    displacement = np.mean([fit.get_displacement() for fit in result.single_view_fits], axis=0)
    return np.asarray(template.compute_neutral(result.identity) + displacement)


def _pad_with_nan(values: Floats, has_fit: Mask) -> Floats:
    padded = np.full((len(has_fit), *values.shape[1:]), np.nan, np.float32)
    padded[has_fit] = values
    return padded

"""The live pipeline: tracks one face through images as they arrive, and fits each without looking ahead."""

import math

import numpy as np

from depth_service.detection.detector import FaceDetector
from depth_service.detection.landmarks import Landmarks
from depth_service.detection.observations import Capture, FaceObservation
from depth_service.fitting.expression.frames import FrameFit, FrameSolver
from depth_service.fitting.rectification import FrameRectifier, Intrinsics
from depth_service.io.images import decode_image
from depth_service.io.pyramid import ImagePyramid
from depth_service.pipelines.photos import PhotoPipeline
from depth_service.pipelines.trackers import create_tracker
from rilievo.errors import BadFitError, InvalidRequestError
from rilievo.schemas.streams import StreamOptions

# The identity is a weighted mean over every nth frame with a face, until the weights reach the total. A sample's weight
# is 1 for a clear frontal face, and falls as a Gaussian of its rotation.
_SAMPLE_INTERVAL, _TOTAL_WEIGHT, _MAX_SAMPLES, _ROTATION_STD_RADIANS = 10, 4.0, 60, 0.25
_CLEAR_LOGIT, _MIN_WEIGHT = 24.0, 1e-3
_SEARCH_SIDE_PX, _MIN_CROP_SAMPLES = 360, 160  # the short side without a face; the pixels across the landmark crop


class LivePipeline:
    """The state of one stream. It retains no image but small face crops, and is not thread-safe."""

    def __init__(self, pipeline: PhotoPipeline, options: StreamOptions) -> None:
        self._pipeline, pack = pipeline, pipeline.pack
        if not pipeline.expressions.solver:
            raise InvalidRequestError(f"A stream needs a pack with blendshapes, and '{pack.name}' has none.")
        self._tracker = create_tracker(pipeline, options.face or 0)
        detector = FaceDetector(pipeline.sessions, pack.landmarks)
        intrinsics = Intrinsics(options.focal_px, options.cx, options.cy)
        self._rectifier = FrameRectifier(detector, pack.landmark_model, intrinsics)
        self._previous_fit: FrameFit | None = None
        self._decode_side_px = _SEARCH_SIDE_PX
        self._solver: FrameSolver | None = None
        self._weighted_identity_sum, self._weight_sum = np.zeros(pack.template.surface.identity_count), 0.0
        self._face_count, self._relative_focal = 0, 0.0  # the focal length is relative to the image's long side

    def fit_image(self, data: bytes) -> FrameFit | None:
        """Fit the next image file, or return None if it does not show the tracked person."""
        image = decode_image(data, short_side_px=self._decode_side_px)
        given_focal_px, side_px = self._rectifier.get_intrinsics(image).focal_px, max(image.width, image.height)
        previous_fit, self._previous_fit = self._previous_fit, None
        if not (face := self._tracker.track(image)):
            self._decode_side_px = _SEARCH_SIDE_PX
            return None
        # A large face needs only a reduced decode of the next image. A finer level is still decoded if it is sampled.
        self._decode_side_px = math.ceil(min(image.width, image.height) * _MIN_CROP_SAMPLES / face.region.side)
        sample_index, phase = divmod(self._face_count, _SAMPLE_INTERVAL)
        if not self._solver or (not phase and sample_index < _MAX_SAMPLES and self._weight_sum < _TOTAL_WEIGHT):
            self._update_identity(image, face, given_focal_px or self._relative_focal * side_px or None)
        if not self._solver:
            return None
        self._face_count += 1
        landmarks, size = self._rectifier.rectify_landmarks(image, face), (image.width, image.height)
        self._previous_fit = self._solver.solve_frame(landmarks, size, self._relative_focal * side_px, previous_fit)
        return self._previous_fit

    def _update_identity(self, image: ImagePyramid, face: Landmarks, focal_px: float | None) -> None:
        observation = self._rectifier.rectify_key_frame(FaceObservation("The image", image, face))
        try:
            result = self._pipeline.fitter.fit_capture(Capture([observation]), focal_px)
        except BadFitError:
            return
        x, y, z = result.views[0].pose.camera_in_head.tolist()
        weight = math.exp(-0.5 * (math.atan2(math.hypot(x, y), z) / _ROTATION_STD_RADIANS) ** 2)
        weight = max(weight * min(max(face.logit / _CLEAR_LOGIT, 0), 1) ** 4, _MIN_WEIGHT)
        self._weighted_identity_sum += weight * result.identity
        self._weight_sum += weight
        # The first estimate is final: a later one would make the head jump in depth.
        self._relative_focal = self._relative_focal or result.views[0].camera.focal_px / max(image.width, image.height)
        identity = self._weighted_identity_sum / self._weight_sum
        self._solver = FrameSolver(self._pipeline.pack, self._pipeline.expressions.solver, identity)

"""Turns a virtual camera toward a face that is far from the optical axis, so that the networks see no stretch."""

import math
from dataclasses import dataclass, replace

import numpy as np

from depth_service.detection.detector import CONFIDENT_LOGIT, MIN_FACE_PX, FaceDetector
from depth_service.detection.landmarks import Landmarks
from depth_service.detection.observations import Capture, FaceObservation
from depth_service.fitting.landmark_fit import LandmarkObservation, fit_landmarks
from depth_service.geometry.cameras import Camera
from depth_service.geometry.virtual_camera import VirtualCamera
from depth_service.inference.sessions import LandmarkNetwork
from depth_service.io.pyramid import ImagePyramid
from depth_service.io.virtual_image import VirtualImage
from depth_service.morphable_model.face_pack import LandmarkModel
from rilievo.errors import BadFitError

# Below the minimum, the stretch is under 3.5%, and moves the landmarks less than the network's noise does.
_MIN_OFF_AXIS_RADIANS, _MAX_OFF_AXIS_RADIANS = math.radians(15), math.radians(70)
_WINDOW_RATIO = 1.5  # the side of the virtual image divided by that of the landmark crop: it holds the whole head
# An unknown focal length is estimated only for a face that is this fraction of the long side from the principal point.
_MIN_OFFSET_FRACTION = 0.22
_ESTIMATION_PASSES, _FRAMES_PER_ESTIMATE = 3, 15
# The fit bounds the focal length by a multiple of the image size. A smaller size admits a 120-degree field of view.
_SIZE_FACTOR = 0.5


@dataclass(frozen=True)
class Intrinsics:
    """What the caller knows about a camera, in pixels. None means the image's own focal length, or its centre."""

    focal_px: float | None = None
    cx: float | None = None
    cy: float | None = None

    def get_principal_point(self, image: ImagePyramid) -> tuple[float, float]:
        """Return the principal point in the pixels of `image`."""
        centre_x, centre_y = (image.width - 1) / 2, (image.height - 1) / 2
        return centre_x if self.cx is None else self.cx, centre_y if self.cy is None else self.cy


@dataclass(frozen=True)
class Rectifier:
    """Moves observations into virtual cameras. Faces of one photo share a camera if they get the same focal length."""

    detector: FaceDetector
    model: LandmarkModel

    def rectify_capture(self, capture: Capture, intrinsics: Intrinsics) -> Capture:
        """Apply `rectify_observation` to each observation."""
        return Capture(tuple(self.rectify_observation(observation, intrinsics) for observation in capture.observations))

    def rectify_observation(self, observation: FaceObservation, intrinsics: Intrinsics) -> FaceObservation:
        """Return `observation` in a camera that is centred, and that faces it if it is far from the optical axis.

        An observation that needs neither is returned as it is, at no cost. `FaceObservation.to_photo_view` and
        `to_photo_points` map results back.
        """
        photo, features = observation.image, observation.features
        focal_px, principal_point = intrinsics.focal_px or photo.focal_px, intrinsics.get_principal_point(photo)
        if self._is_enabled:
            rotation_focal_px = focal_px
            if focal_px is None and isinstance(features, Landmarks):
                rotation_focal_px = self.estimate_focal_px(photo, features, principal_point)
            if rotation_focal_px:
                camera = Camera(rotation_focal_px, photo.width, photo.height, principal_point)
                if rotated := self._rotate_toward(observation, camera):
                    return rotated
        if intrinsics.cx is None and intrinsics.cy is None:
            return observation
        centred = VirtualCamera.centre_on(principal_point, (photo.width, photo.height))
        image = VirtualImage(photo, centred, focal_px)
        return replace(observation, image=image, features=features.map_points(centred.to_virtual_points))

    def correct_landmarks(self, photo: ImagePyramid, face: Landmarks, camera: Camera) -> Landmarks:
        """Return the landmarks of `face` as a rotated camera finds them, in the pixels of `photo`."""
        rotated = self._rotate_toward(FaceObservation("", photo, face), camera) if self._is_enabled else None
        return rotated.landmarks.map_points(rotated.to_photo_points) if rotated else face

    def estimate_focal_px(
        self, photo: ImagePyramid, face: Landmarks, principal_point: tuple[float, float]
    ) -> float | None:
        """Estimate the focal length from the stretch of `face`. Return None if that shows no need to rectify it."""
        x, y = face.region.x, face.region.y
        offset_px = math.dist((x, y), principal_point)
        if not self._is_enabled or offset_px < _MIN_OFFSET_FRACTION * max(photo.width, photo.height):
            return None
        side_px = math.ceil(_SIZE_FACTOR * max(photo.width, photo.height, 2 * offset_px))
        shift = np.array([*np.subtract((side_px - 1) / 2, principal_point), 0])
        camera = None
        for _ in range(_ESTIMATION_PASSES):
            # The network underestimates a stretch, so the estimate improves as the stretch is removed.
            points = (self.correct_landmarks(photo, face, camera) if camera else face).points + shift
            try:
                (view,) = fit_landmarks(self.model, [LandmarkObservation(points, (side_px, side_px))]).views
            except BadFitError:
                return None
            camera = Camera(view.camera.focal_px, photo.width, photo.height, principal_point)
            if camera.measure_off_axis_angle(x, y) < _MIN_OFF_AXIS_RADIANS:
                return None
        return camera.focal_px if camera else None

    @property
    def _is_enabled(self) -> bool:
        """Packs of the Face Mesh network were learned, and their galleries calibrated, without rotated cameras."""
        return self.detector.spec.network is not LandmarkNetwork.FACE_MESH

    def _rotate_toward(self, observation: FaceObservation, camera: Camera) -> FaceObservation | None:
        features, region = observation.features, observation.features.region
        angle = camera.measure_off_axis_angle(region.x, region.y)
        if not _MIN_OFF_AXIS_RADIANS < angle < _MAX_OFF_AXIS_RADIANS:
            return None
        side_px = math.ceil(_WINDOW_RATIO * region.side * math.cos(angle))
        virtual = VirtualCamera.look_at(camera, region.x, region.y, side_px)
        image = VirtualImage(observation.image, virtual, camera.focal_px)
        features = features.map_points(virtual.to_virtual_points)
        if not MIN_FACE_PX < features.region.side < side_px:  # the focal length cannot be that of this photo
            return None
        if isinstance(features, Landmarks):
            refined = self.detector.refine_landmarks(image, features.region)
            if refined.logit >= min(features.logit, CONFIDENT_LOGIT / 2):
                features = refined
        return replace(observation, image=image, features=features)


class FrameRectifier:
    """Rectifies the frames of one video. `intrinsics` are in the pixels of its first frame, as the size may change."""

    def __init__(self, detector: FaceDetector, model: LandmarkModel, intrinsics: Intrinsics) -> None:
        self._key_frame_rectifier = Rectifier(detector, model)
        self._rectifier = Rectifier(replace(detector, single_pass=True), model)
        self._intrinsics, self._estimated_relative_focal = intrinsics, 0.0
        self._first_side_px = self._face_count = 0

    def get_intrinsics(self, image: ImagePyramid) -> Intrinsics:
        """Return the given intrinsics in the pixels of `image`. Call it first with the first frame."""
        self._first_side_px = self._first_side_px or max(image.width, image.height)
        scale, given = max(image.width, image.height) / self._first_side_px, self._intrinsics
        cx, cy = (None if centre is None else (centre + 0.5) * scale - 0.5 for centre in (given.cx, given.cy))
        return Intrinsics(given.focal_px and given.focal_px * scale, cx, cy)

    def rectify_landmarks(self, image: ImagePyramid, face: Landmarks) -> Landmarks:
        """Return the corrected landmarks of `face`, translated so that the principal point is the centre of `image`."""
        intrinsics, side_px = self.get_intrinsics(image), max(image.width, image.height)
        principal_point = intrinsics.get_principal_point(image)
        focal_px = intrinsics.focal_px or image.focal_px or self._estimated_relative_focal * side_px or None
        if focal_px is None and self._face_count % _FRAMES_PER_ESTIMATE == 0:
            focal_px = self._rectifier.estimate_focal_px(image, face, principal_point)
            self._estimated_relative_focal = (focal_px or 0) / side_px
        self._face_count += 1
        if focal_px:
            camera = Camera(focal_px, image.width, image.height, principal_point)
            face = self._rectifier.correct_landmarks(image, face, camera)
        if intrinsics.cx is None and intrinsics.cy is None:
            return face
        shift = np.array([*np.subtract(Intrinsics().get_principal_point(image), principal_point), 0])
        return face.map_points(lambda points: points + shift)

    def rectify_key_frame(self, observation: FaceObservation) -> FaceObservation:
        """Rectify a frame as a photo."""
        return self._key_frame_rectifier.rectify_observation(observation, self.get_intrinsics(observation.image))

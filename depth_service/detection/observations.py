"""Detects the requested face in each of one subject's images."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from depth_service.detection.detector import CONFIDENT_LOGIT, MIN_FACE_PX, FaceDetector
from depth_service.detection.landmarks import Landmarks
from depth_service.detection.silhouette import ProfileSilhouette, detect_profile_silhouette
from depth_service.geometry.cameras import Camera, Pose
from depth_service.io.pyramid import ImagePyramid
from depth_service.io.virtual_image import VirtualImage
from rilievo.arrays import Floats
from rilievo.errors import BadFitError, NoFaceError, TooLargeError
from rilievo.server.scheduler import run_checkpoint

_NO_FACE = f"shows no face. A face must be at least {MIN_FACE_PX} pixels across."


@dataclass(frozen=True)
class FaceObservation:
    """The landmarks or the profile silhouette of one face in one image."""

    label: str  # names the image in messages
    image: ImagePyramid  # the photo, or a `VirtualImage` of it; `features` and every fit are in its coordinates
    features: Landmarks | ProfileSilhouette
    input_index: int = 0  # of the photo in the request, or of the frame in the video
    face_count: int = 1  # the number of faces detected in the image

    @property
    def landmarks(self) -> Landmarks:
        """The features of an observation that is known not to be a silhouette."""
        assert isinstance(self.features, Landmarks)
        return self.features

    @property
    def photo(self) -> ImagePyramid:
        """The image as it was received."""
        return self.image.photo if isinstance(self.image, VirtualImage) else self.image

    def to_photo_points(self, points: Floats) -> Floats:
        """Map (..., 2 or 3) points from the pixels of `image` to those of `photo`."""
        return self.image.camera.to_photo_points(points) if isinstance(self.image, VirtualImage) else points

    def to_photo_view(self, pose: Pose, camera: Camera) -> tuple[Pose, Camera]:
        """Convert a pose and a camera that were fitted to `image` into those of `photo`."""
        return self.image.camera.to_photo_view(pose, camera) if isinstance(self.image, VirtualImage) else (pose, camera)


@dataclass(frozen=True)
class Capture:
    """The observations of one subject. At least one has landmarks."""

    observations: Sequence[FaceObservation]

    @property
    def images(self) -> list[ImagePyramid]:
        """The image of each observation."""
        return [observation.image for observation in self.observations]

    @property
    def face_count(self) -> int:
        """The most faces that were detected in any one image."""
        return max(observation.face_count for observation in self.observations)

    @property
    def landmark_observations(self) -> list[FaceObservation]:
        """The observations that are not silhouettes."""
        return [observation for observation in self.observations if isinstance(observation.features, Landmarks)]


def detect_faces(
    detector: FaceDetector,
    images: Iterable[ImagePyramid],
    labels: Sequence[str],
    face_index: int | None,
    *,
    count_all: bool,
) -> Capture:
    """Detect one face in each image.

    Args:
        detector: The face detector.
        images: The images. They are consumed one at a time, so an error names the first invalid input.
        labels: The name of each image in messages.
        face_index: The rank of the face by size; 0 is the largest. None selects it by a shorter search.
        count_all: Whether to continue the search until `face_count` includes all foreground faces.

    Raises:
        NoFaceError: If an image has no face at `face_index`.
        BadFitError: If every image is a profile view.
    """
    observations = []
    for input_index, (label, image) in enumerate(zip(labels, images, strict=True)):
        run_checkpoint()
        # The landmark search is slow and fails on a profile view, so where one is likely the silhouette is tried first.
        silhouette = detect_profile_silhouette(detector.sessions, image) if len(labels) > 1 and not face_index else None
        features, count = (silhouette, 1) if silhouette else _detect_face(detector, image, label, face_index, count_all)
        observations.append(FaceObservation(label, image, features, input_index, count))
    capture = Capture(tuple(observations))
    if not capture.landmark_observations:
        raise BadFitError("The face is shown only from the side, which hides its width. Add a photo from the front.")
    return capture


def detect_all_faces(detector: FaceDetector, image: ImagePyramid, max_count: int) -> list[FaceObservation]:
    """Return every face of `image`, in the order that the `face_index` of `detect_faces` refers to.

    Raises:
        NoFaceError: If the image shows no face.
        TooLargeError: If it shows more than `max_count` faces.
    """
    if not (candidates := detector.rank_all_faces(image, max_count)):
        raise NoFaceError(f"The image {_NO_FACE}")
    if len(candidates) > max_count:
        raise TooLargeError(f"The image shows more than {max_count} faces, the maximum for this request. Crop it.")
    return [
        FaceObservation(f"Face {index}", image, detector.locate_candidate(image, candidate), 0, len(candidates))
        for index, candidate in enumerate(candidates)
    ]


def _detect_face(
    detector: FaceDetector, image: ImagePyramid, label: str, face_index: int | None, count_all: bool
) -> tuple[Landmarks | ProfileSilhouette, int]:
    """Return the features of the face at `face_index`, and the number of faces detected."""
    if face_index is None:
        face_index, faces = 0, detector.detect_largest(image, count_all=count_all)
    else:
        candidates = detector.rank_faces(image, face_index + 1, count_all=count_all)
        faces = [candidate.face for candidate in candidates]
        if face_index < len(faces):
            faces[face_index] = detector.locate_candidate(image, candidates[face_index])
    # For a profile view, the landmark network returns no face, a low logit or a partly rotated face.
    may_be_profile = not face_index and (not faces or faces[0].logit < CONFIDENT_LOGIT / 2 or faces[0].is_turned)
    if may_be_profile and (silhouette := detect_profile_silhouette(detector.sessions, image)):
        return silhouette, max(len(faces), 1)
    if not faces:
        raise NoFaceError(f"{label} {_NO_FACE}")
    if face_index >= len(faces):
        raise NoFaceError(f"{label} shows {len(faces)} face(s); face={face_index} is out of range (0 is the largest).")
    return faces[face_index], len(faces)

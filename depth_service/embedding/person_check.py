"""Rejects a capture that shows two people, in several photos or in the frames of one video."""

from collections.abc import Sequence

import cv2
import numpy as np
import scipy

from depth_service.detection.detector import CONFIDENT_LOGIT, FaceDetector
from depth_service.detection.landmarks import Landmarks
from depth_service.embedding.crops import FACE_WINDOW, FaceCrop, crop_face
from depth_service.embedding.embedder import FaceEmbedder
from depth_service.io.pyramid import ImagePyramid
from rilievo.arrays import Floats
from rilievo.errors import IdentityMismatchError
from rilievo.server.cores import map_with_spare_core

# Blur and a turn of the head move a face's embedding, so the distance of such a pair is divided by up to these factors.
_YAW_TOLERANCE, _TOLERANCE_YAW_RANGE = 1.06, (10, 35)
_BLUR_TOLERANCE, _TOLERANCE_SHARPNESS_RANGE = 1.15, (1.25, 1.55)
_MAX_SAMPLED_FRAMES = 12
_THUMBNAIL_SIZE, _THUMBNAIL_HIGH_PASS_PX = (25, 27), 2
_DUPLICATE_CORRELATION = 0.93  # of two thumbnails; those of two people in one studio and pose reach 0.89


def require_same_person(embedder: FaceEmbedder, crops: Sequence[FaceCrop], embeddings: Floats | None = None) -> None:
    """Split `crops` into two clusters by average linkage, and raise `IdentityMismatchError` if they are far apart.

    `embeddings` are their (N, D) embeddings, if the caller already has them.
    """
    if len(crops) < 2:
        return
    if embeddings is None:
        embeddings = embedder.compute_embeddings(crops)
    hierarchy, distance = scipy.cluster.hierarchy, scipy.spatial.distance
    sharpness = [crop.conditions.sharpness for crop in crops]
    min_sharpness = distance.squareform(np.minimum.outer(sharpness, sharpness), checks=False)
    yaw_differences = distance.pdist([[abs(crop.conditions.pose[0])] for crop in crops])  # mirroring cancels signs
    distances = distance.pdist(embeddings)
    distances /= np.interp(min_sharpness, _TOLERANCE_SHARPNESS_RANGE, (_BLUR_TOLERANCE, 1))
    distances /= np.interp(yaw_differences, _TOLERANCE_YAW_RANGE, (1, _YAW_TOLERANCE))
    root = hierarchy.to_tree(hierarchy.linkage(distances, "average"))
    if root.dist > (max_distance := embedder.parameters.max_mated_distance):
        first, second = sorted(min(cluster.pre_order()) for cluster in (root.left, root.right))
        raise IdentityMismatchError(
            f"{crops[second].label} appears to show a different person from {crops[first].label.lower()} (embedding "
            f"distance {root.dist:.2f}, above {max_distance:g}). Send a capture of one person; if this is one, pass "
            "check_person=false."
        )


class FrameSampler:
    """Checks that a video shows one person, in frames that are spread evenly over it, whatever its length.

    Args:
        detector: Searches the sampled frames in which the track has no face, because a track ends at a cut. If None,
            as when the caller selects one of several people, only the tracked face is sampled.
    """

    def __init__(self, detector: FaceDetector | None) -> None:
        self._detector, self._frame_count, self._interval = detector, 0, 4
        self._crops: dict[int, FaceCrop] = {}
        self._has_track = False  # until then, the tracker has searched each frame and found no face

    def add_frame(self, image: ImagePyramid, tracked_face: Landmarks | None) -> None:
        """Sample the next frame if it is due."""
        index, self._frame_count = self._frame_count, self._frame_count + 1
        self._has_track |= tracked_face is not None
        if index == _MAX_SAMPLED_FRAMES * self._interval:
            self._interval *= 2
            self._crops = {key: crop for key, crop in self._crops.items() if key % self._interval == 0}
        if index % self._interval or not self._has_track:
            return
        faces = [tracked_face] if tracked_face else self._detector.detect(image) if self._detector else []
        if faces and faces[0].logit >= CONFIDENT_LOGIT:
            self._crops[index] = crop_face(image, faces[0], f"Frame {index}")

    def check_person(self, embedder: FaceEmbedder, key_crops: Sequence[FaceCrop], key_embeddings: Floats) -> None:
        """Apply `require_same_person` to the sampled frames and to the key frames, which have (N, D) embeddings.

        A frame whose pixels nearly equal those of another compared frame shows the same person, and is not embedded.
        """
        thumbnails, crops = [_compute_thumbnail(crop) for crop in key_crops], []
        for crop in self._crops.values():
            if np.max(thumbnails @ (thumbnail := _compute_thumbnail(crop))) < _DUPLICATE_CORRELATION:
                thumbnails.append(thumbnail)
                crops.append(crop)
        embeddings = np.stack([*map_with_spare_core(embedder.compute_single_pass, crops), *key_embeddings])
        require_same_person(embedder, [*crops, *key_crops], embeddings)


def _compute_thumbnail(crop: FaceCrop) -> Floats:
    """Return the face's high-pass filtered brightness at a low resolution, as a unit vector."""
    grey = cv2.cvtColor(crop.pixels[FACE_WINDOW], cv2.COLOR_RGB2GRAY)
    small = cv2.resize(grey, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(np.float32)
    detail = (small - cv2.GaussianBlur(small, (0, 0), _THUMBNAIL_HIGH_PASS_PX)).ravel()
    return np.asarray(detail / (np.linalg.norm(detail) + 1e-9))

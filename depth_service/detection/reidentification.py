"""Decides whether a face in a video frame is the tracked person."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from itertools import compress

import numpy as np

from depth_service.detection.appearance import Appearance
from depth_service.detection.detector import CONFIDENT_LOGIT
from depth_service.detection.dissolves import DissolveDetector
from depth_service.detection.landmarks import Landmarks
from depth_service.io.pyramid import ImagePyramid
from rilievo.arrays import Floats

# Crops a face, and returns a function that computes its embedding, or None if the network's weights are missing. The
# network takes four times as long as tracking a frame, so it runs only for a doubtful face and its references.
PrepareEmbedding = Callable[[ImagePyramid, Landmarks], Callable[[], Floats | None]]

# Distances of `Appearance`. In one studio and pose, 0.5% of pairs of different people are below 0.058, and half are
# below 0.15. Consecutive frames of one person are about 0.005 apart, and a blurred frame 0.02.
MAX_MATCH_DISTANCE, _MAX_DRIFT_DISTANCE, NOVEL_DISTANCE, _CACHE_DISTANCE = 0.04, 0.1, 0.02, 0.01
# Distances of embeddings: the maximum that identifies a face, and the maximum that does not contradict other evidence.
_MAX_MATCH_EMBEDDING_DISTANCE, _MAX_DRIFT_EMBEDDING_DISTANCE = 0.48, 0.6
# A new template is provisional for this long, so that the templates do not follow a dissolve to another person.
_PROVISIONAL_FRAMES = 45
_MIN_QUALITY_GAIN, _CACHE_FRAMES = 1.3, 10
_MAX_TEMPLATES, _MAX_REFERENCES, _MAX_CACHED_DISTANCES = 48, 4, 8


class Continuity(Enum):
    """How a face relates to the target in the previous frame."""

    SMOOTH = auto()  # it has hardly changed
    FAST = auto()  # it matches, if a turn or motion blur is allowed for
    NONE = auto()  # it does not match, or that frame had no target


class Candidate:
    """A face in the current frame, with its descriptor."""

    def __init__(self, image: ImagePyramid, face: Landmarks, frame_index: int) -> None:
        self.image, self.face, self.frame_index = image, face, frame_index
        self.appearance = Appearance(image, face)


@dataclass(frozen=True)
class _Template:
    appearance: Appearance
    get_embedding: Callable[[], Floats | None]
    confirmation_frame_index: int  # until this frame, the template is provisional


class PersonModel:
    """A bounded set of templates of one person, starting with the face `first`."""

    def __init__(self, first: Candidate, prepare_embedding: PrepareEmbedding | None) -> None:
        self._prepare_embedding, self.dissolves = prepare_embedding, DissolveDetector()
        self._templates = [self._create_template(first, 0)]
        self._cached_distances: deque[tuple[Appearance, int, float]] = deque(maxlen=_MAX_CACHED_DISTANCES)

    def measure_distance(self, appearance: Appearance) -> float:
        """Return the distance from `appearance` to the nearest template."""
        return float(self._measure_distances(appearance).min())

    def accept_candidate(self, candidate: Candidate, continuity: Continuity) -> bool:
        """Return whether `candidate` is this person, and if so, learn from it."""
        distances = self._measure_distances(candidate.appearance)
        index, distance = int(distances.argmin()), float(distances.min())
        confirmed = [template.confirmation_frame_index <= candidate.frame_index for template in self._templates]
        confirmed_templates = list(compress(self._templates, confirmed))
        if continuity is not Continuity.NONE:
            if not self._verify_continuation(candidate, float(distances[confirmed].min()), confirmed_templates):
                self._templates = confirmed_templates
                return False
        elif not self._verify_return(candidate, distance, confirmed_templates):
            return False
        if continuity is not Continuity.SMOOTH:  # it may be blurred or partly covered
            return True
        nearest = self._templates[index]
        if distance >= NOVEL_DISTANCE:
            self._templates.append(self._create_template(candidate, candidate.frame_index + _PROVISIONAL_FRAMES))
            if len(self._templates) > _MAX_TEMPLATES:
                del self._templates[1::2]
        elif candidate.appearance.quality > _MIN_QUALITY_GAIN * nearest.appearance.quality:
            self._templates[index] = self._create_template(candidate, nearest.confirmation_frame_index)
        return True

    def _measure_distances(self, appearance: Appearance) -> Floats:
        return appearance.measure_distances([template.appearance for template in self._templates])

    def _verify_continuation(self, candidate: Candidate, distance: float, templates: list[_Template]) -> bool:
        """Check a face that has changed gradually, and is at `distance` from the nearest of `templates`."""
        if distance < MAX_MATCH_DISTANCE:
            return True
        is_dissolve = self.dissolves.detect_dissolve()
        if not is_dissolve and (distance < _MAX_DRIFT_DISTANCE or candidate.face.is_turned):
            return True
        if not is_dissolve and _measure_blurred_distance(candidate.appearance, templates) < _MAX_DRIFT_DISTANCE:
            return True
        if (embedding_distance := self._measure_embedding_distance(candidate, templates)) is None:
            return not is_dissolve
        return embedding_distance < (_MAX_MATCH_EMBEDDING_DISTANCE if is_dissolve else _MAX_DRIFT_EMBEDDING_DISTANCE)

    def _verify_return(self, candidate: Candidate, distance: float, references: list[_Template]) -> bool:
        """Check a face after a gap or an abrupt change, which is at `distance` from the nearest template."""
        if distance >= NOVEL_DISTANCE:
            distance = min(distance, _measure_blurred_distance(candidate.appearance, self._templates))
        if distance < NOVEL_DISTANCE:
            return True
        is_match = distance < MAX_MATCH_DISTANCE
        if (embedding_distance := self._measure_embedding_distance(candidate, references)) is None:
            return is_match
        return embedding_distance < (_MAX_DRIFT_EMBEDDING_DISTANCE if is_match else _MAX_MATCH_EMBEDDING_DISTANCE)

    def _measure_embedding_distance(self, candidate: Candidate, templates: list[_Template]) -> float | None:
        """Return the distance to the nearest reference, or None without an embedding or for an unclear face."""
        if self._prepare_embedding is None or candidate.face.logit < CONFIDENT_LOGIT:
            return None
        for appearance, frame_index, distance in self._cached_distances:
            is_recent = candidate.frame_index < frame_index + _CACHE_FRAMES
            if is_recent and candidate.appearance.measure_distance(appearance) < _CACHE_DISTANCE:
                return distance
        if (embedding := self._prepare_embedding(candidate.image, candidate.face)()) is None:
            return None
        # The first template anchors the identity, and those in the most similar poses are the most comparable.
        first, *others = templates
        others.sort(key=lambda template: -float(template.appearance.direction @ candidate.appearance.direction))
        references = (template.get_embedding() for template in [first, *others][:_MAX_REFERENCES])
        distances = [float(np.linalg.norm(embedding - other)) for other in references if other is not None]
        self._cached_distances.append((candidate.appearance, candidate.frame_index, min(distances, default=math.inf)))
        return self._cached_distances[-1][2]

    def _create_template(self, candidate: Candidate, confirmation_frame_index: int) -> _Template:
        prepare = self._prepare_embedding
        get_embedding = cache(prepare(candidate.image, candidate.face)) if prepare else lambda: None
        return _Template(candidate.appearance, get_embedding, confirmation_frame_index)


def _measure_blurred_distance(appearance: Appearance, templates: list[_Template]) -> float:
    """Return the smallest `measure_blurred_distance` to the first and the nearest of `templates`."""
    others = [template.appearance for template in templates]
    indices = {0, int(appearance.measure_distances(others).argmin())}
    return min(appearance.measure_blurred_distance(others[index]) for index in indices)

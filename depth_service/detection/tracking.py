"""Tracks one face across video frames. An ambiguous frame yields no face rather than another person's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from depth_service.detection.appearance import Appearance
from depth_service.detection.blazeface import detect_boxes
from depth_service.detection.detector import CONFIDENT_LOGIT, MIN_FACE_PX, FaceDetector
from depth_service.detection.landmarks import Landmarks
from depth_service.detection.reidentification import (
    MAX_MATCH_DISTANCE,
    NOVEL_DISTANCE,
    Candidate,
    Continuity,
    PersonModel,
    PrepareEmbedding,
)
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from rilievo.server.cores import run_in_background

# Blur lowers the logit. A face that is known to be the target may have a lower one than a face that starts a track.
_MIN_TRACKING_LOGIT, _MIN_START_LOGIT = -2.0, CONFIDENT_LOGIT / 2
# Intervals in frames: between searches for distractors, and between full searches while no face is found.
_QUICK_SEARCH_INTERVAL, _FULL_SEARCH_INTERVAL = 15, 90
_MAX_DISTRACTORS, _DISTANCE_RATIO = 12, 0.7
_DRIFT_THRESHOLDS = (0.02, 0.04)  # crop misalignment above which a second and a third landmark pass run
_MIN_PREDICTED_MOTION, _MAX_MOTION = 0.04, 0.6  # per frame, as fractions of the crop's side
# Within this offset of a face that was seen this recently, the target must resemble its templates.
_ADJACENT_OFFSET, _ADJACENT_FRAMES, _MAX_ADJACENT_DISTANCE = 0.8, 30, 0.1
# A turn between two frames changes the appearance by about this much per radian, within this range of angles.
_DISTANCE_PER_RADIAN, _MIN_TURN_RADIANS, _MAX_TURN_RADIANS = 0.15, 0.08, 0.35


@dataclass(frozen=True)
class _LastSeen:
    """A face in an earlier frame. It does not retain the frame's pixels."""

    region: RegionOfInterest
    appearance: Appearance
    frame_index: int

    @classmethod
    def from_candidate(cls, candidate: Candidate) -> "_LastSeen":
        return cls(candidate.face.region, candidate.appearance, candidate.frame_index)


class FaceTracker:
    """Tracks the face at `face_index`, in descending order of size, in the first frame that has that many faces.

    The other faces in the video are recorded as distractors, so that the track does not switch to one of them. Without
    `prepare_embedding`, the person is found again only in a pose and a lighting similar to those already seen.
    """

    def __init__(
        self, detector: FaceDetector, face_index: int, prepare_embedding: PrepareEmbedding | None = None
    ) -> None:
        self._detector, self._face_index, self._prepare_embedding = detector, face_index, prepare_embedding
        self._person: PersonModel | None = None
        self._previous: _LastSeen | None = None
        self._crop: RegionOfInterest | None = None  # for the next frame, if the target was in the previous one
        self._distractors: list[_LastSeen] = []
        self._frame_index = -1
        self._max_failed_logit, self._retry_frame_index = -math.inf, 0  # of the attempts to start the track
        self._prefetched: dict[tuple[int, RegionOfInterest], Callable[[], Landmarks]] = {}  # by frame index and crop
        self.first_faces: list[Landmarks] = []  # all faces in the frame where the track started

    def prefetch_landmarks(self, image: ImagePyramid) -> None:
        """Start the network on the frame after the next, in case the crop stays where it is, as it mostly does."""
        if crop := self._crop:
            locate = partial(self._detector.locate_landmarks, image, crop)
            self._prefetched[self._frame_index + 2, crop] = run_in_background(locate)

    def track(self, image: ImagePyramid) -> Landmarks | None:
        """Return the target's landmarks in the next frame, or None if it is absent or ambiguous."""
        self._frame_index += 1
        crop, self._crop = self._crop, None
        self._prefetched = {key: get for key, get in self._prefetched.items() if key[0] >= self._frame_index}
        if self._person:
            self._person.dissolves.add_frame(image)
        if self._person is None or self._previous is None:
            target = self._start_track(image)
        elif target := self._continue_track(image, crop or self._previous.region, self._person, self._previous):
            if (self._frame_index + 1) % _QUICK_SEARCH_INTERVAL == 0:
                self._update_distractors(list(self._run_quick_search(image, target.face.region, skip_focus=True)))
        else:
            target = self._recover_track(image, self._person, self._previous)
        if target is None:
            return None
        self._predict_crop(target.face.region)
        self._previous = _LastSeen.from_candidate(target)
        return target.face

    def _start_track(self, image: ImagePyramid) -> Candidate | None:
        if self._frame_index % _FULL_SEARCH_INTERVAL and not self._may_start_track(image):
            return None
        candidates = self._run_full_search(image)
        if len(candidates) <= self._face_index:
            return None
        self.first_faces = [candidate.face for candidate in candidates]
        target = self._relocate_face(candidates.pop(self._face_index))
        self._person = PersonModel(target, self._prepare_embedding)
        self._update_distractors(candidates)
        return target

    def _may_start_track(self, image: ImagePyramid) -> bool:
        """Return whether a quick search justifies a full one, which takes tens of times as long.

        Clutter can pass the quick search in every frame, so a logit that has already failed is retried at intervals.
        """
        logits = sorted((candidate.face.logit for candidate in self._run_quick_search(image, None)), reverse=True)
        if len(logits) <= self._face_index or (logit := logits[self._face_index]) < _MIN_START_LOGIT:
            return False
        if logit <= self._max_failed_logit and self._frame_index < self._retry_frame_index:
            return False
        self._max_failed_logit = max(logit, self._max_failed_logit)
        self._retry_frame_index = self._frame_index + _QUICK_SEARCH_INTERVAL
        return True

    def _continue_track(
        self, image: ImagePyramid, crop: RegionOfInterest, person: PersonModel, previous: _LastSeen
    ) -> Candidate | None:
        get_prefetched = self._prefetched.pop((self._frame_index, crop), None)
        face = get_prefetched() if get_prefetched else self._detector.locate_landmarks(image, crop)
        for max_drift in _DRIFT_THRESHOLDS:
            centre_error, side_error, angle_error = crop.measure_errors(face.region)
            if max(centre_error, side_error / 2, angle_error / 2) > max_drift:
                face = self._detector.locate_landmarks(image, crop := face.region)
        if not _is_usable(face):
            return None
        candidate = Candidate(image, face, self._frame_index)
        if not self._accept_candidate(candidate, person, previous):
            return None
        self._crop = crop  # reusing it avoids the jitter that a moving crop adds
        return candidate

    def _recover_track(self, image: ImagePyramid, person: PersonModel, previous: _LastSeen) -> Candidate | None:
        if (self._frame_index - previous.frame_index - 1) % _FULL_SEARCH_INTERVAL == _FULL_SEARCH_INTERVAL // 6:
            candidates = self._run_full_search(image)
        else:
            candidates = list(self._run_quick_search(image, previous.region))
        for candidate in sorted(candidates, key=lambda candidate: person.measure_distance(candidate.appearance)):
            if self._accept_candidate(candidate, person, previous):
                self._update_distractors([other for other in candidates if other is not candidate])
                return self._relocate_face(candidate)
        return None

    def _accept_candidate(self, candidate: Candidate, person: PersonModel, previous: _LastSeen) -> bool:
        continuity = _classify_continuity(candidate, previous)
        if self._distractors and self._may_be_distractor(candidate, person, previous, continuity):
            return False
        return person.accept_candidate(candidate, continuity)

    def _may_be_distractor(
        self, candidate: Candidate, person: PersonModel, previous: _LastSeen, continuity: Continuity
    ) -> bool:
        appearance, region = candidate.appearance, candidate.face.region
        target_distance = person.measure_distance(appearance)
        distances = appearance.measure_distances([distractor.appearance for distractor in self._distractors])
        for distractor, distance in zip(self._distractors, distances, strict=True):
            offset = _measure_offset(region, distractor.region)
            # Only position distinguishes people of near-identical appearance.
            is_nearer = continuity is Continuity.NONE and offset < _measure_offset(region, previous.region)
            if distance < MAX_MATCH_DISTANCE and (is_nearer or distance < _DISTANCE_RATIO * target_distance):
                return True
            # Where two faces overlap, the landmarks span both, and the embedding resembles either person.
            is_adjacent = (
                offset < _ADJACENT_OFFSET and candidate.frame_index - distractor.frame_index < _ADJACENT_FRAMES
            )
            if is_adjacent and continuity is not Continuity.SMOOTH and target_distance > _MAX_ADJACENT_DISTANCE:
                return True
        return False

    def _predict_crop(self, region: RegionOfInterest) -> None:
        """Move the next crop ahead of a face that moves fast."""
        previous = self._previous
        is_consecutive = previous and previous.frame_index == self._frame_index - 1
        if (
            previous
            and is_consecutive
            and _MIN_PREDICTED_MOTION < _measure_offset(region, previous.region) < _MAX_MOTION
        ):
            self._crop = replace(region, x=2 * region.x - previous.region.x, y=2 * region.y - previous.region.y)

    def _relocate_face(self, candidate: Candidate) -> Candidate:
        """Run one more pass: a search averages two, so its landmarks differ slightly from those of the next frames."""
        face = self._detector.locate_landmarks(candidate.image, candidate.face.region)
        return Candidate(candidate.image, face, candidate.frame_index)

    def _update_distractors(self, candidates: list[Candidate]) -> None:
        """Record `candidates`, which are visible together with the target, and retain absent earlier distractors."""
        visible = [_LastSeen.from_candidate(other) for other in candidates if other.face.logit >= _MIN_START_LOGIT]
        absent = [
            old
            for old in self._distractors
            if all(old.appearance.measure_distance(new.appearance) > MAX_MATCH_DISTANCE / 2 for new in visible)
        ]
        self._distractors = [*visible, *absent][:_MAX_DISTRACTORS]

    def _run_full_search(self, image: ImagePyramid) -> list[Candidate]:
        faces = self._detector.detect(image, self._face_index + 1, count_all=True)
        return [Candidate(image, face, self._frame_index) for face in faces if face.logit >= _MIN_START_LOGIT]

    def _run_quick_search(
        self, image: ImagePyramid, focus: RegionOfInterest | None, *, skip_focus: bool = False
    ) -> Iterator[Candidate]:
        """Yield the faces that at most three detector passes find: on the full frame, and zoomed in around `focus`."""
        sessions, long_side = self._detector.sessions, max(image.width, image.height)
        angle = focus.orientation if focus else 0.0
        full_frame = RegionOfInterest((image.width - 1) / 2, (image.height - 1) / 2, long_side, angle)
        passes = [(sessions.full_range_detector, full_frame)]
        if not skip_focus:  # a face that needs this detector leaves no room for a distractor
            passes.append((sessions.short_range_detector, full_frame))
        if focus and 8 * focus.side < long_side:
            passes.append((sessions.full_range_detector, replace(focus, side=6 * focus.side)))
        known_regions = [focus] if focus and skip_focus else []

        def is_new(region: RegionOfInterest) -> bool:
            return all(_measure_offset(region, known) >= 0.3 for known in known_regions)

        for detector, region in passes:
            for detection in detect_boxes(detector, image, region)[:_MAX_DISTRACTORS]:
                if is_new(detection.region):
                    face = self._detector.refine_landmarks(image, detection.region)
                    if _is_usable(face) and is_new(face.region):
                        known_regions.append(face.region)
                        yield Candidate(image, face, self._frame_index)


def _classify_continuity(candidate: Candidate, previous: _LastSeen) -> Continuity:
    appearance, offset = candidate.appearance, _measure_offset(candidate.face.region, previous.region)
    if candidate.frame_index != previous.frame_index + 1 or offset > _MAX_MOTION:
        return Continuity.NONE
    if (distance := appearance.measure_distance(previous.appearance)) < NOVEL_DISTANCE:
        return Continuity.SMOOTH
    turn = min(appearance.measure_pose_difference(previous.appearance), _MAX_TURN_RADIANS)
    is_match = (
        distance < MAX_MATCH_DISTANCE + _DISTANCE_PER_RADIAN * max(turn - _MIN_TURN_RADIANS, 0)
        or appearance.measure_blurred_distance(previous.appearance) < MAX_MATCH_DISTANCE
    )
    return Continuity.FAST if is_match else Continuity.NONE


def _is_usable(face: Landmarks) -> bool:
    return face.logit >= _MIN_TRACKING_LOGIT and face.size_px >= MIN_FACE_PX


def _measure_offset(first: RegionOfInterest, second: RegionOfInterest) -> float:
    """Return the distance between the centres of two regions, as a fraction of the larger side."""
    return math.hypot(first.x - second.x, first.y - second.y) / max(first.side, second.side)

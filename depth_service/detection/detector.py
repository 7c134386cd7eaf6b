"""Multi-scale face detection, from large upright faces down to small and rotated ones."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from depth_service.detection.blazeface import MARGIN, Detection, detect_boxes
from depth_service.detection.landmarks import Landmarks, locate_landmarks
from depth_service.inference.sessions import ImageSession, LandmarkNetwork, MediaPipeSessions
from depth_service.io.pyramid import ImagePyramid, RegionOfInterest
from rilievo.arrays import Ints
from rilievo.server.cores import map_with_spare_core
from rilievo.server.scheduler import run_checkpoint

# The landmark network's logit is above 15 for a clear face, and below 13 for an upside-down crop.
CONFIDENT_LOGIT = 14.0
# The attention network's is on a similar scale, but reaches 23 for an upside-down crop and 18 for one on its side. The
# detector's logit rules out the first case: it stays below 1.6 for an upside-down face.
_CONCLUSIVE_ATTENTION_LOGIT, _UPRIGHT_ATTENTION_LOGIT, _UPRIGHT_BOX_LOGIT = 24.0, 19.0, 2.0
_MIN_FACE_LOGIT, _MIN_RETRY_LOGIT = 4.5, -4.0
MIN_FACE_PX = 24
# What an occluded face needs: a size, logits of the attention network and of the detector, and their eyes' distance as
# a fraction of the face size. Clutter meets the last three only at small sizes.
_MIN_OCCLUDED_FACE_PX, _MIN_OCCLUDED_LOGIT, _MIN_OCCLUDED_BOX_LOGIT, _MAX_EYE_ERROR_FRACTION = 56, 9.0, 0.3, 0.13
# The detector misplaces the eyes of a turned face in a mask. So a face of any size is also accepted if its box is
# clear, its landmarks stay in that box, and the attention network and Face Mesh have these logits.
_MIN_BOXED_LOGIT, _MIN_BOXED_MESH_LOGIT = 6.0, -2.5
_UPRIGHT_BONUS = 6.0  # in logits: most faces are upright, and a masked one can score higher upside down
# Faces below this fraction of the largest face's size are background: searched for only if requested by index.
BACKGROUND_FACE_FRACTION = 0.2
# The smallest face that each detector finds reliably, as a fraction of the search region's side.
_SHORT_RANGE_MIN_FRACTION, _FULL_RANGE_MIN_FRACTION = 0.18, 0.06
_SHORT_RANGE_OVERLAP, _FULL_RANGE_OVERLAP = 0.25, 0.15  # of adjacent tiles, likewise
_ACCURATE_BOX_FRACTION = 0.2  # likewise, the smallest box (with margin) that they also localise accurately
# The tile side in pixels and the number of tiles per side at which a search ends, by whether it ranks faces.
_FINEST_TILES = {False: (500, 16), True: (200, 32)}
_MIN_ROTATED_FRACTION = 0.0149  # of the image's long side: the smallest face that is searched for in other orientations
_RETRY_ANGLES = (math.pi / 2, -math.pi / 2, math.pi)
# To rank a face, the search continues until it reliably finds faces this many times smaller. A larger face that one
# pass misses is then found by a later one, so the rank is the same as after a complete search.
_RANKING_MARGIN = 1.5
_MIN_CLEAR_BOX_LOGIT = 1.0  # in its many tiles, an ear or clutter can pass as an unclear face with a weaker box
_MIN_ROTATED_BOX_LOGIT = 1.3  # of an unclear face that is not upright
_MIN_ZOOMED_BOX_LOGIT = 0.5  # in a zoomed crop, a face is above 1, and nearly all clutter below 0
_MIN_RANKED_BOX_FRACTION = 0.6  # of the last required face's size: a smaller box cannot change its rank
_TILES_PER_CHECKPOINT = 24
# A detector, its search regions, and the smallest face size in pixels that it reliably finds in them.
_SearchPass = tuple[ImageSession, list[RegionOfInterest], float]


class LandmarkSpec(Protocol):
    """The part of a face pack's landmark data that detection depends on."""

    @property
    def mirror_indices(self) -> Ints:
        """The (468,) index of each landmark's mirror counterpart."""

    @property
    def network(self) -> LandmarkNetwork:
        """The network whose landmarks the pack was learned from."""


@dataclass(frozen=True)
class NetworkSpec:
    """A `LandmarkSpec` that does not come from a pack."""

    mirror_indices: Ints
    network: LandmarkNetwork


@dataclass(frozen=True)
class Candidate:
    """A verified face, with the crop and the detector's logit from which it was verified."""

    face: Landmarks
    crop: RegionOfInterest
    box_logit: float


@dataclass(frozen=True)
class FaceDetector:
    """Detects faces with BlazeFace and verifies each with the landmark network."""

    sessions: MediaPipeSessions
    spec: LandmarkSpec
    single_pass: bool = False  # accept the first landmark pass if it is confident and its crop is aligned
    # If set, the result for each box of one image, by the box, its logit and `single_pass`.
    candidate_cache: dict[tuple[RegionOfInterest, float, bool], Candidate | None] | None = None

    def detect(self, image: ImagePyramid, min_count: int = 1, *, count_all: bool = False) -> list[Landmarks]:
        """Return the landmarks of the detected faces, largest first.

        The search stops once the `min_count` largest faces are known. With `count_all`, it continues until it has also
        covered all sizes above `BACKGROUND_FACE_FRACTION` of the largest face.
        """
        return [candidate.face for candidate in self._search(image, min_count, count_all, margin=1)]

    def detect_largest(self, image: ImagePyramid, *, count_all: bool) -> list[Landmarks]:
        """Like `detect`, but if it finds several faces and none is large, the first is that of `rank_faces`.

        Only the full-range detector would compare such faces, and it misses many.
        """
        min_large_px = _SHORT_RANGE_MIN_FRACTION * max(image.width, image.height)

        def is_crowd(found: list[Candidate]) -> bool:
            return len(found) > 1 and all(candidate.face.size_px < min_large_px for candidate in found)

        detector = replace(self, candidate_cache={})  # both searches start with the same boxes
        found = detector._search(image, 1, count_all, margin=1, should_stop=is_crowd)
        if is_crowd(found) and (ranked := detector.rank_faces(image, 1, count_all=count_all)):
            others = (ranked if len(ranked) > 1 else found)[1:]  # the count still reports several faces
            return [self.locate_candidate(image, ranked[0]), *(candidate.face for candidate in others)]
        return [candidate.face for candidate in found]

    def count_faces(self, image: ImagePyramid, known_face: Landmarks) -> int:
        """Continue the search that found the largest face, `known_face`, as with `count_all`, and return the count.

        The first pass is not repeated, so the count can omit the other faces of that search.
        """
        return len(self._search(image, 1, True, margin=1, known=[Candidate(known_face, known_face.region, 0.0)]))

    def rank_faces(self, image: ImagePyramid, min_count: int, *, count_all: bool = False) -> list[Candidate]:
        """Like `detect`, but the order of the first `min_count` faces depends on no argument, nor on `single_pass`."""
        return replace(self, single_pass=True)._search(image, min_count, count_all, _RANKING_MARGIN)

    def rank_all_faces(self, image: ImagePyramid, max_count: int) -> list[Candidate]:
        """Return every face in the order of `rank_faces`, or stop as soon as more than `max_count` are found."""
        detector = replace(self, single_pass=True)
        return detector._search(image, max_count + 1, True, math.inf, lambda found: len(found) > max_count)

    def locate_candidate(self, image: ImagePyramid, candidate: Candidate) -> Landmarks:
        """Return the landmarks that `detect` returns for a ranked face."""
        refined = None if self.single_pass else self._verify_face(image, candidate.crop, candidate.box_logit)
        return refined or candidate.face

    def locate_landmarks(self, image: ImagePyramid, region: RegionOfInterest, *, mirrored: bool = False) -> Landmarks:
        """Run the pack's landmark network once on `region`."""
        session = self.sessions.get_landmarker(self.spec.network)
        return locate_landmarks(session, image, region, self.spec.mirror_indices if mirrored else None)

    def refine_landmarks(self, image: ImagePyramid, region: RegionOfInterest) -> Landmarks:
        """Locate the landmarks of the face near `region`, repeating until two consecutive passes agree.

        Alternate passes use a mirrored crop, which averages out part of the network's noise and all of its left-right
        bias.
        """
        previous = self.locate_landmarks(image, region)
        # A misaligned crop distorts the landmarks.
        if previous.logit >= _MIN_RETRY_LOGIT and not _is_aligned_crop(region, previous):
            previous = self.locate_landmarks(image, region := previous.region)
        if self.single_pass and previous.logit >= CONFIDENT_LOGIT and _is_aligned_crop(region, previous):
            return previous
        for mirrored in (True, False, True, False):
            if previous.logit < _MIN_RETRY_LOGIT:
                break
            current = self.locate_landmarks(image, previous.region, mirrored=mirrored)
            if np.abs(current.points - previous.points)[:, :2].mean() < 0.015 * current.size_px:
                return previous.average_with(current) if mirrored else current.average_with(previous)
            previous = current
        return previous

    def _search(
        self,
        image: ImagePyramid,
        min_count: int,
        count_all: bool,
        margin: float,
        should_stop: Callable[[list[Candidate]], bool] = lambda _: False,
        known: Sequence[Candidate] = (),
    ) -> list[Candidate]:
        found, min_box_px, is_ranking = list(known), 0.0, margin > 1
        passes = self._iter_search_passes(image, found, is_ranking=is_ranking)
        for index, (detector, regions, min_detectable_px) in enumerate(passes):
            verify_box = self._verify_tile_box if is_ranking and len(regions) > 1 else self._verify_box
            for tile, detection in _iter_detections(detector, image, [] if known and not index else regions):
                if detection.region.side < min_box_px or not _is_new_face(detection.region, found):
                    continue
                run_checkpoint()
                if (candidate := verify_box(image, detection, tile)) and _is_new_face(candidate.face.region, found):
                    found.append(candidate)
                    if should_stop(found):
                        return found
            found.sort(key=lambda candidate: -candidate.face.size_px)
            if len(found) >= min_count and (last := found[min_count - 1].face).logit >= CONFIDENT_LOGIT / 2:
                background_px = BACKGROUND_FACE_FRACTION * found[0].face.size_px if count_all else math.inf
                if min_detectable_px <= min(last.size_px / margin, background_px):
                    break
                if min_detectable_px <= min(last.size_px, background_px):  # only a larger face still matters
                    min_box_px = _MIN_RANKED_BOX_FRACTION * MARGIN * last.size_px
        return found

    def _verify_box(self, image: ImagePyramid, detection: Detection, tile: RegionOfInterest) -> Candidate | None:
        """Verify a box. A small one is detected again: from an inaccurate box, landmarks can converge incorrectly."""
        box, is_large = detection.region, detection.region.side > _ACCURATE_BOX_FRACTION * tile.side
        if not is_large:
            detection = self._detect_zoomed(image, box, tile.angle, box.side / 4) or detection
        candidate = self._create_candidate(image, detection.region, detection.logit)
        # So can those from a large, weak box. Face Mesh's packs keep their released search.
        is_doubtful = is_large and candidate and candidate.face.logit < CONFIDENT_LOGIT / 2
        if is_doubtful and self.spec.network is LandmarkNetwork.ATTENTION:
            return self._verify_zoomed_box(image, box, tile.angle) or candidate
        return candidate

    def _verify_tile_box(self, image: ImagePyramid, detection: Detection, tile: RegionOfInterest) -> Candidate | None:
        """Verify a box in one of many tiles. Most weak ones are clutter, which the landmarks take long to reject."""
        if detection.logit >= _MIN_CLEAR_BOX_LOGIT:
            return self._verify_box(image, detection, tile)
        return self._verify_zoomed_box(image, detection.region, tile.angle)

    def _verify_zoomed_box(self, image: ImagePyramid, box: RegionOfInterest, angle: float) -> Candidate | None:
        """Return the face in a weak `box` only if a zoomed detection finds it, and one network is confident."""
        zoomed = self._detect_zoomed(image, box, angle, box.side / 3)
        if not zoomed or zoomed.logit < _MIN_ZOOMED_BOX_LOGIT:
            return None
        candidate = self._create_candidate(image, zoomed.region, zoomed.logit)
        if not candidate or candidate.face.logit >= CONFIDENT_LOGIT or zoomed.logit >= _UPRIGHT_BOX_LOGIT:
            return candidate
        is_clear = zoomed.logit >= _MIN_CLEAR_BOX_LOGIT and candidate.face.logit >= CONFIDENT_LOGIT / 2
        return candidate if is_clear and _is_in_box(candidate.crop, candidate.face) else None

    def _create_candidate(self, image: ImagePyramid, box: RegionOfInterest, box_logit: float) -> Candidate | None:
        cache = {} if self.candidate_cache is None else self.candidate_cache
        if (key := (box, box_logit, self.single_pass)) not in cache:
            face = self._verify_face(image, crop := _expand_to_forehead(box), box_logit)
            is_clutter = face is not None and self._is_rotated_clutter(face, box_logit)
            cache[key] = Candidate(face, crop, box_logit) if face and not is_clutter else None
        return cache[key]

    def _is_rotated_clutter(self, face: Landmarks, box_logit: float) -> bool:
        """Few faces are sideways or upside down, so an unclear one with a weak box is more likely a facade."""
        is_rotated_and_unclear = math.cos(face.region.angle) < 0.5 and face.logit < CONFIDENT_LOGIT
        is_released_search = self.spec.network is LandmarkNetwork.FACE_MESH
        return is_rotated_and_unclear and box_logit < _MIN_ROTATED_BOX_LOGIT and not is_released_search

    def _detect_zoomed(
        self, image: ImagePyramid, box: RegionOfInterest, angle: float, max_offset_px: float
    ) -> Detection | None:
        """Detect the face in `box` again, at the size and position at which the detector is most reliable."""
        region = replace(box, side=2 * box.side, angle=angle)
        for detection in detect_boxes(self.sessions.short_range_detector, image, region):
            if math.hypot(detection.region.x - box.x, detection.region.y - box.y) < max_offset_px:
                return detection
        return None

    def _verify_face(self, image: ImagePyramid, region: RegionOfInterest, box_logit: float = 0.0) -> Landmarks | None:
        face = self.refine_landmarks(image, region)
        min_logit = _UPRIGHT_ATTENTION_LOGIT if box_logit >= _UPRIGHT_BOX_LOGIT else _CONCLUSIVE_ATTENTION_LOGIT
        if self.spec.network is LandmarkNetwork.ATTENTION and face.logit < min_logit:
            return self._verify_with_face_mesh(image, region, box_logit, face)
        # The detectors also respond to a rotated face, but report the wrong orientation.
        if _MIN_RETRY_LOGIT <= face.logit < CONFIDENT_LOGIT:
            regions = (replace(region, angle=region.angle + angle) for angle in _RETRY_ANGLES)
            retries = [self.refine_landmarks(image, rotated_region) for rotated_region in regions]
            face = max([face, *retries], key=lambda candidate: candidate.logit)
        return face if face.logit >= _MIN_FACE_LOGIT and face.size_px >= MIN_FACE_PX else None

    def _verify_with_face_mesh(
        self, image: ImagePyramid, box: RegionOfInterest, box_logit: float, face: Landmarks
    ) -> Landmarks | None:
        """Let the Face Mesh network decide whether `box` holds a face, and in which orientation."""
        verifier = replace(self, spec=NetworkSpec(self.spec.mirror_indices, LandmarkNetwork.FACE_MESH))
        if face.logit >= CONFIDENT_LOGIT and verifier.locate_landmarks(image, face.region).logit >= CONFIDENT_LOGIT:
            return face if face.size_px >= MIN_FACE_PX else None
        verified = verifier._verify_face(image, box)
        may_be_occluded = face.logit >= _MIN_RETRY_LOGIT and not (verified and verified.logit >= CONFIDENT_LOGIT)
        if may_be_occluded and (occluded := self._verify_occluded_face(image, box, box_logit, face)):
            return occluded
        return verified and replace(self.refine_landmarks(image, verified.region), logit=verified.logit)

    def _verify_occluded_face(
        self, image: ImagePyramid, box: RegionOfInterest, box_logit: float, face: Landmarks
    ) -> Landmarks | None:
        """Return a face that the attention network and the detector agree on, in its most likely orientation.

        Face Mesh rejects a face behind a mask or a hand. The attention network does not, but it also accepts clutter,
        in which the detector does not find the eyes at the same positions.
        """
        angles = _RETRY_ANGLES if (is_large := box.side >= MARGIN * _MIN_OCCLUDED_FACE_PX) else ()
        rotated = (self.refine_landmarks(image, replace(box, angle=box.angle + angle)) for angle in angles)
        best_score, best = -math.inf, None
        for candidate in (face, *rotated):
            if candidate.logit < _MIN_BOXED_LOGIT or candidate.size_px < MIN_FACE_PX:
                continue
            mesh_logit = locate_landmarks(self.sessions.landmarker, image, candidate.region).logit
            is_boxed = box_logit >= _MIN_CLEAR_BOX_LOGIT and _is_in_box(box, candidate)
            if not (is_boxed and mesh_logit >= _MIN_BOXED_MESH_LOGIT) and not (
                is_large and candidate.logit >= _MIN_OCCLUDED_LOGIT and self._has_detectable_eyes(image, candidate)
            ):
                continue
            score = candidate.logit + mesh_logit + _UPRIGHT_BONUS * math.cos(candidate.region.angle)
            if score > best_score:
                # Face Mesh's logit tells the quality checks that the face is unclear. The floor ends the search.
                best_score, best = score, replace(candidate, logit=max(mesh_logit, CONFIDENT_LOGIT / 2))
        return best

    def _has_detectable_eyes(self, image: ImagePyramid, face: Landmarks) -> bool:
        assert face.irises is not None
        region = replace(face.region, side=1.3 * face.region.side)
        return any(
            detection.logit >= _MIN_OCCLUDED_BOX_LOGIT
            and np.linalg.norm(detection.keypoints[:2] - face.irises[:, 0, :2], axis=1).max()
            < _MAX_EYE_ERROR_FRACTION * face.size_px
            for detection in detect_boxes(self.sessions.short_range_detector, image, region)
        )

    def _iter_search_passes(
        self, image: ImagePyramid, faces: list[Candidate], *, is_ranking: bool
    ) -> Iterator[_SearchPass]:
        """Yield the passes from coarse to fine. The caller appends to `faces` between passes."""
        short_range, full_range = self.sessions.short_range_detector, self.sessions.full_range_detector
        long_side = max(image.width, image.height)
        full_frame = RegionOfInterest((image.width - 1) / 2, (image.height - 1) / 2, long_side)
        yield short_range, [full_frame], _SHORT_RANGE_MIN_FRACTION * long_side
        if not faces:  # a face may fill the whole frame
            yield short_range, [replace(full_frame, side=zoom * long_side) for zoom in (1.6, 2.5)], math.inf
        for side in _list_tile_sides(long_side, is_ranking=is_ranking):
            detector, min_detectable_px, overlap = full_range, _FULL_RANGE_MIN_FRACTION * side, _FULL_RANGE_OVERLAP
            if is_ranking and side < long_side:  # the full-range detector misses many small faces, above all grey ones
                detector, min_detectable_px, overlap = (
                    short_range,
                    _SHORT_RANGE_MIN_FRACTION * side,
                    _SHORT_RANGE_OVERLAP,
                )
            orientation = statistics.mode(found.face.region.orientation for found in faces) if faces else 0.0
            yield detector, _build_tiles(image, side, orientation, overlap), min_detectable_px
            if not faces and min_detectable_px >= _MIN_ROTATED_FRACTION * long_side:
                rotated_tiles = [tile for angle in _RETRY_ANGLES for tile in _build_tiles(image, side, angle, overlap)]
                yield detector, rotated_tiles, min_detectable_px


def _iter_detections(
    detector: ImageSession, image: ImagePyramid, tiles: list[RegionOfInterest]
) -> Iterator[tuple[RegionOfInterest, Detection]]:
    """Yield each box with its tile, in the order of `tiles`, which two cores share if one is spare."""
    detect_tile = partial(detect_boxes, detector, image)
    # The first tile runs alone, because it may decode the pyramid level that all of them sample.
    starts = range(1, len(tiles), _TILES_PER_CHECKPOINT)
    for batch in (tiles[:1], *(tiles[start : start + _TILES_PER_CHECKPOINT] for start in starts)):
        run_checkpoint()
        for tile, detections in zip(batch, map_with_spare_core(detect_tile, batch), strict=True):
            yield from ((tile, detection) for detection in detections)


def _list_tile_sides(long_side: int, *, is_ranking: bool) -> list[float]:
    """Return the side in pixels of each pass's tiles, starting with the whole image."""
    finest_px, max_count = _FINEST_TILES[is_ranking]
    sides = [float(long_side)]
    while sides[-1] > finest_px and sides[-1] * max_count > long_side:
        # One larger step saves the two most expensive passes from being nearly the same.
        is_last = is_ranking and sides[-1] <= 3 * finest_px
        sides.append(min(sides[-1] / 2, finest_px) if is_last else sides[-1] / 2)
    return sides


def _expand_to_forehead(box: RegionOfInterest) -> RegionOfInterest:
    """Raise and enlarge a detector box by its mean difference from the crop that the landmarks define."""
    side, offset = 1.07 * box.side, 0.035 * box.side
    x, y = box.x + offset * math.sin(box.angle), box.y - offset * math.cos(box.angle)
    return RegionOfInterest(x, y, side, box.angle)


def _is_aligned_crop(region: RegionOfInterest, face: Landmarks) -> bool:
    centre_error, side_error, angle_error = region.measure_errors(face.region)
    return centre_error < 0.06 and side_error < 0.07 and angle_error < 0.15


def _is_in_box(box: RegionOfInterest, face: Landmarks) -> bool:
    centre_error, side_error, angle_error = box.measure_errors(face.region)
    return centre_error < 0.12 and side_error < 0.3 and angle_error < 0.25


def _build_tiles(image: ImagePyramid, side: float, angle: float, overlap: float) -> list[RegionOfInterest]:
    """Return square tiles that cover the image and overlap by more than the size of a face that larger tiles miss."""

    def compute_centres(length: int) -> list[float]:
        count = 1 + math.ceil(max(length - side, 0) / ((1 - overlap) * side))
        return [(length - 1) / 2] if count == 1 else list(np.linspace(side / 2, length - side / 2, count))

    rows, columns = compute_centres(image.height), compute_centres(image.width)
    return [RegionOfInterest(x, y, side, angle) for y in rows for x in columns]


def _is_new_face(region: RegionOfInterest, found: list[Candidate]) -> bool:
    faces = [candidate.face for candidate in found]
    distances = (math.hypot(region.x - face.region.x, region.y - face.region.y) for face in faces)
    return all(d > 0.5 * max(face.size_px, region.side / MARGIN) for d, face in zip(distances, faces, strict=True))

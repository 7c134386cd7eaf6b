"""The full search for faces is slow, so frames without a face rarely run it."""

import cv2
import pytest

from depth_service.detection.detector import FaceDetector
from depth_service.detection.tracking import FaceTracker
from depth_service.embedding.person_check import FrameSampler
from depth_service.io.pyramid import ImagePyramid
from testkit.clips import compose_frame, make_portrait

FACE, EMPTY = (ImagePyramid.from_pixels(compose_frame(*layers)) for layers in ([(make_portrait(), 240)], []))


@pytest.fixture
def detector(engine):
    return FaceDetector(engine.default.sessions, engine.default.pack.landmarks)


@pytest.fixture
def searched_images(monkeypatch):
    """The image of each full search. It finds a face only in `FACE`."""
    images, detect = [], FaceDetector.detect

    def record_search(detector, image, *args, **kwargs):
        images.append(image)
        return detect(detector, image, *args, **kwargs) if image is FACE else []

    monkeypatch.setattr(FaceDetector, "detect", record_search)
    return images


def test_clutter_is_searched_at_intervals_and_does_not_delay_a_clearer_face(detector, searched_images):
    clutter = ImagePyramid.from_pixels(compose_frame((cv2.GaussianBlur(make_portrait(), (0, 0), 4), 240)))
    tracker = FaceTracker(detector, 0)
    assert not any(tracker.track(clutter) for _ in range(20))
    assert len(searched_images) == 3  # in frames 0, 1 and 16
    assert tracker.track(FACE)


def test_person_check_searches_only_after_the_track_has_started(detector, searched_images):
    sampler, (face,) = FrameSampler(detector), detector.detect(FACE)
    for image, tracked_face in [(EMPTY, None)] * 9 + [(FACE, face)] + [(EMPTY, None)] * 4:
        sampler.add_frame(image, tracked_face)
    assert searched_images == [FACE, EMPTY]  # the call above, and frame 12

"""The search for every face of a crowd, and the camera that they share."""

from contextvars import copy_context
from functools import partial

import cv2
import numpy as np
import pytest

from depth_service.pipelines.groups import Group, reconstruct_group
from depth_service.quality.messages import format_warnings
from rilievo.errors import TooLargeError
from rilievo.schemas.faces import FitOptions
from rilievo.server.cores import has_spare_core
from testkit.altered_faces import add_mask
from testkit.crowds import Cutout, compose_group, match_placements, scatter_faces
from testkit.fits import read_london_photos
from tests.groups.photos import get_group_photo, load_cutout

SIZE = 900, 700
BACKGROUND = np.full((*SIZE[::-1], 3), 140, np.uint8)


def convert_to_grey(cutout):
    grey = cv2.cvtColor(cutout.pixels, cv2.COLOR_RGBA2GRAY)
    return Cutout(np.dstack([grey, grey, grey, cutout.pixels[..., 3]]))


def test_small_grey_faces_are_all_found_in_the_order_of_their_indices(engine):
    placements = scatter_faces(np.random.default_rng(0), SIZE, [150, 90, 88, *[40] * 9])
    photo = compose_group(BACKGROUND, [convert_to_grey(load_cutout(index % 6)) for index in range(12)], placements)
    group, quality = reconstruct_group(engine.default, [photo], FitOptions(detail=False), texture=False)
    matches = match_placements([face.views[0].box for face in group.results.values()], placements)
    assert sorted(matches) == list(range(12))
    for index in (1, 2, 7):
        result = engine.default.reconstruct([photo], FitOptions(face=index, detail=False), texture=False)
        assert match_placements([result.face.views[0].box], placements) == [matches[index]]
    warnings = dict(zip(quality.codes, format_warnings(quality), strict=True))
    assert warnings["small_face"].startswith("Face 3 (also 4, 5, 6, 7, 8, 9, 10, 11): the face is")


def test_small_masked_faces_are_found_upright(engine):
    masks = [partial(add_mask, colour=colour) for colour in ((238, 238, 240), (30, 30, 34), (150, 195, 225))]
    cutouts = [Cutout.from_photo(*read_london_photos(index, "front"), alter=mask) for index, mask in enumerate(masks)]
    placements = scatter_faces(np.random.default_rng(0), SIZE, [110, 90, 70, *[44] * 6])
    group = Group.detect(engine.default, [compose_group(BACKGROUND, cutouts * 3, placements)], FitOptions())
    regions = [observation.landmarks.region for observation in group.observations]
    assert sorted(match_placements([(region.x, region.y) * 2 for region in regions], placements)) == list(range(9))
    assert max(abs(region.angle) for region in regions) < 0.6


def test_default_face_is_index_0_although_the_short_search_misses_it(engine):
    placements = scatter_faces(np.random.default_rng(2), SIZE, [66, 58, 57, 56, 56])
    cutouts = [convert_to_grey(load_cutout(0)), *map(load_cutout, range(1, 5))]
    photo = compose_group(BACKGROUND, cutouts, placements)
    for face in (None, 0):
        result = engine.default.reconstruct([photo], FitOptions(face=face), texture=False)
        assert match_placements([result.face.views[0].box], placements) == [0]
        assert ("multiple_faces" in result.quality.codes) == (face is None)


def test_spare_core_does_not_change_the_faces(engine):
    def detect_points(is_spare):
        has_spare_core.set(is_spare)
        group = Group.detect(engine.default, [get_group_photo()], FitOptions())
        return [observation.landmarks.points for observation in group.observations]

    np.testing.assert_array_equal(*(copy_context().run(detect_points, is_spare) for is_spare in (False, True)))


@pytest.mark.parametrize("focal_px", [450, 900])
def test_focal_length_is_estimated_from_the_stretch_of_the_faces(engine, focal_px):
    placements = scatter_faces(np.random.default_rng(1), SIZE, [70] * 6, spacing=3)
    photo = compose_group(BACKGROUND, list(map(load_cutout, range(6))), placements, focal_px)
    assert Group.detect(engine.default, [photo], FitOptions()).options.focal_px == pytest.approx(focal_px, rel=0.25)


def test_photo_with_too_many_faces_is_rejected(engine):
    assert len(Group.detect(engine.default, [get_group_photo()], FitOptions(), max_count=3).observations) == 3
    with pytest.raises(TooLargeError, match="more than 2 faces"):
        Group.detect(engine.default, [get_group_photo()], FitOptions(), max_count=2)

"""Small composites of London portraits, whose faces have known positions."""

import itertools
from functools import cache

import cv2
import numpy as np

from depth_service.pipelines.groups import reconstruct_group
from rilievo.schemas.faces import FitOptions
from testkit.crowds import Cutout, Placement, compose_group
from testkit.engines import get_shared_engine
from testkit.fits import read_london_photos

PLACEMENTS = [Placement(620, 200, 170, 5), Placement(160, 240, 130, -10), Placement(380, 130, 100)]


@cache
def load_cutout(person, view="front", expression="neutral"):
    return Cutout.from_photo(*read_london_photos(person, view, expression=expression))


def compose_photo(*cutouts):
    return compose_group(np.full((400, 800, 3), 150, np.uint8), cutouts, PLACEMENTS[: len(cutouts)])


@cache
def get_group_photo():
    return compose_photo(*map(load_cutout, range(3)))


@cache
def get_photo_with_bad_fit():
    """Return a photo whose face 1 is sheared so far that it is detected, but that no face shape fits it.

    Only a narrow range of shears does both, and that range depends on the networks.
    """
    y, x = np.mgrid[:512, :512].astype(np.float32)
    for person, shear in itertools.product((1, 3, 4), np.float32([-0.36, -0.34, -0.38, -0.32, 0.32, 0.34])):
        columns, rows = x + shear * (y - 256), y + shear * (x - 256)
        sheared = Cutout(cv2.remap(load_cutout(person).pixels, columns, rows, cv2.INTER_LINEAR))
        photo = compose_photo(load_cutout(0), sheared, load_cutout(2))
        group, _ = reconstruct_group(get_shared_engine().default, [photo], FitOptions(), texture=False)
        if [face.face for face in group.manifest.rejected] == [1]:
            return photo
    raise AssertionError("No shear gives a face that is detected and rejected.")

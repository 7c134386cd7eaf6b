"""The teeth and the oral cavity in the GLB of a face's sequence."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from depth_service.export.novel_view import render_view
from depth_service.pipelines.video import VideoPipeline
from rilievo.io.meshes.animation import Animation
from rilievo.io.meshes.readers import read_sequence
from rilievo.schemas.blendshapes import BLENDSHAPE_NAMES
from rilievo.schemas.sequences import SequenceOptions
from testkit.engines import get_shared_engine
from testkit.fits import add_occluder, read_london_photos
from testkit.gltf import read_accessor, read_document, validate_gltf
from testkit.overlays import merge_overlay
from testkit.photos import encode_image

MOUTH = np.s_[300:390, 190:322]  # rows and columns of a 512-pixel frontal view


def fit_expressions(*expressions, occluder=None):
    """Return the animation of one person's frontal photos, after a round trip through its stored form."""
    photos = (read_london_photos(1, "front", expression=expression)[0] for expression in expressions)
    frames = [encode_image(Image.open(io.BytesIO(photo)).reduce(2)) for photo in photos]
    frames = [add_occluder(frame, occluder) for frame in frames] if occluder else frames
    files, options = [(f"{index}.jpg", frame) for index, frame in enumerate(frames)], SequenceOptions(format="glb")
    return Animation.decode(VideoPipeline(get_shared_engine(), files, options, is_video=False).finish()[0].encode())


@pytest.fixture(scope="module")
def smile():
    return fit_expressions("neutral", "smiling")


def test_teeth_show_in_the_smile_and_not_on_closed_lips(smile):
    rig = merge_overlay(smile.rig)

    def count_tooth_pixels(weights):
        view = render_view(replace(rig.mesh, vertices=rig.compute_vertices(weights)), 0, 0, 0, 512)
        red, green, _ = view[MOUTH][..., :3].astype(int).transpose(2, 0, 1)
        return ((green > 190) & (red - green < 13)).sum()

    closed_count, smile_count = map(count_tooth_pixels, smile.blendshapes)
    assert smile_count > 500
    assert closed_count < 20


def test_glb_animates_the_mouth_as_a_child_that_the_reader_omits(smile):
    npz, glb = (b"".join(smile.iter_chunks(file_format)) for file_format in ("npz", "glb"))
    assert validate_gltf(glb) == []
    document = read_document(glb)
    face, mouth = document["nodes"]
    assert (face["name"], face["children"], mouth["name"], len(document["images"])) == ("face", [1], "mouth", 1)
    (animation,) = document["animations"]
    (channel,) = (channel for channel in animation["channels"] if channel["target"]["node"] == 1)
    weights = read_accessor(glb, document, animation["samplers"][channel["sampler"]]["output"])
    np.testing.assert_array_equal(weights.reshape(2, -1), smile.blendshapes)
    from_npz, from_glb = (read_sequence([("", data)]).vertices for data in (npz, glb))
    np.testing.assert_allclose(1000 * from_glb, from_npz, atol=1e-3)


def test_sequence_with_closed_lips_has_only_the_face():
    glb = b"".join(fit_expressions("neutral", "neutral").iter_chunks("glb"))
    assert [mesh["name"] for mesh in read_document(glb)["meshes"]] == ["face"]


def test_mouth_behind_a_mask_stays_at_rest():
    animation = fit_expressions("smiling", "smiling", occluder="a mask")
    is_mouth_shape = [name.startswith(("jaw", "mouth")) for name in BLENDSHAPE_NAMES]
    assert animation.found.all()
    assert not animation.blendshapes[:, is_mouth_shape].any()

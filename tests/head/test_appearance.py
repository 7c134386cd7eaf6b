"""What the photos contribute to a head: the colours of its texture, and the outline in side views."""

import io
from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw

from depth_service.export.novel_view import render_view
from depth_service.head.atlas import MOUTH_BOX, get_pixel_slices, sample_texture
from depth_service.head.builder import HeadBuilder
from depth_service.head.model import load_head_model
from rilievo.io.meshes.export import decode_texture
from rilievo.schemas.faces import FitOptions
from testkit.engines import get_shared_engine
from testkit.fits import add_occluder, read_london_photos
from testkit.photos import encode_image

DARK_HAIRED, BALD, FAIR_HAIRED = 2, 13, 49  # indices of London people


def fit_face(*photos, texture=True):
    return get_shared_engine().default.reconstruct(photos, FitOptions(), texture=texture, for_head=True).face


def build_head(face):
    return HeadBuilder(face, get_shared_engine().default.sessions.segmenter).build_mesh()


def remove_crops(face):
    """Return `face` as an earlier release cached it."""
    return replace(face, views=tuple(replace(view, crop=None) for view in face.views))


def get_occiput_colour(mesh):
    return np.median(render_view(mesh, 180, 0, 0, 64)[16:26, 27:37, :3], axis=(0, 1))


def test_texture_has_the_hair_but_neither_the_backdrop_nor_a_seam():
    pixels = np.array(Image.open(io.BytesIO(read_london_photos(DARK_HAIRED, "front")[0])).reduce(2))
    for corner in ((0, 0), (len(pixels) - 1, 0)):
        cv2.floodFill(pixels, None, corner, (60, 200, 60), (45,) * 3, (45,) * 3, cv2.FLOODFILL_FIXED_RANGE)
    face, model = fit_face(encode_image(Image.fromarray(pixels))), load_head_model()
    mesh = build_head(face)
    atlas = decode_texture(mesh.texture).astype(int)
    assert (atlas[..., 1] - atlas[..., 0] > 15).mean() < 1e-4
    assert get_occiput_colour(mesh).max() < 60

    # The colour is the same one texel to each side of the face's outline.
    edges = mesh.triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    is_inferred = np.isin(model.point_indices, model.inferred_indices)[edges]
    on_outline, outside = mesh.texture.uv[edges[(is_inferred == (False, True)).all(axis=1)].T]
    steps = (outside - on_outline) / np.linalg.norm(outside - on_outline, axis=1, keepdims=True) / len(atlas)
    inner, outer = sample_texture(atlas.astype(np.uint8), np.array([on_outline - steps, on_outline + steps]))
    assert np.median(np.abs(inner.astype(int) - outer)) < 3
    assert get_occiput_colour(build_head(remove_crops(face))).max() < 80  # from the eyebrows


def test_bald_scalp_has_the_colour_of_skin():
    red, _, blue = get_occiput_colour(build_head(fit_face(*read_london_photos(BALD, "front"))))
    assert red > max(110, blue + 10)


def test_mask_does_not_change_the_colour_of_the_scalp():
    photo = encode_image(Image.open(io.BytesIO(*read_london_photos(BALD, "front"))).reduce(2))
    heads = (build_head(fit_face(data)) for data in (add_occluder(photo, "a mask"), photo))
    np.testing.assert_allclose(*(render_view(head, 0, 0, 0, 64)[12:16, 28:36].mean((0, 1)) for head in heads), rtol=0.1)


def test_teeth_do_not_glow_in_an_underexposed_photo():
    image = Image.open(io.BytesIO(*read_london_photos(DARK_HAIRED, "front"))).reduce(2).point(lambda level: level // 8)
    atlas = decode_texture(build_head(fit_face(encode_image(image))).texture)
    assert np.percentile(atlas[get_pixel_slices(MOUTH_BOX, len(atlas))], 99) < 80


def test_head_of_grey_photo_is_grey():
    photo = Image.open(io.BytesIO(read_london_photos(DARK_HAIRED, "front")[0])).reduce(2).convert("L")
    side_view = render_view(build_head(fit_face(encode_image(photo))), 80, 0, 0, 128)
    assert np.ptp(side_view[..., :3], axis=2).max() <= 3


def test_each_iris_has_its_own_colour():
    (photo,) = read_london_photos(DARK_HAIRED, "front")
    image, view = Image.open(io.BytesIO(photo)), fit_face(photo, texture=False).views[0]
    expected_colours = {"eye_left": (60, 100, 150), "eye_right": (70, 110, 50)}
    radius_px = 5.6 * view.camera.focal_px / view.pose.translation[2]
    for pupil, colour in zip(view.expression.pupils_px.tolist(), expected_colours.values(), strict=True):
        ImageDraw.Draw(image).circle(pupil, radius_px, colour)
        ImageDraw.Draw(image).circle(pupil, radius_px / 3, (10, 10, 10))
    mesh = build_head(fit_face(encode_image(image)))
    colours = sample_texture(decode_texture(mesh.texture), mesh.texture.uv[None])[0]
    for part in mesh.parts[1:3]:
        vertices = mesh.vertices[rows := slice(*part.vertex_range)]
        radii_mm = np.linalg.norm(vertices - vertices[vertices[:, 2].argmax()], axis=1)
        iris = colours[rows][(radii_mm > 3) & (radii_mm < 4.8)]
        np.testing.assert_allclose(iris.mean(axis=0), expected_colours[part.name], rtol=0.25)


@pytest.mark.parametrize("person", [BALD, FAIR_HAIRED])
def test_side_photo_moves_the_head_to_bare_skin_but_not_to_hair(person):
    face, model = fit_face(*read_london_photos(person, "front", "left_profile"), texture=False), load_head_model()
    regressed = build_head(remove_crops(face))
    offsets_mm = build_head(face).vertices - regressed.vertices
    x, y, z = model.mean[model.point_indices].T
    assert not offsets_mm[model.point_indices < len(face.neutral)].any()
    if person == BALD:  # his nape is much thicker than his face predicts
        assert offsets_mm[(np.abs(x) < 10) & (np.abs(y + 30) < 15) & (z < -150), 2].mean() < -5
    else:  # her hair is 2 cm above the scalp
        assert offsets_mm[y > 130, 1].mean() < 4


def test_side_photo_whose_mask_lacks_the_back_of_the_head_does_not_shrink_it():
    front, profile = read_london_photos(DARK_HAIRED, "front", "left_profile")
    view, image = fit_face(front, profile, texture=False).views[1], Image.open(io.BytesIO(profile))
    # The backdrop replaces everything behind the ear, as if the hair had its colour.
    ear_x, behind_x = view.camera.to_screen(np.array([(0, 0, -140.0), (0, 0, -400.0)]), view.pose)[:, 0]
    left, right = sorted((ear_x, behind_x))
    ImageDraw.Draw(image).rectangle((left, 0, right, image.height), image.getpixel((5, 5)))
    face = fit_face(front, encode_image(image), texture=False)
    assert np.abs(build_head(face).vertices - build_head(remove_crops(face)).vertices).max() < 1

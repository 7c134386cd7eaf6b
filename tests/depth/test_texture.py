"""Textures of turned, smiling, blinking and differently exposed photos."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image

from rilievo.errors import InvalidRequestError
from rilievo.io.meshes.export import decode_texture
from rilievo.io.packs import DEFAULT_FACE_PACK, load_builtin_pack, read_pack, write_pack
from rilievo.schemas.blendshapes import BLENDSHAPE_NAMES
from rilievo.schemas.faces import FitOptions
from testkit.backdrops import load_with_backdrop_mask, replace_backdrop
from testkit.engines import get_shared_engine
from testkit.fits import add_occluder, read_london_photos
from testkit.payloads import load_numpy
from testkit.photos import encode_image, load_sample_image
from testkit.requirements import get_shared_path

# Rows and columns of a 512-pixel texture.
MOUTH, EYES = np.s_[345:375, 190:322], np.s_[110:150, 120:392]
CHEEKS = np.s_[220:330, 70:130], np.s_[220:330, 382:442]


def fit_face(*photos, model=DEFAULT_FACE_PACK):
    pipeline = get_shared_engine().get_pipeline(load_builtin_pack(model).sha256)
    return pipeline.reconstruct(photos, FitOptions(check_person=False), texture=True).face


def resize_texture(pixels):
    return cv2.resize(pixels, (512, 512), interpolation=cv2.INTER_AREA).astype(float)


def fit_texture(*photos, **options):
    return resize_texture(decode_texture(fit_face(*photos, **options).texture))


def read_small_photo(person, view, expression="neutral", gains=1.0):
    pixels, _ = load_with_backdrop_mask(*read_london_photos(person, view, expression=expression))
    return encode_image(Image.fromarray((pixels * np.array(gains)).clip(0, 255).astype(np.uint8)))


def measure_white_fraction(texture, region):
    """Return the fraction of `region` that is much bluer than the cheeks, as teeth and sclera are on dark skin."""
    return np.mean(texture[region][..., 2] > 1.7 * np.median(texture[CHEEKS[0]][..., 2]))


@pytest.mark.parametrize("model", [DEFAULT_FACE_PACK, "face-1"])
@pytest.mark.parametrize("view", ["front", "left_3quarter"])
def test_texture_does_not_show_the_backdrop(view, model):
    for person in (1, 9, 25):
        texture = fit_texture(replace_backdrop(*read_london_photos(person, view), (40, 200, 60)), model=model)
        assert np.mean(texture[..., 1] > texture[..., 0] + 10) < 0.0005


def test_unseen_cheek_has_the_colour_and_detail_of_the_seen_one():
    texture = fit_texture(*read_london_photos(12, "right_3quarter"))
    seen, unseen = (texture[region] for region in CHEEKS)
    np.testing.assert_allclose(unseen.mean(axis=(0, 1)), seen.mean(axis=(0, 1)), rtol=0.08)
    details = [(cheek - cv2.GaussianBlur(cheek, (0, 0), 3)).ravel() for cheek in (seen, unseen[:, ::-1])]
    assert np.corrcoef(details)[0, 1] > 0.8


def test_turned_photo_gives_nearly_the_texture_of_three_photos():
    photos = [read_small_photo(5, view) for view in ("front", "left_3quarter", "right_3quarter")]
    maps = [np.log(fit_texture(*inputs)[140:440, 80:432].mean(axis=2)) for inputs in (photos, photos[1:2])]
    expected, actual = (cv2.GaussianBlur(values, (0, 0), 5) for values in maps)
    assert np.std(actual - expected) < 0.7 * np.std(expected)


def test_grey_photo_gives_a_grey_texture():
    photo = Image.open(io.BytesIO(read_small_photo(2, "left_3quarter", "smiling"))).convert("L")
    assert np.ptp(fit_texture(encode_image(photo)), axis=2).max() <= 2


def test_exposure_and_white_balance_match_the_most_frontal_photo():
    front, left = (read_small_photo(3, view) for view in ("front", "left_3quarter"))
    tinted = read_small_photo(3, "left_3quarter", gains=(0.6, 0.7, 0.9))
    expected, actual = (fit_texture(photo, front)[CHEEKS[1]].mean(axis=(0, 1)) for photo in (left, tinted))
    np.testing.assert_allclose(actual, expected, rtol=0.04)


def test_teeth_appear_only_on_the_open_mouth(api):
    smiling, neutral = (read_small_photo(16, "front", expression) for expression in ("smiling", "neutral"))
    for photos, index in (([smiling], 0), ([neutral, smiling], 1)):
        files = [("image", photo) for photo in photos]
        face_id = api.post("/v1/faces?check_person=false", files=files).json()["id"]
        options = [{"format": "npz", "photo": index, "expression": name} for name in ("seen", "neutral")]
        responses = (api.get(f"/v1/faces/{face_id}/mesh", params=params) for params in options)
        seen, closed = (resize_texture(load_numpy(response)["texture"]) for response in responses)
        assert measure_white_fraction(seen, MOUTH) > 0.15
        assert measure_white_fraction(closed, MOUTH) < 0.03


def test_mask_is_replaced_by_skin_and_the_mouth_is_at_rest():
    photo = read_small_photo(16, "front", "smiling")
    face = fit_face(add_occluder(photo, "a mask"))
    texture, expected = resize_texture(decode_texture(face.texture)), fit_texture(photo)
    assert (texture[..., 2] > texture[..., 0] + 20).mean() < 1e-3  # the mask is blue
    np.testing.assert_allclose(*(values[CHEEKS[0]].mean(axis=(0, 1)) for values in (texture, expected)), rtol=0.25)
    weights = dict(zip(BLENDSHAPE_NAMES, face.views[0].expression.blendshapes, strict=True))
    assert not any(weight for name, weight in weights.items() if name.startswith(("jaw", "mouth")))


def test_sunglasses_are_omitted_only_if_another_photo_shows_the_eyes():
    front = add_occluder(read_small_photo(5, "front"), "sunglasses")
    assert np.median(fit_texture(front)[EYES]) < 40
    assert np.median(fit_texture(front, read_small_photo(5, "left_3quarter"))[EYES]) > 110


def test_neutral_texture_of_closed_eyes_has_irises():
    face = fit_face(get_shared_path("data/failing/eyes-closed.jpg").read_bytes())
    seen, neutral = (resize_texture(decode_texture(texture)) for texture in (face.views[0].texture, face.texture))
    template = get_shared_engine().default.pack.template
    columns, rows = np.rint(template.pupils.interpolate(template.uv) * (512, -512) + (0, 512)).astype(int).T
    assert (neutral[rows, columns, 0] < 0.6 * np.median(neutral[CHEEKS[0]][..., 0])).all()
    assert np.abs(seen - neutral)[EYES].mean() > 5 * np.abs(seen - neutral)[CHEEKS[0]].mean()


def test_cropped_side_of_the_face_is_filled_with_skin():
    image = load_sample_image()
    left, _, right, _ = fit_face(encode_image(image)).views[0].box
    texture = fit_texture(encode_image(image.crop((left + (right - left) // 5, 0, image.width, image.height))))
    np.testing.assert_allclose(*(texture[region].mean(axis=(0, 1)) for region in CHEEKS), rtol=0.2)


@pytest.mark.parametrize(
    "arrays",
    [
        {"texture_mean": np.zeros((3, 64, 64))},
        {"texture_mean": np.full((3, 128, 128), 100.0)},
        {"texture_components": np.zeros((65, 128, 128), np.float16)},
        {"contour_noise": np.ones(7)},
    ],
)
def test_pack_with_invalid_array_is_rejected(engine, arrays):
    pack = load_builtin_pack(DEFAULT_FACE_PACK)
    with pytest.raises(InvalidRequestError, match=next(iter(arrays))):
        engine.load_pack(read_pack(write_pack(pack.manifest, {**pack.arrays, **arrays}, pack.networks)))

"""Face detection at any position, size and orientation, and its quality warnings."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image, ImageEnhance

from depth_service.detection.detector import FaceDetector
from depth_service.io.images import decode_image
from depth_service.quality.messages import format_warnings
from rilievo.errors import BadFitError, NoFaceError
from testkit.fits import add_occluder, compute_aligned_error_mm, fit_neutral_shape, fit_photos, read_london_photos
from testkit.photos import encode_image, load_sample_image
from testkit.requirements import get_shared_path
from testkit.tracking_clips import read_video_frames

IMAGE = load_sample_image()


@pytest.fixture(scope="module")
def baseline():
    return fit_photos(encode_image(IMAGE)).face.views[0]


def compose_scene(size, *layout):
    """Return an encoded image with the sample pasted at each (left, top, zoom) on a plain background."""
    canvas = Image.new("RGB", size, (130, 145, 160))
    for left, top, zoom in layout:
        canvas.paste(IMAGE.resize((round(zoom * IMAGE.width), round(zoom * IMAGE.height))), (left, top))
    return encode_image(canvas)


def get_warning_text(photo):
    return " ".join(format_warnings(fit_photos(photo).quality))


def get_box_centre(box):
    return np.reshape(box, (2, 2)).mean(axis=0)


@pytest.mark.parametrize("detail", [True, False])
@pytest.mark.parametrize("degrees", [90, 180, 270, 35])
def test_rotated_photo_without_exif_gives_the_same_shape(degrees, detail):
    (baseline,) = fit_photos(encode_image(IMAGE), detail=detail).face.views
    (view,) = fit_photos(encode_image(IMAGE.rotate(degrees, expand=True)), detail=detail).face.views
    assert (view.pose.euler_degrees[2] - degrees + 180) % 360 - 180 == pytest.approx(0, abs=4)
    assert compute_aligned_error_mm(view.vertices, baseline.vertices) < 1.5


def test_face_filling_the_frame_is_detected(baseline):
    left, top, right, bottom = baseline.box
    (view,) = fit_photos(encode_image(IMAGE.crop((left + 10, top + 50, right - 10, bottom)))).face.views
    assert compute_aligned_error_mm(view.vertices, baseline.vertices) < 1.5


@pytest.mark.parametrize("corner", [(30, 20), (1930, 1400), (3880, 2870), (1000, 700), (1818, 2555), (700, 2200)])
def test_40_px_face_in_large_photo_is_detected_with_a_warning(baseline, corner):
    zoom = 40 / (baseline.box[2] - baseline.box[0])
    result = fit_photos(compose_scene((4000, 3000), (*corner, zoom)))
    expected_centre = corner + zoom * get_box_centre(baseline.box)
    np.testing.assert_allclose(get_box_centre(result.face.views[0].box), expected_centre, atol=2.5)
    assert ["pixels across" in warning for warning in format_warnings(result.quality)] == [True]


def test_weak_box_around_a_hand_at_the_chin_does_not_displace_the_face():
    frame = read_video_frames(get_shared_path("data/videos/intel/thanks.mkv"))[23]
    result = fit_photos(encode_image(Image.fromarray(frame)))
    np.testing.assert_allclose(get_box_centre(result.face.views[0].box), (313, 97), atol=6)
    assert "low_confidence" not in result.quality.codes


def test_faces_are_indexed_in_descending_size(baseline):
    layout = [(900, 100, 0.6), (20, 300, 0.4), (500, 50, 0.25)]
    photo = compose_scene((1400, 800), *layout)
    assert fit_photos(photo, count_faces=True).capture.observations[0].face_count == 3
    for index, (*corner, zoom) in enumerate(layout):
        box = fit_photos(photo, face=index).face.views[0].box
        np.testing.assert_allclose(get_box_centre(box), corner + zoom * get_box_centre(baseline.box), atol=8)
    with pytest.raises(NoFaceError, match="3 face"):
        fit_photos(photo, face=3)


@pytest.mark.parametrize("brightness", [0.25, 0.06])
def test_underexposed_photo_gives_the_same_shape(baseline, brightness):
    (view,) = fit_photos(encode_image(ImageEnhance.Brightness(IMAGE).enhance(brightness))).face.views
    assert compute_aligned_error_mm(view.vertices, baseline.vertices) < 1.2


@pytest.mark.parametrize("degrees", [20, -30, 45])
def test_shape_is_invariant_to_roll(degrees):
    upright = Image.open(io.BytesIO(*read_london_photos(0, "front")))
    photos = (encode_image(upright.rotate(angle, Image.Resampling.BICUBIC)) for angle in (0, degrees))
    assert compute_aligned_error_mm(*map(fit_neutral_shape, photos)) < 0.5


@pytest.mark.parametrize(("name", "part"), [("sunglasses", "eyes"), ("a mask", "nose and mouth"), ("a hand", "mouth")])
def test_occluded_feature_is_named_in_a_warning(name, part):
    assert f"the {part} cannot be seen" in get_warning_text(add_occluder(encode_image(IMAGE), name))


@pytest.mark.parametrize(("person", "view"), [(0, "front"), (3, "left_3quarter")])
def test_large_face_behind_a_mask_is_found(person, view):
    (photo,) = read_london_photos(person, view)
    expected = fit_photos(photo).capture.observations[0].landmarks
    result = fit_photos(add_occluder(photo, "a mask"))
    errors_px = np.linalg.norm((result.capture.observations[0].landmarks.points - expected.points)[:, :2], axis=1)
    assert errors_px.mean() < 0.08 * expected.size_px
    assert "occluded" in result.quality.codes


def test_irises_match_annotated_pupils_in_plain_and_mirrored_passes(engine):
    detector = FaceDetector(engine.default.sessions, engine.default.pack.landmarks)
    with np.load(get_shared_path("data/london/landmarks189.npz")) as annotations:
        pupils = annotations["points"][0, :2]
    image = decode_image(*read_london_photos(0, "front"), "The image")
    (face,) = detector.detect(image)
    plain, mirrored = (detector.locate_landmarks(image, face.region, mirrored=flag) for flag in (False, True))
    assert np.abs(face.irises[:, 0, :2] - pupils).max() < 0.01 * face.size_px
    assert np.abs(plain.irises - mirrored.irises)[..., :2].max() < 0.01 * face.size_px
    assert (face.irises[:, 1, 0] > face.irises[:, 3, 0]).all()


def test_face_1_keeps_the_face_mesh_network(engine):
    detector = FaceDetector(engine.default.sessions, engine.get_dictionary_base().pack.landmarks)
    image = decode_image(encode_image(IMAGE), "The image")
    (face,) = detector.detect(image)
    assert face.irises is None


@pytest.mark.parametrize("size", [(1, 1), (7, 900), (3000, 2), (500, 500)])
def test_noise_image_of_any_size_raises_no_face(size):
    noise = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    with pytest.raises(NoFaceError):
        fit_photos(encode_image(Image.fromarray(noise)))


def test_landscape_photos_raise_no_face():
    for path in sorted(get_shared_path("data/formats/exif-orientation").glob("*.jpg"))[:2]:
        with pytest.raises(NoFaceError):
            fit_photos(path.read_bytes())


@pytest.mark.parametrize(("name", "shift_px"), [("hall", 96), ("sunset", 128)])
def test_scene_that_resembles_a_sideways_face_raises_no_face(name, shift_px):
    radiance = cv2.imread(str(get_shared_path(f"data/envmaps/{name}.hdr")), cv2.IMREAD_UNCHANGED)[..., ::-1]
    pixels = np.roll(cv2.convertScaleAbs(255 * (radiance / (4 * radiance.mean())) ** 0.45), shift_px, axis=1)
    with pytest.raises(NoFaceError):
        fit_photos(encode_image(Image.fromarray(pixels).resize((640, 480), Image.Resampling.BICUBIC)))


def test_face_cropped_by_image_border_has_a_warning(baseline):
    left, _, right, _ = baseline.box
    photo = encode_image(IMAGE.crop((left + (right - left) // 4, 0, *IMAGE.size)))
    assert "outside the photo" in get_warning_text(photo)


def test_stretched_photo_has_a_warning():
    assert "stretched" in get_warning_text(encode_image(IMAGE.resize((3 * IMAGE.width // 2, IMAGE.height))))


@pytest.mark.parametrize("view", ["left_profile", "right_profile"])
def test_single_profile_photo_raises_bad_fit(view):
    with pytest.raises(BadFitError, match="from the front"):
        fit_photos(*read_london_photos(0, view))

"""The landmarks, the values and the dependence of their errors on the evidence."""

from dataclasses import replace

import numpy as np
import pytest
import trimesh

from depth_service.api.measurements import get_locator, measure_capture, measure_face
from depth_service.api.records import build_fit_record
from rilievo.io.packs import load_builtin_pack
from rilievo.schemas.faces import FitOptions
from rilievo.schemas.measurements import CaptureMeasurementOptions
from testkit.engines import get_shared_engine
from testkit.fits import add_occluder, fit_photos, read_london_photos
from testkit.photos import encode_image, load_sample_image, read_sample_photo
from testkit.requirements import get_shared_path
from testkit.scans import generate_face


def measure_files(field, *files, sha256=None, **options):
    named_files = [("", data) for data in files]
    return measure_capture(get_shared_engine(), field, named_files, CaptureMeasurementOptions(**options), sha256)


def to_arrays(result):
    """Return the (2, M) values and errors in mm."""
    return np.array([(item.value_mm, item.error_mm) for item in result.measurements.values()]).T


def encode_points(points):
    return trimesh.PointCloud(points).export(file_type="ply")


@pytest.fixture(scope="module")
def sample_fit():
    result = fit_photos(read_sample_photo())
    return result.face, build_fit_record(get_shared_engine().default.pack, result, FitOptions())


def test_profile_landmarks_follow_the_surface(engine):
    vertices = engine.default.pack.template.surface.mean.copy()
    before = get_locator(engine).locate(vertices)
    vertices[:, 2] -= 4 * np.exp(-(((vertices[:, 1] - 45) / 3) ** 2))
    assert before["sellion"][1] == pytest.approx(41, abs=1.5)
    assert get_locator(engine).locate(vertices)["sellion"][1] == pytest.approx(45, abs=1)
    np.testing.assert_allclose(before["pronasale"], 0, atol=1)  # the origin of the head frame


def test_widths_agree_with_london_annotations():
    """A check of units, sides and signs: the default pack has seen these people. The benchmark cross-validates."""
    points = np.load(get_shared_path("data/london/landmarks189.npz"))["points"]
    pairs = {"intercanthal_width": (22, 23), "biocular_width": (18, 27), "mouth_width": (87, 93)}
    scores = []
    for person in range(6):
        result = measure_files("image", *read_london_photos(person, "front"), ipd_mm=63)
        mm_per_px = 63 / np.linalg.norm(points[person, 0] - points[person, 1])
        for name, (first, second) in pairs.items():
            annotated_mm = mm_per_px * np.linalg.norm(points[person, first] - points[person, second])
            scores.append((result.measurements[name].value_mm - annotated_mm) / result.measurements[name].error_mm)
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.5


def test_errors_grow_as_evidence_weakens():
    frontal, left, right = read_london_photos(1, "front", "left_3quarter", "right_3quarter")
    captures = [frontal, left, right], [frontal], [left], [add_occluder(frontal, "a mask")]
    results = [measure_files("image", *photos, ipd_mm=63, check_person=False) for photos in captures]
    errors_mm = [result.measurements["menton_sellion_length"].error_mm for result in results]
    assert errors_mm == sorted(set(errors_mm))
    assert results[-1].warning_codes == ["occluded"]
    values, errors = to_arrays(measure_files("image", frontal))
    assert (errors > 0.05 * values).all()


def test_landmark_outside_the_capture_widens_only_its_own_error(sample_fit):
    chin_row, photo = sample_fit[0].views[0].screen[:, 1].max(), load_sample_image()
    photos = photo, photo.crop((0, 0, photo.width, int(chin_row) - 12))
    points = generate_face(3).vertices
    pairs = [
        [measure_files("image", encode_image(item), ipd_mm=63) for item in photos],
        [measure_files("scan", encode_points(item)) for item in (points, points[points[:, 1] > -62])],
    ]
    for whole, chinless in pairs:
        variances = {
            name: chinless.measurements[name].error_mm ** 2 - item.error_mm**2
            for name, item in whole.measurements.items()
        }
        assert variances["menton_sellion_length"] > 3**2
        assert variances["nose_width"] == pytest.approx(0, abs=0.3)


def test_values_are_proportional_to_ipd():
    small, large = (to_arrays(measure_files("image", read_sample_photo(), ipd_mm=ipd_mm))[0] for ipd_mm in (48, 72))
    np.testing.assert_allclose(1.5 * small, large, atol=0.03)


def test_child_without_ipd_has_a_wide_scale_error(engine, sample_fit):
    face, record = sample_fit
    result = measure_face(engine, face, record.model_copy(update={"warning_codes": ["child"]}))
    values, errors = to_arrays(result)
    assert result.scale.relative_error == 0.2
    assert (errors >= 0.2 * values).all()


def test_released_pack_agrees_within_the_errors():
    values, errors = to_arrays(measure_files("image", read_sample_photo(), ipd_mm=63))
    released = measure_files("image", read_sample_photo(), ipd_mm=63, sha256=load_builtin_pack("face-1").sha256)
    released_values, released_errors = to_arrays(released)
    assert (np.abs(released_values - values) < 2 * released_errors).all()
    assert released_errors.mean() > 1.1 * errors.mean()


def test_face_with_another_topology_gives_the_same_values(engine, sample_fit):
    face, record = sample_fit
    views = tuple(replace(view, vertices=view.vertices[::-1]) for view in face.views)
    triangles = len(face.neutral) - 1 - face.triangles
    renumbered = replace(face, neutral=face.neutral[::-1], triangles=triangles, views=views)
    expected_mm = to_arrays(measure_face(engine, face, record))[0]
    np.testing.assert_allclose(to_arrays(measure_face(engine, renumbered, record))[0], expected_mm, atol=1)


@pytest.mark.parametrize(
    ("factor", "options", "source", "error_range"),
    [(0.004, {}, "prior", (0.05, 0.05)), (0.8, {}, "scan", (0.15, 0.3)), (0.004, {"ipd_mm": 58}, "ipd", (0.02, 0.02))],
    ids=["no unit", "implausible inferred unit", "ipd_mm"],
)
def test_scan_reports_the_source_of_its_scale(factor, options, source, error_range):
    result = measure_files("scan", encode_points(factor * generate_face(3).vertices), **options)
    assert result.scale.source == source
    assert error_range[0] <= result.scale.relative_error <= error_range[1]
    assert source != "ipd" or result.measurements["interpupillary_distance"].value_mm == 58

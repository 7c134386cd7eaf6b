"""Depth image decoding, and inference of the depth unit."""

import io

import numpy as np
import pytest
from PIL import Image

from depth_service.dictionary_training.range_images import read_range_mm
from depth_service.export.scans import encode_scan_fits
from depth_service.io.scans import read_scan
from rilievo.errors import BadFitError, UnsupportedMediaError
from rilievo.io.archives import write_npy
from rilievo.io.meshes.export import export_mesh
from rilievo.io.meshes.mesh import Mesh
from rilievo.schemas.scans import DepthCamera, ScanOptions
from testkit.fits import compute_distance_mm
from testkit.payloads import load_numpy
from testkit.photos import encode_image
from testkit.requirements import get_shared_path
from testkit.scans import generate_face, get_scan_pipeline
from testkit.sensors import REAL_SCANS, capture_room_depth, encode_pgm, load_real_head, make_ellipsoid


def fit_file(data, **options):
    pipeline, options = get_scan_pipeline(), ScanOptions(**options)
    fits, quality = pipeline.fit_scans([("scan", data)], options)
    return np.load(io.BytesIO(encode_scan_fits(pipeline.pack, fits, quality, options).data))


def encode_depth(depth_mm, mm_per_unit):
    """A 16-bit PNG, with 0 beyond its range; float metres are an npy file."""
    values = depth_mm / mm_per_unit
    if mm_per_unit == 1000:
        return write_npy(values.astype(np.float32))
    samples = np.where(values < 65535, values.round(), 0).astype(np.uint16)
    return encode_image(Image.fromarray(samples), "PNG", compress_level=1)


def to_camera_mm(result):
    return result["vertices"] @ result["rotation"].T + result["translation"]


@pytest.mark.parametrize("mm_per_unit", [0.25, 0.2, 0.1])
def test_submillimetre_depth_image_gives_the_fit_of_the_millimetre_image(api, mm_per_unit):
    paths = [get_shared_path(f"data/failing/depth-room-{name}mm.png") for name in ("control-1", mm_per_unit)]
    expected, result = (load_numpy(api.post("/v1/fits?fx=600", content=path.read_bytes())) for path in paths)
    assert (expected["units"], result["units"], result["mm_per_unit"]) == ("mm", f"{mm_per_unit}mm", mm_per_unit)
    assert compute_distance_mm(result["vertices"], expected["vertices"]) < 0.5
    assert compute_distance_mm(to_camera_mm(result), to_camera_mm(expected)) < 0.5


@pytest.mark.parametrize(
    ("seed", "units", "mm_per_unit", "distance_mm", "wall_mm"),
    [
        (900, "0.125mm", 0.125, 900, 4000),
        (901, "0.03125mm", 1 / 32, 400, 1900),
        (902, "0.2mm", 0.2, 1200, 5000),
        (903, "0.5mm", 0.5, 600, 3000),
        (904, "m", 1000, 700, 3000),
    ],
)
def test_depth_unit_is_inferred_in_other_rooms(seed, units, mm_per_unit, distance_mm, wall_mm):
    head = load_real_head(REAL_SCANS[seed % 2])
    depth_mm, expected = capture_room_depth(*head, np.random.default_rng(seed), distance_mm, wall_mm)
    result = fit_file(encode_depth(depth_mm, mm_per_unit), fx=600)
    assert (result["units"], result["mm_per_unit"]) == (units, mm_per_unit)
    assert compute_distance_mm(to_camera_mm(result), expected) < 1.5


def test_nonstandard_depth_unit_is_unknown_and_explicit_unit_is_used():
    depth_mm, _ = capture_room_depth(*load_real_head(REAL_SCANS[0]), np.random.default_rng(905), 500, 1500)
    data = encode_depth(depth_mm, 0.33)
    inferred, explicit = fit_file(data, fx=600), fit_file(data, fx=600, units="0.25mm")
    assert (inferred["units"], inferred["mm_per_unit"]) == ("unknown", pytest.approx(0.33, rel=0.05))
    assert (explicit["units"], explicit["mm_per_unit"]) == ("0.25mm", 0.25)


@pytest.mark.parametrize("seed", [5000, 906, 907])
def test_room_without_a_face_is_rejected(seed):
    rng = np.random.default_rng(seed)
    depth_mm, _ = capture_room_depth(make_ellipsoid((75, 110, 95)), np.zeros((1, 3)), rng, 600, 2500)
    with pytest.raises(BadFitError, match="face"):
        fit_file(write_npy(depth_mm.astype(np.uint16)), fx=600)


def test_depth_units_are_not_inferred_for_a_mesh():
    mesh = generate_face(11)
    assert fit_file(export_mesh(Mesh(4 * mesh.vertices, mesh.triangles), "ply", {}).data)["units"] == "unknown"


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("max_value", [100, 255, 256, 2503, 4095, 65534, 65535])
def test_pgm_values_are_not_rescaled_by_the_maximum_value(tmp_path, max_value, plain):
    values = np.random.default_rng(max_value).integers(1, max_value, (5, 7))
    path = tmp_path / "range.pgm"
    path.write_bytes(encode_pgm(values, max_value, plain=plain))
    assert read_range_mm(path, 1.0).tolist() == values.tolist()
    if max_value > 255:
        points = read_scan(path.read_bytes(), "depth.pgm", DepthCamera(fx=600)).vertices
        assert points[:, 2].tolist() == values.ravel().tolist()


def test_truncated_pgm_is_rejected():
    with pytest.raises(UnsupportedMediaError, match="not a complete"):
        read_scan(encode_pgm(np.full((5, 7), 900), 4095)[:-9], "depth.pgm", DepthCamera(fx=600))

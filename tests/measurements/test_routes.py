"""The measurement routes and their client methods, against a real server."""

import asyncio
import csv
import io

import numpy as np
import pytest
import trimesh

from depth_service.api.measurements import get_locator
from depth_service.measurement.landmarks import compute_distances_mm
from rilievo import AsyncClient, errors
from rilievo.schemas.measurements import MEASUREMENT_LANDMARKS, MeasurementsResult
from testkit.captures import generate_scan
from testkit.clips import encode_video
from testkit.engines import get_shared_engine
from testkit.photos import load_sample_image, make_blank_photo, read_sample_photo
from testkit.scans import generate_face
from testkit.server_calls import get_error_code


def get_values_mm(result):
    return np.array([measurement.value_mm for measurement in result.measurements.values()])


def test_values_are_distances_between_landmarks_on_the_neutral_mesh(client):
    face = client.fit(read_sample_photo(), ipd_mm=61.5)
    result, mesh = client.measurements(face), client.mesh(face, expression="neutral", texture=False)
    assert result.scale.model_dump() == face.scale.model_dump()
    values = {name: measurement.value_mm for name, measurement in result.measurements.items()}
    assert values["interpupillary_distance"] == 61.5
    assert values.pop("monocular_pd_left") + values.pop("monocular_pd_right") == pytest.approx(61.5, abs=0.02)
    for name, value_mm in values.items():
        first, second = (np.array(result.landmarks[key]) for key in result.measurements[name].landmarks)
        assert np.linalg.norm(first - second) == pytest.approx(value_mm, abs=0.03)
    assert trimesh.proximity.closest_point_naive(mesh, list(result.landmarks.values()))[1].max() < 2.5
    assert all((x > 0) == name.endswith("_left") for name, (x, _, _) in result.landmarks.items() if "_" in name)
    uploaded = client.measurements(read_sample_photo(), ipd_mm=61.5)
    np.testing.assert_allclose(get_values_mm(uploaded), get_values_mm(result), atol=0.02)


def test_csv_has_the_values_of_the_json(api, client):
    response = api.post("/v1/measurements", content=read_sample_photo())
    table = api.post("/v1/measurements?format=csv", files={"image": read_sample_photo()})
    assert (response.headers["content-type"], response.headers["x-face-count"]) == ("application/json", "1")
    assert table.headers["content-type"].startswith("text/csv")
    assert client.measurements_file(read_sample_photo(), format="csv").data == table.content
    (row,) = csv.DictReader(io.StringIO(table.text))
    assert list(response.json()["measurements"]) == list(MEASUREMENT_LANDMARKS)
    for name, measurement in response.json()["measurements"].items():
        assert float(row[f"{name}_mm"]) == measurement["value_mm"]
        assert float(row[f"{name}_error_mm"]) == measurement["error_mm"]
    assert (row["scale_source"], row["scale_relative_error"]) == ("prior", "0.05")


def test_async_client_measures_video_like_its_photo(server):
    clip = encode_video([np.asarray(load_sample_image().resize((384, 480)))] * 4)

    async def measure_both():
        async with AsyncClient(server.url, server.key) as client:
            video = await client.measurements(video=clip, ipd_mm=63)
            return video, await client.measurements(read_sample_photo(), ipd_mm=63)

    video, photo = asyncio.run(measure_both())
    assert video.warning_codes == ["small_head_turn"]
    np.testing.assert_allclose(get_values_mm(video), get_values_mm(photo), atol=2)


def test_scan_in_metres_keeps_its_own_size(client):
    mesh = generate_face(3)
    result = client.measurements(scan=trimesh.Trimesh(1.05 * mesh.vertices / 1000, mesh.triangles))
    expected_mm = 1.05 * compute_distances_mm(get_locator(get_shared_engine()).locate(mesh.vertices))
    assert result.scale.model_dump() == {"source": "scan", "relative_error": 0.01}
    np.testing.assert_allclose(get_values_mm(result), expected_mm, rtol=0.025)


@pytest.mark.parametrize(
    ("query", "files", "expected_code", "expected_text"),
    [
        ("", {"image": make_blank_photo()}, "no_face", "no face"),
        ("", {"image": b"1", "scan": b"2"}, "invalid_request", "conflict"),
        ("units=mm", {"image": b"1"}, "invalid_request", "'units' does not apply to the field 'image'"),
        ("focal_px=900", {"scan": b"1"}, "invalid_request", "'focal_px' does not apply to the field 'scan'"),
        ("face=all", {"image": b"1"}, "invalid_request", "'face'"),
    ],
    ids=["no face", "two fields", "scan option", "photo option", "all faces"],
)
def test_invalid_request_names_its_cause(api, query, files, expected_code, expected_text):
    response = api.post(f"/v1/measurements?{query}", files=files)
    assert get_error_code(response) == (422, expected_code)
    assert expected_text in response.json()["detail"]


def test_client_requires_exactly_one_input(client):
    for arguments in ({}, {"photos": b"1", "scan": b"2"}):
        with pytest.raises(errors.InvalidRequestError, match="exactly one"):
            client.measurements(**arguments)


def test_job_measures_each_kind_of_input_and_reports_failures(client, tmp_path):
    (tmp_path / "=ada.jpg").write_bytes(read_sample_photo())
    (tmp_path / "blank.jpg").write_bytes(make_blank_photo())
    (tmp_path / "point.obj").write_text("mtllib materials.mtl\nv 0 0 0\n")
    (tmp_path / "materials.mtl").write_text("newmtl skin\r\nmap_Kd skin texture.jpg\r\n")
    (tmp_path / "skin texture.jpg").write_bytes(read_sample_photo())
    job = client.wait(client.submit_job("measurements", tmp_path, format="csv", units="mm", ipd_mm=60), timeout_s=60)
    assert {error.item: error.code for error in job.errors} == {"blank.jpg": "no_face", "point.obj": "bad_fit"}
    client.save_job_result(job, tmp_path / "result")
    (row,) = csv.DictReader((tmp_path / "result").read_text().splitlines())
    assert (row["name"], row["interpupillary_distance_mm"]) == ("'=ada.jpg", "60.0")
    job = client.wait(client.submit_job("measurements", generate_scan(0), focal_px=900), timeout_s=60)
    client.save_job_result(job, tmp_path / "result")
    (item,) = MeasurementsResult.model_validate_json((tmp_path / "result").read_bytes()).items
    assert item.scale.source == "scan"

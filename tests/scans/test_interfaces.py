"""Scan fitting through the HTTP API and the CLI."""

import io

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from rilievo.io.archives import write_npy
from rilievo.io.meshes.export import export_mesh
from rilievo.io.meshes.mesh import Mesh
from testkit.fits import compute_distance_mm
from testkit.mesh_files import encode_draco_glb
from testkit.payloads import load_numpy, write_files
from testkit.photos import read_sample_photo
from testkit.scans import generate_face

ROTATION = Rotation.from_euler("xyz", (100, 20, -140), degrees=True).as_matrix()


def transform_mesh(mesh, scale=1.0):
    return Mesh(scale * (mesh.vertices @ ROTATION.T + (300, -40, 900)), mesh.triangles)


def encode_mesh(mesh, file_format="ply"):
    return export_mesh(mesh, file_format, {}).data


def post_scans(api, *scans, **options):
    response = api.post("/v1/fits", params=options, files=[("scan", scan) for scan in scans])
    return load_numpy(response), response.headers


@pytest.mark.topology
def test_head_frame_is_in_mm_and_scan_frame_is_in_scan_units(api):
    expected = generate_face(10)
    scan = transform_mesh(expected, 0.001)
    head, headers = post_scans(api, encode_mesh(scan))
    assert (head["units"], head["source"], float(headers["x-residual-mm"]) < 0.1) == ("m", "scan", True)
    assert compute_distance_mm(head["vertices"] @ head["rotation"].T + head["translation"], 1000 * scan.vertices) < 1
    assert compute_distance_mm(head["vertices"], expected.vertices) < 2
    ply = api.post("/v1/fits?format=ply&frame=scan", content=encode_mesh(scan, "stl")).content
    assert compute_distance_mm(trimesh.load_mesh(io.BytesIO(ply), "ply", process=False).vertices, scan.vertices) < 0.001


def test_draco_glb_fits(api):
    expected = generate_face(10)
    scan = encode_draco_glb(expected.vertices / 1000, expected.triangles, compression_level=7)
    assert compute_distance_mm(post_scans(api, ("scan.glb", scan))[0]["vertices"], expected.vertices) < 2


def test_unknown_unit_uses_model_scale_and_wrong_unit_is_rejected(api):
    expected = generate_face(11)
    head = post_scans(api, encode_mesh(transform_mesh(expected, 0.3), "obj"))[0]
    assert head["units"] == "unknown"
    assert head["mm_per_unit"] == pytest.approx(1 / 0.3, rel=0.08)
    response = api.post("/v1/fits?units=m", content=encode_mesh(expected))
    assert (response.json()["code"], "Leave `units` out" in response.json()["detail"]) == ("bad_fit", True)


def test_multiple_scans_form_a_sequence_with_failed_frame_marked(api):
    frames = [transform_mesh(generate_face(12, std)) for std in (0, 0.3, 0.6)]
    files = [(f"frame{number}.ply", encode_mesh(frame)) for number, frame in zip((8, 10, 11), frames, strict=True)]
    result, headers = post_scans(api, ("frame9.ply", write_npy(np.eye(3))), *files, frame="scan", fps=10)
    assert result["found"].tolist() == [True, False, True, True]
    assert compute_distance_mm(result["vertices"][result["found"]], [frame.vertices for frame in frames]) < 1
    assert (result["times"][-1], "'frame9.ply' has nothing" in headers["x-fit-warning"]) == (0.3, True)


def test_scans_in_different_units_get_one_size_and_a_warning(api):
    face = generate_face(12)
    files = [("head.ply", encode_mesh(face)), ("head.glb", encode_mesh(face, "glb"))]
    result, headers = post_scans(api, *files)
    assert headers["x-fit-warning-codes"] == "inconsistent_unit"
    assert compute_distance_mm(result["vertices"], [post_scans(api, files[0])[0]["vertices"]] * 2) < 0.5
    one, three = (
        api.post("/v1/measurements", files=[("scan", file) for file in scans]).json()["measurements"]["biocular_width"]
        for scans in (files[:1], [*files, files[0]])
    )
    assert three["value_mm"] == pytest.approx(one["value_mm"], abs=0.5)


def test_exported_depth_map_refits_to_the_same_mesh(api):
    camera = "focal_px=1500&cx=0"  # the principal point is outside the crop, and only the PNG file records it
    depth = api.post(f"/v1/depth?view=crop&size=256&{camera}", content=read_sample_photo())
    mesh = api.post(f"/v1/mesh?format=npz&frame=camera&texture=false&{camera}", content=read_sample_photo())
    result = post_scans(api, depth.content, frame="scan", fx=depth.headers["x-map-intrinsics"].split(",")[0])[0]
    assert compute_distance_mm(result["vertices"], load_numpy(mesh)["vertices"]) < 1.5


def test_fit_command_mirrors_directory_tree_and_continues_after_failure(cli):
    scan = encode_mesh(transform_mesh(generate_face(13)))
    write_files({"in/ada/1.ply": scan, "in/ada/1.png": b"", "in/bob/1.xyz": b"1 2 3"})
    report = cli("fit", "in", "-o", "out/", "--json", status=1).json
    assert [error["code"] for error in report["errors"]] == ["bad_fit"]
    assert [result["outputs"] for result in report["results"]] == [["out/ada/1.npz"]]
    assert report["results"][0]["residual_mm"] < 0.1
    assert report["results"][0]["warning_codes"] == []

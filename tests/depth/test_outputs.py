"""Consistency between the HTTP outputs of one face: meshes, depth maps, normal maps and rendered views."""

import io
import zipfile

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.ndimage import binary_erosion, map_coordinates
from scipy.spatial import KDTree

from testkit.gltf import validate_gltf
from testkit.payloads import load_numpy
from testkit.photos import load_sample_image, make_blank_photo, read_sample_photo
from testkit.server_calls import get_error_code


@pytest.fixture(scope="module")
def face(api):
    response = api.post("/v1/faces", files={"image": read_sample_photo()})
    assert response.status_code == 201, response.text
    return response.json()


@pytest.fixture(scope="module")
def get(api, face):
    return lambda route, **params: api.get(f"/v1/faces/{face['id']}/{route}", params=params).raise_for_status()


def load_image(response):
    return Image.open(io.BytesIO(response.content))


def project_points(points, camera):
    return points[:, :2] / points[:, 2:] * (camera["fx"], camera["fy"]) + (camera["cx"], camera["cy"])


def select_facing_centres(mesh, direction):
    """Return the centres of the triangles that face `direction`, which are far from the silhouette."""
    return mesh.triangles_center[mesh.face_normals @ direction > 0.85]


def test_face_record_matches_ground_truth_camera_and_pose(face):
    (view,) = face["views"]
    assert (face["method"], face["model"], face["faces_found"], face["warnings"]) == ("guided", "face-2", 1, [])
    assert (view["camera"]["source"], view["camera"]["fx"]) == ("exif", pytest.approx(1989, abs=1))
    assert view["pose"]["yaw"] == pytest.approx(9, abs=5)
    assert view["pose"]["translation"][2] == pytest.approx(540, rel=0.1)


def test_camera_frame_mesh_matches_depth_map(face, get):
    arrays, depth_mm = load_numpy(get("mesh", format="npz", frame="camera")), load_numpy(get("depth", format="npy"))
    mesh = trimesh.Trimesh(arrays["vertices"], arrays["triangles"], process=False)
    points = select_facing_centres(mesh, (0, 0, -1))
    pixels = project_points(points, face["views"][0]["camera"])
    errors_mm = map_coordinates(depth_mm, pixels.T[::-1], order=1) - points[:, 2]
    assert depth_mm.shape == load_sample_image().size[::-1]
    assert len(points) > 1500
    assert np.percentile(np.abs(errors_mm), 99) < 0.1


def test_pose_maps_head_frame_to_camera_frame(face, get):
    head, camera = (load_numpy(get("mesh", format="npz", frame=frame))["vertices"] for frame in ("head", "camera"))
    pose = face["views"][0]["pose"]
    np.testing.assert_allclose(head @ np.transpose(pose["rotation"]) + pose["translation"], camera, atol=1e-3)
    assert np.linalg.norm(head[head[:, 2].argmax()]) < 10


def test_mesh_reprojects_onto_landmarks(face, get, engine):
    view, vertices = face["views"][0], load_numpy(get("mesh", format="npz", frame="camera"))["vertices"]
    projected_landmarks = project_points(engine.default.pack.landmarks.anchors.interpolate(vertices), view["camera"])
    mm_per_px = view["pose"]["translation"][2] / view["camera"]["fx"]
    assert np.median(np.linalg.norm(projected_landmarks - view["landmarks"], axis=1)) * mm_per_px < 1.5


def test_depth_formats_contain_the_same_values(get):
    exact, png = load_numpy(get("depth", format="npy")), get("depth")
    quantized, offset_mm = np.asarray(load_image(png)), float(png.headers["X-Depth-Offset-Mm"])
    assert (quantized.dtype, float(load_image(png).text["depth_offset_mm"])) == (np.uint16, offset_mm)
    assert load_image(png).text["intrinsics"] == png.headers["X-Map-Intrinsics"]
    np.testing.assert_allclose(np.where(quantized, offset_mm + 0.1 * quantized, np.nan), exact, atol=0.051)
    np.testing.assert_array_equal(load_image(get("depth", format="tiff")), exact)
    preview = np.asarray(load_image(get("depth", format="preview")))
    np.testing.assert_array_equal(preview[..., 3] > 0, np.isfinite(exact))


def test_crop_view_equals_bounding_box_of_full_map(face, get):
    left, top, right, bottom = map(int, face["views"][0]["box"])
    full_map, crop = (load_numpy(get("depth", format="npy", view=view)) for view in ("photo", "crop"))
    np.testing.assert_allclose(crop, full_map[top:bottom, left:right], atol=1e-3)
    assert np.isfinite(crop).sum() == np.isfinite(full_map).sum()


@pytest.mark.parametrize(("output", "view"), [("depth", "photo"), ("depth", "frontal"), ("normals", "photo")])
def test_trimmed_map_with_its_margins_equals_full_map(get, output, view):
    full, trimmed = (get(output, view=view, size=300, trim=trim) for trim in (False, True))
    left, top, right, bottom = map(int, trimmed.headers["X-Map-Trim"].split(","))
    padded = np.pad(np.atleast_3d(load_image(trimmed)), ((top, bottom), (left, right), (0, 0)))
    np.testing.assert_array_equal(padded, np.atleast_3d(load_image(full)))
    before, after = (np.array(response.headers["X-Map-Intrinsics"].split(","), float) for response in (full, trimmed))
    assert min(left, top) > 0
    np.testing.assert_allclose(before - after, (0, 0, left, top), atol=1e-3)


@pytest.mark.parametrize(("view", "size"), [("photo", 480), ("crop", 200), ("frontal", 4096), ("frontal", 240)])
def test_map_intrinsics_unproject_pixels_onto_mesh(get, view, size):
    response = get("depth", format="npy", view=view, size=size)
    depth_mm, (fx, fy, cx, cy) = load_numpy(response), map(float, response.headers["X-Map-Intrinsics"].split(","))
    rows, columns = (axis[::37] for axis in np.nonzero(np.isfinite(depth_mm)))
    z = depth_mm[rows, columns]
    depth_factor = 1 if view == "frontal" else z
    points = np.c_[(columns - cx) / fx * depth_factor, (rows - cy) / fy * depth_factor, z]
    arrays = load_numpy(get("mesh", format="npz", frame="head" if view == "frontal" else "camera"))
    corners = arrays["vertices"][arrays["triangles"]].astype(float)
    candidates = corners[KDTree(corners.mean(axis=1)).query(points, 12)[1].ravel()]
    nearest = trimesh.triangles.closest_point(candidates, points.repeat(12, axis=0)).reshape(-1, 12, 3)
    assert max(depth_mm.shape) == min(size, 480)
    assert np.linalg.norm(nearest - points[:, None], axis=2).min(axis=1).max() < 0.1


def test_normal_map_matches_depth_gradients(get):
    depth_mm = load_numpy(get("depth", format="npy", view="frontal"))
    normals = np.asarray(load_image(get("normals", view="frontal"))) / 127.5 - 1
    dz_dy, dz_dx = np.gradient(depth_mm, 0.5)
    from_depth = np.dstack([-dz_dx, dz_dy, np.ones_like(dz_dy)])
    cosines = (normals * from_depth).sum(axis=2) / np.linalg.norm(from_depth, axis=2)
    assert np.percentile(cosines[binary_erosion(np.isfinite(depth_mm), iterations=4)], 10) > 0.98


def test_rendered_view_points_nose_in_yaw_direction(get):
    def get_nose_side(yaw):
        covered = np.asarray(load_image(get("view", yaw=yaw, size=200)))[..., 3] > 128
        left, right = (np.flatnonzero(covered[:, column]) for column in np.flatnonzero(covered.any(axis=0))[[0, -1]])
        return "left" if abs(left.mean() - 105) < abs(right.mean() - 105) else "right"

    assert load_image(get("view", size=200)).size == (200, 200)
    assert (get_nose_side(90), get_nose_side(-90)) == ("right", "left")


@pytest.mark.parametrize(("file_format", "mm_per_unit"), [("glb", 1000), ("ply", 1), ("obj", 1), ("stl", 1)])
def test_mesh_formats_contain_the_same_triangles(get, file_format, mm_per_unit):
    exact, data = load_numpy(get("mesh", format="npz")), get("mesh", format=file_format, texture=False).content
    mesh = trimesh.load_mesh(io.BytesIO(data), file_type=file_format, process=False)
    np.testing.assert_allclose(mm_per_unit * mesh.triangles, exact["vertices"][exact["triangles"]], atol=1e-4)


def test_texture_matches_photo_at_projected_vertices(face, get):
    mesh = trimesh.load_mesh(io.BytesIO(get("mesh", frame="camera").content), file_type="glb", process=False)
    is_frontal = mesh.vertex_normals[:, 2] < -0.8
    column, row = np.rint(project_points(mesh.vertices[is_frontal], face["views"][0]["camera"])).astype(int).T
    textured = mesh.visual.material.to_simple().to_color(mesh.visual.uv[is_frontal])[:, :3]
    assert np.abs(textured - np.asarray(load_sample_image(), int)[row, column]).mean() < 4


def test_textured_obj_archive_contains_material_and_texture(get):
    with zipfile.ZipFile(io.BytesIO(get("mesh", format="obj").content)) as archive:
        assert archive.namelist() == ["face.obj", "face.mtl", "face_texture.jpg"]
        assert b"map_Kd face_texture.jpg" in archive.read("face.mtl")


def test_glb_passes_the_khronos_validator(api, get):
    for response in (get("mesh"), get("mesh", texture=False, frame="camera"), api.get("/v1/template")):
        assert validate_gltf(response.content) == []
    assert validate_gltf(get("mesh").content.replace(b'"NORMAL"', b'"NORMEL"'))


def test_one_shot_routes_match_cached_face_outputs(api, get):
    mesh = api.post("/v1/mesh", params={"format": "npz"}, content=read_sample_photo())
    depth = api.post("/v1/depth", params={"format": "npy"}, content=read_sample_photo())
    expected = load_numpy(get("mesh", format="npz"))
    np.testing.assert_allclose(load_numpy(mesh)["vertices"], expected["vertices"], atol=1e-4)
    assert np.nanmax(np.abs(load_numpy(depth) - load_numpy(get("depth", format="npy")))) < 0.01


def test_ipd_mm_only_scales_the_mesh(api, engine):
    def fit_vertices(ipd_mm):
        params = {"format": "npz", "frame": "camera", "expression": "neutral", "ipd_mm": ipd_mm}
        return load_numpy(api.post("/v1/mesh", params=params, content=read_sample_photo()))["vertices"]

    small, large = fit_vertices(55), fit_vertices(66)
    left, right = engine.default.pack.template.pupils.interpolate(large)
    assert np.linalg.norm(left - right) == pytest.approx(66, abs=1.5)  # the detected pupils set the scale
    np.testing.assert_allclose(large, 1.2 * small, rtol=1e-5, atol=1e-3)


def test_focal_px_overrides_exif(api, face):
    view = api.post("/v1/faces", params={"focal_px": 4000}, content=read_sample_photo()).json()["views"][0]
    distances = view["pose"]["translation"][2], face["views"][0]["pose"]["translation"][2]
    assert (view["camera"]["source"], view["camera"]["fx"]) == ("given", 4000)
    assert distances[0] / distances[1] == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize(
    ("data", "params", "expected"),
    [
        (make_blank_photo(), {}, (422, "no_face")),
        (read_sample_photo(), {"face": 1}, (422, "no_face")),
        (read_sample_photo(), {"photo": 1}, (422, "invalid_request")),
        (read_sample_photo(), {"focal_px": 10}, (422, "bad_fit")),
        (b"%PDF-1.7", {}, (415, "unsupported_media")),
        (b"", {}, (422, "invalid_request")),
    ],
    ids=["blank", "second face", "second photo", "implausible focal length", "not an image", "empty"],
)
def test_unusable_input_returns_expected_error_code(api, data, params, expected):
    assert get_error_code(api.post("/v1/mesh", params=params, content=data)) == expected

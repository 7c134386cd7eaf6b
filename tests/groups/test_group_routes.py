"""`face=all` on the routes for faces, meshes and maps, and in jobs."""

import io
import uuid

import numpy as np
import pytest
import trimesh
from PIL import Image

from rilievo.io.archives import read_npy, read_npz, read_zip
from testkit.clips import encode_video
from testkit.crowds import match_placements
from testkit.gltf import compute_posed_vertices, read_document, validate_gltf
from testkit.photos import load_sample_image, make_blank_photo, read_sample_photo
from testkit.server_calls import create_gallery, get_error_code, read_result_files, submit_job, wait_for_job_end
from tests.groups.photos import PLACEMENTS, get_group_photo, get_photo_with_bad_fit

NAMES = ["face_0", "face_1", "face_2"]


def post_group(api, route, photo=None, **params):
    return api.post(f"/v1/{route}", params={"face": "all", **params}, content=photo or get_group_photo())


@pytest.fixture(scope="module")
def records(api):
    return post_group(api, "faces").raise_for_status().json()["items"]


def test_records_are_ordered_as_by_index_and_share_one_camera(api, records):
    assert match_placements([record["views"][0]["box"] for record in records], PLACEMENTS) == [0, 1, 2]
    for index, record in enumerate(records):
        assert (record["face"], record["faces_found"], record["warning_codes"]) == (index, 3, [])
        assert record["views"][0]["camera"] == records[0]["views"][0]["camera"] | {"source": "estimated"}
        assert api.get(f"/v1/faces/{record['id']}").json() == record
        alone = post_group(api, "faces", face=index).json()
        np.testing.assert_allclose(alone["views"][0]["box"], record["views"][0]["box"], atol=6)
    distances = np.array([record["views"][0]["pose"]["translation"][2] for record in records])
    np.testing.assert_allclose(distances / distances[0], [170 / at.size_px for at in PLACEMENTS], rtol=0.12)


def test_photo_of_one_face_gives_the_default_mesh(api):
    scene = compute_posed_vertices(post_group(api, "mesh", read_sample_photo()).content)
    alone = compute_posed_vertices(api.post("/v1/mesh?frame=camera", content=read_sample_photo()).content)
    np.testing.assert_array_equal(scene["face_0"], alone["face"])


def test_scene_has_each_face_in_the_camera_frame_with_its_texture(api, records):
    glb = post_group(api, "mesh").content
    assert validate_gltf(glb) == []
    assert [(node["name"], node["extras"]["face"]) for node in read_document(glb)["nodes"]] == [
        *zip(NAMES, range(3), strict=True)
    ]
    scene = trimesh.load_scene(io.BytesIO(glb), "glb", process=False)
    cached_scene = compute_posed_vertices(api.get(f"/v1/faces/{records[2]['id']}/mesh?face=all").content)
    for name, record in zip(NAMES, records, strict=True):
        alone = read_npz(api.get(f"/v1/faces/{record['id']}/mesh?format=npz&frame=camera").content, name)
        np.testing.assert_allclose(1000 * scene.geometry[name].vertices, alone["vertices"], atol=0.01)
        np.testing.assert_allclose(cached_scene[name], alone["vertices"], atol=0.01)
        np.testing.assert_array_equal(scene.geometry[name].visual.material.baseColorTexture, alone["texture"])


def test_scene_of_rigged_heads_has_a_root_for_each_face(api, records):
    glb = api.get(f"/v1/faces/{records[0]['id']}/mesh?face=all&region=head&blendshapes=true").content
    document, parts = read_document(glb), compute_posed_vertices(glb)
    assert validate_gltf(glb) == []
    assert [document["nodes"][index]["name"] for index in document["scenes"][0]["nodes"]] == NAMES
    for name, record in zip(NAMES, records, strict=True):
        eye_offset_mm = parts[f"{name}_eye_left"].mean(axis=0) - record["views"][0]["pose"]["translation"]
        assert np.linalg.norm(eye_offset_mm) < 90


def test_other_formats_are_a_zip(api, records):
    files = read_zip(api.get(f"/v1/faces/{records[0]['id']}/mesh?face=all&format=obj").content, "")
    assert set(files) == {name + suffix for name in NAMES for suffix in (".obj", ".mtl", "_texture.jpg")}


def test_frame_does_not_depend_on_an_earlier_request(api, records):
    """`frame=head` equals the field's default, which face=all replaces only if the option is absent."""
    url, depths_mm = f"/v1/faces/{records[0]['id']}/mesh?face=all&format=npz&texture=false", []
    for query in ("", "&frame=head", ""):
        files = read_zip(api.get(url + query).raise_for_status().content, "The response")
        depths_mm.append(read_npz(files["face_0.npz"], "The mesh")["vertices"][:, 2].max())
    assert depths_mm[0] == depths_mm[2] > 300
    assert depths_mm[1] == pytest.approx(0, abs=5)  # the nose tip is the origin of the head frame


def test_maps_draw_every_face(api, records):
    depth = read_npy(post_group(api, "depth", format="npy").content, "")
    alone = [read_npy(api.get(f"/v1/faces/{record['id']}/depth?format=npy").content, "") for record in records]
    np.testing.assert_allclose(depth, np.fmin.reduce(alone), atol=0.05)
    normals = [np.asarray(Image.open(io.BytesIO(api.get(f"/v1/faces/{r['id']}/normals").content))) for r in records]
    for response in (post_group(api, "normals"), api.get(f"/v1/faces/{records[1]['id']}/normals?face=all")):
        np.testing.assert_allclose(np.asarray(Image.open(io.BytesIO(response.content)), int), sum(normals), atol=1)


def test_png_step_grows_when_the_depth_range_exceeds_16_bits(api):
    png, npy = (post_group(api, "depth", format=name, focal_px=20_000, view="crop") for name in ("png", "npy"))
    depth, values = read_npy(npy.content, ""), np.asarray(Image.open(io.BytesIO(png.content)))
    offset_mm, step_mm = float(png.headers["x-depth-offset-mm"]), float(png.headers["x-depth-step-mm"])
    assert np.nanmax(depth) - np.nanmin(depth) > 6600
    np.testing.assert_allclose(np.where(values, offset_mm + step_mm * values, np.nan), depth, atol=0.6 * step_mm)


def test_rejected_face_keeps_its_index_and_does_not_fail_the_others(api):
    group = post_group(api, "faces", get_photo_with_bad_fit()).json()
    assert [record["face"] for record in group["items"]] == [0, 2]
    assert [(face["face"], face["code"]) for face in group["rejected"]] == [(1, "bad_fit")]
    response = post_group(api, "mesh", get_photo_with_bad_fit(), texture=False)
    assert (response.headers["x-face-count"], response.headers["x-fit-warning-codes"]) == ("3", "rejected_face")
    assert list(compute_posed_vertices(response.content)) == ["face_0", "face_2"]
    assert read_document(response.content)["scenes"][0]["extras"]["faces"][1] == group["rejected"][0]
    url = f"/v1/faces/{group['items'][0]['id']}/normals"
    assert api.get(url, params={"face": "all"}).headers["x-fit-warning-codes"] == "rejected_face"
    assert "x-fit-warning-codes" not in api.get(url).raise_for_status().headers


def test_group_is_cached_until_a_face_is_deleted_or_erased(api):
    photo = get_group_photo() + uuid.uuid4().bytes
    first, second = post_group(api, "faces", photo), post_group(api, "faces", photo)
    assert [(r.headers["x-cache"], r.headers["x-face-count"]) for r in (first, second)] == [("miss", "3"), ("hit", "3")]
    assert first.content == second.content
    urls = [f"/v1/faces/{record['id']}" for record in first.json()["items"]]
    api.delete(urls[1]).raise_for_status()
    assert [api.get(url).status_code for url in (*urls, f"{urls[0]}/depth?face=all")] == [200, 404, 200, 404]
    assert post_group(api, "faces", photo).headers["x-cache"] == "miss"

    person_url = f"/v1/galleries/{create_gallery(api)}/identities/ada"
    api.post(f"{person_url}/samples", params={"face_id": first.json()["items"][1]["id"]}).raise_for_status()
    api.delete(person_url).raise_for_status()
    assert [api.get(url).status_code for url in urls] == [404] * 3


@pytest.mark.parametrize(
    ("route", "params", "cause"),
    [
        ("mesh", {"ipd_mm": 63}, "'ipd_mm': with face=all"),
        ("mesh", {"frame": "head"}, "'frame': with face=all"),
        ("depth", {"view": "frontal"}, "'view': with face=all"),
        ("faces", {"face": "every"}, "'face': Input should be an integer from 0 to 999, or 'all'."),
        ("jobs", {"kind": "mesh", "ipd_mm": 63}, "with face=all"),
        ("jobs", {"kind": "sequence"}, "'face'"),
        ("galleries/staff/identities/ada/samples", {}, "'face'"),
    ],
)
def test_conflicting_option_is_rejected(api, route, params, cause):
    response = post_group(api, route, **params)
    assert get_error_code(response) == (422, "invalid_request")
    assert cause in response.json()["detail"]


def test_input_that_is_not_one_photo_of_faces_is_rejected(api):
    assert get_error_code(post_group(api, "faces", make_blank_photo())) == (422, "no_face")
    for files in ([("image", get_group_photo())] * 2, [("video", b"video")]):
        assert "face=all takes one photo" in api.post("/v1/mesh?face=all", files=files).json()["detail"]
    face_id = api.post("/v1/faces", content=read_sample_photo()).json()["id"]
    assert get_error_code(api.get(f"/v1/faces/{face_id}/mesh?face=all")) == (422, "invalid_request")


def test_job_takes_a_group_photo(api):
    job_id = submit_job(api, get_group_photo(), "team.jpg", kind="mesh", face="all", format="stl")
    assert wait_for_job_end(api, job_id)["errors"] == []
    assert list(read_zip(read_result_files(api, job_id)["team.zip"], "")) == [f"{name}.stl" for name in NAMES]


def test_job_takes_a_selfie_video(api):
    video = encode_video([np.asarray(load_sample_image().reduce(2))] * 3)
    job_id = submit_job(api, video, "selfie.mp4", kind="mesh", format="stl")
    assert wait_for_job_end(api, job_id)["errors"] == []
    expected = api.post("/v1/mesh?format=stl", files={"video": video}).content
    assert read_result_files(api, job_id) == {"selfie.stl": expected}

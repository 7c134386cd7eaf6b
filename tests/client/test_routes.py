"""The methods of both clients, against a real server."""

import io
import json
import zipfile

import numpy as np
import pytest
import trimesh
from PIL import Image, ImageOps

from rilievo import Client, FitWarning, MeshSequence, errors
from rilievo.io.files import parse_map_headers
from testkit.captures import IMPOSTOR, generate_npz, generate_vertices, get_population, write_people
from testkit.photos import SAMPLE_PATH, encode_image, load_sample_image, make_blank_photo, read_sample_photo
from testkit.server_calls import make_face_pack, make_uncached_photo, make_unique_name

# Input conversion is the same code in both clients.
sync_only = pytest.mark.parametrize("connect", [Client], indirect=True, ids=["sync"])


@sync_only
def test_all_photo_input_types_return_same_mesh(client, tmp_path):
    (tmp_path / "a.jpg").write_bytes(read_sample_photo())
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = Image.open(io.BytesIO(encode_image(load_sample_image().rotate(90, expand=True), quality=100, exif=exif)))
    pixels, expected = np.asarray(load_sample_image()), client.mesh(SAMPLE_PATH, frame="camera", focal_px=1500)
    with SAMPLE_PATH.open("rb") as file:
        for photo in (str(SAMPLE_PATH), read_sample_photo(), file, tmp_path, [SAMPLE_PATH]):
            np.testing.assert_array_equal(client.mesh(photo, frame="camera", focal_px=1500).vertices, expected.vertices)
    for photo in (pixels, pixels / 255, pixels[None], load_sample_image().convert("RGBA"), rotated):
        error_mm = client.mesh(photo, frame="camera", focal_px=1500).vertices - expected.vertices
        assert np.abs(error_mm[:, :2]).max() < 2


@sync_only
def test_mesh_preserves_topology_scale_and_texture(client):
    mesh = client.mesh(SAMPLE_PATH)
    glb_mesh = trimesh.load_mesh(io.BytesIO(client.mesh_file(SAMPLE_PATH).data), "glb", process=False)
    np.testing.assert_array_equal(mesh.faces, client.template().faces)
    np.testing.assert_allclose(mesh.vertices, 1000 * glb_mesh.vertices, atol=1e-3)
    np.testing.assert_allclose(mesh.visual.uv, glb_mesh.visual.uv, atol=1e-6)
    assert mesh.visual.material.image.tobytes() == glb_mesh.visual.material.baseColorTexture.tobytes()
    assert mesh.units == "mm"


@sync_only
def test_compressed_texture_gives_same_mesh_from_smaller_file(client):
    face = client.fit(SAMPLE_PATH)
    meshes = [client.mesh(face, compress_texture=is_compressed) for is_compressed in (False, True)]
    assert meshes[0].export(file_type="glb") == meshes[1].export(file_type="glb")
    assert len(client.mesh_file(face, "npz", compress_texture=True).data) < len(client.mesh_file(face, "npz").data) / 2


def test_cached_face_renders_consistent_outputs(client, tmp_path):
    face = client.fit([make_uncached_photo(), ImageOps.mirror(load_sample_image())], ipd_mm=62)
    assert client.face(face.id) == face
    assert (len(face.views), face.scale.source) == (2, "ipd")
    depth, normals = client.depth(face, view="crop"), client.normals(face, view="crop")
    png = client.depth_file(face, view="crop")
    png.save(tmp_path / "new" / "depth.png")
    png_values = np.asarray(Image.open(io.BytesIO((tmp_path / "new" / "depth.png").read_bytes())))
    png_depth = np.where(png_values, parse_map_headers(png.headers)["offset_mm"] + png_values / 10, np.nan)
    np.testing.assert_allclose(png_depth, depth, atol=0.06)
    np.testing.assert_allclose(np.linalg.norm(normals, axis=2), np.where(png_values, 1, np.nan), atol=0.02)
    assert np.nanmin(depth) == pytest.approx(client.mesh(face, frame="camera").vertices[:, 2].min(), abs=0.5)
    full_depth = np.load(io.BytesIO(client.depth_file(face, "npy", size=300).data))
    np.testing.assert_array_equal(client.depth(face, size=300), full_depth)
    np.testing.assert_array_equal(np.isnan(client.normals(face, size=300)).all(axis=2), np.isnan(full_depth))
    assert client.depth(face, size=300, trim=True).size < full_depth.size / 2
    assert client.view(face, yaw=30, size=64).shape[:2] == (64, 64)
    assert client.mesh_file(face, "obj").extension == "zip"
    client.delete_face(face)
    with pytest.raises(errors.NotFoundError):
        client.mesh(face)


def test_low_quality_fit_emits_warning_with_codes(client):
    image = load_sample_image().resize((72, 72))
    with pytest.warns(FitWarning) as records:
        client.depth(image)
    (warning,), face = [record.message for record in records], client.fit(image)
    assert "small_face" in warning.codes
    assert (warning.codes, str(warning)) == (face.warning_codes, " ".join(face.warnings))


@pytest.mark.parametrize(
    ("photo", "options", "error", "cause"),
    [
        (make_blank_photo(), {}, errors.NoFaceError, "no face"),
        (b"text", {}, errors.UnsupportedMediaError, "not a JPEG"),
        (SAMPLE_PATH, {"fram": "head"}, errors.InvalidRequestError, "fram"),
        ("missing.jpg", {}, errors.InvalidRequestError, "missing.jpg"),
        (np.zeros((3, 64, 64), np.uint8), {}, errors.InvalidRequestError, "channels"),
        (np.full((8, 8), 255.0), {}, errors.InvalidRequestError, "uint8"),
        (None, {}, errors.InvalidRequestError, "exactly one of `photos` and `video`"),
        ([], {}, errors.InvalidRequestError, "empty"),
    ],
    ids=range(8),
)
def test_invalid_input_error_names_cause(client, photo, options, error, cause):
    with pytest.raises(error, match=cause):
        client.mesh(photo, **options)


@sync_only
def test_all_sequence_input_types_return_same_signatures(client, tmp_path):
    vertices, triangles = generate_vertices(0), get_population().triangles
    meshes = [trimesh.Trimesh(frame, triangles, process=False) for frame in vertices]
    for index, mesh in zip((2, 10, 11), meshes, strict=True):
        mesh.export(tmp_path / f"frame{index}.ply")
    expected = np.asarray(client.signatures(generate_npz(0), selection=np.array([5, 900])))
    assert expected.shape == (3, 2)
    for sequence in ((vertices, triangles), MeshSequence(vertices, triangles), meshes, tmp_path):
        np.testing.assert_allclose(client.signatures(sequence, selection=[5, 900]), expected, rtol=1e-4)
    np.testing.assert_allclose(client.signatures(vertices, topology=meshes[0], selection=[5, 900]), expected, rtol=1e-4)
    np.testing.assert_allclose(client.signatures(meshes[1], selection=[5, 900]), expected[1:2], rtol=1e-4)


def test_gallery_supports_enrolment_search_backup_and_erasure(client, tmp_path):
    staff, copy, ada = make_unique_name("stäff ?#%2F"), make_unique_name("copy"), "<b>Ada?"
    assert client.create_gallery(staff, false_accept_rate=np.float32(0.03125)).false_accept_rate == 0.03125
    sample = client.enrol(staff, ada, sequence=generate_npz(0))
    for person in range(1, 8):
        client.enrol(staff, f"p{person}", role="background", sequence=generate_npz(person))
    signature = client.signatures(generate_npz(0, capture_index=1), gallery=staff)
    assert client.identify(staff, signature=signature).identity == ada
    assert client.verify(staff, ada, sequence=generate_npz(IMPOSTOR)).decision == "distractor"
    assert [person.name for person in client.people(staff)] == [ada]
    assert staff in [gallery.name for gallery in client.galleries()]

    client.export_gallery(staff, tmp_path / "backup", passphrase="pässphrase ☃")
    assert client.import_gallery(copy, tmp_path / "backup", passphrase="pässphrase ☃").samples == 8
    assert [stored.id for stored in client.person(staff, ada).samples] == [sample.id]
    client.erase_sample(staff, sample.id)
    client.erase(staff, "p1", role="background")
    assert client.gallery(staff).samples == 6
    for name in ("..", ".", ""):
        with pytest.raises(errors.InvalidRequestError):
            client.erase(staff, name)
    client.delete_gallery(staff), client.delete_gallery(copy)
    with pytest.raises(errors.NotFoundError):
        client.export_gallery(staff, tmp_path / "backup", passphrase="passphrase")
    assert [path.stat().st_size > 1000 for path in tmp_path.iterdir()] == [True]


def test_list_method_fetches_all_pages(client, monkeypatch):
    monkeypatch.setattr("rilievo.client.results._PAGE_SIZE", 1)
    names = [model.name for model in client.models()]
    assert len(names) == len(set(names)) > 2


@sync_only
def test_pack_can_be_uploaded_used_and_deleted(client):
    name, pack = make_unique_name("pack"), make_face_pack("wide", width_scale=1.1)
    assert client.upload_model(name, pack).size_bytes == len(pack)
    assert client.model_file(name).data == pack
    assert client.mesh(SAMPLE_PATH, model=name).metadata["rilievo"]["model"] == "wide"
    client.delete_model(name)
    assert name not in [model.name for model in client.models()]


def test_jobs_accept_directories(client, tmp_path):
    (tmp_path / "in" / "x").mkdir(parents=True)
    (tmp_path / "in" / "x" / "a.jpg").write_bytes(read_sample_photo())
    (tmp_path / "in" / "b.jpg").write_bytes(make_blank_photo())
    updates = []
    job = client.wait(client.submit_job("mesh", tmp_path / "in", format="stl"), on_progress=updates.append)
    assert updates[-1] == job == client.job(job.id)
    assert [(error.item, error.code) for error in job.errors] == [("b.jpg", "no_face")]
    client.save_job_result(job, tmp_path / "out.zip")
    with zipfile.ZipFile(tmp_path / "out.zip") as archive:
        assert archive.namelist() == ["x/a.stl"]
    listed_job = next(summary for summary in client.jobs() if summary.id == job.id)
    assert listed_job.model_dump() == job.model_dump(exclude={"errors", "warnings"})
    client.delete_job(listed_job)

    write_people(tmp_path / "people", 2)
    client.create_gallery(staff := make_unique_name("staff"))
    client.save_job_result(client.wait(client.submit_job("enrol", tmp_path / "people", gallery=staff)), tmp_path / "a")
    assert [item["name"] for item in json.loads((tmp_path / "a").read_text())["items"]] == ["ada", "ada", "bo", "bo"]


def test_readiness_and_metrics_report_running_server(client):
    assert client.readiness().status == "ready"
    assert "rilievo_" in client.metrics()

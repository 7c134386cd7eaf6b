"""One request for each input kind. `scripts/check-versions` runs this with the lowest and the newest dependencies."""

import io

import numpy as np
import pillow_heif
import pytest
import trimesh
from PIL import Image

from depth_service.dictionary_training.evaluation import plot_convergence
from testkit.captures import NAMES, generate_npz, generate_scan
from testkit.clips import encode_video, generate_moving_frames
from testkit.payloads import load_numpy
from testkit.photos import encode_image, load_sample_image, read_sample_photo
from testkit.redis import run_redis
from testkit.server import run_server
from testkit.server_calls import create_gallery, submit_job, wait_for_job_end

pillow_heif.register_heif_opener()


def fit_photo(api, photo):
    return load_numpy(api.post("/v1/mesh?format=npz&texture=false", files={"image": photo}))["vertices"]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "AVIF", "HEIF"])
def test_photo_formats_give_the_same_mesh(api, image_format):
    image = load_sample_image().reduce(2)
    vertices = fit_photo(api, encode_image(image, image_format))
    assert np.linalg.norm(vertices - fit_photo(api, encode_image(image, quality=100)), axis=-1).mean() < 1


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("mov", "libx265"), ("webm", "libvpx-vp9")])
def test_video_is_tracked_in_every_frame(api, container, codec):
    response = api.post("/v1/sequences", files={"video": encode_video(generate_moving_frames(4), container, codec)})
    assert load_numpy(response)["found"].tolist() == [True] * 4


@pytest.mark.parametrize("mesh_format", ["ply", "obj", "stl", "glb"])
def test_scan_is_fitted(api, mesh_format):
    mesh = trimesh.load_mesh(io.BytesIO(generate_scan(0)), "ply", process=False)
    response = api.post("/v1/fits", files={"scan": mesh.export(file_type=mesh_format)})
    assert response.status_code == 200, response.text
    assert float(response.headers["x-residual-mm"]) < 1


def test_depth_image_is_fitted(api):
    depth_npy = api.post("/v1/depth?format=npy&focal_px=1500", content=read_sample_photo()).raise_for_status().content
    depth_mm = np.nan_to_num(np.load(io.BytesIO(depth_npy))).round().astype(np.uint16)
    response = api.post("/v1/fits?fx=1500", files={"scan": encode_image(Image.fromarray(depth_mm), "PNG")})
    assert response.status_code == 200, response.text
    assert float(response.headers["x-residual-mm"]) < 1


def test_restored_gallery_identifies_a_mesh_sequence(api):
    gallery_url, restored_url = (f"/v1/galleries/{create_gallery(api)}" for _ in range(2))
    for person, name in enumerate(NAMES[:4]):
        files = {"sequence": generate_npz(person)}
        api.post(f"{gallery_url}/identities/{name}/samples", files=files).raise_for_status()
    headers = {"X-Passphrase": "a long test passphrase"}
    backup = api.get(f"{gallery_url}/export", headers=headers).raise_for_status().content
    api.delete(restored_url).raise_for_status()
    api.post(f"{restored_url}/import", headers=headers, content=backup).raise_for_status()
    decision = api.post(f"{restored_url}/identify", files={"sequence": generate_npz(1, capture_index=1)}).json()
    assert decision["identity"] == NAMES[1]


def assert_job_tracks_video(api):
    job_id = submit_job(api, encode_video(generate_moving_frames(4)), "clip.mp4", kind="sequence")
    assert wait_for_job_end(api, job_id)["errors"] == []
    assert load_numpy(api.get(f"/v1/jobs/{job_id}/result"))["found"].tolist() == [True] * 4


def test_job_runs_on_sqlite(api):
    assert_job_tracks_video(api)


def test_job_and_face_cache_run_on_postgresql_and_valkey(tmp_path, postgres_url):
    with (
        run_redis(tmp_path) as (redis_url, _),
        run_server(tmp_path / "server", database_url=postgres_url, redis_url=redis_url) as server,
        server.create_client() as api,
    ):
        assert_job_tracks_video(api)
        face_id = api.post("/v1/faces", content=read_sample_photo()).raise_for_status().json()["id"]
        assert api.get(f"/v1/faces/{face_id}/mesh").content[:4] == b"glTF"


@pytest.mark.parametrize("path", ["/", "/docs", "/openapi.json", "/metrics"])
def test_page_is_served(api, path):
    assert api.get(path).status_code == 200


def test_plot_is_written(tmp_path):
    plot_convergence({"jdl": [[1, 0.1, 0.01]]}, tmp_path / "plot.png")
    with Image.open(tmp_path / "plot.png") as image:
        assert image.format == "PNG"

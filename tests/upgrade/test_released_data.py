"""Data written by the release 8b8c3cf give the results that it gave, also under a newer default face pack.

These tests use only HTTP, the command line and the stored formats. `write_fixtures.py` records the expected values.
"""

import gzip
import hashlib
import json
import subprocess
import tarfile

import pytest
import redis

from testkit.redis import run_redis
from testkit.server import RILIEVO
from tests.upgrade import inputs, scenario
from tests.upgrade.inputs import FIXTURES, ROOT, load_capture
from tests.upgrade.scenario import GALLERIES, IMPOSTOR_INDEX, PASSPHRASE, PROBE_INDEX, summarize_decision
from tests.upgrade.servers import restore_pack_copy, run_python, start_server, write_secrets

RECORDED = json.loads((FIXTURES / "recorded.json").read_text())
EXPECTED = RECORDED["results"]
FACE_1_SHA256 = EXPECTED["image-one"]["model_sha256"]
NEWER_TRIANGLE_COUNT = 300
# Scores are in impostor standard deviations, and magnify rounding. Moving a crop by 3e-5 px changes some of its 8-bit
# pixels, and so the mesh by 1 to 3 micrometres, which moves a mated score by about 0.1. A scan's fit depends on its
# initial pose: in the release, rotating a probe by up to 0.3 rad moves its score by 0.23.
FIT_TOLERANCES = {"scores": 0.25, "threshold": 0.01, "coordinates_mm": 0.05}
MATCHER_TOLERANCES = {"scores": 1e-3, "threshold": 1e-4}  # for a capture that is not fitted again


def apply_tolerances(expected, tolerances=FIT_TOLERANCES):
    """Return the nested dict `expected` with `tolerances` applied by key."""
    if not isinstance(expected, dict):
        return expected
    return {
        key: pytest.approx(value, abs=tolerances[key]) if key in tolerances else apply_tolerances(value, tolerances)
        for key, value in expected.items()
    }


def extract_data_directory(directory):
    with tarfile.open(FIXTURES / "data_directory.tar.gz") as archive:
        archive.extractall(directory / "data", filter="data")
    restore_pack_copy(data_dir=directory / "data")
    return directory / "data"


def import_gallery(api, gallery):
    backup, headers = (FIXTURES / f"{gallery}.backup").read_bytes(), {"X-Passphrase": PASSPHRASE}
    api.post(f"/v1/galleries/{gallery}/import", content=backup, headers=headers).raise_for_status()


@pytest.fixture(scope="module")
def newer_tree(tmp_path_factory):
    """The current code with the default face pack `face-99`, whose signature packs have other triangles."""
    tree = tmp_path_factory.mktemp("newer")
    (tree / "models").mkdir()
    for path in [*(init.parent for init in ROOT.glob("*/__init__.py")), *ROOT.glob("models/*.pack")]:
        (tree / path.relative_to(ROOT)).symlink_to(path)
    face_pack = inputs.create_face_pack("face-99", 1.05)
    (tree / "models" / "face-99.pack").write_bytes(face_pack)
    (tree / "models" / "default_face_pack.txt").write_text("face-99\n")
    for source in ("image", "video", "scan"):
        base_name, name, columns = f"signature-{source}-1", f"signature-{source}-99", slice(NEWER_TRIANGLE_COUNT)
        base = inputs.load_pack_arrays(base_name)
        arrays = {key: base[key][..., columns] for key in ("selection", "centre", "between")}
        arrays["within"] = base["within"][columns, columns]
        pack = inputs.derive_pack(base_name, name, arrays, model_sha256=hashlib.sha256(face_pack).hexdigest())
        (tree / "models" / f"{name}.pack").write_bytes(pack)
    return tree


@pytest.fixture(scope="module")
def upgraded_api(tmp_path_factory):
    """The release's SQLite data under the current default. The test of PostgreSQL repeats its queries under face-99."""
    with start_server(ROOT, extract_data_directory(tmp_path_factory.mktemp("upgraded"))) as api:
        yield api


@pytest.fixture(scope="module")
def fresh_api(newer_tree, tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("fresh") / "data"
    write_secrets(data_directory)
    (data_directory / "encryption_key").write_text("another server's encryption key")
    with start_server(newer_tree, data_directory) as api:
        yield api


@pytest.mark.parametrize("job", RECORDED["job_ids"])
def test_stored_job_gives_released_result(upgraded_api, job):
    assert scenario.query_job(upgraded_api, RECORDED["job_ids"][job]) == apply_tolerances(EXPECTED[f"job {job}"])


@pytest.mark.parametrize("gallery", GALLERIES)
def test_stored_gallery_gives_released_decisions(upgraded_api, gallery):
    assert scenario.query_gallery(upgraded_api, gallery, GALLERIES[gallery]) == apply_tolerances(EXPECTED[gallery])


@pytest.mark.parametrize("gallery", GALLERIES)
def test_stored_gallery_gives_released_scores_for_a_mesh(upgraded_api, gallery):
    expected = apply_tolerances(RECORDED["mesh_probes"][gallery], MATCHER_TOLERANCES)
    assert scenario.query_with_mesh(upgraded_api, gallery) == expected


def test_queued_enrol_job_uses_pinned_pack(upgraded_api):
    scenario.query_job(upgraded_api, RECORDED["job_ids"]["enrol"])
    actual = scenario.query_gallery(upgraded_api, "queued-job", scenario.ENROL_JOB_GALLERY)
    assert actual == apply_tolerances(EXPECTED["queued-job"])


def test_stored_pack_copy_is_usable_and_deletable(upgraded_api):
    name, files = f"face-1@{FACE_1_SHA256[:12]}", {"image": load_capture("image", 0, PROBE_INDEX)}
    assert name in [record["name"] for record in upgraded_api.get("/v1/models").json()["items"]]
    assert hashlib.sha256(upgraded_api.get(f"/v1/models/{name}").content).hexdigest() == FACE_1_SHA256
    expected = apply_tolerances(EXPECTED["image-one"]["mated"])
    url = "/v1/galleries/image-one/identify"
    assert summarize_decision(upgraded_api.post(url, params={"model": name}, files=files).json()) == expected
    assert upgraded_api.delete(f"/v1/models/{name}").status_code == 204
    assert summarize_decision(upgraded_api.post(url, files=files).json()) == expected


@pytest.mark.parametrize("gallery", GALLERIES)
def test_imported_gallery_gives_released_decisions(fresh_api, gallery):
    import_gallery(fresh_api, gallery)
    assert scenario.query_gallery(fresh_api, gallery, GALLERIES[gallery]) == apply_tolerances(EXPECTED[gallery])


def test_imported_gallery_of_uploaded_pack_keeps_its_prior(fresh_api):
    import_gallery(fresh_api, "uploaded")
    scenario.upload_face_pack(fresh_api)
    actual = scenario.query_gallery(fresh_api, "uploaded", scenario.UPLOADED_PACK_GALLERY)
    assert actual == apply_tolerances(RECORDED["uploaded"])


@pytest.mark.parametrize("source", ["image", "video", "scan"])
@pytest.mark.parametrize(("params", "version"), [({}, 99), ({"model": "face-1"}, 1)])
def test_new_gallery_uses_calibration_of_its_face_pack(fresh_api, source, params, version):
    gallery = f"new-{source}-{version}"
    fresh_api.put(f"/v1/galleries/{gallery}", json={"features": "shape"}).raise_for_status()
    path = f"{gallery}/identities/ada/samples"
    scenario.post_capture(fresh_api, path, scenario.GallerySpec(source, 1), 0, 0, **params)
    record, prior = fresh_api.get(f"/v1/galleries/{gallery}").json(), f"signature-{source}-{version}"
    assert record["model"] == f"face-{version}"
    assert (record["calibration"]["state"], record["calibration"]["prior"]) == ("calibrated", prior)
    assert len(record["selection"]) == (NEWER_TRIANGLE_COUNT if version == 99 else 450)


def test_face_id_of_newer_pack_returns_409_with_working_remedy(fresh_api):
    def post_face_id(route, **params):
        face = fresh_api.post("/v1/faces", params=params, files={"image": load_capture("image", 0, 0)}).json()
        return fresh_api.post(f"/v1/galleries/remedy/{route}", params={"face_id": face["id"]})

    fresh_api.put("/v1/galleries/remedy", json={"features": "shape"}).raise_for_status()
    post_face_id("identities/ada/samples", model="face-1").raise_for_status()
    response = post_face_id("identify")
    assert (response.status_code, response.json()["code"]) == (409, "source_mismatch")
    assert "model=face-1" in response.json()["detail"]
    assert post_face_id("identify", model="face-1").json()["identity"] == "ada"


def test_new_job_uses_newer_default_pack(fresh_api, newer_tree):
    files = {"input": ("ada.jpg", load_capture("image", 0, 0))}
    job_id = fresh_api.post("/v1/jobs", params={"kind": "mesh", "format": "npz"}, files=files).json()["id"]
    expected_sha256 = hashlib.sha256((newer_tree / "models" / "face-99.pack").read_bytes()).hexdigest()
    assert scenario.query_job(fresh_api, job_id)["ada.npz"]["model_sha256"] == expected_sha256


def test_cli_without_server_gives_released_decisions(newer_tree, tmp_path):
    paths = [inputs.get_capture_path("image", person_index, PROBE_INDEX) for person_index in (0, IMPOSTOR_INDEX)]
    arguments = (RILIEVO, "gallery", "identify", "image-one", *paths, "--json")
    output = json.loads(run_python(newer_tree, *arguments, data_dir=extract_data_directory(tmp_path)))
    actual = [summarize_decision(decision) for decision in output["results"]]
    assert actual == [apply_tolerances(EXPECTED["image-one"][label]) for label in ("mated", "non_mated")]


def test_postgres_and_redis_data_give_released_results(newer_tree, postgres_url, tmp_path):
    dump = gzip.decompress((FIXTURES / "postgres.sql.gz").read_bytes())
    subprocess.run(["psql", "--set=ON_ERROR_STOP=1", postgres_url], input=dump, check=True, stdout=subprocess.DEVNULL)
    database, face = {"data_dir": tmp_path / "data", "database_url": postgres_url}, RECORDED["cached_face"]
    write_secrets(database["data_dir"])
    restore_pack_copy(**database)
    with run_redis(tmp_path) as (redis_url, _), redis.from_url(redis_url) as cache:
        cache.set(face["key"], (FIXTURES / "cached_face.bin").read_bytes(), ex=3600)
        with start_server(newer_tree, redis_url=redis_url, **database) as api:
            assert scenario.query_stored_data(api, RECORDED["postgres_job_ids"]) == apply_tolerances(EXPECTED)

            response = api.post("/v1/galleries/image-one/identify", params={"face_id": face["id"]})
            expected = apply_tolerances(face["decision"], MATCHER_TOLERANCES)
            assert summarize_decision(response.raise_for_status().json()) == expected
            # The request that created the cached face must now be fitted by the newer default.
            response = api.post("/v1/faces", files={"image": load_capture("image", 0, PROBE_INDEX)})
            assert (response.headers["x-cache"], response.json()["model"]) == ("miss", "face-99")

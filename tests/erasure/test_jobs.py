"""An erasure applies to jobs that are queued, finished or still uploading."""

import json

import pytest

from rilievo.io.archives import write_zip
from rilievo_cli.local import Local
from testkit.populations import SmallPopulation
from testkit.server import run_server_without_depth
from testkit.server_calls import make_capture, submit_job, wait_for_job_end
from tests.erasure.http_helpers import enrol_capture, erase_url, list_names, start_upload


def read_job_text(client, job_id):
    """Wait for the job to end, and return its record and its result as text."""
    job = wait_for_job_end(client, job_id)
    return json.dumps(job) + client.get(f"/v1/jobs/{job_id}/result").raise_for_status().text


def get_gallery_name(gallery_url):
    return gallery_url.rpartition("/")[2]


def test_erased_name_is_removed_from_results_errors_and_matches(client, gallery_url):
    population, options = SmallPopulation(), {"kind": "enrol", "gallery": get_gallery_name(gallery_url)}
    files = {f"person{index}/1.npz": population.generate_npz(index) for index in range(1, 8)}
    files |= {"Zelda/1.npz": population.generate_npz(0), "Zelda/2.npz": b"invalid"}
    first_job_id = submit_job(client, write_zip(files), **options)
    assert "Zelda/2.npz" in read_job_text(client, first_job_id)
    alias_job_id = submit_job(client, population.generate_npz(0, session=1), "alias.npz", **options)
    assert '"identity":"Zelda"' in read_job_text(client, alias_job_id)

    erase_url(client, f"{gallery_url}/identities/Zelda")
    text = read_job_text(client, first_job_id) + read_job_text(client, alias_job_id)
    assert [name for name in ("Zelda", "person1", "alias") if name in text] == ["person1", "alias"]


@pytest.mark.parametrize("erased_path", ["", "/identities/Zelda"])
def test_erasure_during_job_upload_applies_to_that_job_only(deployment, client, gallery_url, erased_path):
    enrol_capture(client, gallery_url, "Zelda", make_capture(0))
    url = f"/v1/jobs?kind=enrol&gallery={get_gallery_name(gallery_url)}"
    archive = write_zip({"Zelda.npz": make_capture(1)})
    with start_upload(deployment.server, url, archive) as finish_upload:
        erase_url(client, gallery_url + erased_path)
        client.put(gallery_url).raise_for_status()
        status, job, _ = finish_upload()
    assert status == 202
    assert "Zelda" not in read_job_text(client, job["id"])
    assert list_names(client, gallery_url) == []
    assert wait_for_job_end(client, client.post(url, content=archive).json()["id"])["errors"] == []
    assert list_names(client, gallery_url) == ["Zelda"]


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
def test_cli_erasure_without_server_applies_to_queued_jobs(request, backend, cli, tmp_path, monkeypatch):
    settings = {} if backend == "sqlite" else {"database_url": request.getfixturevalue("postgres_url")}
    for name, value in (settings | {"data_dir": tmp_path / "data"}).items():
        monkeypatch.setenv(f"RILIEVO_{name.upper()}", str(value))
    archive = write_zip({"Zelda.npz": make_capture(0), "Yuri.npz": make_capture(1), "Bob.npz": make_capture(2)})
    with Local(tmp_path / "data", run_jobs=False) as local:
        for gallery in ("staff", "visitors"):
            local.create_gallery(gallery)
        local.enrol("staff", "Zelda", sequence=make_capture(3))
        job_ids = [local.submit_job("enrol", archive, gallery=gallery).id for gallery in ("staff", "visitors")]
    cli("gallery", "erase", "staff", "Zelda", "Yuri")  # Yuri is only in the queued job
    cli("gallery", "erase", "visitors", "--all", "--yes")
    cli("gallery", "create", "visitors")

    with run_server_without_depth(tmp_path, **settings) as server, server.create_client() as client:
        text = "".join(read_job_text(client, job_id) for job_id in job_ids)
        assert [name for name in ("Zelda", "Yuri", "Bob") if name in text] == ["Bob"]
        assert list_names(client, "/v1/galleries/staff") == ["Bob"]
        assert list_names(client, "/v1/galleries/visitors") == []

"""The in-process API."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest

from rilievo import errors
from rilievo.io.archives import write_zip
from rilievo_cli.local import Local
from testkit.captures import generate_npz
from testkit.photos import make_blank_photo, read_sample_photo
from testkit.server_calls import make_capture, make_unique_name


def test_local_matches_server_inside_running_event_loop(api):
    async def run_notebook_cell():
        with Local() as local:
            with pytest.raises(errors.NoFaceError):
                local.mesh(make_blank_photo())
            return local.mesh_file(read_sample_photo()).data

    assert asyncio.run(run_notebook_cell()) == api.post("/v1/mesh", content=read_sample_photo()).content
    assert "rilievo-local" not in [thread.name for thread in threading.enumerate()]


def test_local_without_data_directory_is_isolated_and_leaves_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("RILIEVO_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("RILIEVO_DATABASE_URL", f"sqlite:///{tmp_path}/live.db")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with Local() as first, Local() as second:
        first.create_gallery("staff")
        assert second.galleries() == []
    assert list(tmp_path.iterdir()) == []


def test_unclosed_local_is_closed_silently_at_exit(tmp_path):
    script = "from rilievo_cli.local import Local; local = Local(run_jobs=False)"
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=subprocess.PIPE
    )
    assert (result.returncode, result.stderr, list(tmp_path.iterdir())) == (0, b"", [])


def test_local_shares_data_directory_with_running_server(local_server, api):
    with Local(local_server.data_dir, run_jobs=False) as local:
        local.create_gallery(gallery := make_unique_name("staff"))
        local.enrol(gallery, "a%2Fb", sequence=generate_npz(0))
    response = api.post(f"/v1/galleries/{gallery}/identify", files={"sequence": generate_npz(0, 1)})
    assert response.json()["candidates"][0]["identity"] == "a%2Fb"


def test_two_open_clients_both_run_their_jobs():
    with Local() as first, Local() as second:
        for local in (first, second):
            local.create_gallery("staff")
        clients, archive = (first, second, first), write_zip({"ada.npz": make_capture(0)})
        jobs = [local.submit_job("enrol", archive, gallery="staff") for local in clients]
        assert [local.wait(job, timeout_s=120).errors for local, job in zip(clients, jobs, strict=True)] == [[]] * 3
        assert (first.gallery("staff").samples, second.gallery("staff").samples) == (2, 1)


def test_interpreter_exits_and_deletes_the_data_of_an_unclosed_client_with_a_running_job(tmp_path):
    script = """
from rilievo_cli.local import Local
(local := Local()).create_gallery("staff")
job = local.submit_job("enrol", [b"not a mesh"] * 300, gallery="staff")
while not local.job(job).done:
    pass
"""
    env = os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120)
    assert (result.returncode, "atexit" in result.stderr, list(tmp_path.iterdir())) == (0, False, []), result.stderr

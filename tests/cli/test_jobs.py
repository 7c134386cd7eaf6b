"""`rilievo jobs` without a server."""

from rilievo_cli.local import Local


def test_delete_says_whether_it_cancelled_or_erased_the_job(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("RILIEVO_DATA_DIR", str(tmp_path / "data"))
    with Local(tmp_path / "data", run_jobs=False) as local:
        job_id = local.submit_job("mesh", b"photo").id
    outputs = [cli("jobs", "delete", job_id, "--json").json for _ in range(2)]
    assert outputs == [{"cancelled": job_id}, {"deleted": job_id}]
    assert cli("jobs", "list", "--json").json == []

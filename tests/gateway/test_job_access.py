"""Access to jobs: `GET /v1/jobs`, revoked keys and a replaced root key."""

import json
from contextlib import ExitStack

import pytest

from rilievo.io.archives import write_zip
from testkit import server_calls
from testkit.server import Server, build_environment, run_serve_command, run_server_without_depth
from testkit.server_calls import create_gallery, create_key, get_error_code, run_command, submit_job, wait_for_job_end


def make_people_zip(person_count):
    return write_zip({f"person{index}.npz": server_calls.make_capture(index) for index in range(person_count)})


def list_jobs(client):
    return {job["id"]: job for job in client.get("/v1/jobs?limit=1000").raise_for_status().json()["items"]}


def count_identities(api, gallery):
    return len(api.get(f"/v1/galleries/{gallery}/identities?limit=1000").json()["items"])


def test_key_lists_its_own_jobs_and_admin_lists_and_deletes_all(local_server, api, cli):
    key, gallery, other_gallery = create_key(local_server), create_gallery(api), create_gallery(api)
    admin_key = create_key(local_server, "--scope", "admin", "--gallery", gallery)["key"]
    root_job_id = submit_job(api, make_people_zip(1), kind="enrol", gallery=other_gallery)
    with local_server.create_client(key["key"]) as client, local_server.create_client(admin_key) as limited_admin:
        job_ids = [submit_job(client, make_people_zip(1), kind="enrol", gallery=gallery) for _ in range(3)]
        for job_id in job_ids:
            wait_for_job_end(client, job_id)
        first_page = client.get("/v1/jobs?limit=2").json()
        last_page = client.get("/v1/jobs", params={"limit": 2, "cursor": first_page["next"]}).json()
        assert [job["id"] for job in first_page["items"] + last_page["items"]] == job_ids[::-1]
        assert last_page["next"] is None
        assert get_error_code(client.get("/v1/jobs?cursor=%00")) == (422, "invalid_request")

        assert list(list_jobs(limited_admin)) == job_ids[::-1]
        assert get_error_code(limited_admin.delete(f"/v1/jobs/{root_job_id}")) == (404, "not_found")
        assert [list_jobs(api)[job_id]["key_id"] for job_id in (root_job_id, job_ids[0])] == ["root", key["id"]]
        assert api.delete(f"/v1/jobs/{job_ids[0]}").status_code == 204

        variables = {"RILIEVO_URL": local_server.url, "RILIEVO_API_KEY": key["key"]}
        cli("jobs", "delete", job_ids[1], env=variables)
        assert [job["id"] for job in cli("jobs", "list", "--json", env=variables).json] == job_ids[2:]


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_revoked_key_stops_enrolment_on_separate_worker(database, request, tmp_path):
    settings = {"api_key": "root-key-" * 4, "encryption_key": "encryption-key-" * 3, "service_key": "service-key-" * 3}
    settings |= {"data_dir": tmp_path}
    if database == "postgresql":
        settings["database_url"] = request.getfixturevalue("postgres_url")

    request.addfinalizer((stack := ExitStack()).close)

    def start_role(role):
        return stack.enter_context(run_serve_command(tmp_path / role, build_environment(**settings), role))[1]

    settings["signature_url"] = settings["depth_url"] = start_role("signature")  # meshes need no depth service
    server = Server(start_role("gateway"), settings["api_key"])
    key = json.loads(run_command("keys", "create", "--json", **settings).stdout)
    with server.create_client() as api, server.create_client(key["key"]) as client:
        gallery = create_gallery(api)
        job_id = submit_job(client, make_people_zip(1000), kind="enrol", gallery=gallery)
        start_role("worker")
        server_calls.wait_for_job(client, job_id, lambda job: job["done"])
        assert run_command("keys", "revoke", key["id"], **settings).returncode == 0
        identity_count = count_identities(api, gallery)
        assert list_jobs(api)[job_id]["state"] == "cancelled"
        wait_for_job_end(api, submit_job(api, make_people_zip(8), kind="enrol", gallery=create_gallery(api)))
        assert 0 < count_identities(api, gallery) == identity_count < 1000


def test_new_root_key_cancels_jobs_but_a_command_with_another_key_does_not(tmp_path):
    with run_server_without_depth(tmp_path, api_key="first-key-" * 4) as server, server.create_client() as api:
        job_id = submit_job(api, make_people_zip(1000), kind="enrol", gallery=create_gallery(api))
    (listed_job,) = json.loads(run_command("jobs", "list", "--json", data_dir=server.data_dir).stdout)
    assert listed_job["expires_at"] is None
    with run_server_without_depth(tmp_path, api_key="second-key-" * 4) as server, server.create_client() as api:
        job = list_jobs(api)[job_id]
        assert (job["state"], job["done"]) == ("cancelled", listed_job["done"])

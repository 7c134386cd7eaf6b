"""The 409 for a spent Idempotency-Key has `Retry-After`, and no component waits for it or retries."""

import httpx
import pytest

from rilievo import Client
from rilievo.errors import ConflictError
from rilievo.io.archives import write_zip
from rilievo_cli.local import Local
from testkit.server import run_server_without_depth
from testkit.server_calls import make_capture, wait_for_job_end
from tests.erasure.http_helpers import enrol_capture, erase_url
from tests.signature.service_helpers import open_service, parse_capture


def test_gateway_returns_retry_after_only_for_spent_key(client, gallery_url):
    url, headers = f"{gallery_url}/identities/ada", {"Idempotency-Key": "key"}
    enrol_capture(client, gallery_url, "ada", make_capture(0), headers=headers)
    reused = client.post(f"{url}/samples", content=make_capture(1), headers=headers)
    erase_url(client, url)
    spent = client.post(f"{url}/samples", content=make_capture(0), headers=headers)
    assert (reused.status_code, spent.status_code, reused.headers.get("retry-after")) == (409, 409, None)
    assert int(spent.headers["retry-after"]) == pytest.approx(24 * 3600, abs=120)


def test_client_raises_conflict_with_retry_after_without_retry():
    problem = {"title": "Conflict", "status": 409, "code": "conflict", "detail": "Spent."}
    responses = iter([httpx.Response(409, json=problem, headers={"retry-after": "1"})])  # a retry exhausts it
    transport = httpx.MockTransport(lambda _: next(responses))
    with Client("http://127.0.0.1:1", "key", transport=transport) as client, pytest.raises(ConflictError) as raised:
        client.enrol("staff", "ada", sequence=b"mesh")
    assert raised.value.retry_after_s == 1


def test_job_item_with_spent_key_fails_without_waiting(tmp_path):
    with Local(tmp_path / "data", run_jobs=False) as local:
        local.create_gallery("staff")
        job_id = local.submit_job("enrol", write_zip({"ada.npz": make_capture(0)}), gallery="staff").id
    encryption_key = (tmp_path / "data" / "encryption_key").read_text().strip()
    with open_service(tmp_path / "data", key=encryption_key) as service:
        service.enrol("staff", "identities", "other", parse_capture(make_capture(1)), f"{job_id}-0")
        service.erase_person("staff", "identities", "other")
    with run_server_without_depth(tmp_path) as server, server.create_client() as client:
        (error,) = wait_for_job_end(client, job_id)["errors"]
    assert (error["code"], "Idempotency-Key" in error["detail"]) == ("conflict", True)

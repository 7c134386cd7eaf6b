"""Failover of the compose file's services, run as processes with real Valkey and PostgreSQL."""

import itertools
import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psycopg
import pytest
import redis

from rilievo import Client
from rilievo.errors import UnavailableError
from rilievo.io.archives import write_zip
from testkit import server_calls
from testkit.photos import read_sample_photo
from testkit.postgres import create_database
from testkit.requirements import ROOT
from testkit.server import run_server_without_depth, wait_until
from testkit.server_calls import create_gallery, get_error_code, make_capture, make_face_pack, make_uncached_photo
from testkit.topology import run_topology

MAX_REQUESTS = 2000
MESH_URL = "/v1/mesh?format=ply&texture=false&detail=false"


@pytest.fixture(scope="module")
def topology():
    with run_topology(depth=2, signature=2, worker=2) as started_topology:
        yield started_topology


@pytest.fixture
def client(topology):
    with topology.gateway.create_client() as client:
        wait_until(lambda: client.get("/readyz").json().get("status") == "ready", "every service to be ready")
        yield client


@contextmanager
def generate_load(send_request, thread_count=6):
    """Call `send_request(index)` in threads, at most MAX_REQUESTS times. Yield the growing list of its results."""
    responses, indices, stop = [], itertools.count(), threading.Event()

    def send_until_stopped():
        while not stop.is_set() and (index := next(indices)) < MAX_REQUESTS:
            responses.append(send_request(index))

    with ThreadPoolExecutor(thread_count) as pool:
        futures = [pool.submit(send_until_stopped) for _ in range(thread_count)]
        try:
            yield responses
        finally:
            stop.set()
        for future in futures:
            future.result()


def wait_for_responses(responses, count):
    target = len(responses) + count
    wait_until(lambda: len(responses) >= target, "more responses")


def get_retry_count(client, service):
    prefix = f'rilievo_retries_total{{service="{service}"}} '
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.removeprefix(prefix)) for line in lines if line.startswith(prefix))


def test_api_tests_pass_through_compose_gateway(topology):
    env = os.environ | {"RILIEVO_TEST_URL": topology.gateway.url, "RILIEVO_TEST_KEY": topology.gateway.key}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-m", "topology"]
    marked_paths = [path for path in ROOT.glob("tests/*/test_*.py") if re.search(r"mark\.topology\b", path.read_text())]
    command += sorted({*marked_paths, *ROOT.glob("tests/gateway/test_*.py")})  # collecting every file would take longer
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]


def test_internal_services_require_their_secrets(topology):
    for name in ("depth", "signature", "worker"):
        url = f"http://{topology.addresses[name][0]}:8000/metrics"
        for key, status in (("x", 401), (topology.gateway.key, 401), (topology.read_secret("service_key"), 200)):
            assert httpx.get(url, headers={"Authorization": f"Bearer {key}"}, trust_env=False).status_code == status
    with redis.Redis(topology.addresses["redis"][0], retry=None) as cache, pytest.raises(redis.AuthenticationError):
        cache.ping()
    with pytest.raises(psycopg.OperationalError, match="password"):
        psycopg.connect(host=topology.addresses["postgres"][0], user="rilievo", password="rilievo")


def test_restart_keeps_secrets(topology):
    directory = topology.directory / "secrets"
    initial_secrets = {path.name: path.read_text() for path in directory.iterdir()}
    topology.restart("secrets")
    assert {path.name: path.read_text() for path in directory.iterdir()} == initial_secrets
    assert len(set(initial_secrets.values())) == 6


def test_redis_stores_faces_encrypted_with_ttl_and_no_persistence(topology, client):
    face_id = client.post("/v1/faces", content=make_uncached_photo()).json()["id"]
    with redis.Redis(topology.addresses["redis"][0], password=topology.read_secret("redis_password")) as cache:
        [key] = cache.keys(f"*{face_id}")
        assert 3500 < cache.ttl(key) <= 3600
        assert b"landmarks" not in cache.get(key)
        assert cache.config_get("save", "appendonly") == {"save": "", "appendonly": "no"}
        client.delete(f"/v1/faces/{face_id}").raise_for_status()
        assert cache.keys(f"*{face_id}") == []


def test_request_id_appears_in_gateway_and_service_logs(topology, client):
    request_id = client.post(MESH_URL, content=read_sample_photo()).headers["x-request-id"]

    def list_logging_services():
        containers = topology.containers["gateway"] + topology.containers["depth"]
        lines = [line for container in containers for line in container.read_log_lines()]
        return [line["service"] for line in lines if line["request_id"] == request_id]

    wait_until(lambda: len(list_logging_services()) == 2, "both log lines", 10)
    assert sorted(list_logging_services()) == ["depth", "gateway"]


def test_killed_depth_replica_fails_no_request(topology, client):
    client.put("/v1/models/failover", content=make_face_pack("failover")).raise_for_status()
    initial_retries = get_retry_count(client, "depth")
    with generate_load(lambda _: client.post(f"{MESH_URL}&model=failover", content=read_sample_photo())) as responses:
        wait_for_responses(responses, 30)
        topology.containers["depth"][0].kill()
        wait_for_responses(responses, 30)
    assert get_retry_count(client, "depth") > initial_retries, "no request was in flight at the kill"

    # The restarted replica has lost the pack, and is now the only one.
    topology.restart("depth", 0)
    assert topology.containers["depth"][1].stop() == 0
    responses.append(client.post(f"{MESH_URL}&model=failover", content=read_sample_photo()))
    topology.restart("depth", 1)
    assert {(response.status_code, response.content) for response in responses} == {(200, responses[0].content)}


def test_killed_depth_replica_ends_only_its_own_stream(topology, client):
    def is_tracked(stream):
        try:
            return stream.track(read_sample_photo()).found
        except UnavailableError:
            return False

    def are_replicas_healthy():
        lines = topology.containers["gateway"][0].read_log_lines()
        return "replica down" not in {line["replica"]: line["message"] for line in lines if "replica" in line}.values()

    # Both streams would open on one replica if the gateway had not yet seen the other restart.
    wait_until(are_replicas_healthy, "a health check of each replica")
    with Client(topology.gateway.url, topology.gateway.key) as rilievo, rilievo.stream() as first:
        with rilievo.stream() as second:
            assert [is_tracked(first), is_tracked(second)] == [True, True]
            topology.containers["depth"][0].kill()
            assert sorted([is_tracked(first), is_tracked(second)]) == [False, True]
        with rilievo.stream() as reconnected:
            assert is_tracked(reconnected)
    topology.restart("depth", 0)


def test_redis_outage_fails_only_face_routes(topology, client):
    gallery = f"/v1/galleries/{create_gallery(client)}"
    face_url = client.post("/v1/faces", content=read_sample_photo()).headers["location"]
    capture, samples_url = make_capture(0), f"{gallery}/identities/ada/samples"
    urls, bodies = (MESH_URL, samples_url, "/v1/signatures"), (read_sample_photo(), capture, capture)
    with generate_load(lambda index: client.post(urls[index % 3], content=bodies[index % 3]), 3) as responses:
        wait_for_responses(responses, 10)
        topology.containers["redis"][0].kill()
        new_face_response = client.post("/v1/faces", content=read_sample_photo())
        for response in (new_face_response, client.get(face_url), client.delete(face_url)):
            assert get_error_code(response) == (503, "unavailable")
        readiness = client.get("/readyz")
        assert (readiness.status_code, readiness.json()["status"]) == (200, "degraded")
        assert readiness.json()["parts"]["cache"] == "down"
        wait_for_responses(responses, 20)
    responses.append(client.put("/v1/models/no-cache", content=make_face_pack("no-cache")))
    responses += [client.post(f"{MESH_URL}&model=no-cache", content=read_sample_photo()) for _ in range(2)]
    assert all(response.is_success for response in responses)

    topology.restart("redis")
    assert client.get(face_url).status_code == 404
    assert client.post("/v1/faces", content=read_sample_photo()).status_code == 201


def get_sample_ids_by_name(client, gallery):
    people = client.get(f"/v1/galleries/{gallery}/identities", params={"limit": 1000}).json()
    assert people["next"] is None
    urls = {person["name"]: f"/v1/galleries/{gallery}/identities/{person['name']}" for person in people["items"]}
    return {name: [sample["id"] for sample in client.get(url).json()["samples"]] for name, url in urls.items()}


def test_killed_signature_replica_loses_and_duplicates_no_sample(topology, client):
    gallery, initial_retries = create_gallery(client), get_retry_count(client, "signature")

    def enrol_person(index):
        response = client.post(f"/v1/galleries/{gallery}/identities/p{index}/samples", content=make_capture(index))
        return f"p{index}", [response.raise_for_status().json()["id"]]

    with generate_load(enrol_person) as acknowledged:
        wait_for_responses(acknowledged, 30)
        topology.containers["signature"][0].kill()
        wait_for_responses(acknowledged, 30)
    assert get_retry_count(client, "signature") > initial_retries, "no request was in flight at the kill"
    topology.restart("signature", 0)
    assert get_sample_ids_by_name(client, gallery) == dict(acknowledged)


def test_another_worker_finishes_job_of_killed_worker(topology, client):
    gallery, item_count = create_gallery(client), 120
    active, standby = topology.containers["worker"]
    assert standby.stop() == 0
    archive = write_zip({f"p{index}.npz": make_capture(index) for index in range(item_count)})
    job_id = server_calls.submit_job(client, archive, kind="enrol", gallery=gallery)
    server_calls.wait_for_job(client, job_id, lambda job: job["done"])
    active.kill()
    time.sleep(0.5)
    assert client.get(f"/v1/jobs/{job_id}").json()["done"] < item_count
    topology.restart("worker", 1)
    assert server_calls.wait_for_job_end(client, job_id)["errors"] == []
    results = client.get(f"/v1/jobs/{job_id}/result").json()["items"]
    assert len(results) == item_count
    assert get_sample_ids_by_name(client, gallery) == {item["name"]: [item["id"]] for item in results}
    topology.restart("worker", 0)


def test_dump_and_encryption_key_restore_gallery_on_another_server(topology, client, tmp_path):
    gallery = create_gallery(client)
    client.post(f"/v1/galleries/{gallery}/identities/ada/samples", content=make_capture(0)).raise_for_status()
    password, host = topology.read_secret("database_password"), topology.addresses["postgres"][0]
    postgres_url = f"postgresql://rilievo:{password}@{host}"
    restored_url, env = create_database(postgres_url), topology.containers["postgres"][0].env
    dump = subprocess.check_output(["pg_dump", "--format=custom", f"{postgres_url}/rilievo"], env=env)
    subprocess.run(["pg_restore", "--dbname", restored_url], input=dump, env=env, check=True)
    settings = {"database_url": restored_url, "encryption_key": topology.read_secret("encryption_key")}
    with run_server_without_depth(tmp_path, **settings) as other, other.create_client() as api:
        decision = api.post(f"/v1/galleries/{gallery}/identify", content=make_capture(0)).json()
    assert decision["candidates"][0]["identity"] == "ada"


def test_database_outage_returns_503_except_on_face_routes(topology, client):
    archive = write_zip({f"{index}.jpg": read_sample_photo() for index in range(60)})
    job_id = server_calls.submit_job(client, archive, kind="mesh", texture=False)
    server_calls.wait_for_job(client, job_id, lambda job: job["done"])
    topology.containers["postgres"][0].stop()
    assert client.post("/v1/faces", content=make_uncached_photo()).status_code == 201
    for response in (client.get(f"/v1/jobs/{job_id}"), client.get("/v1/galleries")):
        assert get_error_code(response) == (503, "unavailable")
    wait_until(lambda: client.get("/readyz").json()["parts"]["database"] == "down", "/readyz to report the outage")
    topology.restart("postgres")
    job = server_calls.wait_for_job_end(client, job_id)
    assert (job["done"], job["errors"]) == (60, [])

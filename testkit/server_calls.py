"""Requests and inputs shared by the tests of the gateway and of the deployment."""

import io
import json
import os
import re
import select
import socket
import struct
import subprocess
import uuid
import zipfile
from urllib.parse import urlsplit

import numpy as np
from click.testing import CliRunner

from rilievo.io.archives import write_npz, write_zip
from rilievo.io.packs import load_builtin_pack, write_pack
from rilievo_cli.main import main
from testkit.photos import read_sample_photo
from testkit.server import RILIEVO, build_environment, wait_until


def get_error_code(response):
    """Return the HTTP status and the error code of a problem response."""
    assert response.headers["content-type"] == "application/problem+json", response.text[:200]
    return response.status_code, response.json()["code"]


def make_unique_name(stem):
    return f"{stem}-{uuid.uuid4().hex[:12]}"


def make_uncached_photo():
    """Return the sample photo with random trailing bytes, so that its cache key is new."""
    return read_sample_photo() + uuid.uuid4().bytes


def make_capture(seed):
    """Return an npz file with two frames of a triangle strip whose shape depends on `seed`."""
    rng = np.random.default_rng(seed)
    vertices = rng.normal(size=(42, 3)) + rng.normal(scale=0.01, size=(2, 42, 3))
    return write_npz({"vertices": vertices, "triangles": np.arange(40)[:, None] + np.arange(3)})


def create_gallery(api, **settings):
    name = make_unique_name("gallery")
    api.put(f"/v1/galleries/{name}", json=settings).raise_for_status()
    return name


def make_face_pack(name, width_scale=1.0):
    """Return the built-in face pack as `name`, with the mean face's x coordinates multiplied by `width_scale`."""
    pack = load_builtin_pack("face-1")
    mean = pack.arrays["mean"]
    arrays = {**pack.arrays, "mean": (mean * [width_scale, 1, 1]).astype(mean.dtype)}
    return write_pack(pack.manifest.model_copy(update={"name": name}), arrays, pack.networks)


def submit_job(api, data, filename="input.zip", **params):
    response = api.post("/v1/jobs", params=params, files={"input": (filename, data)})
    assert response.status_code == 202, response.text
    return response.json()["id"]


def wait_for_job(api, job_id, condition):
    def poll_job():
        job = api.get(f"/v1/jobs/{job_id}").raise_for_status().json()
        return job if condition(job) else None

    return wait_until(poll_job, "the job to meet the condition", 120)


def wait_for_job_end(api, job_id):
    return wait_for_job(api, job_id, lambda job: job["expires_at"])


def read_result_files(api, job_id):
    with zipfile.ZipFile(io.BytesIO(api.get(f"/v1/jobs/{job_id}/result").raise_for_status().content)) as archive:
        assert len(set(archive.namelist())) == len(archive.namelist())
        return {name: archive.read(name) for name in archive.namelist()}


def wait_until_idle(api):
    """Wait until the gateway's only request in flight is the one that reads its metrics."""
    sample = 'rilievo_requests_in_flight{service="gateway"} 1.0'
    wait_until(lambda: sample in api.get("/metrics").text.splitlines(), "every request to end")


def run_command(*arguments, **settings):
    env = build_environment(**settings)
    return subprocess.run([RILIEVO, *arguments], env=env, capture_output=True, text=True, timeout=120)


def create_key(server, *options):
    """Return the parsed output of `rilievo keys create --json`, which runs in this process."""
    env = dict.fromkeys(os.environ) | build_environment(data_dir=server.data_dir)  # None removes a variable
    result = CliRunner().invoke(main, ["keys", "create", "--json", *options], env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def send_endless_upload(server, route):
    """Send 1 MiB chunks until `server` responds, up to 2 GiB. Return the status and the number of bytes sent."""
    address, chunk, sent_bytes = urlsplit(server.url), b"100000\r\n" + bytes(1 << 20) + b"\r\n", 0
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        head = f"POST {route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.key}\r\nTransfer-Encoding: chunked"
        connection.sendall(f"{head}\r\n\r\n".encode())
        while sent_bytes < 2 << 30 and not select.select([connection], [], [], 0)[0]:
            connection.sendall(chunk)
            sent_bytes += 1 << 20
        return int(connection.recv(12)[9:]), sent_bytes


def list_oversized_uploads():
    """Return, for each limit, a route and a small body that exceeds the limit."""
    photo = read_sample_photo()
    size_offset = re.search(rb"\xff[\xc0\xc2]\x00\x11\x08", photo).end()
    bomb = bytearray(write_zip({"vertices.npy": bytes(1000)}, compress=True))
    struct.pack_into("<I", bomb, bomb.rindex(b"PK\x01\x02") + 24, 3 << 30)  # the declared uncompressed size
    ply = "ply\nformat ascii 1.0\nelement vertex 2000000000\n" + "".join(f"property float {axis}\n" for axis in "xyz")
    frames = {"vertices": np.zeros((100_001, 3, 3), np.int8), "triangles": [[0, 1, 2]]}
    return {
        "pixels": ("/v1/mesh", photo[:size_offset] + struct.pack(">HH", 60_000, 60_000) + photo[size_offset + 4 :]),
        "expansion": ("/v1/signatures", bytes(bomb)),
        "expansion in a job": ("/v1/jobs?kind=mesh", bytes(bomb)),
        "vertices": ("/v1/signatures", f"{ply}end_header\n0 0 0\n".encode()),
        "frames": ("/v1/signatures", write_npz(frames)),
        "JSON depth": ("/v1/signatures", b'{"vertices": ' + b"[" * 1_000_000),
    }

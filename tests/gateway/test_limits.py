"""Input that exceeds the documented limits. benchmarks/gateway_speed.py measures the rejection times."""

import socket
from urllib.parse import urlsplit

import pytest

from rilievo.io.archives import MAX_MEMBERS, write_zip
from rilievo.server.uploads import MAX_BODY_BYTES
from testkit.server_calls import get_error_code, list_oversized_uploads, make_unique_name, send_endless_upload


@pytest.mark.parametrize("route", ["POST /v1/mesh", "POST /v1/faces", "POST /v1/signatures", "POST /v1/jobs?kind=mesh"])
def test_excessive_content_length_is_rejected_before_body(server, api, route):
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        head = f"{route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {server.key}\r\nContent-Length: {1 << 30}"
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_endless_chunked_upload_is_rejected_near_limit(server, api):
    status, sent_bytes = send_endless_upload(server, "/v1/mesh")
    assert status == 413
    assert MAX_BODY_BYTES < sent_bytes < 1.5 * MAX_BODY_BYTES


def test_small_file_with_excessive_declared_size_is_rejected(api):
    for limit_name, (route, body) in list_oversized_uploads().items():
        response = api.post(route, content=body)
        assert get_error_code(response)[0] == (422 if limit_name == "JSON depth" else 413), limit_name


def test_job_with_too_many_files_is_rejected(api):
    archive = write_zip({f"{index}.jpg": b"" for index in range(MAX_MEMBERS + 1)})
    assert get_error_code(api.post("/v1/jobs?kind=mesh", content=archive)) == (413, "too_large")


def test_deeply_nested_settings_are_rejected(api):
    response = api.put(f"/v1/galleries/{make_unique_name('deep')}", content=b"[" * 100_000)
    assert get_error_code(response) == (422, "invalid_request")

"""A client that disconnects, as a browser does on reload, cancels its request, and nothing of that is stored."""

import http.client
from urllib.parse import urlsplit

import pytest

from gateway.upstream.messages import encode_multipart
from testkit.clips import make_long_video
from testkit.server import wait_until
from testkit.server_calls import create_gallery, make_uncached_photo, make_unique_name


def start_fit(server, api, body, headers, route="/v1/faces"):
    """Send the request, and return the connection once the server has had time to read the request."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=120)
    connection.request("POST", route, body, headers | {"Authorization": f"Bearer {server.key}"})
    for _ in range(10):
        api.get("/healthz")
    return connection


@pytest.fixture
def slow_upload():
    return encode_multipart("image", [("photo.jpg", make_uncached_photo()) for _ in range(6)])


def test_fit_is_not_cached_after_disconnect(local_server, api, slow_upload):
    (body, headers), request_id = slow_upload, make_unique_name("abandoned")
    start_fit(local_server, api, body, headers | {"X-Request-Id": request_id}).close()
    wait_until(lambda: request_id in local_server.process.log.read_text(), "the abandoned request to end")
    assert api.post("/v1/faces", content=body, headers=headers).headers["x-cache"] == "miss"


def test_identical_request_succeeds_after_first_client_disconnects(local_server, api, slow_upload):
    first, second = (start_fit(local_server, api, *slow_upload) for _ in range(2))
    first.close()
    with second.getresponse() as response:
        assert response.status == 201
        assert api.get(response.headers["location"]).status_code == 200
    second.close()


@pytest.mark.parametrize("route", ["/v1/sequences", "/v1/mesh", "/v1/galleries/{}/identities/ada/samples"])
def test_video_is_not_tracked_to_its_end_after_disconnect(local_server, api, route):
    gallery, request_id = create_gallery(api), make_unique_name("abandoned")
    body, headers = encode_multipart("video", [("long.ts", make_long_video(1500))])
    start_fit(local_server, api, body, headers | {"X-Request-Id": request_id}, route.format(gallery)).close()

    def find_log_lines():
        return [line for line in local_server.process.read_log_lines() if line["request_id"] == request_id]

    assert [line["status"] for line in wait_until(find_log_lines, "the abandoned request to end")] == [499]
    assert api.get(f"/v1/galleries/{gallery}/identities").json()["items"] == []

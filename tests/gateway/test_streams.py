"""`WS /v1/streams`: results, skipping, keys, limits and both clients, against a real server."""

import asyncio
import json
from contextlib import ExitStack

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from rilievo import AsyncClient, Client, errors
from rilievo.schemas.blendshapes import BLENDSHAPE_NAMES
from rilievo.schemas.streams import MAX_MESSAGE_BYTES
from testkit.fits import read_london_photos
from testkit.photos import make_blank_photo, read_sample_photo
from testkit.server import wait_until
from testkit.server_calls import create_key, run_command

PHOTO = read_sample_photo()


def open_socket(server, key=None, path="/v1/streams"):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return connect(server.url.replace("http", "ws", 1) + path, additional_headers=headers, proxy=None)


def exchange_message(socket, message):
    socket.send(message)
    return json.loads(socket.recv(60))


def read_close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        socket.recv(60)
    return closed.value.rcvd.code


def test_replies_match_the_fit_of_a_photo_and_survive_bad_images(server, api):
    (expected,) = api.post("/v1/faces", content=PHOTO).json()["views"]
    with open_socket(server, server.key) as socket:
        first, blank, corrupt, last = (
            exchange_message(socket, data) for data in (PHOTO, make_blank_photo(), b"", PHOTO)
        )
    assert list(first) == ["frame", "found", "blendshapes", "pose", "gaze"]
    assert blank == {"frame": 1, "found": False, "blendshapes": None, "pose": None, "gaze": None}
    assert (corrupt["frame"], corrupt["found"], corrupt["error"]["code"]) == (2, False, "unsupported_media")
    for index, reply in ((0, first), (3, last)):
        assert (reply["frame"], reply["found"], tuple(reply["blendshapes"])) == (index, True, BLENDSHAPE_NAMES)
        assert reply["blendshapes"] == pytest.approx(expected["blendshapes"], abs=0.2)
        assert reply["pose"]["yaw"] == pytest.approx(expected["pose"]["yaw"], abs=2)
        assert reply["gaze"]["left"] == pytest.approx(expected["gaze"]["left"], abs=5)


def test_burst_skips_all_but_the_newest_image(server, api):
    with open_socket(server) as socket:
        for message in (json.dumps({"key": server.key}), *[PHOTO] * 60):
            socket.send(message)
        indices = []
        while 59 not in indices:
            indices.append(json.loads(socket.recv(60))["frame"])
    assert indices == sorted(set(indices))
    assert len(indices) < 40


def test_client_follows_a_smile_and_ignores_another_person(server, api):
    (neutral,), (smiling,) = (read_london_photos(2, "front", expression=name) for name in ("neutral", "smiling"))
    with Client(server.url, server.key) as client, client.stream() as stream:
        replies = [stream.track(photo) for photo in (neutral, *read_london_photos(3, "front"), smiling)]
        with pytest.raises(errors.UnsupportedMediaError):
            stream.track(b"not an image")
    assert [reply.found for reply in replies] == [True, False, True]
    assert replies[0].blendshapes["mouthSmileLeft"] + 0.2 < replies[2].blendshapes["mouthSmileLeft"]


def test_async_client_takes_options_and_raises_the_servers_errors(server, api):
    async def measure_depth_mm(**options):
        async with AsyncClient(server.url, server.key) as client, client.stream(**options) as stream:
            return (await stream.track(PHOTO)).pose.translation[2]

    near_mm, far_mm = (asyncio.run(measure_depth_mm(focal_px=focal_px)) for focal_px in (1500, 3000))
    assert far_mm / near_mm == pytest.approx(2, rel=0.1)
    with pytest.raises(errors.InvalidRequestError, match="'face-1' has none"):
        asyncio.run(measure_depth_mm(model="face-1"))


@pytest.mark.parametrize(
    ("key", "path", "expected_status"),
    [("wrong", "/v1/streams", 401), (None, "/v1/streams?key=x", 422), (None, "/docs/files/x", 404)],
)
def test_handshake_with_a_header_is_rejected_with_a_problem(server, api, key, path, expected_status):
    with pytest.raises(InvalidStatus) as rejected, open_socket(server, key or server.key, path):
        pass
    assert rejected.value.response.status_code == json.loads(rejected.value.response.body)["status"] == expected_status


@pytest.mark.parametrize("message", [PHOTO, "{}", '{"key": "wrong"}', '{"key": "é€"}'], ids=range(4))
def test_first_message_must_be_a_valid_key_even_if_the_url_has_one(server, api, message):
    with open_socket(server, path=f"/v1/streams?key={server.key}") as socket:
        assert exchange_message(socket, message)["code"] == "unauthorized"
        assert read_close_code(socket) == 1008


def test_text_and_oversized_messages_end_the_stream(server, api):
    with open_socket(server, server.key) as socket:
        assert exchange_message(socket, "hello")["code"] == "invalid_request"
    with open_socket(server, server.key) as socket, pytest.raises(ConnectionClosed):
        exchange_message(socket, bytes(MAX_MESSAGE_BYTES + 1))


def test_scope_rate_limit_and_revocation_apply(local_server):
    other_scope = create_key(local_server, "--scope", "identify")
    with pytest.raises(errors.ForbiddenError), Client(local_server.url, other_scope["key"]).stream():
        pass
    limited = create_key(local_server, "--scope", "faces", "--rate", "3")
    with open_socket(local_server, limited["key"]) as socket:
        replies = [exchange_message(socket, PHOTO) for _ in range(3)]
        assert [reply["found"] for reply in replies] == [True, True, False]
        assert replies[2]["error"]["code"] == "rate_limited"
        assert run_command("keys", "revoke", limited["id"], data_dir=local_server.data_dir).returncode == 0
        wait_until(lambda: exchange_message(socket, b"").get("code") == "unauthorized", "the revocation")
        assert read_close_code(socket) == 1008


def test_stream_count_of_a_key_is_limited_and_closing_frees_a_stream(local_server):
    client = Client(local_server.url, local_server.key)
    other_client = Client(local_server.url, create_key(local_server, "--scope", "faces")["key"])

    def try_stream(stack):
        try:
            return stack.enter_context(client.stream())
        except errors.OverloadedError:
            return None

    with ExitStack() as stack:
        assert not all(try_stream(stack) for _ in range(2000))
        assert stack.enter_context(other_client.stream()).track(PHOTO).found
    with ExitStack() as stack:
        assert wait_until(lambda: try_stream(stack), "a free stream").track(PHOTO).found

"""Requests to a replica in another process."""

from functools import lru_cache

import httpx

from gateway.upstream.messages import UpstreamRequest, UpstreamResponse, decode_headers, read_stream
from gateway.upstream.replicas import Replica
from rilievo.server import headers, logs
from rilievo.server.requester import current_requester
from rilievo.server.telemetry import parse_server_timing
from rilievo.server.timing import add_stage_time
from rilievo.settings import Settings

_CONNECT_TIMEOUT_S = 2


class HttpSender:
    """Sends requests with the service key, the requester and the request id, and records the replica's stage times."""

    def __init__(self, settings: Settings) -> None:
        self._timeouts = httpx.Timeout(settings.timeout_s, connect=_CONNECT_TIMEOUT_S).as_dict()
        key = settings.service_key
        self._authorization = [(b"authorization", f"Bearer {key.get_secret_value()}".encode())] if key else []

    async def send_request(self, replica: Replica, request: UpstreamRequest) -> UpstreamResponse:
        """Return the response of `replica`, whatever its status, or raise `httpx.TransportError`."""
        response = await replica.send_http_request(self._build_http_request(replica, request))
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response_headers = decode_headers(response.headers.raw)
        for name, duration_ms in parse_server_timing(response_headers.get(headers.SERVER_TIMING, "")).items():
            add_stage_time(name, duration_ms)
        if request.stream_response:
            return UpstreamResponse(response.status_code, response_headers, stream=response.stream)
        # The body is buffered, so that a failure while reading it can still be retried on another replica.
        return UpstreamResponse(response.status_code, response_headers, await read_stream(response.stream))

    def _build_http_request(self, replica: Replica, request: UpstreamRequest) -> httpx.Request:
        """Use a stream as the body, so that httpx adds no headers and has the least overhead."""
        url = _build_url(replica.origin, request.path, request.query)
        raw_headers = [(b"host", replica.authority), *self._authorization, *request.encode_headers()]
        raw_headers.append((headers.REQUESTER.encode(), current_requester.get().format_header().encode()))
        if request_id := logs.request_id.get():
            raw_headers.append((headers.REQUEST_ID.encode(), request_id.encode()))
        if isinstance(request.body, bytes):
            raw_headers.append((b"content-length", b"%d" % len(request.body)))
        elif "content-length" not in request.headers:
            raw_headers.append((b"transfer-encoding", b"chunked"))
        body = httpx.ByteStream(request.body) if isinstance(request.body, bytes) else request.body
        extensions = {"timeout": self._timeouts}
        return httpx.Request(request.method, url, headers=raw_headers, stream=body, extensions=extensions)


@lru_cache(64)
def _build_url(origin: str, path: str, query: str) -> httpx.URL:
    return httpx.URL(f"{origin}{path}?{query}" if query else origin + path)

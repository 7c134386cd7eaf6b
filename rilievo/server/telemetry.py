"""Middleware that gives each request an id, a `Server-Timing` header, a log line and metrics."""

import asyncio
import logging
import random
import re
import time
from collections import deque
from contextlib import suppress
from http import HTTPMethod
from typing import Any

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rilievo.server import headers, logs, metrics
from rilievo.server.problems import build_internal_error_response
from rilievo.server.timing import stage_times_ms

KEY_ID = "rilievo.key_id"  # the ASGI scope key of the id of the request's API key, for the log

_VALID_REQUEST_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
_METHODS = frozenset(HTTPMethod.__members__)
_REQUEST_ID_NAME, _SERVER_TIMING_NAME = headers.REQUEST_ID.encode(), headers.SERVER_TIMING.encode()
_FREQUENT_ROUTES = ("/healthz", "/readyz", "/page/key", "/streams/{stream_id}")
# The kernel often wakes a local client or proxy on this thread's core, where it would wait 0.2 ms for the record.
_RECORD_DELAY_S = 0.001
# The arguments of `_record_request`, for each completed request that is not yet in the metrics and the log.
_unrecorded: deque[tuple[dict[str, Any], float, dict[str, float]]] = deque()
_log = logging.getLogger(__name__)


class TelemetryMiddleware:
    """Record each HTTP request under the label `service`. Log an unexpected exception, and respond with a 500."""

    def __init__(self, app: ASGIApp, service: str) -> None:
        self._app, self._service = app, service
        self._in_flight_count = 0
        metrics.IN_FLIGHT.labels(service).set_function(lambda: self._in_flight_count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, status = time.perf_counter(), 0
        stages_ms: dict[str, float] = {}
        request_id = headers.get_header(scope, headers.REQUEST_ID)
        if not (request_id and _VALID_REQUEST_ID.fullmatch(request_id)):
            request_id = f"{random.getrandbits(96):024x}"

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, timing = message["status"], b""
                for name, duration_ms in stages_ms.items():
                    timing += b"%s;dur=%.2f, " % (name.encode(), duration_ms)
                message["headers"] = [
                    *message.get("headers", ()),
                    (_REQUEST_ID_NAME, request_id.encode()),
                    (_SERVER_TIMING_NAME, b"%stotal;dur=%.2f" % (timing, 1000 * (time.perf_counter() - start))),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        id_token, stages_token = logs.request_id.set(request_id), stage_times_ms.set(stages_ms)
        self._in_flight_count += 1
        try:
            await self._app(scope, receive, send_with_headers)
        except Exception:
            _log.exception("unexpected failure")
            if not status:
                await build_internal_error_response()(scope, receive, send_with_headers)
        finally:
            self._in_flight_count -= 1
            self._queue_record(scope, request_id, status, time.perf_counter() - start, stages_ms)
            stage_times_ms.reset(stages_token)
            logs.request_id.reset(id_token)

    def _queue_record(
        self, scope: Scope, request_id: str, status: int, elapsed_s: float, stages_ms: dict[str, float]
    ) -> None:
        fields = {
            "request_id": request_id,
            "service": self._service,
            "method": scope["method"] if scope["method"] in _METHODS else "OTHER",
            "route": getattr(scope.get("route"), "path", "unmatched"),
            "status": status,
            "ms": round(1000 * elapsed_s, 2),
            "key_id": scope.get(KEY_ID),
        }
        _unrecorded.append((fields, elapsed_s, stages_ms))
        asyncio.get_running_loop().call_later(_RECORD_DELAY_S, _record_requests)


def _record_requests() -> None:
    with suppress(IndexError):  # the loops of several `Local` clients may empty the queue concurrently
        while True:
            _record_request(*_unrecorded.popleft())


def _record_request(fields: dict[str, Any], elapsed_s: float, stages_ms: dict[str, float]) -> None:
    service, route = fields["service"], fields["route"]
    metrics.get_request_counter(service, fields["method"], route, fields["status"]).inc()
    metrics.get_duration_histogram(service, route).observe(elapsed_s)
    for name, duration_ms in stages_ms.items():
        metrics.get_stage_counter(service, name).inc(duration_ms / 1000)
    _log.log(logging.DEBUG if route in _FREQUENT_ROUTES else logging.INFO, "request", extra={"fields": fields})


def build_metrics_response() -> Response:
    """Return all metrics of this process in the Prometheus text format, with every completed request."""
    _record_requests()
    return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)


def parse_server_timing(header: str) -> dict[str, float]:
    """Parse a `Server-Timing` header from `TelemetryMiddleware` into milliseconds by stage, without the total."""
    stages = re.findall(r"([^\s,;]+);dur=([\d.]+)", header)
    return {name: float(duration_ms) for name, duration_ms in stages if name != "total"}

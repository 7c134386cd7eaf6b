"""Forwarding of client requests to a service, and of its responses back to the client."""

import sys
from contextlib import aclosing
from urllib.parse import quote

import httpx
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from gateway.api.guard import get_resources
from gateway.storage.pack_store import PackReference
from gateway.upstream.messages import StreamedBody, UpstreamRequest, UpstreamResponse, build_query
from rilievo.schemas.base import Options
from rilievo.server.headers import REQUEST_ID, get_header
from rilievo.server.uploads import MAX_BODY_BYTES, LimitedBody

_FORWARDED_HEADERS = ("content-type", "content-length", "content-disposition")
_GATEWAY_HEADERS = (REQUEST_ID, "x-content-type-options")


def build_upstream_request(
    request: Request,
    path: str,
    query: str = "",
    *,
    headers: dict[str, str] | None = None,
    unlimited: bool = False,
    pack: PackReference | None = None,
    stream_response: bool = False,
) -> UpstreamRequest:
    """Return a request that streams the client's body to `path`, with `headers` added.

    An `unlimited` body has no size limit and is not buffered, so its request is not retried once it was delivered.
    """
    max_bytes = sys.maxsize if unlimited else MAX_BODY_BYTES
    body = StreamedBody(LimitedBody(request, max_bytes), replayable=not unlimited)
    scope, forwarded = request.scope, {}
    if content_type := get_header(scope, "content-type"):
        forwarded["content-type"] = content_type
    # A chunked request can state any Content-Length, so it is not forwarded.
    if (content_length := get_header(scope, "content-length")) and not get_header(scope, "transfer-encoding"):
        forwarded["content-length"] = content_length
    forwarded |= headers or {}
    return UpstreamRequest(scope["method"], path, query, body, forwarded, pack, not unlimited, stream_response)


async def proxy_to_depth_service(
    request: Request, path: str, options: Options, model: str | None, *, stream_response: bool = False
) -> Response:
    """Forward `request` to the depth service, with the pack named `model`."""
    resources = get_resources(request)
    pack = await resources.packs.resolve(model)
    upstream = build_upstream_request(request, path, build_query(options), pack=pack, stream_response=stream_response)
    return build_proxy_response(await resources.depth.send(upstream))


async def proxy_to_signature_service(request: Request, upstream_request: UpstreamRequest) -> Response:
    """Send `upstream_request` to the signature service, and return its response for the client."""
    return build_proxy_response(await get_resources(request).signature.send(upstream_request))


def build_proxy_response(response: UpstreamResponse) -> Response:
    """Convert a service's response to the client's, forwarding its content headers and `X-` headers."""
    headers = {"cache-control": "no-store"}  # the body may contain a face
    for name, value in response.headers.items():
        if name in _FORWARDED_HEADERS or (name.startswith("x-") and name not in _GATEWAY_HEADERS):
            headers[name] = value
    if response.stream is None:
        return Response(response.content, response.status, headers)
    return _ClosingResponse(response.stream, response.status, headers)


class _ClosingResponse(StreamingResponse):
    """Closes the service's stream even if the client disconnects before the first chunk."""

    body_iterator: httpx.AsyncByteStream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self.body_iterator):
            await super().__call__(scope, receive, send)


def build_attachment_headers(filename: str) -> dict[str, str]:
    """Return the header that makes a browser save the response as `filename`."""
    return {"content-disposition": f"attachment; filename*=UTF-8''{quote(filename, safe='')}"}

"""In-memory parsing of uploads. Starlette's form parser would spool faces to disk, unencrypted."""

import re
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from fastapi import Request
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect

from rilievo.errors import InvalidRequestError, TooLargeError
from rilievo.io.media_kinds import detect_source
from rilievo.server.headers import get_header

MAX_BODY_BYTES = 256 << 20
MAX_PARTS = 10_000
_MAX_HEADER_BYTES = 2048


class Upload(NamedTuple):
    """One uploaded file. `filename` is empty if the client sent none."""

    field: str
    filename: str
    data: bytes


class LimitedBody:
    """The chunks of a request's body. Raises `TooLargeError` once its declared or received size exceeds `max_bytes`."""

    def __init__(self, request: Request, max_bytes: int = MAX_BODY_BYTES) -> None:
        content_length = get_header(request.scope, "content-length")
        if content_length.isdecimal() and int(content_length) > max_bytes:
            raise _create_size_error(max_bytes)
        self._receive, self._max_bytes, self._received_bytes = request.receive, max_bytes, 0
        self.is_complete = False

    async def read_chunk(self) -> bytes:
        """Return the next chunk, which may be empty. Do not call it once `is_complete` is true."""
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk: bytes = message.get("body", b"")
        self._received_bytes += len(chunk)
        if self._received_bytes > self._max_bytes:
            raise _create_size_error(self._max_bytes)
        self.is_complete = not message.get("more_body")
        return chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self.is_complete:
            if chunk := await self.read_chunk():
                yield chunk


def _create_size_error(max_bytes: int) -> TooLargeError:
    return TooLargeError(f"The request body exceeds the limit of {max_bytes >> 20} MB. Send less data per request.")


async def read_body(request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    """Read the whole body, or raise `TooLargeError` if it exceeds `max_bytes`."""
    body, chunks = LimitedBody(request, max_bytes), []
    while not body.is_complete:
        chunks.append(await body.read_chunk())
    return b"".join(chunks)


async def read_uploads(request: Request, raw_field: str, max_bytes: int = MAX_BODY_BYTES) -> list[Upload]:
    """Return the parts of a multipart body, in order.

    Any other non-empty body is one upload in `raw_field`, except that a video is never in the field `image`.
    """
    boundary = parse_boundary(get_header(request.scope, "content-type"))
    body = await read_body(request, max_bytes)
    if boundary is None:
        field = "video" if raw_field == "image" and detect_source(body) == "video" else raw_field
        return [Upload(field, "", body)] if body else []
    return [Upload(field, filename, body[span]) for field, filename, span in iter_multipart_parts(body, boundary)]


def parse_boundary(content_type: str | None) -> bytes | None:
    """Return the boundary of a multipart form's `content_type`, or None for any other media type."""
    media_type, parameters = parse_options_header(content_type)
    if media_type != b"multipart/form-data":
        return None
    if not parameters.get(b"boundary"):
        raise InvalidRequestError("The multipart Content-Type has no boundary. Let your HTTP library set that header.")
    return parameters[b"boundary"]


def iter_multipart_parts(body: bytes, boundary: bytes) -> Iterator[tuple[str, str, slice]]:
    """Yield the field name, the filename and the slice of `body` for each part (RFC 7578).

    The body is complete, so one search finds each part's end; a streaming parser takes several times as long.
    """
    delimiter = b"\r\n--" + boundary
    end = -2 if body.startswith(delimiter[2:]) else _find_delimiter(body, delimiter, 0)
    for _ in range(MAX_PARTS + 1):
        start = end + len(delimiter)
        if body.startswith(b"--", start):
            return
        end = _find_delimiter(body, delimiter, start)
        if (header_end := body.find(b"\r\n\r\n", start, min(end + 2, start + _MAX_HEADER_BYTES))) == -1:
            raise InvalidRequestError("A part of the multipart body is malformed. Let your HTTP library build it.")
        lines = body[start:header_end].split(b"\r\n")
        disposition = next((line[20:] for line in lines if line[:20].lower() == b"content-disposition:"), b"")
        options = parse_options_header(disposition)[1]
        field, filename = options.get(b"name", b""), options.get(b"filename", b"")
        filename = filename.replace(b"%22", b'"')  # browsers, curl and httpx escape a quote so, and no percent sign
        if filename or end > header_end + 4:  # browsers and Swagger UI send an empty part for a field left blank
            yield field.decode(errors="replace"), filename.decode(errors="replace"), slice(header_end + 4, end)
    raise TooLargeError(f"The upload has more than {MAX_PARTS} parts. Zip the files, or send fewer.")


def _find_delimiter(body: bytes, delimiter: bytes, start: int) -> int:
    index = body.find(delimiter, start)
    if index != -1 and not body.startswith((b"\r\n", b"--"), index + len(delimiter)):
        # Either padding follows the delimiter, or it is only a prefix of some file content.
        match = re.compile(re.escape(delimiter) + rb"(--|[ \t]*+\r\n)").search(body, index)
        index = match.start() if match else -1
    if index == -1:
        raise InvalidRequestError("The multipart body ends before its closing boundary. Send it again.")
    return index

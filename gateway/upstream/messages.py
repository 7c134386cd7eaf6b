"""Requests to a service and its responses. A request can be resent to another replica if the first one fails."""

import itertools
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import urlencode

import httpx

from gateway.storage.pack_store import PackReference
from rilievo.schemas.base import Options
from rilievo.server.headers import PACK
from rilievo.server.uploads import LimitedBody


class StreamedBody(httpx.AsyncByteStream):
    """A client's upload, forwarded as it arrives. If `replayable`, it is buffered so that it can be sent again."""

    def __init__(self, source: LimitedBody, *, replayable: bool = True) -> None:
        self._source, self._should_buffer = source, replayable
        self._buffer: list[bytes] = []
        self.replayable = True

    @property
    def is_complete(self) -> bool:
        """Whether the client has sent the whole body."""
        return self._source.is_complete

    async def read_chunk(self, index: int) -> tuple[bytes, bool]:
        """Return chunk `index`, which may be empty, and whether it is the last. A reader counts `index` up from 0."""
        if index < len(self._buffer):
            return self._buffer[index], self._source.is_complete and index == len(self._buffer) - 1
        chunk = await self._source.read_chunk()
        if self._should_buffer:
            self._buffer.append(chunk)
        elif chunk or self._source.is_complete:
            self.replayable = False
        return chunk, self._source.is_complete

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for index in itertools.count():
            chunk, is_last = await self.read_chunk(index)
            if chunk:
                yield chunk
            if is_last:
                return

    async def read_head(self, byte_count: int) -> bytes:
        """Return the first `byte_count` bytes without consuming them."""
        while sum(map(len, self._buffer)) < byte_count and not self._source.is_complete:
            self._buffer.append(await self._source.read_chunk())
        return b"".join([chunk[:byte_count] for chunk in self._buffer])[:byte_count]

    async def read_all(self) -> bytes:
        """Return the whole body without consuming it."""
        while not self._source.is_complete:
            self._buffer.append(await self._source.read_chunk())
        self._buffer = [b"".join(self._buffer)]
        return self._buffer[0]


@dataclass(frozen=True, eq=False)
class UpstreamRequest:
    """An HTTP request to a service, independent of the replica that receives it."""

    method: str
    path: str  # already escaped
    query: str = ""
    body: bytes | StreamedBody = b""
    headers: Mapping[str, str] = field(default_factory=dict)  # Latin-1, which preserves the client's bytes
    pack: PackReference | None = None
    idempotent: bool = True  # whether a retry is safe
    stream_response: bool = False  # if true, the caller must close the response's `stream`

    def encode_headers(self) -> list[tuple[bytes, bytes]]:
        """Return `headers` and the pack's hash, with names in lower case."""
        raw_headers = [(name.lower().encode(), value.encode("latin-1")) for name, value in self.headers.items()]
        if self.pack:
            raw_headers.append((PACK.encode(), self.pack.sha256.encode()))
        return raw_headers

    @property
    def is_uploaded(self) -> bool:
        return isinstance(self.body, bytes) or self.body.is_complete

    @property
    def replayable(self) -> bool:
        return isinstance(self.body, bytes) or self.body.replayable


@dataclass(frozen=True)
class UpstreamResponse:
    """An HTTP response from a service."""

    status: int
    headers: dict[str, str]  # names in lower case, values as Latin-1
    content: bytes = b""
    stream: httpx.AsyncByteStream | None = None  # replaces `content` if the request set `stream_response`


def decode_headers(raw_headers: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Return the `headers` of an `UpstreamResponse`."""
    return {name.decode().lower(): value.decode("latin-1") for name, value in raw_headers}


async def read_stream(stream: httpx.AsyncByteStream) -> bytes:
    """Return all bytes of `stream`, and close it."""
    try:
        return b"".join([chunk async for chunk in stream])
    finally:
        await stream.aclose()


def build_query(options: Options, options_type: type[Options] | None = None) -> str:
    """Encode the options that the client set, or only those of them that `options_type` defines.

    `model` is omitted, because a pack is identified by its hash in a header.
    """
    # Equal options may differ in which fields are set, and a default can depend on that, as `frame` with face=all.
    return _encode_query(options, frozenset(options.model_fields_set), options_type or type(options))


@lru_cache(64)
def _encode_query(options: Options, set_names: frozenset[str], options_type: type[Options]) -> str:
    names = options_type.model_fields.keys() & set_names - {"model"}
    return urlencode(options.model_dump(mode="json", exclude_none=True, include=names))


def encode_multipart(field_name: str, files: Iterable[tuple[str, bytes]]) -> tuple[bytes, dict[str, str]]:
    """Return a multipart body with the (filename, content) pairs `files` in field `field_name`, and its headers."""
    request = httpx.Request("POST", "/", files=[(field_name, file) for file in files])
    return request.read(), {"content-type": request.headers["content-type"]}

"""Limits on the memory of concurrent uploads, and on how long an upload may stall."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import Request
from starlette.types import Message

from rilievo.errors import InvalidRequestError, OverloadedError

MAX_BUFFERED_BYTES = 1 << 30
STALL_TIMEOUT_S = 60
# No route buffers more of one upload than this. A gallery import may be larger, but it is only streamed.
MAX_UPLOAD_BYTES = 512 << 20


class UploadLimiter:
    """Rejects uploads above `max_buffered_bytes` in total, or with no data for `stall_timeout_s` seconds.

    Small uploads have a reserve beyond that limit, so that a few large videos cannot exclude every photo.
    """

    def __init__(self, max_buffered_bytes: int = MAX_BUFFERED_BYTES, stall_timeout_s: float = STALL_TIMEOUT_S) -> None:
        self._free_bytes, self._stall_timeout_s = max_buffered_bytes, stall_timeout_s
        self._max_small_bytes, self._reserve_bytes = max_buffered_bytes // 64, max_buffered_bytes // 8

    @contextmanager
    def limit_request(self, request: Request) -> Iterator[Request]:
        """Yield a copy of `request` whose received bytes count against the limit until the block ends."""
        request_bytes = 0

        async def receive() -> Message:
            nonlocal request_bytes
            try:
                async with asyncio.timeout(self._stall_timeout_s):
                    message = await request.receive()
            except TimeoutError:
                raise InvalidRequestError(f"The upload stalled for {self._stall_timeout_s} s. Retry.") from None
            chunk_bytes = min(len(message.get("body", b"")), MAX_UPLOAD_BYTES - request_bytes)
            is_small = request_bytes + chunk_bytes <= self._max_small_bytes
            if chunk_bytes > max(0, self._free_bytes + is_small * self._reserve_bytes):
                raise OverloadedError("The server's upload buffer is full. Try again shortly.", retry_after_s=2)
            request_bytes += chunk_bytes
            self._free_bytes -= chunk_bytes
            return message

        try:
            yield Request(request.scope, receive)
        finally:
            self._free_bytes += request_bytes

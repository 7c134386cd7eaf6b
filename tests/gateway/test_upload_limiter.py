"""`UploadLimiter` bounds the bytes of concurrently buffered uploads, and the time for which one may stall."""

import asyncio

import pytest
from fastapi import Request

from gateway.api.upload_limiter import UploadLimiter
from rilievo.errors import InvalidRequestError, OverloadedError


def make_request(byte_count, delay_s=0):
    async def receive():
        await asyncio.sleep(delay_s)
        return {"type": "http.request", "body": bytes(byte_count)}

    return Request({"type": "http"}, receive)


def test_buffered_bytes_are_released_when_request_ends():
    async def read_uploads(limiter):
        with limiter.limit_request(make_request(60)) as first:
            await first.body()
            with limiter.limit_request(make_request(60)) as second, pytest.raises(OverloadedError):
                await second.body()
        with limiter.limit_request(make_request(100)) as third:
            assert len(await third.body()) == 100

    asyncio.run(read_uploads(UploadLimiter(max_buffered_bytes=100)))


def test_small_upload_is_accepted_while_large_uploads_fill_the_buffer():
    async def read_uploads(limiter):
        with limiter.limit_request(make_request(6400)) as video, limiter.limit_request(make_request(100)) as photo:
            assert (len(await video.body()), len(await photo.body())) == (6400, 100)
            with limiter.limit_request(make_request(101)) as large, pytest.raises(OverloadedError):
                await large.body()

    asyncio.run(read_uploads(UploadLimiter(max_buffered_bytes=6400)))


def test_stalled_upload_times_out():
    limiter = UploadLimiter(stall_timeout_s=0.01)
    with limiter.limit_request(make_request(1, delay_s=60)) as request, pytest.raises(InvalidRequestError):
        asyncio.run(request.body())

"""Parsing and size limits of request bodies."""

import asyncio
from contextlib import suppress

import httpx
import pytest
from fastapi import Request
from hypothesis import given, settings
from hypothesis import strategies as st

from rilievo.errors import InvalidRequestError, TooLargeError
from rilievo.server.uploads import MAX_PARTS, Upload, read_uploads

FORM_CONTENT_TYPE = "multipart/form-data; boundary=edge"


def encode_form(*uploads):
    files = [(upload.field, (upload.filename, upload.data)) for upload in uploads]
    return httpx.Request("POST", "/", files=files, headers={"content-type": FORM_CONTENT_TYPE}).read()


def parse_body(body, content_type=FORM_CONTENT_TYPE, chunk_bytes=1 << 16, **limits):
    chunks = [body[start : start + chunk_bytes] for start in range(0, len(body), chunk_bytes)]

    async def receive():
        return {"type": "http.request", "body": chunks.pop(0) if chunks else b"", "more_body": bool(chunks)}

    request = Request({"type": "http", "headers": [(b"content-type", content_type.encode())]}, receive)
    return asyncio.run(read_uploads(request, "raw", **limits))


TRUNCATED_FORM = encode_form(Upload("a", "a", bytes(50)))[:-20]
PARTIAL_BOUNDARY = st.lists(st.sampled_from([b"\r\n", b"--", b"-", b"edg", b"\r\n--edg", b"\xff", b"x"])).map(b"".join)


@settings(derandomize=True, deadline=None)
@given(st.lists(PARTIAL_BOUNDARY, min_size=1, max_size=3), st.integers(1, 80))
def test_parts_are_independent_of_chunk_size(contents, chunk_bytes):
    uploads = [Upload("image", f"Zoë; {index}.jpg", data) for index, data in enumerate(contents)]
    assert parse_body(encode_form(*uploads), chunk_bytes=chunk_bytes) == uploads


def test_non_multipart_body_is_one_upload():
    assert parse_body(b"photo", "application/x-www-form-urlencoded") == [Upload("raw", "", b"photo")]
    assert parse_body(b"", "image/jpeg") == []


def test_empty_part_without_filename_is_skipped():
    image = Upload("image", "a", b"1")
    assert parse_body(encode_form(Upload("topology", "", b""), image)) == [image]


def test_preamble_padding_and_mixed_case_headers_are_accepted():
    body = b"Hello.\r\n--edge \r\nX: y\r\nCONTENT-DISPOSITION: form-data; name=a\r\n\r\n1\r\n--edge--\r\nBye."
    assert parse_body(body, 'Multipart/Form-Data; boundary="edge"') == [Upload("a", "", b"1")]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([b"--edge", b"\r\n", b"--", b" ", b"\xff", b'Content-Disposition: a; name="', b'"'])))
def test_arbitrary_body_is_parsed_or_rejected(tokens):
    with suppress(InvalidRequestError):
        assert all(b"\r\n--edge\r\n" not in upload.data for upload in parse_body(b"".join(tokens)))


@pytest.mark.parametrize(
    ("body", "content_type"),
    [(TRUNCATED_FORM, FORM_CONTENT_TYPE), (b"no form at all", FORM_CONTENT_TYPE), (b"--\r\n", "multipart/form-data")],
)
def test_malformed_form_is_rejected(body, content_type):
    with pytest.raises(InvalidRequestError):
        parse_body(body, content_type)


def test_limits_apply_without_content_length():
    with pytest.raises(TooLargeError):
        parse_body(bytes(101), "image/jpeg", chunk_bytes=10, max_bytes=100)
    with pytest.raises(TooLargeError, match="parts"):
        parse_body(encode_form(*[Upload("a", "a", b"")] * (MAX_PARTS + 1)))

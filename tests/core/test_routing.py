"""`DirectRoute` in a service."""

import asyncio
from contextlib import nullcontext
from typing import Annotated

import httpx
import pytest
from fastapi import APIRouter, Header, Path, Query, Request, Response

from rilievo.schemas.base import PageOptions
from rilievo.server.routing import add_routes, create_router
from rilievo.server.service import create_bare_app


async def get_page(request: Request, index: Annotated[int, Path(le=9)], options: Annotated[PageOptions, Query()]):
    return options.model_copy(update={"limit": index * options.limit})


@pytest.mark.parametrize("url", ["/2", "/2?limit=3&cursor=", "/10", "/2?limit=0", "/2?limit=", "/2?lmit=3"])
def test_fast_path_response_equals_default_route_response(url):
    responses = []
    for router in (create_router(), APIRouter()):
        router.get("/{index}")(get_page)
        add_routes(app := create_bare_app("test", lambda _: nullcontext()), router)
        responses.append(asyncio.run(httpx.AsyncClient(transport=httpx.ASGITransport(app)).get(f"http://test{url}")))
    actual, expected = ((response.status_code, response.headers, response.content) for response in responses)
    assert actual == expected


@pytest.mark.parametrize(
    ("request_line", "expected"),
    [("GET /a/b", "header"), ("GET /c/b", "direct"), ("POST /a/b", "fixed"), ("GET /d/b", "direct"), ("PUT /a/b", 405)],
)
def test_first_matching_route_serves_request_whether_or_not_it_is_simple(request_line, expected):
    async def read_header(name: str, accept: Annotated[str, Header()]):
        return Response("header")

    async def read_name(request: Request, name: str):
        return Response("direct")

    async def read_nothing(request: Request):
        return Response("fixed")

    router = create_router()
    router.get("/a/{name}")(read_header)
    router.get("/{name}/b")(read_name)
    router.get("/d/b")(read_nothing)
    router.post("/a/b")(read_nothing)
    add_routes(app := create_bare_app("test", lambda _: nullcontext()), router)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
    response = asyncio.run(client.request(*request_line.split()))
    assert (response.text if response.is_success else response.status_code) == expected

"""The response and the log entries for an unexpected exception in a service."""

import asyncio
import json
import logging
from contextlib import nullcontext

import httpx

from rilievo.server.logs import JsonFormatter
from rilievo.server.service import create_service
from rilievo.server.telemetry import build_metrics_response
from rilievo.settings import Settings


def test_unexpected_exception_returns_500_and_logs_stack_without_request_data(caplog):
    app = create_service("buggy", Settings(), lambda _: nullcontext())

    @app.get("/people/{name}")
    async def get_person(name: str):
        return {}[name]

    async def send_request():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://buggy") as client:
            response = await client.get("/people/Lovelace")
        await asyncio.sleep(0.01)  # the request's entry follows the response
        return response

    build_metrics_response()  # records any request of an earlier test whose loop has ended
    caplog.clear()
    caplog.handler.setFormatter(JsonFormatter())
    with caplog.at_level(logging.INFO, "rilievo"):
        response = asyncio.run(send_request())
    error_entry, request_entry = map(json.loads, caplog.text.splitlines())
    assert (response.status_code, response.json()["code"], request_entry["status"]) == (500, "internal", 500)
    assert error_entry["request_id"] == response.headers["x-request-id"]
    assert error_entry["exception"][0]["type"] == "builtins.KeyError"
    assert error_entry["exception"][0]["stack"][-1].endswith("get_person")
    assert "Lovelace" not in caplog.text + response.text
